"""Dense arrays that results are written to, a chunk or a shard at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensor_engine.cf.packing import PACKING
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import MinMemory
from tensor_engine.sources.adapters import as_source
from tensor_engine.sources.chunks import regular_grid
from tensor_engine.sources.foreign import is_instance
from tensor_engine.sources.source import Index, StoredFile


class TiledSpace(KeySpace):
    """A key space that numbers the cells of a dense array chunk by chunk, so that sorting groups them by chunk.

    The array has the shape `sizes`, and its chunks the shape `steps`. This space's axes are the chunk's index on each
    axis, and then the cell's position within the chunk.
    """

    def __init__(self, sizes: Index, steps: Index) -> None:
        self.sizes, self.steps = sizes, steps
        self.chunks = KeySpace(-(-size // step) for size, step in zip(sizes, steps, strict=True))
        self.chunk_cells = math.prod(steps)
        super().__init__((*self.chunks.shape, *steps))

    def __reduce__(self) -> tuple[Any, ...]:
        return TiledSpace, (self.sizes, self.steps)

    def keys_of(self, coords: Iterable[Array]) -> Array:
        """Return the keys of cells, given their coordinates as an array for each axis of the dense array."""
        axes = list(zip(coords, self.steps, strict=True))
        chunks = [cells // step for cells, step in axes]
        return self.encode(*chunks, *(cells - own * step for own, (cells, step) in zip(chunks, axes, strict=True)))

    def point(self, key: int) -> tuple[int, ...]:
        """Return the coordinates in the dense array of the cell with this key, for use in messages."""
        both = super().point(key)
        return tuple(both[axis] * step + both[len(self.steps) + axis] for axis, step in enumerate(self.steps))

    def chunk_start(self, key: int) -> int:
        return key - key % self.chunk_cells


class DenseTarget:
    """A NumPy, zarr or h5py array that is written to.

    Here a *chunk* is the unit that only one task may write, so for a sharded array it is a shard.
    """

    def __init__(self, array: Any, name: str) -> None:
        is_zarr, is_hdf5 = is_instance(array, "zarr", "Array"), is_instance(array, "h5py", "Dataset")
        if not (is_zarr or is_hdf5 or isinstance(array, np.ndarray)) or isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} must be a NumPy, zarr or h5py array, or a path; got {type(array).__name__}.")
        if array.read_only if is_zarr else array.file.mode == "r" if is_hdf5 else not array.flags.writeable:
            raise ValueError(f"{name} is read-only. Open it for writing, as with mode='r+'.")
        if packed := [each for each in PACKING if each in getattr(array, "attrs", ())]:
            raise ValueError(f"{name} is packed with {packed[0]}, which writing does not apply. Give a plain array.")
        source = as_source(array, decode=False).as_workers_see_it()
        self.shape, self.dtype = source.shape, source.dtype
        self._array, self._in_place = array, None if is_zarr or is_hdf5 else source
        self._grid = regular_grid(self.shape, array.shards) if is_zarr and array.shards else source.grid
        self.space = TiledSpace(self.shape, tuple(chunking.longest for chunking in self._grid))
        #: A worker must be able to see these files. It is None if only the caller's process can write the array.
        self.files: list[StoredFile] | None = None
        if is_zarr and all(storage.shareable for storage, _ in source.files()):
            self.files = list(source.files())
        #: This names the array if it outlives the process, and is empty if it is in memory.
        self.place = source.label if any(storage.shareable for storage, _ in source.files()) else ""
        if is_hdf5 and array.file.driver != "core":
            self.place = source.label
        # A chunk is held while it is changed, and its library also holds it while copying and encoding it.
        nbytes = (
            4 * self.dtype.itemsize * (math.prod(array.shards or array.chunks) if is_zarr else self.space.chunk_cells)
        )
        self.need = source.need if self._in_place else MinMemory(nbytes, f"and writing a chunk of {source.label}")

    def _spans(self, index: Index) -> tuple[slice, ...]:
        return tuple(chunking.span(number) for chunking, number in zip(self._grid, index, strict=True))

    @contextmanager
    def open(self) -> Iterator[Callable[[Index, Any], Array]]:
        """Yield a function that takes a chunk's index and a fill value, and returns that chunk as a writable array.

        The chunk holds its present values if the fill value is None, and is otherwise filled with that value. Pass it
        to `write` once it is changed. The pages of a mapped file are released when the next chunk is taken.
        """

        def copied(index: Index, fill: Any) -> Array:
            spans = self._spans(index)
            if fill is None:
                return np.require(self._array[spans], requirements="W")
            return np.full([span.stop - span.start for span in spans], fill, self.dtype)

        def in_place(index: Index, fill: Any) -> Array:
            chunk = read(index)
            if fill is not None:
                chunk[...] = fill
            return chunk

        if self._in_place is None:
            yield copied
        else:
            with self._in_place.open() as read:
                yield in_place

    def write(self, index: Index, chunk: Array) -> None:
        if self._in_place is None:
            self._array[self._spans(index)] = chunk
