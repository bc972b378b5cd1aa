"""Corners in which a tensor must give what NumPy and scipy give."""

import itertools
import operator
import pickle
import warnings
from functools import partial

import anndata
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import SGDClassifier

import tensor_engine as te

INF, NAN = np.inf, np.nan
REALS = [0.0, -2.0, 1.0, INF, -INF, NAN]
COMPLEX = [0j, 1 + 2j, complex(INF, 0), complex(1, -INF), complex(NAN, 0), complex(INF, NAN)]
R = np.array([[0.0, 0, 5], [3, 4, 0]])

NAMES = "sum prod mean var std min max argmin argmax"
REDUCTIONS = {name: getattr(np, name) for each in NAMES.split() for name in (each, f"nan{each}")}
REDUCTIONS |= {name: getattr(np, name) for name in ("any", "all", "count_nonzero")}
REDUCTIONS |= {f"{name}, ddof=2": partial(getattr(np, name), ddof=2) for name in ("var", "nanvar")}
REDUCTIONS |= {f"norm {order}": partial(np.linalg.norm, ord=order) for order in (None, 0, 1, 2, 3, -1, INF, -INF)}


def assert_same(actual, expected):
    """The parts of complex numbers are compared apart, so that a NaN in one does not hide the other."""
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.real, expected.real, 1e-6, 1e-12)
    np.testing.assert_allclose(actual.imag, expected.imag, 1e-6, 1e-12)


def every_row(values, fill):
    """All rows of three cells, each one of `values` or unstored, and which cells are stored."""
    picks = np.array(list(itertools.product(range(len(values) + 1), repeat=3)))
    return np.array([*values, fill])[picks], picks < len(values)


@pytest.mark.parametrize("values", [REALS, COMPLEX], ids=["real", "complex"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_cells_that_are_not_finite(name, values):
    reduce = REDUCTIONS[name]
    for fill in values:
        cells, stored = every_row(values, fill)
        if name.startswith("nanarg"):
            cells, stored = (each[~np.isnan(cells).all(axis=1)] for each in (cells, stored))
        tensor = te.from_coords(np.argwhere(stored), cells[stored], cells.shape, fill_value=fill)
        with warnings.catch_warnings(action="ignore"):
            expected = reduce(cells, axis=1)
        for result in reduce(tensor, axis=1), reduce(tensor.T.persist(), axis=0):
            actual = result.todense()
            if values is COMPLEX and name.removeprefix("nan") in ("prod", "min", "max"):
                # The order of the operands decides which part of such a result is NaN.
                is_settled = np.isfinite if "prod" in name else lambda each: ~np.isnan(each)
                actual, expected = (np.where(is_settled(each), each, NAN) for each in (actual, expected))
            assert_same(actual, expected)


def test_reductions_to_a_scalar_over_infinities():
    assert np.isnan(te.from_coords([[2]], [1.0], (3,), fill_value=INF).std())
    cells = np.array([complex(INF, 1), 0, NAN])
    with np.errstate(invalid="ignore"):
        assert_same(te.asarray(cells).nanmean(), np.nanmean(cells))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float32", "complex64"])
@pytest.mark.parametrize("exponent", [2, 2.0, 0.5, -1.0, 0, 1, 3, True, np.int64(2), np.float32(0.5)], ids=repr)
def test_powers_are_those_of_an_array(dtype, exponent):
    cells = np.array([0, 1, 3, *([INF, -INF] if np.dtype(dtype).kind in "fc" else [])]).astype(dtype)
    for power in operator.pow, np.power:
        with np.errstate(all="ignore"):
            expected = power(cells, exponent)
        assert_same(power(te.asarray(cells), exponent).todense(), expected)


def spilled(engine):
    """More entries than the least budget holds."""
    return te.from_coords(np.arange(2_000_000)[::-1], 1.0, 2_000_000, engine=engine)


DASK_ARRAYS = {
    "sorted_coords": lambda engine: te.sorted_coords([[1, 0], [0, 1]], (2, 2), engine=engine).to_dask(),
    "gather": lambda engine: te.gather(R, [[1, 0], [0, 2]], engine=engine).to_dask(),
    "blocks": lambda engine: te.asarray(R, engine=engine).blocks().to_dask()[1],
    "tensor": lambda engine: spilled(engine).to_dask(),
    "lazy tensor": lambda engine: (spilled(engine) * 2).to_dask(),
}


@pytest.mark.parametrize("kind", DASK_ARRAYS)
def test_a_dask_array_says_that_its_engine_is_closed(engine, kind):
    array = DASK_ARRAYS[kind](engine)
    copy = pickle.loads(pickle.dumps(array))  # as a worker has it
    engine.close()
    for each in array, copy:
        with pytest.raises(te.TensorEngineError, match="engine is closed") as caught:
            each.compute(scheduler="synchronous")
        assert not isinstance(caught.value, te.CorruptionError)


def test_damage_under_a_dask_array_is_still_damage(engine, scratch):
    array = DASK_ARRAYS["gather"](engine)
    for file in scratch.glob("*/*/**/*"):
        if file.is_file():
            file.write_bytes(b"x" * file.stat().st_size)
    with pytest.raises(te.CorruptionError):
        array.compute(scheduler="synchronous")


def test_a_stored_tensor_s_dask_array_outlives_the_engine(engine, tmp_path):
    array = te.asarray(R, engine=engine).save(tmp_path / "t").append([[0, 0]], [1.0]).to_dask()
    engine.close()
    assert array.compute(scheduler="synchronous").todense().tolist() == [[1, 0, 5], [3, 4, 0]]


def test_scipy_indices_have_32_bits_where_they_fit():
    matrix = te.asarray(R).to_scipy().tocsr()
    assert (matrix.indices.dtype, matrix.indptr.dtype) == ("int32", "int32")
    assert SGDClassifier(random_state=0).fit(matrix, [0, 1]).predict(matrix).tolist() == [0, 1]
    for size, dtype in (2**31 - 1, "int32"), (2**31 + 1, "int64"):
        wide = te.from_coords([[1, size - 1]], [1.0], (2, size)).to_scipy().tocsr()
        assert (wide.indices.dtype, wide.indices.tolist()) == (dtype, [size - 1])


@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_a_backed_matrix_is_an_operand(tmp_path, layout):
    anndata.AnnData(layout(R)).write_h5ad(tmp_path / "r.h5ad")
    backed, tensor = anndata.read_h5ad(tmp_path / "r.h5ad", backed="r").X, te.asarray(R)
    for result, expected in [
        (tensor * backed, R * R),
        (backed + tensor, R + R),
        (tensor.T @ backed, R.T @ R),
        (backed @ tensor.T, R @ R.T),
        (te.einsum("ij,ij->i", tensor, backed), (R * R).sum(axis=1)),
        (te.concatenate([tensor, backed]), np.concatenate([R, R])),
    ]:
        assert result.todense().tolist() == expected.tolist()
