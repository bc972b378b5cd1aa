"""Moving boxes of cells, against the same done on coordinates."""

import numpy as np

from tensor_engine.model import Box, KeySpace, Runs, complement, move
from tests.boundaries import (
    SHAPES,
    block_of,
    moved_cells,
    pairs_of,
    seeds,
    some_cells,
    some_positions,
    some_range,
    some_span,
)
from tests.tensor.models import pick


def some_target(random, length):
    """Return the size of an axis, and a span of `length` positions on it."""
    more = min(pick(random, [0, 0, 1, 3, 2**33]), 2**63 - 1 - length)
    gaps = np.array(some_positions(random, length + more)[:more], np.int64)
    span = pick(random, [range(length), range(more, length + more), complement(gaps, length + more)[:length]])
    if length < 9 and random.random() < 0.3:
        return 3 * length + 1, pick(random, [range(1, 3 * length, 3), np.arange(1, 3 * length, 3)])
    return length + more, span


def test_a_moved_box_matches_coordinates():
    stretches, cuts = set(), set()

    for seed in seeds(600):
        random = np.random.default_rng(seed)
        shape = pick(random, SHAPES)
        old, cells = [some_span(random, size) for size in shape], some_cells(random, shape, 40)
        if random.random() < 0.3:
            old = [pick(random, [range(shape[0]), some_range(random, shape[0])]), *map(range, shape[1:])]
        sizes, new = zip(*(some_target(random, len(span)) for span in old), strict=True)
        source, target = Box(KeySpace(shape), old), Box(KeySpace(sizes), new)
        block, inside = block_of(shape, cells), moved_cells(cells, old)
        found, expected = move(block, source, target), block_of(sizes, moved_cells(cells, old, new))
        assert pairs_of([found]) == pairs_of([expected]), seed
        assert (found.keys.dtype, found.keys.shape) == (expected.keys.dtype, expected.keys.shape), seed
        for places, point in zip(inside, moved_cells(cells, old, old), strict=True):
            rank, key = source.inner.offset(places), source.space.offset(point)
            assert (source.key(rank), source.rank(key), source.rank(key + 1)) == (key, rank, rank + 1), seed
        if inside and source.is_stretch and target.is_stretch:
            stretches.add((source.space.key_bytes, target.space.key_bytes, not source.cuts))
        elif inside:
            cuts.update((type(cut._span), cut.lookup is not None) for cut in source.cuts.values())

    assert stretches >= {(4, 4, True), (4, 8, True), (8, 8, True), (8, 16, True), (4, 4, False), (8, 8, False)}
    assert cuts == {(range, False), (np.ndarray, False), (np.ndarray, True), (Runs, False), (Runs, True)}
