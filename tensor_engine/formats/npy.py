"""Reads NumPy's .npy files."""

import io
import math
import os
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.ingest import array_entries
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.sources import RawSource, Source, as_source, map_file
from tensor_engine.storage import File, LocalStorage, Storage

_LONGEST_HEADER = 2**16


def read_header(file: BinaryIO, label: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read a header, and return the shape, whether the order is Fortran's, and the type. `file` is left at the data."""
    try:
        version = npy.read_magic(file)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:  # NumPy lets the errors of Python's parser through.
        raise FormatError(f"{label} is not a .npy file: {error}. Write it again with np.save.") from None
    if dtype.hasobject:
        raise FormatError(f"{label} holds pickled Python objects, which are never loaded. Save it as numbers.")
    if min(shape, default=0) < 0:
        raise FormatError(f"{label} declares the shape {shape}. Write it again with np.save.")
    return shape, fortran, dtype


def open_npy(storage: Storage, name: str) -> Source:
    label = storage.describe(name)
    head = io.BytesIO(storage.read(name, 0, _LONGEST_HEADER))
    shape, fortran, dtype = read_header(head, label)
    offset, nbytes = head.tell(), math.prod(shape) * dtype.itemsize
    if not isinstance(storage, LocalStorage):
        return RawSource(storage, name, offset, shape, dtype, fortran)
    if (present := os.path.getsize(label) - offset) < nbytes:
        raise FormatError(
            f"{label} is cut short: shape {shape} needs {nbytes} bytes of data and it has {present}. "
            "Copy or write it again."
        )
    return as_source(
        map_file(label, offset, shape[::-1], dtype).T if fortran else map_file(label, offset, shape, dtype)
    )


def read(file: File, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    request.allow(str(file))
    reader, shape, _ = array_entries(open_npy(*file.in_storage()), request.fill_value)
    return Entries(reader, declared_shape(shape, file))
