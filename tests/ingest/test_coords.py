"""Every form that coordinates can take, and what is refused."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import tensor_engine as te
from tests.sources.stores import in_zarr, numbered
from tests.support import assert_same, distinct, random_points

SHAPE = (30, 40, 50)
POINTS = random_points(0, SHAPE, 3000)
POINTS.flags.writeable = False


def frame(points):
    return pd.DataFrame(points, columns=list("ijk"))


def saved(points, folder):
    np.save(folder / "points.npy", points)
    return folder / "points.npy"


def in_parquet(table, folder):
    pq.write_table(pa.table(table), folder / "points.parquet", row_group_size=700)
    return folder / "points.parquet"


def in_one_buffer(points):
    buffer = np.empty((100, 3), np.int64)
    for start in range(0, len(points), 100):
        buffer[:] = points[start : start + 100]
        yield buffer


FORMS = {
    "array": lambda p, _: p,
    "fortran": lambda p, _: np.asfortranarray(p),
    "big-endian": lambda p, _: p.astype(">u2"),
    "whole floats": lambda p, _: p.astype("f4"),
    "objects": lambda p, _: p.astype(object),
    "lists": lambda p, _: p.tolist(),
    "tuples": lambda p, _: tuple(map(tuple, p.tolist())),
    "per axis": lambda p, _: tuple(p.T),
    "per axis, mixed": lambda p, _: (p[:, 0].astype("u8"), pd.Series(p[:, 1]), in_zarr(p[:, 2], (700,))),
    "per axis, dask": lambda p, _: tuple(da.from_array(axis, 400 + 100 * i) for i, axis in enumerate(p.T)),
    "records": lambda p, _: frame(p).to_records(index=False),
    "dict": lambda p, _: dict(zip("ijk", p.T, strict=True)),
    "npy": saved,
    "npy, fortran": lambda p, folder: str(saved(np.asfortranarray(p, ">i4"), folder)),
    "memmap": lambda p, folder: np.load(saved(p, folder), mmap_mode="r"),
    "zarr": lambda p, _: in_zarr(p, (700, 2)),
    "zarr path": lambda p, folder: in_zarr(p, (700, 3), folder / "p.zarr").store.root,
    "dask": lambda p, _: da.from_array(p, ((1000, 0, 1500, 500), 2)),
    "dask, unknown sizes": lambda p, _: (lambda x: x[x[:, 0] >= 0])(da.from_array(p, (900, 3))),
    "pandas": lambda p, _: frame(p).set_axis(range(len(p), 0, -1)),
    "pandas, nullable": lambda p, _: frame(p).astype({"i": "Int16", "j": "int64[pyarrow]", "k": "category"}),
    "arrow": lambda p, _: pa.concat_tables(pa.table(frame(part)) for part in np.array_split(p, 3)),
    "arrow reader": lambda p, _: pa.table(frame(p)).to_reader(500),
    "arrow dataset": lambda p, folder: ds.dataset(in_parquet(frame(p), folder)),
    "dask frame": lambda p, _: dd.from_pandas(frame(p), npartitions=4),
    "parquet": lambda p, folder: in_parquet(frame(p), folder),
    "list of blocks": lambda p, _: [[], p[:1], p[1:1], p[1:2500], p[2500:].tolist()],
    "three blocks": lambda p, _: tuple(np.array_split(p, 3)),
    "mixed blocks": lambda p, folder: iter([frame(p[:9]), tuple(p[9:99].T), saved(p[99:], folder)]),
    "single points": lambda p, _: map(tuple, p.tolist()),
    "one buffer": lambda p, _: in_one_buffer(p),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form(tiny, engine, tmp_path, form):
    chunky = "npy" in form or form in ("memmap", "parquet", "mixed blocks") or "zarr" in form or form == "dask"
    engine, data = engine if chunky else tiny, numbered(SHAPE)
    made = iter(tmp_path / name for name in "abc" if not (tmp_path / name).mkdir())
    assert_same(te.sorted_coords(FORMS[form](POINTS, next(made)), SHAPE, engine=engine).collect(), distinct(POINTS))
    for source in (data, in_zarr(data, (30, 10, 10))):
        stream = te.gather(source, FORMS[form](POINTS, next(made)), engine=engine)
        assert_same(stream.collect(), data[tuple(POINTS.T)])
        assert (stream.stats.entries_in, stream.stats.entries_out) == (3000, 3000)


@pytest.mark.parametrize("form", ["array", "memmap", "zarr", "dask", "pandas", "dask frame", "parquet", "one buffer"])
def test_forms_reach_worker_processes(on_cluster, tmp_path, form):
    stream = te.sorted_coords(FORMS[form](POINTS, tmp_path), SHAPE, engine=on_cluster)
    assert_same(stream.collect(), distinct(POINTS))


@pytest.mark.parametrize("dtype", "i1 u1 i2 u2 i4 u4 i8 u8".split())  # noqa: SIM905
def test_narrow_types_do_not_overflow(engine, dtype):
    points = random_points(1, (127,) * 3, 500)
    assert_same(te.sorted_coords(points.astype(dtype), (200,) * 3, engine=engine).collect(), distinct(points))


@pytest.mark.parametrize(
    "form", ["pandas", "arrow", "arrow reader", "dask frame", "parquet", "records", "array", "npy"]
)
def test_columns_pick_and_order(engine, tmp_path, form):
    columns = [2, 0] if form in ("array", "npy") else ["k", "i"]
    stream = te.sorted_coords(FORMS[form](POINTS, tmp_path), (50, 30), columns=columns, engine=engine)
    assert_same(stream.collect(), distinct(POINTS[:, [2, 0]]))


@pytest.mark.parametrize(
    "coords", [[[3, 1], [], [2, 1]], [3, 1, 2, 1], np.array([3, 1, 2]), ([3, 1, 2],), range(1, 4), pd.Series([2, 3, 1])]
)
def test_one_axis(engine, coords):
    assert te.sorted_coords(coords, (4,), engine=engine).collect().tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2**62, 2**62)])
def test_no_points(engine, shape):
    for coords in ([], (), iter([]), np.empty((0, 2), "u1"), ([], []), [[], []], pd.DataFrame({"i": [], "j": []})):
        assert_same(te.sorted_coords(coords, shape, engine=engine).collect(), np.empty((0, 2), np.int64))
    assert not list(te.sorted_coords([], shape, engine=engine))


def test_python_integers_are_not_rounded(engine):
    points = [[2**63 - 2, 1.0], [2**53 + 1, 0]]
    assert te.sorted_coords(points, (2**63 - 1, 2), engine=engine).collect().tolist() == points[::-1]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-1, "i1"), (40, "i8"), (2**64 - 1, "u8"), (1.5, "f4"), (np.nan, "f8"), (np.inf, "f8"), (2**70, "O")],
)
@pytest.mark.parametrize("form", ["array", "per axis", "list of blocks"])
def test_a_bad_coordinate_is_named(tiny, form, value, dtype):
    points = POINTS.astype(dtype)
    points[2345, 1] = value
    before = points.copy()
    with pytest.raises(te.CoordinateError, match=rf"Row 2345\b.* axis 1 is {value}") as caught:
        te.sorted_coords(FORMS[form](points, None), SHAPE, engine=tiny).collect()
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, IndexError)
    assert_same(points, before)


@pytest.mark.parametrize("form", [np.asarray, lambda block: tuple(block.T), frame])
def test_a_bad_coordinate_is_found_among_short_blocks(engine, form):
    blocks = [POINTS[:7].astype("u1"), POINTS[:0], *np.split(POINTS.copy(), 300)]
    assert_same(te.sorted_coords(map(form, blocks), SHAPE, engine=engine).collect(), distinct(POINTS))
    blocks[52][3, 0] = -1
    with pytest.raises(te.CoordinateError, match=r"Row 510 \(row 3 of block 52\)"):
        te.sorted_coords(map(form, blocks), SHAPE, engine=engine).collect()


@pytest.mark.parametrize("form", ["npy", "zarr", "dask", "pandas", "parquet"])
def test_a_bad_coordinate_arrives_from_a_worker(on_cluster, tmp_path, form):
    points = POINTS.copy()
    points[2345, 2] = 50
    with pytest.raises(te.CoordinateError, match=r"Row 2345\b.* axis 2 is 50"):
        te.sorted_coords(FORMS[form](points, tmp_path), SHAPE, engine=on_cluster).collect()


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (np.zeros((5, 3), int), "expected \\(n, 2\\)"),
        (np.zeros((2, 5), int), "transpose"),
        (np.zeros((5, 2, 1), int), "shape"),
        ([np.zeros((5, 2), int), np.zeros((5, 3), int)], "Row 5 .* has 3 coordinates"),
        ([[0, 1], [1]], "differ in length"),
        ((np.zeros(3, int), np.zeros(4, int)), "differ in length"),
        (np.ones((2, 2), bool), "np.nonzero"),
        (np.ones((2, 2), complex), "not an integer"),
        (np.ma.masked_equal([[0, 1]], 1), "missing"),
        (pa.table({"i": [0, None], "j": [0, 1]}), "Row 1.*missing"),
        (pd.DataFrame({"i": ["a"], "j": [0]}), "not an integer"),
        (pd.DataFrame({"i": [0], "j": [0], "v": [0.5]}), "columns="),
    ],
)
def test_malformed_coordinates(engine, coords, message):
    with pytest.raises(te.CoordinateError, match=message):
        te.sorted_coords(coords, (9, 9), engine=engine).collect()


def test_what_is_no_coordinates_at_all(engine, tmp_path):
    for coords in (None, 5, b"ab"):
        with pytest.raises((TypeError, te.CoordinateError)):
            te.sorted_coords(coords, (9, 9), engine=engine).collect()
    with pytest.raises(FileNotFoundError):
        te.sorted_coords(tmp_path / "absent.npy", (9, 9), engine=engine)
    for path in (saved(POINTS, tmp_path), in_parquet(frame(POINTS), tmp_path)):
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(te.FormatError, match=path.name):
            te.sorted_coords(path, SHAPE, engine=engine).collect()
