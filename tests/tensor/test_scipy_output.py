"""Conversions to scipy's arrays, against scipy's own."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.execute import array_sink, flow
from tests.support import assert_same

STEPS = {
    "as it is": lambda m: m,
    "scaled": lambda m: m * 3,
    "transposed": lambda m: m.T,
    "rows": lambda m: m[1:-1],
    "columns": lambda m: m[:, ::2],
    "reversed": lambda m: m[::-1],
    "filtered": lambda m: m * (m > 2),
}


def assert_converts(t, cells, engine=None):
    for found, kind in (
        (t.tocsr(engine=engine), "csr"),
        (t.tocsc(engine=engine), "csc"),
        (t.to_scipy(engine=engine), "coo"),
    ):
        assert type(found) is getattr(scipy.sparse, f"{kind}_array") and found.nnz == t.nnz
        assert_same(found.toarray(), cells)
        if kind != "coo":
            found.check_format()
            assert found.indices.dtype == found.indptr.dtype == np.int32
            assert type(found)((found.data, found.indices, found.indptr), found.shape).has_canonical_format


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(0, 90), st.integers(0, 90)),
    dtype=st.sampled_from(["f4", "i8", "u1", "c16"]),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=2),
)
def test_chains_convert_as_in_numpy(tiny, monkeypatch, shape, dtype, steps):
    monkeypatch.setattr(array_sink, "_FIRST_LENGTH", 10)
    cells = np.random.default_rng(0).poisson(0.7, shape).astype(dtype)
    t = te.asarray(cells, engine=tiny)
    for step in steps:
        t, cells = STEPS[step](t), STEPS[step](cells)
    assert_converts(t, cells)


@pytest.mark.parametrize("shape", [(300, 70), (2, 9000)])
def test_tasks_that_fill_the_result_agree_with_the_driver(tiny, tmp_path, monkeypatch, shape):
    """The partitions are short, so that they end within rows."""
    monkeypatch.setattr(flow, "partition_size", lambda *_: 700)
    cells, calls, put = np.random.default_rng(0).poisson(1, shape), [], array_sink._put_partition
    monkeypatch.setattr(array_sink, "_put_partition", lambda *arguments: calls.append(put(*arguments)))
    t = te.asarray(cells, store=tmp_path / "t", engine=tiny)
    for each, expected, is_in_place in (t, cells, True), (-t, -cells, True), (t[:, 1:], cells[:, 1:], False):
        calls.clear()
        assert_converts(each, expected)
        assert (len(calls) > 20) == is_in_place
    cells[-1, -1] += 5
    assert_converts(t.append([[shape[0] - 1, shape[1] - 1]], [5]), cells)


def test_other_shapes(engine):
    wide = te.from_coords([[0, 2**62 - 1], [6, 5], [6, 2**40]], [1.0, 2, 3], (8, 2**62), engine=engine)
    rows = wide.tocsr()
    assert (rows.indices.tolist(), rows.indptr.tolist()) == ([2**62 - 1, 5, 2**40], [0, 1, 1, 1, 1, 1, 1, 3, 3])
    assert wide.T.tocsc().indices.tolist() == [2**62 - 1, 5, 2**40]
    with pytest.raises(te.BudgetError, match="pointer for each.*to_scipy"):
        wide.T.persist().tocsr()
    assert wide.T.to_scipy().row.tolist() == [5, 2**40, 2**62 - 1]
    assert_same(te.asarray([0, 4, 5], engine=engine).tocsr().toarray(), np.array([0, 4, 5]))
    assert_same(te.asarray(cube := np.arange(8).reshape(2, 2, 2), engine=engine).to_scipy().toarray(), cube)
    with pytest.raises(ValueError, match="no fill value but zero"):
        (wide + 1).tocsr()


def test_on_a_cluster(on_cluster, tmp_path):
    cells = np.random.default_rng(0).poisson(0.5, (200, 90))
    assert_converts(te.asarray(cells, store=tmp_path / "t"), cells, on_cluster)
