"""Looking up one cell, which needs no plan if the entries lie ready."""

import shutil
import threading

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine import notes


@pytest.mark.parametrize("shape", [(40, 50), (2**20, 2**20), (2**62, 3, 2**40)])
@pytest.mark.parametrize("place", ["memory", "store", "layers"])
def test_a_cell_is_the_same_with_a_plan_and_without(tiny, tmp_path, shape, place):
    points = np.unique(np.random.default_rng(0).integers(0, shape, (1500, len(shape))), axis=0)
    values, store = np.arange(1.0, len(points) + 1), None if place == "memory" else tmp_path / "t"
    t = te.from_coords(points[1:], values[1:], shape, fill_value=-1, store=store, engine=tiny)
    expected = dict(zip(map(tuple, points[1:].tolist()), values[1:], strict=True))
    if place == "layers":
        t = t.append(points[:2], [7, 7], existing="replace")
        expected |= dict.fromkeys(map(tuple, points[:2].tolist()), 7)
    corners = [[0] * len(shape), [size - 1 for size in shape]]
    for point in map(tuple, [*points[:3].tolist(), *points[::-150].tolist(), *(points[::300] // 2).tolist(), *corners]):
        from_the_end = tuple(index - size for index, size in zip(point, shape, strict=True))
        assert t[point] == t[from_the_end] == (t * 1)[point] == expected.get(point, -1)
        assert type(t[point]) is np.float64


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "i8", "u8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("width", [10**5, 2**62])
def test_a_cell_is_found_in_any_frame_of_any_layer(engine, tmp_path, dtype, width):
    random = np.random.default_rng(0)
    points = np.unique(random.integers(0, (4, width), (50_000, 2)), axis=0)
    values, is_old = random.integers(-100, 100, len(points)).astype(dtype), points[:, 0] < 3
    t = te.from_coords(points[is_old], values[is_old], (4, width), store=tmp_path / "t", engine=engine)
    t, expected = (
        t.append(points[~is_old], values[~is_old]),
        dict(zip(map(tuple, points.tolist()), values, strict=True)),
    )
    for row, column in points[
        [0, 4095, 4096, 32767, 32768, is_old.sum() - 1, -1, *range(7, len(points), 4001)]
    ].tolist():
        for point in (row, column), (row, max(0, column - 1)), (row, min(column + 1, width - 1)):
            assert t[point] == expected.get(point, 0) and t[point].dtype == dtype


@pytest.mark.parametrize("array", ["keys", "values", "index"])
def test_a_look_up_notices_a_damaged_block(engine, tmp_path, array):
    t = te.asarray(np.random.default_rng(0).integers(1, 9, (90, 90)), store=tmp_path / "t", engine=engine)
    (file,) = tmp_path.glob(f"t/layers/*/*/{array}/c.0*")
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    with pytest.raises(te.CorruptionError, match="checksum"):
        t[3, 3]


def test_a_cell_on_a_cluster(on_cluster, tmp_path):
    t = te.asarray(np.eye(3), store=tmp_path / "t", engine=on_cluster)
    assert (t[1, 1], t[1, 2]) == (1, 0)


def test_each_look_up_notices_a_changed_manifest(engine, tmp_path):
    t = te.asarray(np.eye(3), store=tmp_path / "t", engine=engine)
    assert t[0, 0] == t[1, 1] == 1
    manifest = tmp_path / "t" / "versions" / "1.json"
    manifest.write_bytes(manifest.read_bytes()[:-5])
    with pytest.raises(te.CorruptionError):
        t[0, 0]
    shutil.rmtree(tmp_path / "t")
    te.asarray(2 * np.eye(3), store=tmp_path / "t", engine=engine)
    with pytest.raises(te.ConflictError, match="made anew"):
        t[0, 0]


def test_a_look_up_in_a_notebook_starts_no_thread(engine, monkeypatch):
    t, started = te.asarray(np.eye(3), engine=engine), []
    monkeypatch.setattr(notes, "in_notebook", lambda: True)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread))
    assert t[1, 1] == 1 and not started
