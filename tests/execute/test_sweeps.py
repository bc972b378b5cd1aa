"""Reductions of a wide matrix that take its frames in the order of their columns, against NumPy."""

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.errors import CorruptionError
from tensor_engine.execute import fanout
from tensor_engine.execute.tiles import TileRunner
from tensor_engine.store.blocks import encoding
from tests.plan.plans import counting

ROWS, COLUMNS = 12, 50_000


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(fanout, "CACHED_TOTALS", 1000)


def wide(dtype):
    random = np.random.default_rng(0)
    is_stored = random.random((ROWS, COLUMNS)) < random.permutation([0, 0.001, *np.linspace(0.1, 1, ROWS - 2)])[:, None]
    return (np.minimum(random.geometric(0.3, (ROWS, COLUMNS)) ** 2, 100) * is_stored).astype(dtype)


RESULTS = {
    "sums": (lambda t: [t.sum(0)], True),
    "both sums": (lambda t: [t.sum(0), t.sum(1), t.sum(keepdims=True)], True),
    "moments": (lambda t: [np.sqrt(t).var(0), t.var(1), t.max(1), t.max(0)], True),
    "positions": (lambda t: [t.sum(0), t.argmax(1)], False),
    "entries": (lambda t: [t.sum(0), t * 2], False),
}


@pytest.mark.parametrize("dtype", ["i1", "f4", "i8"])
@pytest.mark.parametrize("name", RESULTS)
def test_a_sweep_gives_what_numpy_gives(tmp_path, monkeypatch, name, dtype):
    cells, (compute, is_swept), sweeps = wide(dtype), RESULTS[name], counting(monkeypatch, TileRunner, "_sorted")
    found = te.persist(*compute(te.asarray(cells, store=tmp_path / "t")))
    for each, expected in zip(found, compute(cells), strict=True):
        np.testing.assert_allclose(each.todense(), expected, 1e-2 if expected.dtype == "f2" else 1e-5)
    assert bool(sweeps) == is_swept or dtype != "f4"


@pytest.mark.parametrize("first", [0, 2**32 // COLUMNS - ROWS, 2**40])
def test_keys_of_any_size_are_swept(tmp_path, monkeypatch, first):
    cells, sweeps = wide("f4"), counting(monkeypatch, TileRunner, "_sorted")
    coords = np.argwhere(cells) + np.array([first, 0])
    t = te.from_coords(coords, cells[cells != 0], (first + ROWS, COLUMNS), store=tmp_path / "t")
    columns, rows = te.persist(t.sum(0), t.sum(1))
    assert sweeps and (columns.todense() == cells.sum(0)).all() and (rows[first:].todense() == cells.sum(1)).all()


def test_many_short_rows_are_read_in_their_order(tmp_path, monkeypatch):
    cells, sweeps = wide("f4").reshape(-1, 1200), counting(monkeypatch, TileRunner, "_sorted")
    assert (te.asarray(cells, store=tmp_path / "t").sum(0).todense() == cells.sum(0)).all() and not sweeps


@pytest.mark.parametrize("byte", [0, 1, 2, 3, 5, 7])
def test_a_frame_with_a_wrong_header_is_reported(tmp_path, monkeypatch, byte):
    pack = encoding.Encoder._packed

    def with_wrong_header(encoder, arrays):
        data, chunks = pack(encoder, arrays)
        start, size, _ = chunks[0, 1].tolist()
        data[start + byte] = 255
        chunks[0, 1, 2] = encoding.checksum(bytes(data[start : start + size]))
        return data, chunks

    with monkeypatch.context() as patch:
        patch.setattr(encoding.Encoder, "_packed", with_wrong_header)
        t = te.asarray(wide("f4"), store=tmp_path / "t")
    with pytest.raises(CorruptionError, match="cannot be decoded"):
        t.sum(0).todense()
