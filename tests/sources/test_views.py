import math
import pickle

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensor_engine as te
from tensor_engine.sources.adapters import as_source
from tensor_engine.sources.reading import slabs
from tests.sources.stores import Counted, in_zarr, numbered
from tests.support import assert_same, distinct, random_points


def factors(draw, cells):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, cells + 1) if cells % n == 0])))
        cells //= shape[-1]
    return (*shape, cells)


def draw_view(draw, tensor, array):
    """The same chain of views of both."""
    for _ in range(draw(st.integers(1, 4))):
        kind = draw(st.sampled_from(["index", "slice", "transpose", "reshape", "reshape"]))
        if kind == "transpose":
            axes = draw(st.permutations(range(array.ndim)))
            tensor, array = tensor.transpose(axes), array.transpose(axes)
        elif kind == "reshape":
            shape = factors(draw, array.size) if array.size else (0, 2)
            tensor, array = tensor.reshape(shape), array.reshape(shape)
        else:
            steps = st.sampled_from([1, 1, 2, 3, -1, -2])
            mild = st.tuples(*(st.builds(slice, st.sampled_from([None, 1, -2]), st.none(), steps) for _ in array.shape))
            key = draw(mild if kind == "slice" else basic_indices(array.shape, min_dims=1, allow_newaxis=True))
            tensor, array = tensor[key], array[key]
    return tensor, array


@st.composite
def chunked(draw):
    shape = draw(st.lists(st.sampled_from([1, 4, 6, 9, 12]), min_size=1, max_size=3))
    return Counted(numbered(shape), [draw(st.integers(1, size)) for size in shape])


def significant(strides, shape):
    return [stride for stride, size in zip(strides, shape, strict=True) if size > 1]


@settings(max_examples=4 * settings().max_examples)
@given(chunked(), st.booleans(), st.data())
def test_views_match_numpy(source, in_memory, data):
    tensor, array = draw_view(data.draw, te.open_dense(source.data if in_memory else source), source.data)
    assert not source.log
    assert (tensor.shape, len(tensor), tensor.dtype) == (array.shape, len(array), array.dtype)
    assert tensor.is_contiguous == array.flags.c_contiguous
    if array.size:
        assert significant(tensor.strides, array.shape) == significant(array.strides, array.shape)
    if np.shares_memory(array, source.data):
        assert tensor.offset == array.ctypes.data - source.data.ctypes.data
        assert np.shares_memory(np.asarray(tensor), source.data) == in_memory
    source.log.clear()
    values = tensor.materialize()
    assert_same(values, array)
    assert values.flags.c_contiguous and not np.shares_memory(values, source.data)
    assert max(source.reads.values(), default=1) == 1
    assert_same(np.asarray(pickle.loads(pickle.dumps(tensor))), array)
    parts = list(slabs(as_source(tensor), 400))
    assert all(0 < part.nbytes <= 400 for part in parts)
    assert_same(np.concatenate([array.ravel()[:0], *parts]), array.ravel())
    view = as_source(tensor)
    with view.open() as read:
        for index in view.indices():
            assert_same(view.trimmed(read(index), index), array[view.spans(index)])


@settings(max_examples=2 * settings().max_examples)
@given(chunked(), st.sampled_from([3, 1500]), st.booleans(), st.data())
def test_a_join_through_a_view_reads_each_chunk_once(tiny, source, count, in_order, data):
    tensor, array = draw_view(data.draw, te.open_dense(source), source.data)
    axes = data.draw(st.permutations(range(array.ndim)))[: data.draw(st.integers(1, array.ndim))]
    if not array.size:
        return
    moved = np.moveaxis(array, axes, range(len(axes)))
    count = max(1, count // math.prod(moved.shape[len(axes) :]))
    points = random_points(0, moved.shape[: len(axes)], count)
    if in_order:
        coords, values = te.sorted_values(tensor, points, axes=axes, engine=tiny).collect()
        assert_same(coords, points := distinct(points))
    else:
        values = te.gather(tensor, points, axes=axes, engine=tiny).collect()
    assert_same(values, moved[tuple(points.T)])
    cells = np.unravel_index(values.ravel(), source.shape)
    touched = distinct(np.column_stack([r.chunk_of(axis) for r, axis in zip(source.grid, cells, strict=True)]))
    assert source.reads == dict.fromkeys(map(tuple, touched.tolist()), 1)


@pytest.mark.parametrize("where", ["tiny", "on_cluster"])
def test_different_views_join_in_one_pass(request, tmp_path, where):
    data = numbered((12, 20, 30))
    stored = te.open_dense(in_zarr(data, (12, 3, 7), tmp_path / "a.zarr"))
    lazy = te.open_dense(da.from_array(data.reshape(240, 30), (50, 8)))
    sources = {"a": stored.reshape(240, 30), "b": stored.T.reshape(240, 30), "c": lazy[::-1]}
    sources["d"] = te.open_dense(data).T.reshape(240, 30)
    expected = [data.reshape(240, 30), data.T.reshape(240, 30), data.reshape(240, 30)[::-1], data.T.reshape(240, 30)]
    points = random_points(0, (240, 30), 900)
    coords, values = te.sorted_values(sources, points, engine=request.getfixturevalue(where)).collect()
    for found, array in zip(values.values(), expected, strict=True):
        assert_same(found, array[tuple(coords.T)])


@pytest.mark.parametrize("kind", ["memory", "mapped", "zarr", "reshaped"])
def test_rows_by_list(tmp_path, kind):
    data = numbered((10, 6, 4))
    np.save(tmp_path / "a.npy", data)
    tensor = te.open_dense({"memory": data, "mapped": tmp_path / "a.npy"}.get(kind, in_zarr(data, (3, 4, 3))))
    if kind == "reshaped":
        tensor, data = tensor.reshape(8, 6, 5), data.reshape(8, 6, 5)
    mask, rest = np.arange(len(data)) % 3 == 0, slice(None)
    keys = [[7, 0, 7, -1], [], np.array([[1, 2], [2, 1]], "u8"), mask, (rest, [5, 0]), (1, [2, 2]), (1, rest, [3, 0])]
    for key in [*keys, ([1, 1], None, slice(1, 3)), (..., range(2)), (3, 2, 1), (np.int8(-1), 0, np.array(2))]:
        assert_same(tensor[key], data[key])
    assert isinstance(tensor[0, 0, 0], np.int32)
    assert_same(tensor[0, 1, da.asarray(2)], data[0, 1, 2])
    assert_same(np.stack(list(tensor)), data)


@pytest.mark.parametrize(
    "key",
    [3, -4, (0, 0, 0), [0, 3], [-4], [0.5], "a", 1.0, True, (..., ...), ([0], [0]), [True], np.array([2**63], "u8")],
)
def test_bad_indices(key):
    with pytest.raises(IndexError):
        te.open_dense(np.ones((3, 2)))[key]


def test_bad_shapes_and_axes():
    tensor = te.open_dense(np.ones((3, 2)))
    for shape in [(4,), (-1, 4), (-1, -1), (-2, -3), (0, -1)]:
        with pytest.raises(ValueError, match="Cannot reshape"):
            tensor.reshape(shape)
    for axes in [(0,), (0, 0), (0, 2)]:
        with pytest.raises(ValueError):
            tensor.transpose(*axes)


def test_views_of_a_mapped_file_share_it_and_pickle_by_path(tmp_path, engine):
    data = numbered((300, 200))
    np.save(tmp_path / "a.npy", data)
    tensor = te.open_dense(tmp_path / "a.npy")
    view = tensor[250:3:-2, 5:].T
    assert np.shares_memory(np.asarray(view), np.asarray(tensor))
    assert not np.shares_memory(np.array(view), np.asarray(tensor))
    sent = pickle.dumps(view)
    assert len(sent) < 2000
    assert_same(np.asarray(pickle.loads(sent)), data[250:3:-2, 5:].T)
    assert te.open_dense(view).offset == view.offset == (250 * 200 + 5) * 4
    assert_same(
        te.gather(view.reshape(-1), [9, 4000], engine=engine).collect(), data[250:3:-2, 5:].T.ravel()[[9, 4000]]
    )
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(view.reshape(-1), copy=False)


def test_views_of_a_vast_array_cost_nothing(engine):
    array = zarr.create_array({}, shape=(2**40, 2**40), chunks=(8, 8), dtype="int16")
    array[2**39 + 1, 9] = 7
    tensor = te.open_dense(array)
    for view, point in [
        (tensor[1:, 3::3].T, (2, 2**39)),
        (tensor.reshape(2**20, 2**20, -1)[::-1], (2**19 - 1, 1, 9)),
        (tensor[:, :12].reshape(-1), ((2**39 + 1) * 12 + 9,)),
    ]:
        stream = te.gather(view, [point], engine=engine)
        assert (stream.collect().tolist(), stream.stats.chunks_read, view[point]) == ([7], 1, 7)


def test_views_unpack():
    data = numbered((6, 10), "int16")
    tensor = te.open_dense(in_zarr(data, (4, 4), attributes={"scale_factor": 0.5}), decode=True)
    assert_same(np.asarray(tensor[1:].T.reshape(-1)[::2]), data[1:].T.reshape(-1)[::2] * 0.5)
    marked = te.open_dense(in_zarr(data, (4, 4), attributes={"missing_value": 1}))
    assert_same(np.asarray(te.open_dense(marked.reshape(-1), decode=True)[:3]), np.array([0, np.nan, 2], "f4"))


@pytest.mark.parametrize("kind", ["memory", "chunked"])
def test_the_verifier_runs_when_every_cell_is_read(kind):
    data, calls = numbered((4, 6)), []
    source = as_source(data) if kind == "memory" else Counted(data, (3, 4))
    source.verifier = lambda: calls.append(1)
    tensor = te.open_dense(source)
    np.asarray(tensor[1:]), tensor[:, ::2].materialize(), tensor[[0, 1]], tensor[0, 0], tensor.T[1:].reshape(-1)
    assert not calls
    np.asarray(tensor), tensor.materialize(), np.asarray(tensor.T.reshape(-1)[::-1]), list(slabs(source, 16))
    assert len(calls) == 4


@pytest.mark.parametrize("kind", ["memory", "mapped", "zarr"])
def test_no_axes(tmp_path, kind):
    data = np.array(5, "int16")
    np.save(tmp_path / "a.npy", data)
    tensor = te.open_dense({"memory": data, "mapped": tmp_path / "a.npy", "zarr": in_zarr(data, ())}[kind])
    assert_same(tensor.materialize(), data)
    assert_same(np.asarray(tensor.reshape(1, 1).reshape(())), data)
    assert tensor[()] == 5 and [part.tolist() for part in slabs(as_source(tensor), 8)] == [[5]]
