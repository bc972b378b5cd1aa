"""Every kind of dense storage."""

import shutil

import dask.array as da
import h5py
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec

import tensor_engine as te
from tensor_engine.sources.adapters import as_source
from tests.sources.stores import in_zarr, numbered
from tests.support import assert_same, distinct, random_points

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA, CHUNKS = numbered((13, 22, 9), "f4"), (4, 8, 5)
POINTS = random_points(0, DATA.shape, 900)


def saved(data, folder):
    np.save(folder / "a.npy", data)
    return folder / "a.npy"


def in_hdf5(data, folder, attributes=(), **options):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("group/a", data=data, **options).attrs.update(attributes)
    return folder / "a.h5/group/a"


def in_xarray(folder, **options):
    xr.Dataset({"a": (("t", "y", "x"), DATA)}).to_zarr(folder / "x.zarr", encoding={"a": {"chunks": CHUNKS}})
    return xr.open_dataset(folder / "x.zarr", engine="zarr", **options)["a"]


def zarr_kind(**options):
    return lambda folder: in_zarr(DATA, CHUNKS, folder / "a.zarr", **options)


def in_zip(folder):
    with zarr.storage.ZipStore(folder / "a.zip", mode="w") as store:
        in_zarr(DATA, CHUNKS, store)
    return folder / "a.zip"


def behind_a_url(folder):
    import fsspec

    fsspec.filesystem("memory").pipe(f"/{folder.name}/a.npy", saved(np.asfortranarray(DATA), folder).read_bytes())
    return f"memory://{folder.name}/a.npy"


KINDS = {
    "numpy": lambda _: DATA,
    "numpy, strided": lambda _: np.asfortranarray(DATA[::-1].repeat(2, 1), ">f4")[::-1, ::2],
    "lists": lambda _: te.open_dense(list(DATA)),
    "npy": lambda folder: saved(DATA, folder),
    "npy, fortran, big-endian": lambda folder: saved(np.asfortranarray(DATA, ">f4"), folder),
    "npy at a URL": behind_a_url,
    "memmap view": lambda folder: np.load(saved(DATA.T[::-1], folder), mmap_mode="r+")[::-1].T,
    "zarr": zarr_kind(),
    "zarr path": lambda folder: str(zarr_kind()(folder).store.root),
    "zarr store": lambda _: in_zarr(DATA, CHUNKS).store,
    "zarr zip": in_zip,
    "zarr codecs": zarr_kind(
        filters=[TransposeCodec(order=(2, 0, 1))],
        serializer=BytesCodec(endian="big"),
        compressors=[GzipCodec(), Crc32cCodec()],
    ),
    "zarr raw": zarr_kind(compressors=None, chunk_key_encoding={"name": "v2", "separator": "/"}),
    "zarr sharded": zarr_kind(shards=(8, 16, 10), compressors=BloscCodec()),
    "zarr index first": lambda folder: in_zarr(
        DATA,
        (8, 16, 10),
        folder,
        serializer=ShardingCodec(chunk_shape=CHUNKS, index_location="start"),
        compressors=None,
    ),
    "zarr compressed shards": lambda folder: in_zarr(
        DATA, (8, 16, 10), folder, serializer=ShardingCodec(chunk_shape=CHUNKS), config={"write_empty_chunks": True}
    ),
    "zarr 2": zarr_kind(zarr_format=2),
    "zarr 2, fortran": zarr_kind(zarr_format=2, order="F", filters=[numcodecs.Delta("<f4")]),
    "zarr 2, big-endian": lambda folder: in_zarr(DATA.astype(">f4"), CHUNKS, folder, zarr_format=2),
    "dask": lambda _: da.from_array(DATA - 1, ((1, 0, 12), 8, (2, 7))) + 1,
    "dask over zarr": lambda folder: da.from_zarr(zarr_kind()(folder)),
    "hdf5": lambda folder: in_hdf5(DATA.astype(">f4"), folder),
    "hdf5 chunked": lambda folder: h5py.File(in_hdf5(DATA, folder, chunks=CHUNKS, compression=1).parents[1])["group/a"],
    "xarray": lambda _: xr.DataArray(DATA),
    "xarray lazy": in_xarray,
    "xarray dask": lambda folder: in_xarray(folder, chunks={}),
}


def check(source, engine):
    coords, values = te.sorted_values(source, POINTS, engine=engine).collect()
    assert_same(coords, distinct(POINTS))
    assert_same(values, DATA[tuple(coords.T)])
    rows = te.gather(source, POINTS[:50, [2, 0]], axes=(-1, 0), engine=engine).collect()
    assert_same(rows, DATA[POINTS[:50, 0], :, POINTS[:50, 2]])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(engine, tmp_path, kind):
    source = KINDS[kind](tmp_path)
    check(source, engine)
    assert_same(te.open_dense(source)[1:, ::-3].T.materialize(), DATA[1:, ::-3].T)


@pytest.mark.parametrize("kind", ["numpy", "memmap view", "zarr store", "zarr sharded", "dask", "hdf5", "xarray lazy"])
def test_kinds_reach_worker_processes(on_cluster, tmp_path, kind):
    check(KINDS[kind](tmp_path), on_cluster)


def test_a_large_array_reaches_workers_through_scratch(on_cluster):
    data, points = numbered((700, 600)), random_points(0, (600, 700), 1000)
    for source in (data.T, te.open_dense(data).T.reshape(-1).reshape(600, 700)):
        assert_same(te.gather(source, points, engine=on_cluster).collect(), data.T[tuple(points.T)])


@pytest.mark.parametrize("options", [{}, {"shards": (4, 4)}, {"zarr_format": 2}])
def test_a_chunk_that_was_never_written_is_fill(engine, tmp_path, options):
    array = zarr.create_array(tmp_path, shape=(900, 900), chunks=(2, 2), dtype="i2", fill_value=-5, **options)
    array[10, 11] = 3
    assert te.gather(array, [[10, 11], [10, 10], [8, 8], [0, 0]], engine=engine).collect().tolist() == [3, -5, -5, -5]
    shard = [(4, 4), (4, 5), (5, 4)] if "shards" in options else []
    assert sorted(as_source(array).stored_indices()) == [(0, 0), *shard, (5, 5)]


@pytest.mark.parametrize("kind", ["zarr", "zarr codecs", "zarr raw", "zarr sharded", "zarr index first", "zarr 2"])
def test_a_cut_chunk_is_an_error(engine, tmp_path, kind):
    source = KINDS[kind](tmp_path)
    path = max((file for file in tmp_path.rglob("*[0-9]") if file.is_file()), key=lambda file: file.stat().st_size)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(te.CorruptionError, match=str(path)):
        te.gather(source, POINTS, engine=engine).collect()


@pytest.mark.parametrize("kind", ["zarr", "zarr 2", "zarr compressed shards"])
def test_an_array_that_is_gone_is_not_fill(engine, tmp_path, kind):
    stream = te.gather(KINDS[kind](tmp_path), POINTS, engine=engine)
    shutil.rmtree(tmp_path)
    with pytest.raises(OSError, match="cannot see"):
        stream.collect()


@pytest.mark.parametrize("shards", [None, (600, 300)])
@pytest.mark.parametrize("compressors", ["auto", None, BloscCodec(), [GzipCodec(level=1), Crc32cCodec()]])
def test_a_large_chunk_stays_valid_while_others_are_read(tmp_path, compressors, shards):
    data = np.random.default_rng(0).random((900, 300))
    with as_source(in_zarr(data, (300, 300), tmp_path, compressors=compressors, shards=shards)).open() as read:
        read((2, 0))
        kept = [read((row, 0))[1:] for row in range(3)]
    assert_same(np.stack(kept), data.reshape(3, 300, 300)[:, 1:])


@pytest.mark.parametrize("compressors", ["auto", BloscCodec()])
def test_a_large_chunk_of_the_wrong_size_is_an_error(tmp_path, compressors):
    array = in_zarr(np.ones(10**5), (10**5,), tmp_path / "a", compressors=compressors)
    in_zarr(np.ones(90_000), (90_000,), tmp_path / "b", compressors=compressors)
    shutil.copy(tmp_path / "b/c/0", tmp_path / "a/c/0")
    with pytest.raises(te.CorruptionError):
        te.open_dense(array).materialize()


def test_a_chunk_beyond_the_budget_is_refused_before_any_work(engine):
    array = zarr.create_array({}, shape=(9000, 9000), chunks=(3000, 3000), dtype="f8")
    with pytest.raises(te.BudgetError, match="memory='[0-9]+MiB'"):
        te.sorted_values(array, map(pytest.fail, ["The points were read."]), engine=engine).collect()


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (object(), TypeError),
        (np.array([None, 1]), TypeError),
        (np.ma.masked_equal([0, 1], 1), ValueError),
        (np.float32(1), ValueError),
        ({}, ValueError),
        ({"a": np.ones(2), "b": np.ones(3)}, ValueError),
        ("absent.zarr", FileNotFoundError),
    ],
)
def test_what_is_no_source(engine, source, error):
    with pytest.raises(error):
        te.gather(source, [0], engine=engine)


PACKINGS = [
    {"scale_factor": 0.1, "add_offset": 7.5},
    {"scale_factor": np.float32(0.1), "add_offset": np.float32(7.5), "_FillValue": 3},
    {"scale_factor": np.float32(0.1), "missing_value": [3, 4]},
    {"scale_factor": np.float32(0.1), "add_offset": 1.0},
    {"add_offset": np.float32(7.5)},
    {"scale_factor": 2.0},
    {"scale_factor": 2, "add_offset": 1, "_FillValue": 3},
    {"_FillValue": 3},
    {"_Unsigned": "true", "_FillValue": -2, "scale_factor": 0.5},
    {"_Unsigned": "true"},
]


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize("attributes", PACKINGS, ids=str)
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4", "f8"])
def test_unpacking_is_that_of_xarray(engine, tmp_path, dtype, attributes):
    stored = np.arange(-20, 100).astype(dtype)
    variable = xr.DataArray(stored, attrs=attributes)
    expected = xr.decode_cf(xr.Dataset({"a": variable}))["a"].values
    for source in (variable, in_hdf5(stored, tmp_path, attributes)):
        assert_same(te.gather(te.open_dense(source, decode=True), range(120), engine=engine).collect(), expected)
        assert_same(np.asarray(te.open_dense(source, decode=False)), stored)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_zarr_that_xarray_packed(engine, tmp_path, zarr_format, dtype):
    encoding = {"a": {"dtype": dtype, "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -99}}
    xr.Dataset({"a": ("x", [280.0, np.nan, 291.27])}).to_zarr(tmp_path, zarr_format=zarr_format, encoding=encoding)
    expected, packed = xr.open_zarr(tmp_path)["a"], xr.open_zarr(tmp_path, mask_and_scale=False)["a"]
    for source in (tmp_path / "a", zarr.open(tmp_path / "a"), packed, expected):
        assert_same(te.gather(source, [0, 1, 2], engine=engine).collect(), expected.values)


def test_hdf5s_chunk_cache_counts_against_the_budget(tmp_path, engine):
    for cache in (2**20, 2**26):
        with h5py.File(tmp_path / f"{cache}.h5", "w", rdcc_nbytes=cache) as file:
            dataset = file.create_dataset("a", (10**4, 10**4), "f4", chunks=(100, 100), fillvalue=3)
            stream = te.gather(dataset, [[0, 0]], engine=engine)
            if cache < engine.memory:
                assert stream.collect().tolist() == [3]
            else:
                with pytest.raises(te.BudgetError, match="chunk cache"):
                    stream.collect()
