import warnings

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.preprocessing import StandardScaler

import tensor_engine as te
from tensor_engine.algorithms import eigen, singular
from tests.tensor import models

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["gram", "krylov"])
def method(request, monkeypatch):
    if request.param == "krylov":
        monkeypatch.setattr(singular, "_LARGEST_GRAM", 0)


def counts(shape, density=0.2, seed=0):
    return np.random.default_rng(seed).poisson(density, shape).astype(float)


def awkward(random):
    """It may have a low rank, repeated values, or empty and constant columns."""
    shape = random.integers(2, 40, 2)
    cells = random.normal(size=shape) * (random.random(shape) < models.pick(random, [0, 0.05, 0.5, 1]))
    kind = random.integers(5)
    if kind == 0:
        cells = cells[:, random.integers(2, size=shape[1])]
    elif kind == 1:
        cells = np.eye(*shape) * random.integers(1, 3, shape[1])
    elif kind == 2:
        cells[:, 0] = 0.1
    return cells, int(random.integers(1, min(shape) + 1))


def check_svd(cells, u, s, vt, tolerance=1e-6):
    expected = np.linalg.svd(cells, compute_uv=False)
    np.testing.assert_allclose(s, expected[: len(s)], tolerance, 1e-11 * expected[0])
    for vectors in u.T, vt:
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(s)), atol=tolerance)
    np.testing.assert_allclose(u.T @ cells @ vt.T, np.diag(s), atol=tolerance * expected[0])
    assert (vt.max(axis=1) >= -vt.min(axis=1)).all()


@settings(max_examples=settings.default.max_examples // 3)
@given(st.integers(0, 2**32 - 1))
def test_svd_matches_numpy(engine, method, seed):
    cells, k = awkward(np.random.default_rng(seed))
    check_svd(cells, *te.svd(te.asarray(cells, engine=engine) * 1, k, seed=seed, tol=1e-9))


@settings(max_examples=settings.default.max_examples // 3)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_pca_matches_scikit_learn(engine, method, seed, scale):
    cells, k = awkward(np.random.default_rng(seed))
    result = te.pca(tensor := te.asarray(cells, engine=engine), k, scale=scale, seed=seed, tol=1e-9)
    centred = StandardScaler(with_std=scale).fit_transform(cells)
    with models.quietly():
        expected = PCA(k, svd_solver="full").fit(centred)
    np.testing.assert_allclose(result.explained_variance, expected.explained_variance_, atol=1e-9)
    if expected.explained_variance_[0] > 1e-20:
        np.testing.assert_allclose(result.explained_variance_ratio, expected.explained_variance_ratio_, atol=1e-9)
    np.testing.assert_allclose(result.mean, cells.mean(axis=0), atol=1e-12)
    np.testing.assert_allclose(result.components @ result.components.T, np.eye(k), atol=1e-6)
    for scores in result.scores, result.transform(tensor):
        np.testing.assert_allclose(scores, centred @ result.components.T, atol=1e-6)
        np.testing.assert_allclose(scores.var(axis=0, ddof=1), expected.explained_variance_, atol=1e-6)


@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
def test_signs_and_types_are_those_of_scikit_learn(engine, shape):
    cells = counts(shape)
    tensor, pca = te.asarray(cells.astype("float32"), engine=engine), PCA(4, svd_solver="full")
    result, (u, s, vt) = te.pca(tensor, 4), te.svd(tensor, 4)
    assert {array.dtype.name for array in (result.scores, result.components, result.mean, u, s, vt)} == {"float32"}
    np.testing.assert_allclose(result.scores, pca.fit_transform(cells), atol=1e-4)
    np.testing.assert_allclose(result.components, pca.components_, atol=1e-5)
    np.testing.assert_allclose(result.transform(tensor[:7] + 1), pca.transform(cells[:7] + 1), atol=1e-4)
    np.testing.assert_allclose(result.transform(cells[:7]), result.scores[:7], atol=1e-4)
    np.testing.assert_allclose(u * s, TruncatedSVD(4, algorithm="arpack").fit_transform(cells), atol=1e-4)


def test_a_flat_spectrum_with_restarts_and_spills(engine, scratch):
    matrix = scipy.sparse.random_array((3000, 1500), density=0.01, rng=0, format="csr")
    phases = []
    with te.Engine(memory="16MiB", scratch=scratch, progress=lambda phase, *_: phases.append(phase)) as small:
        _, s, _ = te.svd(te.asarray(matrix, engine=small), 12, seed=0)
    expected = scipy.sparse.linalg.svds(matrix, 12, tol=1e-3, rng=0, return_singular_vectors=False)
    np.testing.assert_allclose(s, np.sort(expected)[::-1], 1e-5)
    assert sum("residual" in phase for phase in set(phases)) > 10


def test_a_value_that_repeats_more_often_than_a_block_is_wide(engine, method):
    values = np.concatenate([np.full(30, 2.0), np.linspace(1, 0.1, 470)])
    _, s, _ = te.svd(te.asarray(scipy.sparse.diags_array(values), engine=engine), 32, seed=0)
    np.testing.assert_allclose(s, values[:32], 1e-5)


def test_columns_of_very_different_sizes(engine, method):
    cells = counts((200, 12))
    cells[:, 0] = 1.7e9 + 1e7 * np.random.default_rng(0).random(200)
    cells[:, 1] += 1e9
    tensor, centred = te.asarray(cells, engine=engine), cells - cells.mean(axis=0)
    np.testing.assert_allclose(te.svd(tensor, 6, seed=0)[1], np.linalg.svd(cells, compute_uv=False)[:6], 1e-4)
    expected = np.linalg.svd(centred, compute_uv=False)[:6]
    np.testing.assert_allclose(te.pca(tensor, 6, seed=0).singular_values, expected, 1e-4)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_values_whose_squares_are_out_of_range(engine, method, unit):
    u, s, vt = te.svd(te.asarray(counts((20, 8)) * unit, engine=engine), 3)
    check_svd(counts((20, 8)), u, s / unit, vt)


def test_on_a_cluster_into_zarr_and_repeatably(on_cluster, method, tmp_path):
    cells = counts((400, 30))
    tensor, out = te.asarray(cells, engine=on_cluster), zarr.create_array({}, shape=(400, 3), dtype="float64")
    first, second = te.svd(tensor, 3, seed=1, out=out), te.svd(tensor, 3, seed=1, out=tmp_path / "u.zarr")
    assert first[0] is out and all(np.array_equal(a[:], b[:]) for a, b in zip(first, second, strict=True))
    check_svd(cells, out[:], *first[1:], 1e-4)


def test_a_missed_tolerance_is_reported(engine, monkeypatch):
    monkeypatch.setattr(singular, "_LARGEST_GRAM", 0)
    monkeypatch.setattr(eigen, "_MAX_STEPS", 3)
    with pytest.warns(UserWarning, match="have not converged"):
        te.svd(te.asarray(counts((200, 100)), engine=engine), 5, seed=0)


def test_pca_keeps_labels(engine):
    tensor = te.asarray(counts((9, 3), 2), engine=engine).with_labels(
        {"gene": ["a", "b", "c"]}, dims=["cell", "gene"], annotations={"gene": {"mean": [1, 2, 3]}}
    )
    found = (result := te.pca(tensor, 2)).to_xarray()
    assert result.dims == ("cell", "gene") and list(result.labels["gene"]) == ["a", "b", "c"]
    assert found["components"].sel(gene="b")[1] == result.components[1, 1] and found["gene_mean"][2] == 3
    with pytest.raises(ValueError, match="align"):
        result.transform(tensor[:, ::-1])


@pytest.mark.parametrize("function", [te.svd, te.pca])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, t: f(t, 4), ValueError, "only 3 singular"),
        (lambda f, t: f(t, 0), ValueError, "at least 1"),
        (lambda f, t: f(t, 0.9), TypeError, "integer"),
        (lambda f, t: f(t[None], 1), ValueError, "matrix"),
        (lambda f, t: f(t * 1j, 1), TypeError, "real"),
        (lambda f, t: f(t.map_stored(np.multiply, np.nan), 1), ValueError, "NaN"),
        (lambda f, t: f(t.map_stored(np.multiply, np.inf), 1), ValueError, "infinity"),
        (lambda f, t: f(t.with_fill_value(np.nan), 1), ValueError, "fill value"),
        (lambda f, t: f(t, 2, out=np.empty((5, 3))), ValueError, r"shape \(5, 2\)"),
        (lambda f, t: f(t, 2, out=np.empty((5, 2), int)), TypeError, "cannot hold"),
        (lambda f, t: f(t.tile((10**7, 10**7)), 2), te.BudgetError, "ask for fewer"),
    ],
)
def test_bad_arguments(engine, function, call, error, message):
    with pytest.raises(error, match=message):
        call(function, te.asarray(counts((5, 3), 1), engine=engine))


def test_a_linear_operator_serves_scipy(engine):
    cells, linalg = counts((30, 12), 1).astype(int), scipy.sparse.linalg
    tensor = te.asarray(cells, engine=engine)
    operator, values = te.linear_operator(tensor), np.linalg.svd(cells, compute_uv=False)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(np.sort(linalg.svds(operator, 2, rng=0)[1]), values[1::-1])
        np.testing.assert_allclose(linalg.eigsh(te.linear_operator(tensor.T @ tensor), 1)[0], values[0] ** 2)
        np.testing.assert_allclose(linalg.lsqr(operator, cells.sum(axis=1), atol=0, btol=0)[0], 1, 1e-6)
    np.testing.assert_allclose(te.linear_operator(tensor * 1j).H @ np.eye(30), -1j * cells.T)
