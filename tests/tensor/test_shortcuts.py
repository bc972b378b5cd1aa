"""Chains of operations on shapes at the limits of each width of key, against a dict of coordinates.

Each operation takes a tensor and its cells, and returns both of them changed. Values are positive and the fill is zero.
"""

import os
import tempfile
from collections import defaultdict

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.execute import lookup, open_entries_of
from tensor_engine.plan import SinkKind, planner, relocation
from tensor_engine.plan.limits import Limits
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.rules import slices
from tensor_engine.runtime import Job
from tensor_engine.store import writing
from tensor_engine.tensor import indexing
from tests.boundaries import (
    SHAPES,
    check_scan,
    landmarks,
    moved_cells,
    seeds,
    some_cells,
    some_positions,
    some_range,
    tensor_of,
)
from tests.plan.plans import explained
from tests.support import entries_of
from tests.tensor.models import pick

LONGEST = 2**63 - 1


def regrouped(cells, place, combine=sum):
    """Return the cells at the points that `place` gives them. It gives None for those that go."""
    groups = defaultdict(list)
    for point, value in cells.items():
        groups[place(point)].append(value)
    return {point: combine(values) for point, values in groups.items() if point is not None and None not in point}


def replaced(point, axis, index):
    return (*point[:axis], index, *point[axis + 1 :])


def slicing(random, t, cells, axis):
    spans = [some_range(random, size) if random.random() < 0.4 else range(size) for size in t.shape]
    spans[axis] = spans[axis][:: pick(random, [1, 1, -1])]
    key = tuple(slice(span.start, span.stop if span.stop >= 0 else None, span.step) for span in spans)
    return t[key], moved_cells(cells, spans)


def dropping(random, t, cells, axis):
    gone = some_positions(random, t.shape[axis])

    def place(point):
        index = point[axis]
        return None if index in gone else replaced(point, axis, index - sum(each < index for each in gone))

    return t.drop({t.dims[axis]: gone}), regrouped(cells, place)


def taking(random, t, cells, axis):
    """The positions ascend, or are distinct, or repeat."""
    marks = landmarks(t.shape[axis])
    wanted = pick(random, [marks[1:] or marks, random.permutation(marks).tolist(), random.choice(marks, 4).tolist()])
    result = t.sel({t.dims[axis]: wanted}) if random.random() < 0.6 else t[(*[slice(None)] * axis, wanted)]
    places = list(enumerate(wanted))
    return result, {replaced(p, axis, i): value for p, value in cells.items() for i, old in places if old == p[axis]}


def relocating(random, t, cells, axis):
    """This is what `align` does: short axes get other positions, and any axis may grow."""
    shape = [min(LONGEST, size + pick(random, [0, 0, 0, 1, 2**33])) for size in t.shape]
    numbering = {}
    for each, size in enumerate(t.shape):
        if size < 20 and random.random() < 0.7:
            numbers = random.permutation(np.arange(-1, min(shape[each], 20), dtype=np.int32))[:size]
            numbering[each] = np.sort(numbers) if random.random() < 0.3 else numbers

    def place(point):
        new = tuple(int(numbering[each][index]) if each in numbering else index for each, index in enumerate(point))
        return None if -1 in new else new

    return te.SparseTensor(relocation(t._node, numbering, shape), t._engine), regrouped(cells, place)


def transposing(random, t, cells, axis):
    axes = random.permutation(t.ndim).tolist()
    return t.transpose(axes), regrouped(cells, lambda point: tuple(point[each] for each in axes))


def reshaping(random, t, cells, axis):
    if axis and (size := t.shape[axis - 1] * t.shape[axis]) <= LONGEST:
        return t.reshape((*t.shape[: axis - 1], size, *t.shape[axis + 1 :])), regrouped(
            cells, lambda p: (*p[: axis - 1], p[axis - 1] * t.shape[axis] + p[axis], *p[axis + 1 :])
        )
    return t[(*[slice(None)] * axis, None)], regrouped(cells, lambda point: (*point[:axis], 0, *point[axis:]))


def reducing(random, t, cells, axis):
    axes = {axis, *(each for each in range(t.ndim) if random.random() < 0.2)}
    name, combine = pick(random, [("sum", sum), ("max", max)])
    totals = regrouped(cells, lambda point: tuple(0 if each in axes else i for each, i in enumerate(point)), combine)
    return getattr(t, name)(tuple(axes), keepdims=True), totals


def finding_the_greatest(random, t, cells, axis):
    ranked = {point: (-value, point[axis]) for point, value in cells.items()}
    best = regrouped(ranked, lambda point: replaced(point, axis, 0), min)
    return (t.argmax(axis, keepdims=True) % 7).prune(), {point: i % 7 for point, (_, i) in best.items() if i % 7}


def coarsening(random, t, cells, axis):
    length = pick(random, [2, 3, -(-t.shape[axis] // 2)])
    totals = regrouped(cells, lambda point: replaced(point, axis, point[axis] // length))
    return t.coarsen({axis: length}, boundary="pad").sum(), totals


def joining(random, t, cells, axis):
    if 2 * (size := t.shape[axis]) > LONGEST:
        return t, cells
    later = {replaced(point, axis, point[axis] + size): 2 * value for point, value in cells.items()}
    return te.concatenate([t, t * 2], axis), cells | later


def broadcasting(random, t, cells, axis):
    wide = np.broadcast_to(t[(*[slice(None)] * axis, None)], (*t.shape[:axis], 2, *t.shape[axis:]))
    return wide, {(*point[:axis], i, *point[axis:]): value for point, value in cells.items() for i in range(2)}


def adding(random, t, cells, axis):
    flipped = regrouped(cells, lambda point: replaced(point, axis, t.shape[axis] - 1 - point[axis]))
    return t + t.flip(axis), {point: cells.get(point, 0) + flipped.get(point, 0) for point in cells | flipped}


def scaling(random, t, cells, axis):
    greatest = regrouped(cells, lambda point: replaced(point, axis, 0), max)
    scaled = {point: value * greatest[replaced(point, axis, 0)] for point, value in cells.items()}
    return t * t.max(axis, keepdims=True), scaled


SELECTING = [slicing, slicing, dropping, dropping, taking, relocating, relocating, transposing]
COMPUTING = [reshaping, reducing, reducing, finding_the_greatest, coarsening, joining, broadcasting, adding, scaling]


def run_chain(seed, engine, folder, operations):
    """Return the plans of the chain's steps as text."""
    random, plans = np.random.default_rng(seed), []
    shape = pick(random, SHAPES)
    cells = some_cells(random, shape, 40)
    t, story = tensor_of(cells, shape, engine, store=tempfile.mkdtemp(dir=folder)), [f"seed {seed} starts with {shape}"]
    for _ in range(4):
        if not (cells and t.ndim < 5 and max(cells.values()) < 2**30):
            break
        operation = pick(random, operations)
        t, cells = operation(random, t, cells, int(random.integers(t.ndim)))
        story.append(f"{operation.__name__} gives {t.shape}")
        plans.append(explained(t))
        with Job(engine) as job:
            scan = open_entries_of(job, t._node, SinkKind.ORDERED)
            check_scan(random, job.local_task(), scan, t.shape, cells, "\n".join([*story, plans[-1]]))
    return "\n".join(plans)


@pytest.fixture
def short_parts(monkeypatch):
    """Stores have several parts, so that narrowing a scan leaves some of them out."""
    monkeypatch.setattr(writing, "_PART_ENTRIES", (7, 7))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def missing_steps(engine, folder, operations, count, steps):
    """Run `count` chains, and return those of the `steps` that none of their plans had."""
    plans = "\n".join(run_chain(seed, engine, folder, operations) for seed in seeds(count))
    return [step for step in steps if step not in plans]


def test_selections_match_a_dict(engine, tmp_path, short_parts):
    steps = ["select", "row by row", "move labels", "pick by index arrays", "flip", "transpose"]
    assert not missing_steps(engine, tmp_path, SELECTING, 60, steps)


def test_computations_match_a_dict(engine, tmp_path, short_parts):
    steps = ["combine neighbours", "accumulate", "sort and combine", "by group", "broadcast", "align", "hold in memory"]
    assert not missing_steps(engine, tmp_path, SELECTING + 2 * COMPUTING, 50, steps)


def test_computations_match_a_dict_if_nothing_can_be_held(tiny, tmp_path, short_parts, monkeypatch):
    monkeypatch.setattr(Limits, "accumulable", 0)
    monkeypatch.setattr(planner, "Lowering", lambda limits, _: Lowering(limits, 0))
    steps = ["combine neighbours", "sort and combine", "broadcast", "look up"]
    assert not missing_steps(tiny, tmp_path, SELECTING + 2 * COMPUTING, 25, steps)


@pytest.mark.parametrize("shape", [(9, 4), (2**62, 4), (2**62, 2**40)])
@pytest.mark.parametrize("skipped", [0, 2**16], ids=["each row by itself", "all rows between"])
def test_rows_that_are_looked_up_match_rows_that_are_scanned(engine, monkeypatch, shape, skipped):
    monkeypatch.setattr(lookup, "_SKIPPED", skipped)
    monkeypatch.setattr(indexing, "_WORTH_SKIPPING", skipped)
    cells, rows = some_cells(np.random.default_rng(0), shape, 40), landmarks(shape[0])[::2]
    picked = tensor_of(cells, shape, engine)[rows]
    assert ("pick by index arrays" in explained(picked)) == (not skipped)
    assert entries_of(picked) == moved_cells(cells, [np.array(rows), range(shape[1])])


@pytest.mark.parametrize("most", [1, 64], ids=["one box around them", "each by itself"])
@pytest.mark.parametrize("operation", [dropping, transposing, joining, adding])
def test_several_slices_of_one_node_match_a_dict(engine, monkeypatch, most, operation):
    monkeypatch.setattr(slices, "_MAX_BOXES", most)
    random, shape = np.random.default_rng(1), (9, 2**61)
    cells = some_cells(random, shape, 40)
    t, cells = operation(random, tensor_of(cells, shape, engine), cells, 0)
    parts = [slicing(random, t, cells, 0) for _ in range(5)]
    assert list(map(entries_of, te.persist(*(part for part, _ in parts)))) == [wanted for _, wanted in parts]


@pytest.mark.parametrize("key", [slice(None, None, 2), slice(1, -1, 3), slice(None, None, -2)])
def test_a_step_through_what_a_drop_leaves_lists_no_positions(engine, key):
    shape, random = (2**60, 2), np.random.default_rng(0)
    cells = some_cells(random, shape, 40)
    t, cells = dropping(random, tensor_of(cells, shape, engine), cells, 0)
    assert entries_of(t[key]) == moved_cells(cells, [range(t.shape[0])[key], range(2)])


@pytest.mark.parametrize("length", [2**20, 2**32, 3**25])
def test_windows_may_have_more_cells_than_64_bits_count(engine, length):
    shape, cells = (length + 1, length + 2), {(0, 0): 6, (length, 1): 4, (length, length): 2, (length, length + 1): 8}
    t, windows = tensor_of(cells, shape, engine), {0: length, 1: length}
    means = t.coarsen(windows, boundary="pad").mean().todense()
    np.testing.assert_allclose(means, [[6 / length**2, 0], [4 / length, 5]])
    assert t.coarsen(windows, boundary="pad").min().todense().tolist() == [[0, 0], [0, 2]]
    sums = (t + 1.0).coarsen(windows, boundary="pad").sum().todense()
    np.testing.assert_allclose(sums, [[float(length**2 + 6), 2 * length], [length + 4, 12]], rtol=1e-15)
