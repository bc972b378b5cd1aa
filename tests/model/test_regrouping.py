"""Giving positions other numbers, against the same done on coordinates."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.model import Block, KeySpace, renumbered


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
