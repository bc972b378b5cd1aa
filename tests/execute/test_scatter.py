from collections import Counter

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.sources.stores import in_zarr, numbered
from tests.storage.s3 import s3, s3_server  # noqa: F401
from tests.support import assert_same, files_under, random_points

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.sampled_from([1, 5, 9]), min_size=1, max_size=3), st.sampled_from(["replace", *UFUNCS]), st.data())
def test_scatter_matches_numpy(tiny, shape, existing, data):
    axes = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, len(shape)))]
    expected = numbered(shape, data.draw(st.sampled_from(["i4", "f8"])))
    view, target = np.moveaxis(expected, axes, range(len(axes))), expected.copy()
    points = random_points(
        0, view.shape[: len(axes)], data.draw(st.sampled_from([0, 250])) // view[(0,) * len(axes)].size
    )
    values = np.random.default_rng(1).integers(-99, 99, (len(points), *view.shape[len(axes) :]))
    target = in_zarr(target, (5,) * len(shape)) if data.draw(st.booleans()) else target
    forms = [np.asarray, lambda array: iter(np.array_split(array, 3)), lambda array: da.from_array(array, 200)]
    given = (data.draw(st.sampled_from(forms))(array) for array in (points, values))
    duplicates = "last" if existing == "replace" else existing
    te.scatter(target, *given, axes=axes, duplicates=duplicates, existing=existing, engine=tiny)
    if existing == "replace":
        view[tuple(points.T)] = values
    else:
        UFUNCS[existing].at(view, tuple(points.T), values)
    assert_same(target[...], expected)


def test_each_touched_shard_is_written_once(tiny, monkeypatch):
    target, writes, write = (
        in_zarr(numbered((40, 30)), (4, 4), shards=(16, 16)),
        Counter(),
        zarr.storage.MemoryStore.set,
    )
    monkeypatch.setattr(
        zarr.storage.MemoryStore, "set", lambda self, key, *rest: writes.update([key]) or write(self, key, *rest)
    )
    points = random_points(0, (30, 30), 3000)
    te.scatter(target, points, -1, engine=tiny)
    assert writes == {f"c/{i}/{j}": 1 for i in range(2) for j in range(2)}
    assert (target[:] == -1).sum() == len(np.unique(points, axis=0))


@pytest.mark.parametrize("where", ["engine", "on_cluster"])
def test_targets_of_each_kind(request, tmp_path, where):
    engine, data = request.getfixturevalue(where), numbered((6, 7), "f8")
    np.save(tmp_path / "t.npy", data)
    stored = in_zarr(data, (4, 4), tmp_path / "t.zarr", dimension_names=["y", "x"])
    tensor = te.from_coords([[5, 1]], 2.5, data.shape, fill_value=-1, engine=engine)
    with h5py.File(tmp_path / "t.h5", "w") as file:
        arrays = [
            stored,
            np.load(tmp_path / "t.npy", "r+"),
            file.create_dataset("a", data=data, chunks=(2, 3)),
            data.copy(),
        ]
        for target, array in zip([tmp_path / "t.zarr", tmp_path / "t.npy", *arrays[2:]], arrays, strict=True):
            te.scatter(
                target, pd.DataFrame({"y": [5, 0], "x": [6, 1], "v": [1, 2]}), "v", existing="sum", engine=engine
            )
            assert (array[...] - data).nonzero()[1].tolist() == [1, 6] and array[0, 1] == 3
            assert tensor.todense(out=array) is array
            assert_same(np.asarray(array[...]), tensor.todense())


@pytest.mark.parametrize(
    ("points", "values", "options", "message"),
    [
        ([[0, 0], [9, 0]], 1, {}, "Row 1"),
        ([[0, 0], [3, 3]], [1, 0.5], {}, r"value at \(3, 3\) is 0.5.*a target of a float type"),
        ([[0, 0], [3, 3]], 250, {"existing": "sum"}, r"sum at \(3, 3\) is 265"),
        ([[0, 0], [3, 2], [3, 2]], 1, {"duplicates": "error"}, r"cell \(3, 2\)"),
        ([0, 1], np.ones((3, 4)), {"axes": 0}, "2 points and 3 rows"),
        ([0, 1], np.ones(2), {"axes": 0}, "a row for each point"),
        ([[0, 0]], 1, {"existing": "keep"}, "existing must"),
    ],
)
def test_bad_input_changes_nothing(engine, points, values, options, message):
    target = in_zarr(numbered((4, 4), "u1"), (2, 2))
    with pytest.raises((ValueError, OverflowError), match=message):
        te.scatter(target, points, values, engine=engine, **options)
    assert_same(target[:], numbered((4, 4), "u1"))


def test_paths_of_other_things_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no zarr array"):
        te.scatter(tmp_path / "t.zarr", [0], 1)
    with pytest.raises(ValueError, match="is written as zarr"):
        te.asarray([1]).todense(out=tmp_path / "t.npy")
    assert not list(tmp_path.iterdir())


def test_a_path_becomes_a_group_that_xarray_opens(tiny, tmp_path):
    cells = np.zeros((3, 40, 30))
    cells[1, :9] = numbered((9, 30))
    labels = {
        "day": pd.interval_range(pd.Timestamp("2026-01-01", tz="CET"), periods=3, closed="left"),
        "lat": pd.interval_range(0, 40),
        "site": pd.CategoricalIndex([f"={i}" for i in range(30)]),
    }
    notes = {"day": pd.DataFrame({"value": ["a", None, "c"], "n": pd.array([1, None, 3])})}
    tensor = te.asarray(cells, engine=tiny).with_labels(labels, dims=list(labels), annotations=notes)
    array = tensor.todense(out=tmp_path / "t.zarr")
    found = xr.open_zarr(tmp_path / "t.zarr")
    assert list(found.data_vars) == ["value"] and found.value.dims == tuple(labels)
    assert_same(found.value.values, cells)
    assert array.nchunks_initialized < array.nchunks
    assert (found.lat[1], found.lat_bounds[1].values.tolist(), found.site[2]) == (1.5, [1, 2], "=2")
    assert found.day[0] == np.datetime64("2025-12-31T23") and found.day_value.values.tolist() == ["a", "", "c"]
    with pytest.raises(FileExistsError):
        tensor.todense(out=tmp_path / "t.zarr")
    (tensor.sum(axis=0) + 1).todense(out=tmp_path / "t.zarr", overwrite=True)
    assert_same(xr.open_zarr(tmp_path / "t.zarr").value.values, cells.sum(axis=0) + 1)
    te.asarray(cells).save(tmp_path / "stored")
    before = files_under(tmp_path)
    with pytest.raises(FileExistsError, match="never replaced"):
        tensor.todense(out=tmp_path / "stored", overwrite=True)
    assert files_under(tmp_path) == before


def test_a_cluster_writes_to_a_bucket(on_cluster, s3):  # noqa: F811
    tensor, options = (
        te.asarray(np.eye(3), engine=on_cluster).with_labels({"dim_0": [5, 6, 7]}),
        {"storage_options": s3.options},
    )
    for overwrite in (False, True):
        array = tensor.todense(out=f"{s3.url}/t.zarr", overwrite=overwrite, **options)
    te.scatter(f"{s3.url}/t.zarr/value", [0], [[7, 8, 9]], axes=1, engine=on_cluster, **options)
    assert xr.open_zarr(array.store, group="t.zarr", consolidated=False).value.sel(dim_0=6).values.tolist() == [8, 1, 0]
    with pytest.raises(FileExistsError):
        tensor.todense(out=f"{s3.url}/t.zarr", **options)
