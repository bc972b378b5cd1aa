import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.execute.join.exchange import Exchange
from tensor_engine.join.sums import weighted_sum
from tensor_engine.join.tiles import TileRequests
from tensor_engine.join.traced import TracedFootprint
from tensor_engine.model.space import KeySpace
from tensor_engine.sources import points as pick
from tensor_engine.sources.adapters import as_source
from tensor_engine.sources.views.remapped import Remapped, TransposeStep
from tests.model.test_space import SHAPES, edge_points
from tests.sources.stores import Counted, in_zarr, numbered
from tests.support import assert_same, distinct, random_points


@st.composite
def sources(draw, shape):
    dtype = draw(st.sampled_from(["?", "u1", ">i2", "f4", "f8", "c16", "M8[s]", "S3"]))
    data = np.random.default_rng(0).permutation(numbered(shape).ravel()).reshape(shape).astype(dtype)
    chunks = [draw(st.sampled_from([2, 3, 7, size])) for size in shape]
    return Counted(data, chunks) if np.prod(chunks) * data.itemsize < 4000 else data


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(st.sampled_from([1, 5, 14, 33]), min_size=1, max_size=3), st.booleans(), st.booleans(), st.data())
def test_joins_match_numpy_and_read_each_touched_chunk_once(tiny, shape, in_order, fed, data):
    named = {name: data.draw(sources(shape)) for name in "ab"[: data.draw(st.integers(1, 2))]}
    axes = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, len(shape)))]
    sizes = [shape[axis] for axis in axes]
    count = data.draw(st.sampled_from([1, 40, 2500])) * np.prod(sizes) // np.prod(shape) + 1
    points = random_points(data.draw(st.integers(0, 9)), sizes, count)
    given = iter(np.array_split(points, 3)) if fed else points
    stream = (te.sorted_values if in_order else te.gather)(named, given, axes=axes, engine=tiny)
    values = stream.collect()
    if in_order:
        coords, values = values
        assert_same(coords, points := distinct(points))
    for name, source in named.items():
        array = source.data if isinstance(source, Counted) else source
        expected = np.moveaxis(array, axes, range(len(axes)))[tuple(points.T)]
        assert_same(values[name], expected.astype(array.dtype.newbyteorder("=")))
        if isinstance(source, Counted):
            touched = set(map(tuple, (points // [source.grid[axis].step for axis in axes]).tolist()))
            assert source.reads == {i: 1 for i in source.indices() if tuple(i[axis] for axis in axes) in touched}
    assert stream.stats.chunks_read == sum(len(getattr(source, "log", ())) for source in named.values())


@pytest.mark.parametrize("chunks", [(60, 4, 4), (1, 40, 10), (8, 8, 8), (60, 1, 9)])
@pytest.mark.parametrize("skew", ["uniform", "one plane"])
def test_points_beyond_the_budget_read_each_chunk_once(tiny, chunks, skew):
    source, points = Counted(numbered((60, 40, 40), "f4"), chunks), random_points(0, (60, 40, 40), 12_000)
    if skew == "one plane":
        points[1000:, 0] = 7
    coords, values = te.sorted_values(source, points, engine=tiny).collect()
    assert_same(coords, distinct(points))
    assert_same(values, source.data[tuple(coords.T)])
    assert set(source.reads.values()) == {1}


@pytest.mark.parametrize("shape", [(2**31, 2**31), (2**40, 2**40, 2**10), (2**63 - 1, 2**63 - 1)])
def test_vast_sources_are_routed(tiny, shape):
    array = zarr.create_array({}, shape=shape, chunks=(8,) * len(shape), dtype="i2", fill_value=-1)
    corners = random_points(0, np.minimum(shape, 2**50) // 8, 3) * 8
    cube = numbered(array.chunks, "i2")
    for corner in corners.tolist():
        array[tuple(slice(start, start + 8) for start in corner)] = cube
    points = corners.repeat(600, axis=0) + random_points(1, array.chunks, 1800)
    stream = te.gather(array, points, engine=tiny)
    assert_same(stream.collect(), cube[tuple((points % 8).T)])
    assert stream.stats.chunks_read == 3
    series = da.ones((3, *shape), chunks=-1, dtype="u1")
    with pytest.raises(te.BudgetError):
        te.gather(series, [[0] * series.ndim], engine=tiny).collect()


def test_a_slab_that_fits_fewer_threads_is_not_routed(scratch):
    source, phases = Counted(numbered((32, 300, 300), "f4"), (16, 50, 50)), set()
    points = random_points(0, source.shape, 800_000)
    with te.Engine(memory="16MiB", scratch=scratch, workers=2, progress=lambda phase, *_: phases.add(phase)) as engine:
        values = te.sorted_values(source, points, engine=engine).collect()[1]
    assert_same(values, np.unique(source.data[tuple(points.T)]))
    assert phases == {"sort", "join"} and set(source.reads.values()) == {1}


def test_wide_points_in_one_slab(tiny):
    shape = (8, 2**62, 2**20)
    array = zarr.create_array({}, shape=shape, chunks=(8, 8, 8), dtype="i2", fill_value=-1)
    array[:, 2**40 : 2**40 + 16, 8:24] = data = numbered((8, 16, 16), "i2")
    inside = random_points(0, data.shape, 3000)
    stream = te.sorted_values(array, inside + np.array([0, 2**40, 8]), engine=tiny)
    coords, values = stream.collect()
    assert_same(coords - [0, 2**40, 8], distinct(inside))
    assert_same(values, data[tuple(distinct(inside).T)])
    assert stream.stats.chunks_read == 4


def test_points_are_not_a_cross_product(engine):
    assert te.gather([[1, 2], [3, 4]], [(1, 1), (0, 0)], engine=engine).collect().tolist() == [4, 1]


@pytest.mark.parametrize("job", [te.sorted_values, te.gather])
def test_only_touched_chunks_are_read(engine, job):
    array = zarr.create_array({}, shape=(2**22, 2**22), chunks=(8, 8), dtype="f4")
    for points, reads in [([[0, 0], [2**22 - 1] * 2], 2), (random_points(0, (16, 16), 10**6) + 2**21, 4)]:
        stream = job(array, points, engine=engine)
        stream.collect()
        assert stream.stats.chunks_read == reads


def test_a_dataset_is_a_mapping_of_sources(engine):
    data = numbered((4, 5))
    dataset = xr.Dataset({"a": (("y", "x"), data), "b": (("x", "y"), -data.T / 2)}).chunk(2)
    coords, values = te.sorted_values(dataset, [[3, 1], [0, 4]], engine=engine).collect()
    assert {name: column.tolist() for name, column in values.items()} == {"a": [4, 16], "b": [-2, -8]}
    with pytest.raises(ValueError, match="same dimensions"):
        te.gather(dataset.assign(c=("y", np.ones(4))), coords, engine=engine)


@pytest.mark.parametrize("axes", [(), (0, 0), (2,), (0, -2), (0.5,)])
def test_bad_axes(engine, axes):
    with pytest.raises((ValueError, TypeError), match="axes"):
        te.gather(np.ones((2, 2)), [[0] * len(axes)], axes=axes, engine=engine)


@pytest.mark.parametrize("store", [np.asarray, lambda data: in_zarr(data, (2, 2))])
def test_empty_results_keep_their_form(engine, store):
    coords, values = te.sorted_values(store(np.ones((3, 4), "f2")), [], axes=0, engine=engine).collect()
    assert (coords.shape, values.shape, values.dtype) == ((0, 1), (0, 4), "f2")
    assert te.gather(store(np.ones((3, 0))), [1, 1], axes=0, engine=engine).collect().shape == (2, 0)
    assert te.gather(store(np.ones((3, 0))), [], engine=engine).collect().shape == (0,)


@given(SHAPES, st.sampled_from(["u4", "u8"]), st.data())
def test_weighted_sums_wrap_exactly(shape, dtype, data):
    space, points = KeySpace(shape), edge_points(shape)
    most = data.draw(st.sampled_from([9, 2**63]))
    weights, jumps = ([data.draw(st.integers(-most, 2 * most)) for _ in shape] for _ in range(2))
    steps = [data.draw(st.integers(1, size)) for size in shape] if space.words == 1 else ()
    exact = points.astype(object)
    expected = 5 + exact @ np.array(weights, object) + ((exact // steps) @ np.array(jumps, object) if steps else 0)
    found = weighted_sum(space, space.encode(points), weights, 5, np.dtype(dtype), steps, jumps)
    assert found.tolist() == (expected % 256**found.itemsize).tolist()


@pytest.mark.parametrize("fed", [True, False])
@pytest.mark.parametrize(("chunks", "axes"), [((2, 9, 7), (0, 1, 2)), ((1, 30, 16), (0, 1, 2)), ((2, 9, 7), (0, 2))])
def test_a_slab_of_chunks_is_held_where_its_points_would_not_fit(tiny, monkeypatch, chunks, axes, fed):
    monkeypatch.setattr(pick, "_MIN_CELLS_PER_VISIT", 0)
    monkeypatch.delattr(Exchange, "run")
    shape = (8, 40, 50) if len(axes) == 3 else (8, 2, 1000)
    source = Counted(numbered(shape).astype("u1"), chunks)
    points = random_points(0, [shape[axis] for axis in axes], 30_000)
    stream = te.sorted_values(source, iter([points]) if fed else points, axes=axes, engine=tiny)
    coords, values = stream.collect()
    assert_same(coords, distinct(points))
    assert_same(values, np.moveaxis(source.data, axes, range(len(axes)))[tuple(coords.T)])
    assert set(source.reads.values()) == {1}


@pytest.mark.parametrize("job", [te.sorted_values, te.gather])
def test_a_traced_view_of_an_array_in_memory(engine, job):
    data = numbered((6, 10))
    view = Remapped(as_source(data), [TransposeStep((1, 0))], {}, (10, 6))
    found = job(te.open_dense(view), [[3, 1], [9, 5]], engine=engine).collect()
    assert (found if job is te.gather else found[1]).tolist() == [data[1, 3], data[5, 9]]


def test_a_slab_of_many_thin_chunks_is_not_held():
    """Each batch of points would visit all of them."""
    thin, thick = (Counted(numbered((8, 200, 200)), chunks) for chunks in ((8, 4, 4), (8, 100, 100)))
    assert pick.Selection(thin, (0, 1, 2)).slab_bytes(2**17) == np.inf
    assert pick.Selection(thick, (0, 1, 2)).slab_bytes(2**17) == thick.data.nbytes


def test_a_slab_is_cut_into_dask_chunks_that_fit_the_budget(engine):
    source, points = Counted(np.ones((20, 300, 300), "u1"), (10, 150, 150)), random_points(0, (20, 300, 300), 10**6)
    coords, _ = te.sorted_values(source, points, engine=engine).to_dask()
    assert coords.shape[0] == len(distinct(points)) and 24 * max(coords.chunks[0]) <= engine.memory // 2


def routed_formats(monkeypatch):
    """Return a set that collects the classes of the request formats that exchanges use."""
    used, original = set(), Exchange.__init__

    def noting(self, job, formats, *arguments):
        used.update(map(type, formats))
        original(self, job, formats, *arguments)

    monkeypatch.setattr(Exchange, "__init__", noting)
    return used


@pytest.mark.parametrize("job", [te.sorted_values, te.gather])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_row_of_many_chunks_is_asked_for_in_several_batches(tiny, monkeypatch, job, is_traced):
    used, source = routed_formats(monkeypatch), Counted(numbered((6, 10, 1001), "i2"), (6, 5, 2))
    shape = (4, 15, 1001) if is_traced else source.shape
    points = random_points(0, shape[:2], 150)
    stream = job(te.open_dense(source).reshape(shape), points, axes=(0, 1), engine=tiny)
    values = stream.collect()
    if job is te.sorted_values:
        coords, values = values
        assert_same(coords, points := distinct(points))
    assert_same(values, source.data.reshape(shape)[tuple(points.T)])
    assert used == {TileRequests} and set(source.reads.values()) == {1}


@pytest.mark.parametrize("job", [te.sorted_values, te.gather])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2)])
def test_points_of_a_reshaped_source_are_routed_to_its_stored_chunks(tiny, monkeypatch, job, axes):
    used, source = routed_formats(monkeypatch), Counted(numbered((6, 10, 900), "i4"), (6, 5, 40))
    data, plain = source.data.reshape(15, 4, 900), Counted(-numbered((15, 4, 900), "f4"), (15, 3, 50))
    points = random_points(0, [data.shape[axis] for axis in axes], 9000)
    values = job({"a": te.open_dense(source).reshape(data.shape), "b": plain}, points, axes=axes, engine=tiny).collect()
    if job is te.sorted_values:
        points, values = distinct(points), values[1]
    for name, array in ("a", data), ("b", plain.data):
        assert_same(values[name], np.moveaxis(array, axes, range(len(axes)))[tuple(points.T)])
    assert used == {TracedFootprint} and {*source.reads.values(), *plain.reads.values()} == {1}


def test_a_vast_source_is_routed_on_a_cluster(on_cluster, tmp_path):
    array = zarr.create_array(tmp_path / "a", shape=(2**62, 2**62), chunks=(8, 8), dtype="i2", fill_value=-1)
    array[2**40 : 2**40 + 16, 8:24] = data = numbered((16, 16), "i2")
    inside = random_points(0, data.shape, 400_000)
    stream = te.gather(array, inside + np.array([2**40, 8]), engine=on_cluster)
    assert_same(stream.collect(), data[tuple(inside.T)])
    assert stream.stats.chunks_read == 4 and stream._counts["runs"]
