"""How an array is divided into chunks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from tensor_engine.model import Array, KeySpace

#: Storage that has no chunks of its own is read in slabs that span this many bytes.
VIRTUAL_CHUNK_BYTES = 2**20


class AxisChunks:
    """The chunking of one axis, which is cut every `step` cells, or else at `edges`, which run from 0 to its size."""

    def __init__(self, size: int, step: int = 0, edges: Array | None = None) -> None:
        self.size, self.edges = size, edges
        if edges is None:
            self.step = self.longest = max(1, min(step or size, size))
            self.count = -(-size // self.step)
        else:
            self.step, self.longest, self.count = 0, int(np.diff(edges).max()), len(edges) - 1

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        """Return the chunking whose chunks have the given lengths. Some of them may be empty."""
        if all(length == lengths[0] for length in lengths[:-1]) and 0 < lengths[-1] <= lengths[0]:
            return cls(sum(lengths), lengths[0])
        return cls(sum(lengths), edges=np.cumsum([0, *lengths])) if sum(lengths) else cls(0)

    def chunk_of(self, indices: Any) -> Any:
        """Return the number of the chunk that holds a cell, or an array of such numbers for an array of cells."""
        return indices // self.step if self.edges is None else self.edges.searchsorted(indices, "right") - 1

    def start_of(self, chunks: Any) -> Any:
        return chunks * self.step if self.edges is None else self.edges[chunks]

    def span(self, chunk: int) -> slice:
        return slice(int(self.start_of(chunk)), min(int(self.start_of(chunk + 1)), self.size))

    def common(self, other: "AxisChunks") -> "AxisChunks":
        """Return the chunking that cuts only where both this chunking and `other` do."""
        if self.edges is None:
            return AxisChunks(self.size, math.lcm(self.step, other.step)) if other.edges is None else other.common(self)
        inner = self.edges[self.edges < self.size]
        return AxisChunks(self.size, edges=np.append(inner[other.start_of(other.chunk_of(inner)) == inner], self.size))


def regular_grid(shape: Sequence[int], chunks: Sequence[int]) -> tuple[AxisChunks, ...]:
    return tuple(AxisChunks(size, step) for size, step in zip(shape, chunks, strict=True))


def virtual_grid(
    shape: Sequence[int], itemsize: int, strides: Sequence[int] = (), nbytes: int = VIRTUAL_CHUNK_BYTES
) -> tuple[AxisChunks, ...]:
    """Return chunkings for flat storage that has no chunks, such that each chunk spans about `nbytes` of it.

    `strides` are the storage's strides in bytes, and are by default those of C order.
    """
    strides = strides or [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    chunks = [nbytes // max(1, abs(stride)) or 1 for stride in strides]
    return regular_grid(shape, chunks)


def boxes(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Cut a shape into boxes of at most `cells` cells, but at least one, and yield the slices of each.

    Each box is the next stretch of cells in row-major order.
    """
    grid = regular_grid(shape, [cells // (math.prod(shape[axis + 1 :]) or 1) or 1 for axis in range(len(shape))])
    numbers = KeySpace(chunking.count for chunking in grid)
    for number in range(numbers.cells):
        yield tuple(map(AxisChunks.span, grid, numbers.point(number)))
