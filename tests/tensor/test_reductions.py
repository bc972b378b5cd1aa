import math

import numpy as np
import pytest

import tensor_engine as te
from tests.support import assert_same, entries_of
from tests.tensor import models


def test_unstored_cells_count_only_where_there_are_some(engine):
    t = te.from_coords([[0, 0], [0, 1], [1, 0]], [1.0, 2, 3], (2, 2), fill_value=np.nan, engine=engine)
    assert_same(t.sum(axis=1).todense(), np.array([3, np.nan]))
    assert_same(t.nansum(axis=1).todense(), np.array([3.0, 3]))


def test_variance_is_stable(engine, tiny):
    assert te.asarray(np.array([10000, 10001, 10002], "float32"), engine=engine).var() == np.float32(2 / 3)
    cells = 1e9 + np.random.default_rng(0).random((4000, 2))
    np.testing.assert_allclose(te.asarray(cells, engine=tiny).var(axis=0, ddof=1).todense(), cells.var(0, ddof=1), 1e-6)


def test_float32_is_summed_in_double_precision(tiny):
    t = te.asarray(np.array([2**24] + [1] * 5000, "float32"), engine=tiny)
    assert_same(t.sum(), np.float32(2**24 + 5000))


@pytest.mark.parametrize("dtype", ["int8", "float32", "bool"])
@pytest.mark.parametrize("function", [np.sum, np.prod])
def test_dtype(engine, function, dtype):
    cells = np.array([[100.5, 100, 3], [0, 7.5, 0]])
    models.check(function(te.asarray(cells, engine=engine), axis=1, dtype=dtype), function(cells, axis=1, dtype=dtype))


@pytest.mark.parametrize(
    ("order", "axis"),
    [(order, 1) for order in (None, 0, 1, 2, 3, -1, np.inf, -np.inf)]
    + [(order, (2, 0)) for order in (None, "fro", 1, -1, np.inf, -np.inf)],
)
def test_norms(engine, order, axis):
    cells = np.random.default_rng(0).integers(-2, 3, (3, 4, 5)).astype("float32")
    with models.quietly():
        models.check(np.linalg.norm(te.asarray(cells, engine=engine), order, axis), np.linalg.norm(cells, order, axis))


def test_the_spectral_norm_is_refused(engine):
    with pytest.raises(ValueError, match="no norm of order 2"):
        te.asarray(np.eye(2), engine=engine).norm(2)


def test_positions_across_blocks(tiny):
    cells = np.full((2, 6000), -1)
    cells[0, 4321] = 0
    t = te.asarray(cells, engine=tiny)
    assert t.argmax(axis=1).todense().tolist() == [4321, 0]
    assert (t.argmax(), t.T.argmax(), t.argmin()) == (4321, 8642, 0)


def test_more_cells_than_64_bits_count(engine):
    shape = (2**40, 2**40, 2**40)
    t = te.from_coords([[3, 2, 1], [3, 2**39, 1]], [5.0, -1.0], shape, engine=engine)
    assert (t.sum(), t.max(), t.min(), t.prod(), t.count_nonzero(), t.mean()) == (4, 5, -1, 0, 2, 4 / 2**120)
    assert t.argmax() == (3 * 2**40 + 2) * 2**40 + 1
    assert entries_of(t.sum(axis=1)) == {(3, 1): 4}
    assert entries_of(t.argmin(axis=1)) == {(3, 1): 2**39}
    assert (t + 1).sum() == 2.0**120 and (t - 1).prod() == -8
    assert t.std() == pytest.approx(math.sqrt(26 / 2**120))
    with pytest.raises(OverflowError, match="int64"):
        (t + 1).count_nonzero()


def test_ufunc_methods(engine):
    cells = np.array([[1, 0], [2, 3]])
    t = te.asarray(cells, engine=engine)
    models.check(np.add.reduce(t), np.add.reduce(cells))
    models.check(np.multiply.outer(t, t[0]), np.multiply.outer(cells, cells[0]))
    with pytest.raises(TypeError):
        np.add.accumulate(t)


def test_a_sum_that_comes_to_zero_stays_stored(engine):
    t = te.from_coords([[0, 0], [1, 0], [0, 1], [1, 3]], [2.0, -2, 0, 5], (2, 4), engine=engine)
    for reduced in t.sum(axis=0), t.var(axis=0), t.astype(int).sum(axis=0):
        assert reduced.blocks().collect()[0].ravel().tolist() == [0, 1, 3]


@pytest.mark.parametrize("name", ["nanvar", "nanstd", "nanmean", "nanmax", "max", "prod", "var", "sum"])
def test_a_total_over_several_blocks(tiny, name):
    cells = np.random.default_rng(0).choice([1, 0.5, 2, -1, np.nan if "nan" in name else 1], 3000)
    t = te.from_coords(np.arange(2900), cells[:2900], 3000, fill_value=1, engine=tiny)
    cells[2900:] = 1
    np.testing.assert_allclose(getattr(np, name)(t), getattr(np, name)(cells), 1e-12)
