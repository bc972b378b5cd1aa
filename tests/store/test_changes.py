"""Clearing, moving and adding to the layers of a store with keys of every width, against a dict of coordinates."""

import tempfile

import numpy as np

import tensor_engine as te
from tensor_engine.execute import commit_update, open_entries_of
from tensor_engine.labels import Axis
from tensor_engine.model import KeySpace, complement
from tensor_engine.plan import Read, SinkKind
from tensor_engine.runtime import Job
from tensor_engine.store import Change, Update, writing
from tests.boundaries import (
    SHAPES,
    check_scan,
    moved_cells,
    place_in,
    seeds,
    some_cells,
    some_positions,
    some_range,
    tensor_of,
)
from tests.store.model import SETTLE, entries_in_each_order, settled
from tests.tensor.models import pick


class Given(Update):
    """A change in terms of positions, as `append` and `delete` make them of labels."""

    kind = "append"

    def __init__(self, batch, cleared, moves, existing):
        self._batch, self._cleared, self._moves, self._existing = batch, cleared, moves, existing

    def _checksum(self):
        return ""

    def change(self, job, base):
        node = self._batch._node
        entries = open_entries_of(job, node, SinkKind.ORDERED) if node.max_entries else None
        return Change(node.space, [Axis()] * node.ndim, self._cleared, self._moves, entries, self._existing)


def some_box(random, shape):
    if random.random() < 0.5:
        return {0: range(pick(random, [1, 2, 4, shape[0] // 2 + 1]))[: shape[0]]}
    axes = {int(axis) for axis in random.integers(len(shape), size=2)}
    return {
        axis: pick(random, [some_range(random, shape[axis]), np.array(some_positions(random, shape[axis]), np.int64)])
        for axis in axes
    }


def some_move(random, size):
    """Return the new size of an axis, the positions that stay, and those that they get."""
    if size < 2**63 - 9 and random.random() < 0.5:
        more = min(pick(random, [1, 3, 2**33]), 2**63 - 1 - size)
        start = pick(random, [0, size // 2, size - 1, size])
        return size + more, range(size), complement(range(start, start + more), size + more)
    gone = pick(
        random, [np.array(some_positions(random, size)[1:], np.int64), range(size - 1, size), range(2, size - 2)]
    )
    kept = complement(gone, size) or range(size)
    return len(kept), kept, range(len(kept))


def changed(random, engine, base, cells):
    """Commit a random change. Return the new version, its cells, and what the change did."""
    shape, kind = list(base.space.shape), pick(random, ["add", "add", "clear", "move", "move", "clear and move"])
    cleared, moves = some_box(random, shape) if "clear" in kind else {}, {}
    if cleared:
        cells = {p: value for p, value in cells.items() if any(place_in(s, p[a]) is None for a, s in cleared.items())}
    old, new = list(map(range, shape)), list(map(range, shape))
    for axis in {int(axis) for axis in random.integers(len(shape), size=2)}:
        if "move" in kind:
            shape[axis], old[axis], new[axis] = some_move(random, shape[axis])
            moves[axis] = old[axis], new[axis]
        else:
            shape[axis] = min(2**63 - 1, shape[axis] + pick(random, [0, 0, 1, 4]))
    batch = some_cells(random, shape, pick(random, [1, 3, 8] if kind == "add" else [0, 0, 3]))
    existing = pick(random, list(SETTLE))
    version = commit_update(engine, base, Given(tensor_of(batch, shape, engine), cleared, moves, existing), None)
    return version, settled(moved_cells(cells, old, new), batch, existing), kind


def test_changed_layers_match_a_dict(serial, tmp_path, no_fsync, monkeypatch):
    monkeypatch.setattr(writing, "_PART_ENTRIES", (12, 12))
    fates, widths = set(), set()

    for seed in seeds(45):
        random = np.random.default_rng(seed)
        shape = pick(random, SHAPES)
        cells = some_cells(random, shape, 40)
        base = tensor_of(cells, shape, serial, store=tempfile.mkdtemp(dir=tmp_path))._node.data
        if seed % 3 == 0:
            base = te.SparseTensor(Read(base), serial).add_order(-1)._node.data
        for _ in range(6):
            version, cells, kind = changed(random, serial, base, cells)
            with Job(serial) as job:
                check_scan(random, job.local_task(), version.scan(job), version.space.shape, cells, f"seed {seed}")
            assert te.SparseTensor(Read(version), serial).nnz == len(cells), seed
            if version.transposes:
                assert entries_in_each_order(te.SparseTensor(Read(version), serial)) == cells, seed
            left = {layer.name: layer for layer in version.manifest.layers}
            for layer in base.manifest.layers:
                fate = "rewritten" if layer.name not in left else "kept" if left[layer.name] == layer else "shortened"
                fates.add((kind, fate, min(16, KeySpace(layer.shape).key_bytes)))
            if "move" in kind:
                widths.add((base.space.key_bytes, version.space.key_bytes))
            base = version

    wanted = [
        ("move", "kept"),
        ("move", "rewritten"),
        ("clear", "kept"),
        ("clear", "shortened"),
        ("clear", "rewritten"),
    ]
    assert fates >= {(*fate, width) for fate in wanted for width in (4, 8, 16)}
    assert widths >= {(4, 4), (4, 8), (8, 4), (8, 8), (8, 16), (16, 8), (16, 16)}
