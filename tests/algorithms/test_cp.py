import pickle

import numpy as np
import pytest
import tensorly
from tensorly.decomposition import non_negative_parafac_hals, parafac

import tensor_engine as te
from tensor_engine.algorithms import cp
from tests.support import random_points

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def cells_of(result):
    return tensorly.cp_to_tensor((result.weights, list(map(np.asarray, result.factors))))


def fit_of(model, cells):
    return 1 - np.linalg.norm(cells - model) / np.linalg.norm(cells)


def noisy(shape, rank, noise, seed=0, draw="normal"):
    random = np.random.default_rng(seed)
    exact = tensorly.cp_to_tensor((None, [getattr(random, draw)(size=(size, rank)) for size in shape]))
    return exact + noise * random.normal(size=shape)


def spectra():
    """Like the fluorescence of five mixtures of three substances, whose bands overlap."""

    def band(start, stop, peak, before, after):
        lengths = np.arange(start, stop, 4)
        return np.exp(-0.5 * ((lengths - peak) / np.where(lengths < peak, before, after)) ** 2)

    amounts = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0.6, 0.4, 0.4], [0.3, 0.3, 0.3]])
    emission = np.stack([band(250, 451, *each) for each in [(357, 22, 32), (304, 11, 17), (284, 9, 15)]], 1)
    excitation = np.stack([band(240, 301, *each) for each in [(277, 17, 11), (274, 12, 7), (257, 10, 7)]], 1)
    cells = tensorly.cp_to_tensor((None, [amounts, emission, excitation]))
    return cells + np.random.default_rng(0).normal(0, 0.025 * np.sqrt(np.mean(cells**2)), cells.shape)


@pytest.fixture
def quick():
    with te.Engine(scheduler="synchronous") as engine:
        yield engine


def force(monkeypatch, **changes):
    choose = cp._layout
    monkeypatch.setattr(cp, "_layout", lambda *given: cp.replace(choose(*given), **changes))


@pytest.mark.parametrize("nonnegative", [False, True])
def test_every_seed_finds_overlapping_components(quick, nonnegative):
    tensor = te.asarray(spectra(), engine=quick)
    assert min(te.cp_als(tensor, 3, seed=seed, nonnegative=nonnegative).fit for seed in range(4)) > 0.974


@pytest.mark.parametrize(("shape", "rank"), [((9, 7), 3), ((9, 7, 8), 3), ((9, 7, 8), 18)])
def test_from_init_the_steps_are_those_of_tensorly(engine, monkeypatch, tmp_path, shape, rank):
    cells = noisy(shape, 4, 0.5) * (np.random.default_rng(0).random(shape) < 0.6)
    start = [np.random.default_rng(size).random((size, rank)) for size in shape]
    expected = tensorly.cp_to_tensor(parafac(cells, rank, 3, init=(np.ones(rank), start), tol=0))
    for number, layout in enumerate([{}, {"is_sorted": True}, {"is_sorted": True, "is_in_files": True}]):
        force(monkeypatch, **layout)
        out = tmp_path / str(number) if number else None
        result = te.cp_als(te.asarray(cells, engine=engine), rank, init=start, max_iter=3, tol=0, out=out)
        np.testing.assert_allclose(cells_of(result), expected, atol=1e-7)
        assert result.fit == pytest.approx(fit_of(expected, cells))


def test_slices_that_span_batches(tiny, monkeypatch):
    cells = noisy((2, 15, 12), 2, 0.1)
    options = {"seed": 0, "max_iter": 3, "tol": 0}
    for missing in None, "unstored":
        expected = te.cp_als(te.asarray(cells), 3, missing=missing, **options)
        force(monkeypatch, is_sorted=True)
        result = te.cp_als(te.asarray(cells, engine=tiny), 3, missing=missing, **options)
        np.testing.assert_allclose(cells_of(result), cells_of(expected), atol=1e-6)


def test_nonnegative_factors_fit_as_well_as_tensorly(quick):
    cells = noisy((12, 10, 8), 3, 0.3, draw="exponential")
    result = te.cp_als(te.asarray(cells, engine=quick), 3, nonnegative=True, seed=0)
    expected = tensorly.cp_to_tensor(non_negative_parafac_hals(cells, 3, 100, random_state=0))
    assert all(factor.min() >= 0 for factor in result.factors) and result.fit > fit_of(expected, cells) - 1e-3
    assert result.fit == pytest.approx(fit_of(cells_of(result), cells))
    assert not cells_of(te.cp_als(te.asarray(-np.ones((3, 4, 2)), engine=quick), 2, nonnegative=True)).any()


@pytest.mark.parametrize(("shape", "draw"), [((120, 90), "normal"), ((30, 25, 20), "normal"), ((30, 25, 20), "random")])
def test_unstored_cells_as_missing(quick, shape, draw):
    cells = noisy(shape, 3, 0.05, draw=draw)
    test, train = te.split(te.asarray(cells, engine=quick).with_fill_value(np.nan), 0.25, seed=0)
    result = te.cp_als(train, 3, missing="unstored", l2=0.1, seed=0, nonnegative=draw == "random", tol=3e-4)
    coords, values = test.blocks().collect()
    assert np.sqrt(np.mean((result.predict(coords) - values) ** 2)) < 1.5 * 0.05
    coords, values = train.blocks().collect()
    assert result.fit == pytest.approx(fit_of(result.predict(tuple(coords.T)), values))
    np.testing.assert_array_equal(result.predict(train), result.predict(coords))


def test_a_pattern_of_three_axes_from_few_of_its_cells(quick):
    cells, points = noisy((70, 60, 50), 3, 0.1), tuple(random_points(0, (70, 60, 50), 6000).T)
    tensor = te.from_coords(points, cells[points], cells.shape, duplicates="first", engine=quick)
    for seed in range(2):
        model = cells_of(te.cp_als(tensor, 3, missing="unstored", l2=0.1, seed=seed))
        assert np.sqrt(np.mean((model - cells) ** 2)) < 1.5 * 0.1


@pytest.mark.parametrize("missing", [None, "unstored"])
def test_an_empty_axis(quick, missing):
    result = te.cp_als(te.zeros((0, 3, 2), engine=quick), 2, missing=missing)
    assert result.converged and not result.weights.any()


@pytest.mark.parametrize("function", [te.cp_als, te.tucker, te.pca])
def test_values_whose_squares_vanish_are_refused(quick, function):
    with pytest.raises(ValueError, match="squares vanish"):
        function(te.asarray(np.eye(3) * 1e-200, engine=quick), 1)


@pytest.mark.parametrize("missing", [None, "unstored"])
def test_l2_shrinks_the_singular_values_of_a_matrix(quick, missing):
    cells = noisy((12, 9), 2, 0.1)
    result = te.cp_als(te.asarray(cells, engine=quick), 2, l2=1.5, missing=missing, seed=0, tol=1e-9)
    shrunk = np.linalg.svd(cells_of(result), compute_uv=False)[:2]
    np.testing.assert_allclose(shrunk, np.linalg.svd(cells, compute_uv=False)[:2] - 1.5, 5e-3)


def test_a_position_without_entries_gets_the_mean_row(quick):
    result = te.cp_als(te.asarray([[2.0, 4], [4, 8], [0, 0]], engine=quick), 1, missing="unstored", seed=0)
    np.testing.assert_allclose(result.predict([[2, 0], [2, 1]]), [3, 6], 1e-6)


def test_starts_keep_the_best(quick):
    tensor = te.asarray(noisy((8, 7, 6), 6, 1), engine=quick)
    fits = [te.cp_als(tensor, 3, seed=0, starts=starts, max_iter=4, tol=0).fit for starts in (1, 2, 6)]
    assert fits == sorted(fits) and fits[0] < fits[-1]


def test_init_after_an_axis_has_grown(quick):
    tensor = te.asarray(noisy((12, 10, 8), 2, 0.01), engine=quick)
    result = te.cp_als(tensor, 2, init=te.cp_als(tensor[:10, :, :5], 2, seed=0))
    assert result.fit > 0.98 and result.iterations < 6


def test_progress_shows_the_fit_and_running_out_warns():
    phases = []
    engine = te.Engine(progress=lambda phase, *_: phases.append(phase))
    with engine, pytest.warns(UserWarning, match="not converged .* 4 iterations"):
        result = te.cp_als(te.asarray(spectra(), engine=engine), 3, seed=0, max_iter=4)
    assert not result.converged and phases[-1].startswith("iterate: iteration 4, fit 0.")


def test_factors_that_outgrow_the_budget(on_cluster, tmp_path):
    shape = 400_000, 90_000, 10_000
    points = random_points(0, shape, 3000)
    tensor = te.from_coords(points, np.arange(3000.0), shape, engine=on_cluster)
    options = {"seed": 0, "max_iter": 1, "tol": 0}
    with pytest.raises(te.BudgetError, match="out="):
        te.cp_als(tensor, 4, **options)
    result = te.cp_als(tensor, 4, out=tmp_path / "fit", **options)
    expected = te.cp_als(tensor, 4, engine=te.Engine(scheduler="synchronous"), **options)
    np.testing.assert_allclose(result.predict(points), expected.predict(points), atol=1e-6)
    np.testing.assert_allclose(np.load(tmp_path / "fit/weights.npy"), expected.weights)
    assert {path.name for path in tmp_path.rglob("*")} == {"fit", "weights.npy", *(f"factor_{i}.npy" for i in range(3))}
    with pytest.raises(FileExistsError):
        te.cp_als(tensor, 4, out=tmp_path / "fit")


def test_the_result_is_plain_arrays_with_labels(quick):
    tensor = te.asarray(noisy((4, 3), 1, 0), engine=quick).with_labels({"day": list("abc")}, dims=["user", "day"])
    result = pickle.loads(pickle.dumps(te.cp_als(tensor, 1, seed=0)))
    factor = result.factors[1]
    assert type(factor * 2) is type(factor.T[:, 1:].materialize()) is np.ndarray and factor.is_contiguous
    assert result.to_xarray()["day_factor"].sel(day="b") == factor[1] and result.dims == tensor.dims
    for points in [[4, 0]], [[0, -1]], [[0.5, 1]], [0, 1]:
        with pytest.raises(te.CoordinateError):
            result.predict(points)


@pytest.mark.parametrize("options", [{"missing": "nan"}, {"l2": -1}, {"starts": 0}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        te.cp_als(te.asarray(np.ones((2, 2))), 1, **options)
