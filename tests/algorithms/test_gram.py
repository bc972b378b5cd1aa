"""The Gram matrix by panels and in single precision, against NumPy in double precision."""

import sys

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import tensor_engine as te
from tensor_engine.algorithms import gram_matrix, singular
from tensor_engine.algorithms.blas import shared_blas
from tensor_engine.algorithms.gram import Gram
from tensor_engine.algorithms.gram_matrix import PROBES, GramOptions, gram_term
from tests.peaks import printed
from tests.plan.plans import counting


@pytest.fixture
def small_panels(monkeypatch):
    monkeypatch.setattr(gram_matrix, "_STRIP", 8)
    monkeypatch.setattr(gram_matrix, "_PANEL_BYTES", 56)
    monkeypatch.setattr(singular, "_SINGLE_WORK", 0)


def uneven_rows(seed, shape):
    """Return counts whose rows range from empty to full."""
    random = np.random.default_rng(seed)
    return (random.integers(1, 9, shape) * (random.random(shape) < random.random((shape[0], 1)) ** 2)).astype("f4")


@given(st.integers(0, 99), st.sampled_from([7, 8, 20, 24]), st.booleans())
def test_long_and_short_rows_add_up_across_batches(small_panels, seed, size, is_single):
    cells = uneven_rows(seed, (53, size))
    probes = np.random.default_rng(seed).normal(size=(PROBES, size)) if is_single else None
    matrices = map(scipy.sparse.csr_array, np.split(cells, [3, 5, 30]))
    batches = [(each.indptr.astype(np.int64), each.indices.astype(np.uint32), each.data) for each in matrices]
    term, expected = gram_term(GramOptions(size, 1, probes), iter(batches)), cells.T.astype(float) @ cells
    np.testing.assert_allclose(np.triu(term[:size]), np.triu(expected), 0, 1e-6 * expected.max() * is_single)
    np.testing.assert_allclose(term[size:], probes @ expected if is_single else np.empty((0, size)), 1e-9)


def with_large_means(cells):
    return cells + np.float32(30)


def of_low_rank(cells):
    return cells[:, np.arange(cells.shape[1]) % 2] + np.float32(0.001) * cells


@pytest.mark.parametrize("shape", [(400, 30), (30, 400)])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("change", [np.sqrt, with_large_means, of_low_rank])
def test_pca_that_tries_single_precision_is_accurate(engine, small_panels, monkeypatch, shape, scale, change):
    cells, exact_passes = change(uneven_rows(0, shape)), counting(monkeypatch, Gram, "matrix")
    values = te.pca(te.asarray(cells, engine=engine), 4, scale=scale, seed=0).singular_values
    centred = cells - cells.mean(axis=0, dtype=float)
    centred /= np.where(scale & centred.any(axis=0), centred.std(axis=0), 1)
    np.testing.assert_allclose(values, np.linalg.svd(centred, compute_uv=False)[:4], 2e-5)
    if change is np.sqrt and not scale:  # Scaling turns a wide matrix into float64.
        assert not exact_passes


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_values_whose_squares_are_beyond_single_precision(engine, small_panels, unit):
    cells = uneven_rows(0, (400, 30)) * np.float32(unit)
    values = te.svd(te.asarray(cells, engine=engine), 4, seed=0)[1]
    np.testing.assert_allclose(values, np.linalg.svd(cells.astype(float), compute_uv=False)[:4], 1e-6)


def test_single_precision_is_given_up_if_its_error_is_too_large(engine, small_panels, monkeypatch):
    rounded, exact = counting(monkeypatch, Gram, "rounded_matrix"), counting(monkeypatch, Gram, "matrix")
    t = te.asarray(of_low_rank(uneven_rows(0, (400, 30))), engine=engine)
    te.svd(t, 4)
    assert len(rounded) == len(exact) == 1
    te.svd(t, 1, tol=1e-6)
    te.svd(t.astype(float), 1)
    assert len(rounded) == 1


def test_single_precision_on_worker_processes(on_cluster, monkeypatch):
    monkeypatch.setattr(singular, "_SINGLE_WORK", 0)
    cells, exact_passes = uneven_rows(0, (600, 260)), counting(monkeypatch, Gram, "matrix")
    values = te.svd(te.asarray(cells, engine=on_cluster), 3, seed=0)[1]
    np.testing.assert_allclose(values, np.linalg.svd(cells.astype(float), compute_uv=False)[:3], 1e-6)
    assert not exact_passes


def test_blas_gets_its_threads_back():
    def threads():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = threads()
        with shared_blas.for_task(1):
            assert threads() == before
        with pytest.raises(KeyError), shared_blas.for_task(2):
            with shared_blas.for_task(2):
                assert threads() <= {1}
            assert threads() <= {1}
            raise KeyError
        assert threads() == before


CODE = """
    import sys, numpy as np, tensor_engine as te
    from tensor_engine.algorithms import singular

    singular._SINGLE_WORK, cells = 0, np.random.default_rng(0).poisson(0.5, (5000, 700)).astype("f4")
    te.asarray(cells).save(sys.argv[1] + "/t")
    t = te.open(sys.argv[1] + "/t", engine=te.Engine(memory="64MiB", scratch=sys.argv[1]))
    singular._reserve_krylov = None  # Only the Gram matrix is to be measured.
    for _ in range(2):
        peak = watch()
        te.pca(t, 3, seed=0)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dense_panels_stay_within_the_budget(scratch):
    assert max(printed(CODE, scratch)) <= 1.1 * 64
