"""An operand or an index that is larger than the budget is never copied whole."""

import mmap
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
import xarray as xr
import zarr

import tensor_engine as te
from tensor_engine.sources.memory import MappedSource
from tests.tensor import models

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


def in_zarr(array, chunk=7):
    return zarr.create_array({}, data=array, chunks=(chunk,) * array.ndim)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (lambda: (in_zarr(np.arange(SIZE)[::-1], 2**15), 1), SIZE - 6),
        (lambda: (da.arange(SIZE, chunks=2**15), [1]), 5),
        (lambda: (np.arange(SIZE) != 3, [1]), 4),
    ],
)
def test_a_stored_index_and_a_mask_beside_an_index(engine, key, expected):
    t, key = te.from_coords([[5, 1], [6, 0]], [1, 2], (SIZE, 2), engine=engine), key()
    assert within_the_budget(engine, lambda: t[key].blocks().collect())[0].tolist() == [[expected]]


@pytest.mark.parametrize("kind", ["numpy", "zarr", "dask", "tensor"])
@pytest.mark.parametrize(
    "key",
    [
        lambda a, m: (a((m.sum(), 1), 2)[:, 0], m),
        lambda a, m: (a((2, 1), 2), m),
        lambda a, m: (m[:2, :40],),
        lambda a, m: (slice(None), m & False),
        lambda a, m: (a((1,), 2), a((70, 1), 40), a((70, 30), 90)),
        pytest.param(lambda a, m: (a((3, 1), 2), slice(None), a((600,), 90)), marks=pytest.mark.slow),
    ],
)
def test_indexes_of_every_kind_match_numpy(tiny, kind, key):
    random = np.random.default_rng(0)
    cells, mask = random.integers(0, 2, (2, 40, 90)), random.random((40, 90)) < 0.7
    key = key(lambda shape, size: random.integers(-size, size, shape), mask)
    convert = {
        "numpy": np.asarray,
        "zarr": lambda array: in_zarr(array, 33 if array.ndim > 1 else 500),
        "dask": lambda array: da.from_array(array, 33 if array.ndim > 1 else 500),
        "tensor": lambda array: te.asarray(array + 1, engine=tiny) > 1 if array.dtype == bool else te.open_dense(array),
    }[kind]
    given = [convert(item) if isinstance(item, np.ndarray) else item for item in key]
    models.check(te.asarray(cells, engine=tiny)[tuple(given)], cells[key])


def test_indexes_on_worker_processes(on_cluster):
    cells = np.arange(12).reshape(3, 4)
    t, rows = te.asarray(cells, engine=on_cluster), da.from_array(np.array([2, 5, 0, 2]), 2)
    models.check(t[rows[rows < 3], t.sum(axis=0) > 12], cells[[2, 0, 2], 1:].diagonal())


@pytest.mark.parametrize(("length", "others"), [(2**19, 0), (1000, np.zeros((500, 1), int))])
def test_a_chunk_of_an_index_is_computed_once(engine, length, others):
    calls, t = [], te.from_coords([[1, 0]], [1], (2, 2), engine=engine)
    rows = da.zeros(length, chunks=length // 2, dtype=int)
    rows = rows.map_blocks(lambda x: calls.append(1) or x, meta=np.zeros(0, int))
    assert t[rows, others].nnz == 0 and len(calls) == 2


def test_an_index_is_not_unpacked(engine):
    rows = xr.DataArray([2, 1], attrs={"scale_factor": 3})
    assert te.asarray(np.arange(3), engine=engine)[rows].todense().tolist() == [2, 1]


def test_a_stored_index_out_of_bounds(tiny):
    with pytest.raises(IndexError, match="Index 999 is out of bounds for axis 1 with size 999"):
        te.from_coords([[0, 0]], [1], (2, 999), engine=tiny)[:, in_zarr(np.arange(1000), 300)]


@pytest.mark.parametrize("format", ["csr", "csc", "bsr", "dia", "gcxs"])
def test_a_sparse_array_is_not_converted(engine, format):
    matrix = scipy.sparse.eye_array(SIZE // 2, format="csr" if format == "gcxs" else format)
    matrix = sparse.GCXS.from_scipy_sparse(matrix) if format == "gcxs" else matrix
    assert within_the_budget(engine, lambda: te.asarray(matrix, engine=engine).nnz) == SIZE // 2


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="needs madvise")
def test_two_mapped_operands_give_their_pages_back(engine, tmp_path, monkeypatch):
    released = []
    monkeypatch.setattr(MappedSource, "_release", lambda source, chunk: released.append(chunk.nbytes))
    bound = np.memmap(tmp_path / "bound", "u1", "w+", shape=SIZE)
    te.from_coords([5], [1], SIZE, engine=engine).clip(bound, bound)
    assert sum(released) == 4 * SIZE  # Each is read to find the fill value, and again for its checksum.


def test_chunks_of_two_operands_that_do_not_fit_are_refused(engine):
    bound = zarr.create_array({}, shape=(SIZE,), chunks=(SIZE,), dtype="f8")
    with pytest.raises(te.BudgetError):
        te.from_coords([5], [1], SIZE, engine=engine).clip(bound, bound)
