import gc
import pickle
from collections import defaultdict

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
import zarr

import tensor_engine as te
from tests.support import assert_same, entries_of, files_under, random_points, run_python

POLICIES = {
    "sum": sum,
    "min": lambda values: np.min(values),
    "max": lambda values: np.max(values),
    "mean": lambda values: sum(values) / len(values),
    "count": len,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}
DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "complex64", "complex128"]


def expected(points, values, duplicates, dtype):
    groups = defaultdict(list)
    for point, value in zip(points.tolist(), values.tolist(), strict=True):
        groups[tuple(point)].append(value)
    return {point: np.array(POLICIES[duplicates](group)).astype(dtype).item() for point, group in groups.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("duplicates", POLICIES)
def test_policies_and_types(tiny, path, no_fsync, duplicates, dtype):
    points = random_points(0, (30, 20), 1500)
    draws = np.random.default_rng(1).integers(0, 2 if dtype == "bool" else 8, (2, 1500))
    values = (draws[0] + 1j * draws[1] if "complex" in dtype else draws[0]).astype(dtype)
    te.from_coords(points, values, (30, 20), duplicates=duplicates, store=path, engine=tiny)
    tensor = te.open(path, engine=tiny)
    natural = {"count": "int64", "mean": dtype if values.dtype.kind in "fc" else "float64"}.get(duplicates, dtype)
    assert tensor.dtype == natural
    assert entries_of(tensor) == pytest.approx(expected(points, values, duplicates, natural), rel=1e-12)


@pytest.mark.parametrize("shape", [(5000,), (2**20, 2**30), (2**22,) * 3, (2**40,) * 4, (2**63 - 1,) * 2, (3,) * 32])
def test_keys_of_every_width(tiny, path, shape):
    points = np.vstack([np.tile(random_points(0, shape, 700), (2, 1)), np.subtract(shape, 1), [0] * len(shape)])
    values = np.arange(len(points))
    te.from_coords(points, values, shape, duplicates="last", store=path, engine=tiny)
    assert entries_of(te.open(path, engine=tiny)) == expected(points, values, "last", "int64")
    te.verify(path, engine=tiny)


@pytest.mark.parametrize(("duplicates", "value"), [("sum", 9), ("first", 4), ("last", 5)])
def test_a_cell_given_again_in_a_later_block(engine, duplicates, value):
    tensor = te.from_blocks([([[1, 2]], [4]), ([[1, 2]], [5])], (3, 3), duplicates=duplicates, engine=engine)
    assert entries_of(tensor) == {(1, 2): value}


def test_a_refused_duplicate_is_named_and_the_build_can_be_retried(tiny, path):
    points = np.arange(5000)[:, None]
    with pytest.raises(te.DuplicateError, match=r"\(4321,\)"):
        te.from_blocks([(points, 1), ([[4321]], 1)], 5000, duplicates="error", store=path, engine=tiny)
    assert files_under(path) == [path / "zarr.json"]
    assert te.from_coords(points, 1, 5000, duplicates="error", store=path, engine=tiny).nnz == 5000


def test_an_integer_total_must_fit(engine):
    values = np.array([200, 100], "uint8")
    with pytest.raises(OverflowError, match=r"\(1, 2\).*dtype="):
        te.from_coords([[1, 2], [1, 2]], values, (3, 3), engine=engine)
    assert entries_of(te.from_coords([[1, 2], [1, 2]], values, (3, 3), dtype="int64", engine=engine)) == {(1, 2): 300}


def test_a_partial_sum_need_not_fit(tiny):
    points, values = np.arange(9000) % 3000, np.repeat(np.array([100, 100, -100], "int8"), 3000)
    assert_same(te.from_coords(points, values, 3000, engine=tiny).todense(), np.full(3000, 100, "int8"))


@pytest.mark.parametrize("shape", [(4, 5), (0, 5), (4, 0)])
def test_empty_tensors(engine, path, shape):
    te.from_coords(np.empty((0, 2), int), np.empty(0, "float32"), shape, fill_value=2, store=path, engine=engine)
    tensor = te.open(path, engine=engine)
    assert entries_of(tensor) == {}
    assert_same(tensor.todense(), np.full(shape, 2, "float32"))
    te.verify(path, engine=engine)
    assert entries_of(tensor.append([[4, 5]], [1], shape=(5, 6))) == {(4, 5): 1}


@pytest.mark.parametrize("fill", [np.float32("nan"), np.float64(-0.0), np.complex64(1 - 2j), np.uint64(2**64 - 1)])
def test_fill_values_are_kept_bit_for_bit(engine, path, fill):
    te.from_coords([[0]], np.array([fill]), 2, fill_value=fill, store=path, engine=engine)
    tensor = te.open(path, engine=engine)
    assert (tensor.nnz, tensor.todense().tobytes()) == (1, fill.tobytes() * 2)


def test_another_process_reads_a_store_and_pickles(engine, path, tmp_path):
    stored = te.from_coords([[1]], [2.0], 3, fill_value=np.nan, store=path, engine=engine)
    held = te.from_coords(np.arange(10**5), 1, 10**5, engine=engine)
    large = held.save(tmp_path / "large")
    (tmp_path / "pickle").write_bytes(pickled := pickle.dumps([stored, held, large]))
    assert len(pickled) < 5000
    code = """
        import pickle, sys, tensor_engine as te
        stored, held, large = pickle.load(open(sys.argv[2], "rb"))
        print(te.open(sys.argv[1]).todense(), stored.todense(), held.todense().sum(), large.todense().sum())
    """
    assert run_python(code, path, tmp_path / "pickle") == "[nan  2. nan] [nan  2. nan] 100000 100000"


def test_scratch_space_goes_with_the_tensor(engine, scratch):
    tensor = te.from_coords(np.arange(400_000), 1, 400_000, engine=engine)
    stream = tensor.blocks()
    del tensor
    assert files_under(scratch)
    assert len(stream.collect()[0]) == 400_000
    del stream
    gc.collect()
    assert not files_under(scratch)


def test_from_a_stream(tiny, path):
    source, points = np.arange(6000.0).reshape(60, 100), random_points(0, (60, 100), 4000)
    tensor = te.from_blocks(te.sorted_values(source, points, engine=tiny), (70, 120), store=path)
    assert entries_of(tensor) == {(i, j): source[i, j] for i, j in points.tolist()}


def mostly(fill, shape=(40, 50)):
    random = np.random.default_rng(0)
    return np.where(random.random(shape) < 0.4, random.integers(1, 9, shape), fill).astype("float32")


def in_zarr(array):
    return zarr.create_array({}, data=array, chunks=(7, 11))


DENSE = [np.asarray, np.asfortranarray, np.ndarray.tolist, in_zarr, lambda array: da.from_array(array, (7, 11))]
SCIPY = [getattr(scipy.sparse, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")]
SCIPY += [lambda array: scipy.sparse.bsr_array(array, blocksize=(2, array.shape[1]))]
PYDATA = [sparse.COO, sparse.GCXS, sparse.DOK, lambda array: da.from_array(array, (17, 21)).map_blocks(sparse.COO)]


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("convert", [*DENSE, *SCIPY, scipy.sparse.csr_matrix, *PYDATA])
def test_asarray(tiny, convert):
    dense = mostly(0)
    tensor = te.asarray(convert(dense), engine=tiny)
    assert tensor.shape == dense.shape
    assert entries_of(tensor) == {(i, j): dense[i, j] for i, j in np.argwhere(dense).tolist()}


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, scipy.sparse.dok_array, sparse.GCXS, sparse.DOK])
def test_asarray_of_a_sparse_vector(tiny, convert):
    dense = mostly(0).reshape(-1)
    assert_same(te.asarray(convert(dense), engine=tiny).todense(), dense)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 2), (1, 2)])
def test_asarray_of_compressed_axes(tiny, axes):
    dense = np.stack([mostly(0), mostly(0)[::-1]])
    assert_same(te.asarray(sparse.GCXS.from_numpy(dense, compressed_axes=axes), engine=tiny).todense(), dense)


@pytest.mark.parametrize("convert", [scipy.sparse.csc_array, scipy.sparse.lil_array, sparse.GCXS])
def test_asarray_on_worker_processes(on_cluster, convert):
    assert_same(te.asarray(convert(mostly(0)), engine=on_cluster).todense(), mostly(0))


@pytest.mark.parametrize("convert", DENSE)
@pytest.mark.parametrize("fill", [np.nan, -1])
def test_asarray_leaves_out_the_fill_value(tiny, convert, fill):
    dense = mostly(fill)
    tensor = te.asarray(convert(dense), fill_value=fill, dtype="float32", engine=tiny)
    assert tensor.nnz == (dense > 0).sum()
    assert_same(tensor.todense(), dense)


@pytest.mark.parametrize("array", [np.zeros((0, 3)), np.zeros((3, 3), bool), scipy.sparse.csr_array((3, 4))])
def test_asarray_of_nothing(engine, array):
    tensor = te.asarray(array, engine=engine)
    assert (tensor.shape, tensor.dtype, entries_of(tensor)) == (array.shape, array.dtype, {})


def test_asarray_keeps_a_sparse_fill_value(engine):
    array = sparse.COO([[1]], [2.0], (3,), fill_value=5)
    assert te.asarray(array, engine=engine).todense().tolist() == [5, 2, 5]
    with pytest.raises(ValueError, match="fill value"):
        te.asarray(array, fill_value=0, engine=engine)
    mislabelled = da.zeros(3).map_blocks(lambda _: array, meta=sparse.COO(np.zeros(0)))
    with pytest.raises(ValueError, match=r"Chunk \(0,\).*fill value 5"):
        te.asarray(mislabelled, engine=engine)


def test_conversions(engine):
    dense = mostly(0)
    tensor = te.asarray(dense, engine=engine)
    assert_same(tensor.to_scipy().toarray(), dense)
    assert_same(tensor.to_sparse().todense(), dense)
    assert te.asarray(tensor) is tensor
    assert_same(te.asarray(tensor, dtype="int8").todense(), dense.astype("int8"))
    with pytest.raises(TypeError, match="todense"):
        np.asarray(tensor)
    with pytest.raises(ValueError, match="to_sparse"):
        te.asarray(dense, fill_value=1, engine=engine).to_scipy()


def test_repr(engine, path):
    tensor = te.from_coords([[1, 2]], [7], (3, 4), store=path, engine=engine)
    assert repr(tensor) == f"<SparseTensor shape=(3, 4), dtype=int64, nnz=1, fill_value=0, version=1, store={path}>"
    assert "<td>(3, 4)</td>" in tensor._repr_html_()


def test_asarray_verifies_a_source_that_has_a_checksum(engine, tmp_path):
    te.write_checkpoint(tmp_path / "model", {"weights": np.eye(4)})
    (shard,) = tmp_path.glob("model.data*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x40")
    with pytest.raises(te.CorruptionError):
        te.asarray(te.read_checkpoint(tmp_path / "model")["weights"], engine=engine)
