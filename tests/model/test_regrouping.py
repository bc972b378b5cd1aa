"""Giving positions other numbers, against the same done on coordinates."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.model import Block, KeySpace, regrouping, renumbered, sorted_within
from tests.boundaries import SHAPES, block_of, pairs_of, some_cells
from tests.plan.plans import counting


@settings(max_examples=200)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_renumbering_matches_coordinates_while_other_axes_grow(shape, data):
    growth = st.sampled_from([0, 0, 1, 3, 2**33])
    target = [size + data.draw(growth) for size in shape]
    moved = data.draw(st.sets(st.sampled_from(range(len(shape))), max_size=2))
    numbering = {
        axis: np.array(data.draw(st.permutations(range(-1, min(target[axis], 7))))[: shape[axis]], np.int32)
        for axis in moved
    }
    coords = np.argwhere(np.ones(shape))
    block = Block(KeySpace(shape).encode(coords), np.arange(len(coords)))
    found = renumbered(KeySpace(shape), KeySpace(target), numbering, block)
    for axis, numbers in numbering.items():
        coords[:, axis] = numbers[coords[:, axis]]
    kept = np.flatnonzero((coords >= 0).all(axis=1))
    assert found.values.tolist() == kept.tolist()
    assert KeySpace(target).decode(found.keys).tolist() == coords[kept].tolist()


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if min(shape) < 9], ids=str)
@pytest.mark.parametrize("more", [0, 1])
def test_renumbering_one_axis_at_the_limits_of_each_key_width(monkeypatch, shape, more):
    calls, random = counting(monkeypatch, regrouping, "run_loop"), np.random.default_rng(more)
    axis, cells = int(np.argmin(shape)), some_cells(random, shape, 40)
    target = [size + more * (each == axis) for each, size in enumerate(shape)]
    numbers = random.permutation(np.arange(-1, target[axis], dtype=np.int32))[: shape[axis]]
    found = renumbered(KeySpace(shape), KeySpace(target), {axis: numbers}, block_of(shape, cells))
    points = [(*point[:axis], int(numbers[point[axis]]), *point[axis + 1 :]) for point in cells]
    moved = zip(points, cells.values(), strict=True)
    assert pairs_of([found]) == [(KeySpace(target).offset(point), value) for point, value in moved if -1 not in point]
    assert bool(calls) == (math.prod(target) < 2**63)


@pytest.mark.parametrize(("dtype", "end"), [("u4", 2**32), ("u8", 2**64)])
@pytest.mark.parametrize("width", [1, 63, 64, 65, 1000, 2**20])
def test_sorting_within_rows_matches_numpy_up_to_the_last_key(monkeypatch, dtype, end, width):
    calls, random = counting(monkeypatch, regrouping._kernels, "sort_rows"), np.random.default_rng(width)
    rows = [end // width - back for back in (4, 2, 1)]
    columns = list({0, width - 1, *random.integers(width, size=40).tolist()})
    keys = np.array([row * width + int(column) for row in rows for column in random.permutation(columns)], dtype)
    found = sorted_within(Block(keys, np.arange(len(keys))), width)
    assert pairs_of([found]) == sorted(zip(keys.tolist(), range(len(keys)), strict=True))
    assert bool(calls) == (width < 2**20)


@pytest.mark.parametrize("dtypes", [[], ["?"], ["f2"], ["f4"], ["c8"], ["c16"], ["i8", "u1"]])
def test_sorting_within_rows_moves_columns_of_any_type(dtypes):
    random = np.random.default_rng(0)
    keys = np.concatenate([row * 70 + random.permutation(70)[:30] for row in (0, 1, 5)]).astype("u4")
    block = Block(keys, *(random.integers(0, 99, 180).astype(dtype)[::2] for dtype in dtypes))
    for found, expected in zip(sorted_within(block, 70).arrays, block.take(keys.argsort()).arrays, strict=True):
        assert found.dtype == expected.dtype and np.array_equal(found, expected)


@given(st.integers(0, 99), st.booleans())
def test_renumbering_long_rows_whose_keys_come_in_any_order(seed, is_shuffled):
    random, space = np.random.default_rng(seed), KeySpace((6, 90))
    keys, numbers = np.flatnonzero(random.random(540) < 0.7).astype("u4"), random.integers(-1, 3, 6)
    if is_shuffled:
        places = random.integers(0, len(keys), 8)
        keys[places] = keys[places[::-1]]
    found = renumbered(space, KeySpace((3, 90)), {0: numbers}, Block(keys, keys))
    kept = keys[numbers[keys // 90] >= 0]
    assert found.values.tolist() == kept.tolist()
    assert found.keys.tolist() == (numbers[kept // 90] * 90 + kept % 90).tolist()
