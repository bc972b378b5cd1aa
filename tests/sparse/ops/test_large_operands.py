"""An operand or an index that is larger than the budget is never copied whole."""

import mmap
import tracemalloc

import numpy as np
import pytest
import xarray as xr
import zarr

import tensor_engine as te
from tensor_engine.dense.memory import MappedSource
from tests.sparse.ops import models

SIZE = 3 * 2**20


def within_the_budget(engine, work):
    work()  # compiles the kernels
    tracemalloc.start()
    try:
        result = work()
        assert tracemalloc.get_traced_memory()[1] <= engine.memory
    finally:
        tracemalloc.stop()
    return result


def twos(kind):
    if kind == "packed":
        return te.open_dense(xr.DataArray(np.ones(SIZE), attrs={"scale_factor": 2.0}), decode=True)
    array = np.empty(8 * SIZE + 1, "u1")[1:].view("f8") if kind == "unaligned" else np.empty(SIZE, ">f8")
    array[:] = 2
    return array


@pytest.mark.parametrize("kind", ["packed", "unaligned", "swapped"])
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda t, dense: (t * dense).sum(), 6),
        (lambda t, dense: t @ dense, 6),
        (lambda t, dense: np.einsum("i,j->", t, dense), 6 * SIZE),
    ],
)
def test_an_array_in_memory(engine, kind, use, expected):
    t, dense = te.from_coords([5, SIZE - 1], [1.0, 2], SIZE, engine=engine), twos(kind)
    assert within_the_budget(engine, lambda: use(t, dense)) == expected


def test_a_mask(engine):
    t, mask = te.from_coords([5, SIZE - 1], [1, 2], SIZE, engine=engine), np.arange(SIZE) != 3
    assert within_the_budget(engine, lambda: t[mask].blocks().collect())[0].tolist() == [[4], [SIZE - 2]]


@pytest.mark.parametrize(
    "key", [lambda m: (0, m), lambda m: (slice(None), m), lambda m: (1, None, m), lambda m: (..., m)]
)
def test_a_mask_that_is_read_in_parts_matches_numpy(tiny, key):
    random = np.random.default_rng(0)
    cells, mask = random.integers(0, 2, (2, 40, 90)), random.random((40, 90)) < 0.7
    mask[10:25] = False
    models.check(te.asarray(cells, engine=tiny)[key(mask)], cells[key(mask)])


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="needs madvise")
def test_two_mapped_operands_give_their_pages_back(engine, tmp_path, monkeypatch):
    released = []
    monkeypatch.setattr(MappedSource, "_release", lambda source, chunk: released.append(chunk.nbytes))
    bound = np.memmap(tmp_path / "bound", "u1", "w+", shape=SIZE)
    te.from_coords([5], [1], SIZE, engine=engine).clip(bound, bound)
    assert sum(released) == 2 * SIZE


def test_chunks_of_two_operands_that_do_not_fit_are_refused(engine):
    bound = zarr.create_array({}, shape=(SIZE,), chunks=(SIZE,), dtype="f8")
    with pytest.raises(te.BudgetError):
        te.from_coords([5], [1], SIZE, engine=engine).clip(bound, bound)
