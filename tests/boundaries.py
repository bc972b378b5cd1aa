"""Shapes at the limits of each width of key, and plain Python models of what is done with them."""

import bisect

import numpy as np
from hypothesis import settings

import tensor_engine as te
from tensor_engine.model import Block, KeySpace, Runs, complement, key_at, normalized
from tensor_engine.store import cut
from tests.tensor.models import pick

#: These have just up to, or just over, 2**32, 2**50, 2**63 and 2**64 cells. The first two are small.
SHAPES = [
    (5, 6, 7),
    (6, 1, 5),
    (2**32,),
    (2**63 - 1,),
    (2**16, 2**16),
    (2**30, 4),
    (4, 2**30),
    (2**30 + 1, 4),
    (2**27, 4, 8),
    (2**48, 4),
    (2**25 + 1, 2**25 - 1),
    (3, 2**49 - 1),
    (2**61 - 1, 4),
    (2**59, 4, 4),
    (2**62, 4),
    (4, 2**62),
    (2**32, 1, 2**32),
    (4, 2**60, 4),
    (2**62, 5),
    (3, 2**40, 2**40),
    (2**63 - 1, 3, 2**63 - 1),
]


def seeds(count):
    """Return `count` fixed seeds, so that a test can rely on the shortcuts that they reach. A soak adds random ones."""
    more = 0 if settings().derandomize else settings().max_examples
    return [*range(count), *np.random.default_rng().integers(2**32, size=more).tolist()]


def landmarks(size):
    """Return a few positions at both ends and in the middle of an axis, so that random points often meet."""
    return sorted({index for index in (0, 1, 2, 3, size // 2, size - 3, size - 2, size - 1) if 0 <= index < size})


def some_positions(random, size):
    return [index for index in landmarks(size) if random.random() < 0.4]


def some_cells(random, shape, count):
    """Return up to `count` entries with positive values, as a dict in the order of their keys."""
    points = {tuple(pick(random, landmarks(size)) for size in shape) for _ in range(count * all(shape))}
    return {point: int(random.integers(1, 9)) for point in sorted(points)}


def tensor_of(cells, shape, engine, **options):
    coords = np.array(list(cells), np.int64).reshape(-1, len(shape))
    return te.from_coords(coords, np.array(list(cells.values()), np.int64), shape, engine=engine, **options)


def block_of(shape, cells):
    space, points = KeySpace(shape), sorted(cells)
    return Block(space.array(list(map(space.offset, points))), np.array([cells[each] for each in points], np.int64))


def pairs_of(blocks):
    """Return the key and the value of each entry as Python numbers."""
    return [(key_at(block.keys, row), block.values.item(row)) for block in blocks for row in range(len(block))]


def some_range(random, size):
    start, last = sorted(pick(random, landmarks(size)) for _ in range(2))
    return normalized(range(start, last + 1, pick(random, [1, 1, 2, 3, max(1, size // 2)])))


def some_span(random, size):
    """Return ascending positions of an axis as a range, an array or runs."""
    kind = random.integers(5)
    if kind < 2 or not size:
        return range(size)
    if kind == 2:
        return some_range(random, size)
    positions = np.array(some_positions(random, size), np.int64)
    return positions if kind == 3 else complement(positions, size)


def _ranges_of(span):
    if isinstance(span, Runs):
        runs = zip(span.starts.tolist(), np.diff(span.offsets).tolist(), strict=True)
        return [range(start, start + length) for start, length in runs]
    return [span] if isinstance(span, range) else [range(index, index + 1) for index in span.tolist()]


def place_in(span, index):
    """Return the place of a position in a span, or None if the span does not have it."""
    before = 0
    for run in _ranges_of(span):
        if index in run:
            return before + run.index(index)
        before += len(run)
    return None


def position_at(span, place):
    for run in _ranges_of(span):
        if place < len(run):
            return run[place]
        place -= len(run)
    raise IndexError(place)


def moved_cells(cells, old, new=None):
    """Return the cells that lie in the `old` spans, at their places in those, or at the same places of `new` ones."""
    found = {tuple(map(place_in, old, point)): value for point, value in cells.items()}
    found = {places: value for places, value in found.items() if None not in places}
    return found if new is None else {tuple(map(position_at, new, places)): value for places, value in found.items()}


def check_scan(random, task, scan, shape, cells, note=""):
    """Check that a scan has these cells however it is read, also after it is narrowed once and twice."""
    space, expected = KeySpace(shape), pairs_of([block_of(shape, cells)])
    near = {key + step for key, _ in expected for step in (-1, 0, 1)} | {0, space.cells - 1}
    near = sorted(key for key in near if 0 <= key < space.cells)
    for _ in range(3):
        blocks, keys = list(scan.read(task)), [key for key, _ in expected]
        assert pairs_of(blocks) == expected, note
        assert all(len(each) and each.keys.dtype == space.dtype for each in blocks), note
        assert scan.count >= len(keys) and all(scan.first <= key for key in keys), note
        first_keys = list(scan.first_keys(2))
        assert [key for key, _ in first_keys] == sorted(key for key, _ in first_keys), note
        for bound in keys[::5]:
            assert sum(count for key, count in first_keys if key <= bound) >= bisect.bisect(keys, bound), note
        assert pairs_of(block for each in cut(scan, 16) for block in each.read(task)) == expected, note
        if wanted := [key for key in near if random.random() < 0.5]:
            found = pairs_of(scan.find(task, space.array(wanted)))
            assert found == [pair for pair in expected if pair[0] in wanted], note
        low, high = sorted(pick(random, [*near, space.cells]) for _ in range(2))
        low, high = pick(random, [(low, high), (0, high), (low, None)])
        scan = scan.narrow(low, high)
        expected = [(key, value) for key, value in expected if low <= key and (high is None or key < high)]
