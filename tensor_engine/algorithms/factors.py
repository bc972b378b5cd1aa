"""The factor matrices of a decomposition, in memory or in files. Only the driver writes them, and tasks read rows."""

import itertools
import mmap
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.algorithms.lanes import aligned_zeros, padded_width
from tensor_engine.model import Array, stable_order, stretches
from tensor_engine.runtime import DriverShare
from tensor_engine.sources import DenseTensor, Source, as_source

WINDOW_BYTES = 2**21

# A slab times a square matrix takes about this many multiplications. A slab then stays in the cache through an update,
# and OpenBLAS starts no threads, which would spin on the cores that the tasks need.
_SLAB_PRODUCTS = 2**18


class Factors(ABC):
    #: The bytes that `stack_for` takes for each entry.
    entry_bytes = 0

    def __init__(self, shape: Sequence[int], rank: int, dtype: np.dtype[Any], memory: int) -> None:
        self.shape, self.rank, self.dtype, self.width = tuple(shape), rank, dtype, padded_width(rank)
        fitting = DriverShare.CHUNK.of(memory) // (16 * rank)  # Each number is allowed twice the size of a float64.
        self.slab_rows = max(1, min(fitting, max(256, _SLAB_PRODUCTS // max(16, rank**2))))

    @abstractmethod
    def read(self, axis: int, rows: slice) -> Array: ...

    @abstractmethod
    def write(self, axis: int, start: int, rows: Array) -> None: ...

    @abstractmethod
    def stack_for(self, axes: Sequence[int], coords: Array) -> tuple[Array, Array]:
        """Return the factor rows that a batch of entries needs, stacked in one matrix, and each factor's offset in it.

        ``coords[k]`` has the entries' indices on the axis ``axes[k]``. For k from 1 on, an entry's row is then at
        ``offsets[k] + coords[k]``, and `coords` may be renumbered in place to make that so.
        """

    def discard(self) -> None:  # noqa: B027
        """Delete the files that hold these factors, if there are any."""

    def slabs(self, axis: int) -> Iterator[slice]:
        size = self.shape[axis]
        return (slice(start, min(start + self.slab_rows, size)) for start in range(0, size, self.slab_rows))

    def rewrite(self, axis: int, function: Callable[[slice], Array]) -> Array:
        """Overwrite the factor of `axis` piece by piece, and return its new Gram matrix.

        `function` takes a slice of rows, and returns their new values.
        """
        gram = np.zeros((self.rank, self.rank))
        for slab in self.slabs(axis):
            rows = function(slab)
            gram += rows.T @ rows
            self.write(axis, slab.start, rows)
        return gram

    def scale(self, axis: int, multipliers: Array) -> None:
        for slab in self.slabs(axis):
            self.write(axis, slab.start, self.read(axis, slab) * multipliers)


class HeldFactors(Factors):
    def __init__(self, shape: Sequence[int], rank: int, dtype: np.dtype[Any], memory: int) -> None:
        super().__init__(shape, rank, dtype, memory)
        self.offsets = np.array(list(itertools.accumulate(shape[:-1], initial=0)), np.uint64)
        self.stacked = aligned_zeros((sum(shape), self.width), dtype)

    def matrix(self, axis: int) -> Array:
        return self.stacked[int(self.offsets[axis]) :][: self.shape[axis], : self.rank]

    def packed(self) -> list[Array]:
        """Return the factor matrices as contiguous arrays, without the extra columns that pad their rows for SIMD.

        They take over the memory in which this object holds them, so it must not be used again.
        """
        rows = self.stacked.reshape(-1)[: len(self.stacked) * self.rank].reshape(-1, self.rank)
        for start in range(0, len(rows) * (self.rank < self.width), self.slab_rows):
            rows[start : start + self.slab_rows] = self.stacked[start : start + self.slab_rows, : self.rank]
        return np.split(rows, self.offsets[1:].tolist())

    def read(self, axis: int, rows: slice) -> Array:
        return self.matrix(axis)[rows]

    def write(self, axis: int, start: int, rows: Array) -> None:
        self.matrix(axis)[start : start + len(rows)] = rows

    def stack_for(self, axes: Sequence[int], coords: Array) -> tuple[Array, Array]:
        return self.stacked, self.offsets[list(axes)]


class FileFactors(Factors):
    """Factors in one .npy file each. The rows that a batch of entries needs are picked in one sweep through a file."""

    def __init__(self, shape: Sequence[int], rank: int, dtype: np.dtype[Any], memory: int, folder: str) -> None:
        super().__init__(shape, rank, dtype, memory)
        self.entry_bytes = (len(shape) - 1) * (self.width * dtype.itemsize + 8) + 32
        self.paths = [os.path.join(folder, f"{uuid.uuid4().hex}.npy") for _ in shape]
        self._starts = [
            np.lib.format.open_memmap(path, "w+", dtype, (size, rank)).offset  # type: ignore[no-untyped-call]
            for path, size in zip(self.paths, shape, strict=True)
        ]

    def _position(self, axis: int, row: int) -> int:
        return self._starts[axis] + row * self.rank * self.dtype.itemsize

    def read(self, axis: int, rows: slice) -> Array:
        count, offset = (rows.stop - rows.start) * self.rank, self._position(axis, rows.start)
        return np.fromfile(self.paths[axis], self.dtype, count, offset=offset).reshape(-1, self.rank)

    def write(self, axis: int, start: int, rows: Array) -> None:
        with open(self.paths[axis], "r+b") as file:
            file.seek(self._position(axis, start))
            file.write(np.ascontiguousarray(rows, self.dtype).data)

    def stack_for(self, axes: Sequence[int], coords: Array) -> tuple[Array, Array]:
        wanted = []
        for indices in coords[1:]:
            ordered, order = stable_order(indices.astype(np.uint64))
            rows, edges = stretches(ordered)
            indices[order] = np.arange(len(rows)).repeat(np.diff(edges))
            wanted.append(rows.astype(np.int64))
        offsets = [0, *itertools.accumulate(map(len, wanted))]
        stacked = aligned_zeros((offsets[-1], self.width), self.dtype)
        for axis, rows, offset in zip(axes[1:], wanted, offsets, strict=False):
            self._pick(axis, rows, stacked[offset:, : self.rank])
        return stacked, np.array([0, *offsets[:-1]], np.uint64)

    def _pick(self, axis: int, rows: Array, out: Array) -> None:
        """Copy the ascending `rows` of a factor to `out`.

        Mapped pages count as resident memory, so only one window of the file is mapped at a time.
        """
        step, done = max(1, WINDOW_BYTES // (self.rank * self.dtype.itemsize)), 0
        with open(self.paths[axis], "rb") as file:
            while done < len(rows):
                first = int(rows[done])
                some = rows[done : rows.searchsorted(first + step)] - first
                start, stop = self._position(axis, first), self._position(axis, first + int(some[-1]) + 1)
                margin = start % mmap.ALLOCATIONGRANULARITY
                with mmap.mmap(
                    file.fileno(), stop - start + margin, access=mmap.ACCESS_READ, offset=start - margin
                ) as pages:
                    out[done : done + len(some)] = (
                        np.frombuffer(pages, self.dtype, offset=margin).reshape(-1, self.rank).take(some, 0)
                    )
                done += len(some)

    def discard(self) -> None:
        for path in self.paths:
            os.unlink(path)


def mapped(path: str) -> Source:
    return as_source(np.load(path, mmap_mode="r"))


class Factor(np.ndarray[Any, Any], DenseTensor):  # type: ignore[misc]
    """A factor matrix of a CP decomposition that is in memory, as a NumPy array that is also a `DenseTensor`.

    Factors in files are DenseTensors, so this lets the same code work on both kinds.
    """

    _offset = 0

    @property
    def _source(self) -> Source:  # type: ignore[override]
        return as_source(self.view(np.ndarray))

    @property
    def _strides(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.strides

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))
