"""Vectors that only file formats need: a repeated value, a view of another vector, and an array of an .npz file."""

import io
import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats import npy
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array
from tensor_engine.sources import StoredFile
from tensor_engine.storage import File
from tensor_engine.storage.damage import decoding

SMALL = 2**20  # An array of up to this many bytes may be read whole.
_STEP = 2**16


class Repeated(Vector):
    def __init__(self, value: np.generic, length: int, label: str) -> None:
        super().__init__(length, value.dtype, label)
        self._value = value

    def read(self, start: int, stop: int, batch: int) -> Iterator[Array]:
        return (np.full(min(batch, stop - first), self._value) for first in range(start, stop, batch))


class Derived(Vector):
    """A view of `length` items of another vector, which start at `first` and are `step` apart, as `dtype`.

    To make complex numbers of real ones, each item is taken with the next.
    """

    def __init__(self, base: Vector, first: int, step: int, length: int, dtype: np.dtype[Any] | None = None) -> None:
        super().__init__(length, base.dtype if dtype is None else dtype, base.label)
        self._base, self._first, self._step = base, first, step
        self.is_seekable, self.need = base.is_seekable, base.need

    def files(self) -> Iterable[StoredFile]:
        return self._base.files()

    def read(self, start: int, stop: int, batch: int) -> Iterator[Array]:
        step, in_pairs = self._step, self.dtype.kind == "c" and self._base.dtype.kind != "c"
        origin = self._first + start * step
        rest, skip = np.empty(0, self._base.dtype), 0
        for items in self._base.read(origin, min(self._base.length, origin + (stop - start) * step), batch):
            if in_pairs:
                items = np.concatenate([rest, items])
                items, rest = np.split(items, [len(items) // 2 * 2])
                items = items.astype(np.finfo(self.dtype).dtype).view(self.dtype)
            else:
                items, skip = items[skip::step], (skip - len(items)) % step
            if len(items):
                yield items.astype(self.dtype, copy=False)


class Member(Vector):
    """An array of an .npz file, read flat in its stored order. Its checksum is tested when its end is reached."""

    is_seekable = False

    def __init__(self, file: File, name: str) -> None:
        self._file, self._name, label = file, name, f"{name} in {file}"
        with self._open() as (stream, size):
            head = io.BytesIO(stream.read(_STEP))
        self.shape, self.is_fortran, self._stored = npy.read_header(head, label)
        super().__init__(math.prod(self.shape), self._stored, label)
        self._offset, self.nbytes = head.tell(), self.length * self._stored.itemsize
        if self.nbytes != size - self._offset or not self._stored.itemsize:
            raise FormatError(
                f"{label} declares the shape {self.shape} of {self._stored}, but has {size - self._offset} bytes of "
                "data. Copy or write it again."
            )

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], int]]:
        with (
            self._file.open() as raw,
            decoding(f"{self._name} in {self._file}"),
            zipfile.ZipFile(raw) as archive,
            archive.open(self._name) as stream,
        ):
            yield stream, archive.getinfo(self._name).file_size

    def read(self, start: int, stop: int, batch: int) -> Iterator[Array]:
        itemsize = self._stored.itemsize
        with self._open() as (stream, _):
            skip = self._offset + start * itemsize
            while skip and (data := stream.read(min(skip, _STEP))):  # `seek` would read 16 MiB at a time.
                skip -= len(data)
            for first in range(start, stop, batch):
                count = min(batch, stop - first)
                yield np.frombuffer(stream.read(count * itemsize), self._stored, count).astype(self.dtype, copy=False)

    def whole(self) -> Array:
        if self.nbytes > SMALL:
            raise FormatError(
                f"{self.label} has shape {self.shape}, which is too large for this array. Write it again."
            )
        flat = np.concatenate([np.empty(0, self.dtype), *self.read(0, self.length, SMALL)])
        return flat.reshape(self.shape, order="F" if self.is_fortran else "C")
