import operator

import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.support import assert_same, entries_of
from tests.tensor import models

CELLS = np.array([[1.0, 0, 3], [0, 0, 0], [4, 2, 0]])
UFUNCS = sorted({u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature} - {np.isnat}, key=str)


@pytest.fixture
def t(engine):
    return te.asarray(CELLS, engine=engine)


def test_every_ufunc(engine):
    for ufunc in UFUNCS:
        cells = CELLS if "d" * ufunc.nin + "->" in " ".join(ufunc.types) else CELLS.astype(np.int32)
        arguments = [cells, cells.T][: ufunc.nin]
        with models.quietly():
            expected = ufunc(*arguments)
        actual = ufunc(*(te.asarray(each, engine=engine) for each in arguments))
        for pair in zip(actual, expected, strict=True) if ufunc.nout > 1 else [(actual, expected)]:
            models.check(*pair, ufunc.__name__)


@pytest.mark.parametrize("function", [np.exp, np.cos, lambda x: x == 0, lambda x: 1 / x, lambda x: np.clip(x, 1, 3)])
def test_unstored_cells_change_through_the_fill_value(t, function):
    with models.quietly():
        models.check(function(t), function(CELLS))
    assert function(t).nnz == 4


def test_a_product_keeps_only_what_both_store(t):
    assert entries_of(t * t.T) == {(0, 0): 1, (0, 2): 12, (2, 0): 12}


def test_in_place_operators_bind_a_new_tensor(t):
    other = t
    other += 1
    assert (t.fill_value, other.fill_value) == (0, 1)
    with pytest.raises(TypeError, match="out="):
        np.add(t, 1, out=t)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, lambda x: zarr.create_array({}, data=x, chunks=(2, 2))])
@pytest.mark.parametrize(("function", "odd"), [(operator.add, 5), (operator.truediv, 0), (operator.mul, np.nan)])
def test_a_dense_operand_may_leave_the_unstored_cells_alike_or_not(t, wrap, function, odd):
    dense = np.full((3, 3), 2.0)
    models.check(function(t, wrap(dense)), function(CELLS, dense))
    dense[2, 2] = odd
    with models.quietly():
        models.check(function(t, wrap(dense)), function(CELLS, dense))


def test_several_dense_operands(t):
    low, high = -np.arange(3.0), zarr.create_array({}, data=np.arange(1.0, 4)[:, None])
    models.check(t.clip(low, high), CELLS.clip(low, high[:]))
    models.check(t.clip(-low, high), CELLS.clip(-low, high[:]))


def test_a_small_dense_operand_is_read_when_it_is_given(t):
    weights = np.ones(3)
    product = t * weights
    weights[:] = 7
    assert_same(product.todense(), CELLS)


@given(st.integers(0, 2**32 - 1), st.sampled_from(["sparse", "numpy", "zarr"]))
@settings(max_examples=settings().max_examples // 2)
def test_map_stored_sees_the_entries_and_their_operands(tiny, seed, kind):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(8, 20, 3).tolist())
    tensor, cells = models.random_tensor(random, tiny, shape, "float64")
    other, values = models.random_tensor(
        random, tiny, [size if random.random() < 0.7 else 1 for size in shape], "int64"
    )
    other = {"sparse": other, "numpy": values, "zarr": zarr.create_array({}, data=values, chunks=(5, 5, 5))}[kind]
    stored = tuple(tensor.blocks().collect()[0].T)
    cells[stored] = (cells + values + 7)[stored]
    result = tensor.map_stored(lambda x, y, z: np.add(x + z, y, out=x), other, 7)
    models.check(result, cells)
    assert result.nnz == tensor.nnz
    models.check(result[2:5, ::3], cells[2:5, ::3])


def test_map_stored_in_a_chain_still_sees_only_its_own_entries(t):
    def reciprocal(values):
        assert values.all()
        return 1 / values

    expected = np.divide(1, CELLS, where=CELLS != 0, out=np.zeros((3, 3))) + CELLS.T
    models.check(t.map_stored(reciprocal) + t.T, expected)


def test_rows_divided_by_their_totals(t):
    shares = t.map_stored(np.divide, t.sum(axis=1, keepdims=True))
    assert shares.fill_value == 0
    np.testing.assert_allclose(shares.mean(axis=0).todense(), [(1 / 4 + 2 / 3) / 3, 1 / 9, 1 / 4])


def test_a_function_that_drops_values_is_refused(t):
    with pytest.raises(ValueError, match="one value for each"):
        t.map_stored(lambda values: values[:1]).todense()


def test_prune_and_fill_value(engine):
    t = te.from_coords([0, 1, 2], [0, np.nan, 5], 4, engine=engine)
    assert (t.nnz, t.prune().nnz) == (3, 2)
    assert entries_of(t.with_fill_value(np.nan).prune()) == {(0,): 0, (2,): 5}
    assert_same(t.with_fill_value(-1).todense(), np.array([0, np.nan, 5, -1]))


def test_a_broadcast_operand_is_never_spread_for_a_product(engine):
    size = 10**12
    t = te.from_coords([[5, 7], [9, size - 1]], [2, 3], (size, size), engine=engine)
    scale = te.from_coords([7, 8], [10, 20], size, engine=engine)
    assert entries_of(t * scale) == entries_of(scale.broadcast_to(t.shape) * t) == {(5, 7): 20}
    assert entries_of(t * scale[:, None]) == {}
    assert entries_of(scale[:, None] * scale) == {(7, 7): 100, (7, 8): 200, (8, 7): 200, (8, 8): 400}


def test_a_product_with_a_huge_array_on_disk(engine, tmp_path):
    dense = zarr.create_array(tmp_path / "d", shape=(2**22, 2**22), chunks=(8, 8), dtype="float32")
    dense[100, 200] = 4
    t = te.from_coords([[100, 200], [2**21, 1]], [2.0, 3.0], dense.shape, engine=engine)
    assert entries_of(t * dense) == {(100, 200): 8, (2**21, 1): 0}


def test_long_chains_and_many_operands(t):
    doubled, total = t, t
    for _ in range(40):
        doubled = doubled + doubled
    for _ in range(1200):
        doubled = -doubled
    for step in range(30):
        total = total + te.asarray(np.roll(CELLS, step))
    assert_same(doubled.todense(), CELLS * 2**40)
    assert_same(total.todense(), CELLS + sum(np.roll(CELLS, step) for step in range(30)))


def test_other_sparse_arrays_are_operands(t):
    models.check(t + scipy.sparse.csr_array(CELLS.T), CELLS + CELLS.T)
    models.check(t * t.to_sparse(), CELLS**2)


def test_normalising_real_counts_agrees_with_scipy(samples, engine):
    counts = scipy.sparse.csr_array(scipy.io.mmread(samples / "mtx/10x_v3/matrix.mtx.gz"))
    t = te.asarray(counts, engine=engine)
    logged = np.log1p(t.map_stored(np.divide, t.sum(axis=0)) * 1e4)
    expected = (counts * (1e4 / counts.sum(axis=0))).log1p()
    mean = expected.mean(axis=1)
    np.testing.assert_allclose(logged.mean(axis=1).todense(), mean)
    np.testing.assert_allclose(logged.var(axis=1).todense(), expected.power(2).mean(axis=1) - mean**2)
