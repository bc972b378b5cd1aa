"""Projections, and the orders that they leave."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.model import Block, KeySpace, Projection, sorted_by_groups
from tests import boundaries

SHAPES = [
    (7, 300),
    (2**16, 2**16),
    (3, 2**32 // 3),
    (2**31, 2),
    (33_554_467, 33_554_393),
    (5, 2**60),
    (9, 8, 70),
    (3, 2**40, 2**40),
]


def some_keys(shape, seed):
    """Sorted ones at and beside the ends of a few rows, where a rounded division would go wrong."""
    random, space = np.random.default_rng(seed), KeySpace(shape)
    rows = random.choice([0, shape[0] - 1, *random.integers(0, shape[0], 3)], 600)
    rest = [random.choice([0, size - 1, *random.integers(0, size, 60)], 600) for size in shape[1:]]
    coords = np.unique(np.stack([rows, *rest], axis=1), axis=0)
    return space, coords, space.encode(coords)


@settings(max_examples=150)
@given(st.sampled_from(SHAPES), st.integers(0, 99), st.data())
def test_projections_match_coordinates(shape, seed, data):
    space, coords, keys = some_keys(shape, seed)
    axes = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, len(shape)))]
    projection = Projection(space, axes)
    np.testing.assert_array_equal(projection.target.decode(projection.keys(keys)), coords[:, axes])
    if projection.keeps_order:
        distinct, edges = projection.stretches(keys)
        assert len(distinct) == len(np.unique(coords[:, axes], axis=0))
        np.testing.assert_array_equal(distinct.repeat(np.diff(edges), axis=0), projection.keys(keys))
    if len(axes) == len(shape):
        order = np.lexsort(coords[:, axes[::-1]].T)
        block = sorted_by_groups(Block(projection.keys(keys), np.arange(len(keys))), projection.ordered_within)
        assert block is None or block.values.tolist() == order.tolist()


@pytest.mark.parametrize("shape", boundaries.SHAPES, ids=str)
def test_every_projection_at_the_limits_of_each_key_width(shape):
    points = list(itertools.product(*map(boundaries.landmarks, shape)))
    block = boundaries.block_of(shape, dict.fromkeys(points, 0))
    for count in range(len(shape) + 1):
        for axes in itertools.permutations(range(len(shape)), count):
            projection = Projection(KeySpace(shape), axes)
            offsets = [projection.target.offset([point[axis] for axis in axes] or [0]) for point in points]
            np.testing.assert_array_equal(projection.keys(block.keys), projection.target.array(offsets), strict=True)
            assert projection.keeps_order == (offsets == sorted(offsets))
            if projection.keeps_order:
                # Each key is repeated, so that the ends of long stretches are searched for.
                distinct, edges = projection.stretches(block.keys.repeat(20, axis=0))
                np.testing.assert_array_equal(distinct, projection.target.array(sorted(set(offsets))), strict=True)
                assert edges.tolist() == [20 * offsets.index(each) for each in sorted(set(offsets))] + [
                    20 * len(points)
                ]


@given(st.sampled_from([1, 3, 40]), st.sampled_from(["i1", "f4", "c16"]), st.integers(0, 99))
def test_sorting_by_groups_is_stable_or_declined(runs, dtype, seed):
    random = np.random.default_rng(seed)
    keys = np.concatenate([np.sort(random.integers(0, 50, 900 // runs)) * 1000 + run // 2 for run in range(runs)])
    block = Block(keys.astype("u4"), random.integers(0, 99, len(keys)).astype(dtype))
    found, order = sorted_by_groups(block, 1000), np.argsort(keys, kind="stable")
    assert [array.tolist() for array in found.arrays] == [array[order].tolist() for array in block.arrays]
    assert runs < 3 or sorted_by_groups(block[::-1], 1000) is None


@settings(max_examples=100)
@given(
    st.sampled_from([shape for shape in SHAPES if len(shape) == 2]),
    st.sampled_from([(0,), (1,), (1, 0)]),
    st.integers(150, 3000),
    st.booleans(),
)
def test_projections_of_long_rows(shape, axes, count, is_shuffled):
    random, space = np.random.default_rng(count), KeySpace(shape)
    rows = np.sort(random.integers(0, 3, count)) + random.choice([0, shape[0] - 3])
    coords = np.stack([rows, random.choice([0, shape[1] - 1, *random.integers(0, shape[1], 9)], count)], axis=1)
    if is_shuffled:  # The ends stay, so the rows still seem to be long.
        coords[1:-1:50, 0] = random.integers(0, shape[0], len(coords[1:-1:50]))
    projection = Projection(space, axes)
    np.testing.assert_array_equal(projection.target.decode(projection.keys(space.encode(coords))), coords[:, axes])
