import numpy as np
import pytest
import pyttb
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.tensor import models


def khatri_rao_product(cells, factors, mode):
    others = [item for axis, factor in enumerate(factors) if axis != mode for item in (factor, [axis, 9])]
    return np.einsum(cells, range(cells.ndim), *others, [mode, 9])


@given(st.integers(0, 2**32 - 1), st.integers(2, 4))
def test_mttkrp_matches_numpy(tiny, seed, ndim):
    random = np.random.default_rng(seed)
    shape, mode = models.random_shape(random, 8, ndim), int(random.integers(ndim))
    tensor, cells = models.random_tensor(random, tiny, shape[::-1], fill=0, special=False)
    dtype = models.pick(random, ["float32", "float64", "int64"])
    factors = [models.random_values(random, (size, 3), dtype, special=False) for size in shape]
    models.check(te.mttkrp(tensor.T, factors, mode), khatri_rao_product(cells.T, factors, mode))


def low_rank(engine):
    random = np.random.default_rng(0)
    factors = [random.normal(size=(size, 2)) * (random.random((size, 2)) < 0.6) for size in (20, 15, 10)]
    cells = np.einsum("ir,jr,kr->ijk", *factors)
    return te.asarray(cells, engine=engine), cells


def model_of(result):
    return np.einsum("r,ir,jr,kr->ijk", result.weights, *map(np.asarray, result.factors))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cp_recovers_a_tensor_of_low_rank(engine, dtype):
    tensor, cells = low_rank(engine)
    result = te.cp_als(tensor * 1, 2, seed=1, tol=1e-7, max_iter=100, dtype=dtype)
    assert result.fit > 0.999 and result.weights[0] >= result.weights[1]
    assert all(isinstance(factor, te.DenseTensor) and factor.dtype == dtype for factor in result.factors)
    np.testing.assert_allclose(model_of(result), cells, atol=1e-3)


def test_cp_reports_its_true_fit_and_is_reproducible(on_cluster):
    tensor, cells = low_rank(on_cluster)
    first, second = (te.cp_als(tensor, 1, seed=3, max_iter=2, tol=0) for _ in range(2))
    assert first.fit == second.fit and not first.converged
    assert first.fit == pytest.approx(1 - np.linalg.norm(cells - model_of(first)) / np.linalg.norm(cells))


def test_cp_of_nothing(engine):
    result = te.cp_als(te.asarray(np.zeros((3, 4)), engine=engine), 2)
    assert result.converged and not result.weights.any()


def test_cp_of_real_data_agrees_with_pyttb(samples):
    rows = np.loadtxt(samples / "tns/splatt/med.tns")
    coords, values = rows[:, :-1].astype(np.int64) - 1, rows[:, -1]
    shape = tuple(coords.max(axis=0) + 1)
    start = [np.random.default_rng(size).random((size, 4)) for size in shape]
    ours = te.cp_als(te.from_coords(coords, values, shape), 4, init=start, max_iter=5, tol=0)
    theirs, _, facts = pyttb.cp_als(
        pyttb.sptensor.from_aggregator(coords, values[:, None], shape), 4, 0, 5, init=pyttb.ktensor(start), printitn=0
    )
    assert ours.fit == pytest.approx(facts["fit"], abs=1e-9)
    np.testing.assert_allclose(ours.weights, theirs.weights, rtol=1e-6)
    for own, other in zip(ours.factors, theirs.factor_matrices, strict=True):
        np.testing.assert_allclose(np.abs(own), np.abs(other), atol=1e-6)


def test_factors_that_do_not_fit_are_refused_before_any_work(engine):
    tensor = te.from_coords([[0, 0]], [1.0], (10**12, 5), engine=engine)
    with pytest.raises(te.BudgetError, match="factors of rank 8"):
        te.cp_als(tensor, 8)
    with pytest.raises(te.BudgetError, match="factors of rank 8"):
        te.mttkrp(tensor, [None, np.ones((5, 8))], 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: te.cp_als(t + 1, 2), "fill value"),
        (lambda t: te.mttkrp(t + 1, [None, np.ones((3, 2))], 0), "fill value"),
        (lambda t: te.mttkrp(t, [None, np.ones((4, 2))], 0), r"factors\[1\] has shape"),
        (lambda t: te.mttkrp(t, [None], 0), "one for each"),
        (lambda t: te.cp_als(t, 0), "at least 1"),
        (lambda t: te.cp_als(t, 3, init=[np.ones((2, 2)), np.ones((3, 2))]), "Give 3"),
        (lambda t: te.cp_als(t.map_stored(lambda v: v * np.nan), 1), "NaN"),
    ],
)
def test_bad_arguments(engine, call, message):
    with pytest.raises(ValueError, match=message):
        call(te.asarray(np.ones((2, 3)), engine=engine))
