"""Writes long 1-D arrays, whose length is known, into zarr, HDF5 or an .npz file."""

import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from tensor_engine.errors import import_extra
from tensor_engine.model import Array, Block, batches
from tensor_engine.runtime import DriverShare, Engine
from tensor_engine.tensor import BaseTensor

_CHUNK = 2**12, 2**16  # These are the least and the most items in a chunk.


def index_type(largest: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def without_half(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 in place of float16, which some libraries lack, and any other type unchanged."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def axis_blocks(tensor: BaseTensor, engine: Engine, axis: int) -> Iterator[Array]:
    return (coords[:, axis] for coords, _ in tensor.blocks(engine=engine))


def value_blocks(tensor: BaseTensor, engine: Engine) -> Iterator[Array]:
    return (values for _, values in tensor.blocks(engine=engine))


def encoding(kind: str, version: str = "0.1.0") -> dict[str, Any]:
    """Return the attributes by which anndata recognises the encoding of a member."""
    return {"encoding-type": kind, "encoding-version": version}


def _put_slice(target: Any, start: int, items: Array) -> None:
    target[start : start + len(items)] = items


def _put_hdf5_numbers(target: Any, start: int, items: Array) -> None:
    """Write contiguous numbers into a 1-D dataset. Assigning to a slice would spend much of its time in Python."""
    place = target.id.get_space()
    place.select_hyperslab((start,), items.shape)
    target.id.write(import_extra("h5py", "h5py").h5s.create_simple(items.shape), place, items)


class Sink(ABC):
    """A file or group into which named arrays are written."""

    @abstractmethod
    def array(self, name: str, shape: Sequence[int], dtype: Any, blocks: Iterable[Array]) -> None:
        """Write an array whose items come flat in `blocks`. Only an .npz file takes an array of several axes."""


class NpzSink(Sink):
    def __init__(self, stream: BinaryIO) -> None:
        self.archive = zipfile.ZipFile(stream, "w")

    def array(self, name: str, shape: Sequence[int], dtype: Any, blocks: Iterable[Array]) -> None:
        with self.archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            header = {"descr": npy.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": tuple(shape)}
            npy.write_array_header_1_0(member, header)
            for block in blocks:
                member.write(np.ascontiguousarray(block, dtype).view(np.uint8).data)

    def small(self, name: str, value: Any) -> None:
        array = np.asarray(value)
        self.array(name, array.shape, array.dtype, [array.reshape(-1)])


class TreeSink(Sink):
    """Writes arrays and attributes into a zarr or HDF5 group."""

    def __init__(self, root: Any, memory: int) -> None:
        fitting = DriverShare.CHUNK.of(memory) // 16  # A number takes at most 16 bytes.
        self.root, self._chunk = root, min(max(fitting, _CHUNK[0]), _CHUNK[1])
        # zarr encodes the chunks of one call in parallel, so a batch has a chunk for each MiB of its share.
        self.batch = self._chunk * min(max(1, DriverShare.SMALL_BLOCK.of(memory) // 2**20), 16)
        self.is_zarr = hasattr(root, "create_array")

    def create(self, name: str, shape: Sequence[int], dtype: Any) -> Any:
        """Create an array that is to be filled by slices of its first axis, and return it. `dtype` may be `str`."""
        if self.is_zarr:
            rows = max(1, min(self._chunk // max(1, math.prod(shape[1:])), shape[0]))
            chunks, config = (rows, *(max(1, size) for size in shape[1:])), {"write_empty_chunks": True}
            return self.root.create_array(name, shape=shape, dtype=dtype, chunks=chunks, config=config)
        return self.root.create_dataset(
            name, shape, import_extra("h5py", "h5py").string_dtype() if dtype is str else dtype
        )

    def appender(self, name: str, length: int, dtype: Any) -> Callable[[Array], None]:
        """Create a 1-D array of `length` items in the file, and return a function that appends a batch of items to it.

        Writes may be held back until all `length` items have been given.
        """
        target, waiting, written, given = self.create(name, [length], dtype), list[Array](), 0, 0
        put = partial(_put_slice if self.is_zarr or dtype is str else _put_hdf5_numbers, target)

        def append(items: Array) -> None:
            nonlocal written, given
            waiting.append(items)
            given += len(items)
            # zarr would read a chunk back to add to it, so it gets whole batches.
            stop = given if given == length or not self.is_zarr else given - given % self.batch
            if stop > written:
                ready = np.concatenate(waiting) if waiting[1:] else items
                put(written, np.ascontiguousarray(ready[: stop - written], object if dtype is str else dtype))
                waiting[:], written = [ready[stop - written :].copy()] * (stop < given), stop

        return append

    def array(self, name: str, shape: Sequence[int], dtype: Any, blocks: Iterable[Array]) -> None:
        append = self.appender(name, shape[0], dtype)
        for block in batches(map(Block, blocks), self.batch):
            append(block.keys)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        """Set attributes on the array or group `name`, after creating it as a group if it is absent."""
        node = self.root if not name else self.root[name] if name in self.root else self.root.create_group(name)
        node.attrs.update(attributes)
