"""Tests of where entries lie. Each takes coordinates by axis, and gives a mask of the entries to keep."""

from collections.abc import Callable, Mapping

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.model.block import Block
from tensor_engine.model.box import Span, within
from tensor_engine.model.space import KeySpace


def filtered(space: KeySpace, test: Callable[[Array], Array], block: Block) -> Block:
    return block.where(test(space.decode(block.keys, by_axis=True)))


def point_hashes(salt: int, coords: Array) -> Array:
    """SplitMix64's mixing function after each axis. Users rely on a seed's split, so this must never change."""
    state = np.full(coords.shape[1], salt, np.uint64)
    for axis in coords.view(np.uint64):
        state += (axis + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
    return state


def in_share(salt: int, fraction: float, is_inside: bool, coords: Array) -> Array:
    """Whether the hash of each point is among the lowest `fraction` of all hashes, or else whether it is not."""
    return (point_hashes(salt, coords) >> np.uint64(1) < np.uint64(int(fraction * 2**63))) == is_inside


def in_band(lowest: int, highest: int, is_inside: bool, coords: Array) -> Array:
    """Whether the last index minus the one before lies between two bounds, or else whether it does not."""
    offsets = coords[-1] - coords[-2]
    return ((lowest <= offsets) & (offsets <= highest)) == is_inside


def outside_box(box: Mapping[int, Span], coords: Array) -> Array:
    """Whether a point lies outside the ascending positions of some axes."""
    outside = np.zeros(coords.shape[1], bool)
    for axis, span in box.items():
        outside |= ~within(coords[axis].view(np.uint64), span) if len(span) else True
    return outside
