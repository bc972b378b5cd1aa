import numpy as np
import pytest
import tensorly
from tensorly.decomposition import tucker

import tensor_engine as te
from tests.support import random_points

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def checked_fit(result, cells):
    model = tensorly.tucker_to_tensor((result.core, result.factors))
    for factor in result.factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-10)
    assert result.fit == pytest.approx(1 - np.linalg.norm(cells - model) / np.linalg.norm(cells), abs=1e-6)
    return result.fit


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((12, 9), (3, 3)),
        ((12, 9, 7), (4, 2, 3)),
        ((6, 5, 4, 7), (2, 3, 2, 3)),
        ((5, 4, 3), (5, 4, 3)),
        ((9, 4, 3), (3, 1, 1)),
    ],
)
def test_the_fit_is_that_of_tensorly(engine, shape, ranks):
    random = np.random.default_rng(0)
    factors = [random.normal(size=pair) * (random.random(pair) < 0.7) for pair in zip(shape, ranks, strict=True)]
    cells = tensorly.tucker_to_tensor((random.normal(size=ranks), factors))
    cells += 0.1 * random.normal(size=shape) * (random.random(shape) < 0.3)
    result, model = (
        te.tucker(te.asarray(cells, engine=engine) * 1, ranks, seed=0),
        tensorly.tucker_to_tensor(tucker(cells, np.minimum(ranks, np.prod(ranks) // ranks).tolist())),
    )
    assert result.converged and result.core.shape == ranks
    assert checked_fit(result, cells) > 1 - np.linalg.norm(cells - model) / np.linalg.norm(cells) - 1e-4


@pytest.mark.parametrize("ranks", [(3, 3, 3), (3, 14, 14)], ids=["gram", "lanczos"])
def test_projections_that_are_not_held(on_cluster, ranks):
    points = random_points(0, (60, 20, 20), 2000)
    tensor = te.from_coords(points, points.prod(axis=1), (60, 20, 20), engine=on_cluster)
    options = {"seed": 0, "max_iter": 1, "tol": 0}
    result, expected = te.tucker(tensor, ranks, **options), te.tucker(tensor, ranks, engine=te.Engine(), **options)
    assert checked_fit(result, tensor.todense()) == pytest.approx(expected.fit, abs=1e-5)


def test_labels_nothing_and_bad_arguments(engine):
    tensor = te.asarray(np.eye(3), engine=engine).with_labels({"a": list("xyz")}, dims=["a", "b"])
    assert te.tucker(tensor, 2).to_xarray()["a_factor"].sel(a="y").dims == ("a_component",)
    assert not te.tucker(tensor * 0, 2).core.any() and te.tucker(tensor, {"b": 1}).core.shape == (3, 1)
    with pytest.warns(UserWarning, match="not converged"):
        te.tucker(tensor, 1, max_iter=1)
    for bad, ranks, message in (tensor, 4, "at most"), (tensor, [1], "for each"), (tensor * np.nan, 1, "fill value"):
        with pytest.raises(ValueError, match=message):
            te.tucker(bad, ranks)
    with pytest.raises(ValueError, match="NaN"):
        te.tucker(tensor.map_stored(np.multiply, np.nan), 1)
    with pytest.raises(te.BudgetError, match="lower ranks"):
        te.tucker(tensor.tile(10**7), 2)
