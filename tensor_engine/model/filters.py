"""Filters on the positions of entries. Each takes coordinates by axis, and returns a mask of the entries to keep."""

from collections.abc import Callable, Mapping

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.model.block import Block
from tensor_engine.model.box import Span, within
from tensor_engine.model.space import KeySpace


def filtered(space: KeySpace, test: Callable[[Array], Array], block: Block) -> Block:
    return block.where(test(space.decode(block.keys, by_axis=True)))


def point_hashes(salt: int, coords: Array) -> Array:
    """Return a 64-bit hash of each point, by applying SplitMix64's mixing function after each axis.

    Users rely on a seed giving the same split, so this must never change.
    """
    state = np.full(coords.shape[1], salt, np.uint64)
    for axis in coords.view(np.uint64):
        state += (axis + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
    return state


def in_share(salt: int, fraction: float, is_inside: bool, coords: Array) -> Array:
    """Return a mask of the points whose hash is in the lowest `fraction` of all hashes, for a random split.

    `salt` seeds the hash. The mask is inverted unless `is_inside`.
    """
    return (point_hashes(salt, coords) >> np.uint64(1) < np.uint64(int(fraction * 2**63))) == is_inside


def in_band(lowest: int, highest: int, is_inside: bool, coords: Array) -> Array:
    """Return a mask of the points on the diagonals from `lowest` to `highest`. Invert it unless `is_inside`.

    A point's diagonal is its last index minus the one before.
    """
    offsets = coords[-1] - coords[-2]
    return ((lowest <= offsets) & (offsets <= highest)) == is_inside


def outside_box(box: Mapping[int, Span], coords: Array) -> Array:
    """Return a mask of the points outside a box, which is given as ascending positions for some of the axes."""
    outside = np.zeros(coords.shape[1], bool)
    for axis, span in box.items():
        outside |= ~within(coords[axis].view(np.uint64), span) if len(span) else True
    return outside
