"""Reading arrays from files that hold them as raw bytes, and turning any source into such bytes."""

import errno
import math
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.model import Array
from tensor_engine.runtime import DriverShare, Engine, Job, MinMemory
from tensor_engine.sources.adapters import as_source
from tensor_engine.sources.memory import RawSource, map_file
from tensor_engine.sources.reading import slabs
from tensor_engine.sources.source import Source
from tensor_engine.storage import File, StorageOptions, as_file

BYTE = np.dtype(np.uint8)
_SLAB_BYTES = 2**22  # A slab has this size, unless one layer of chunks is larger.


def named_file(path: Any, options: StorageOptions) -> File:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path or URL of a file; got {type(path).__name__}.")
    return as_file(path, options)


class FlatFile:
    """A file that holds raw arrays. Those of a local file share one mapping, as each mapping takes a descriptor."""

    def __init__(self, file: File) -> None:
        if not file.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such file", str(file))
        self.file, self.size = file, file.size()

    @cached_property
    def _bytes(self) -> Array:
        assert self.file.path
        return map_file(self.file.path, 0, (self.size,), BYTE)

    def source(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Source:
        """Return a source for the C-ordered array at the byte `offset`, which the caller has checked is in the file."""
        if not math.prod(shape):
            return as_source(np.empty(shape, dtype))
        if self.file.path:
            return as_source(np.ndarray(shape, dtype, self._bytes, offset))
        return RawSource(*self.file.in_storage(), offset, shape, dtype)


def raw_bytes(source: Source, dtype: np.dtype[Any], engine: Engine) -> Iterator[Array]:
    """Yield the bytes of a source's values, converted to `dtype`, in row-major order and in pieces that fit memory."""
    widening = max(1, dtype.itemsize // source.dtype.itemsize)
    layer = [chunking.size if axis else chunking.longest for axis, chunking in enumerate(source.grid)]
    wanted = 0 if source.resident else math.prod(layer) * source.stored_dtype.itemsize
    nbytes = min(max(wanted, _SLAB_BYTES), DriverShare.SLAB.of(engine.memory) // widening)
    with Job(engine, source.need + MinMemory(2 * widening * nbytes, f"a slab of {source.label}")):
        for cells in slabs(source, nbytes):
            try:
                with np.errstate(over="raise"):
                    converted = cells.astype(dtype, copy=False)
            except FloatingPointError:
                raise OverflowError(
                    f"A value of {source.label} is too large for {dtype.name}. Scale the values down first."
                ) from None
            yield converted.view(BYTE)
            del cells, converted
