"""Checking answers that are too large for a peer to compute in memory."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def checksum(axes: Sequence[np.ndarray], weights: np.ndarray | None = None) -> int:
    """Return the sum of a hash of each 3-D point times its whole-number weight.

    Neither the order of the points nor summing repeated ones changes it.
    """
    hashes = sum(axis.astype(np.uint64) * factor for axis, factor in zip(axes, _FACTORS, strict=True))
    hashes ^= hashes >> np.uint64(29)
    hashes *= _FACTORS[0]
    return int((hashes if weights is None else hashes * weights.astype(np.uint64)).sum())


def ordered_checksum(blocks: Iterable[tuple[np.ndarray, np.ndarray | None]], axes: Sequence[int] = (0, 1, 2)) -> int:
    """Return the checksum of blocks of points and weights, and exit unless the points strictly ascend."""
    total, previous = 0, [-1]
    for points, weights in blocks:
        i, j, k = (np.diff(column) for column in points.T)
        if points[0].tolist() <= previous or (np.where(i, i, np.where(j, j, k)) <= 0).any():
            raise SystemExit(f"The block that starts at {points[0]} is out of order.")
        total, previous = total + checksum([points[:, axis] for axis in axes], weights), points[-1].tolist()
    return total % 2**64


def distinct_checksum(blocks: Iterable[Sequence[np.ndarray]], shape: tuple[int, ...], source=None) -> int:
    """Return the checksum of the distinct points in blocks of axes. The bits of a float32 `source` are the weights."""
    named = np.zeros(math.prod(shape), bool)
    for axes in blocks:
        named[np.ravel_multi_index(tuple(axes), shape)] = True
    total, step = 0, source.chunks[0] if source is not None else 64
    for start in range(0, shape[0], step):
        mask = named.reshape(shape)[start : start + step]
        i, j, k = np.nonzero(mask)
        weights = None if source is None else source[start : start + step][mask].view(np.uint32)
        total += checksum([i + start, j, k], weights)
    return total % 2**64


def require_equal(name: str, actual: int, expected: int) -> None:
    if actual != expected % 2**64:
        raise SystemExit(f"{name}: the checksum is wrong.")
