"""Reading strings of an HDF5 file straight into Arrow's layout.

h5py makes a Python object of each string, which takes a quarter of the time to read a small .h5ad file. In the file, a
dataset of strings holds a reference to each, and the strings lie in "global heaps" of a few thousand each.
"""

import itertools
import os
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.kernels import Array, LazyModule
from tensor_engine.labels import pa

_REFERENCE = np.dtype([("length", "<u4"), ("heap", "<u8"), ("number", "<u4")])
_HEADER = 16  # The header of a heap holds its signature and its size.
_LARGEST_HEAP = 2**20  # Only a single very long string makes a larger one.
_MAX_NUMBER = 2**16 - 1  # An object in a heap has no greater number than this.

_kernels = LazyModule("tensor_engine.kernels.heaps")


def references_start(dataset: Any) -> int | None:
    """Return the file offset of the array of pointers that an HDF5 dataset of variable-length strings consists of.

    Return None for any other dataset, and if the pointers are not stored contiguously in the usual form.
    """
    kind, file = import_extra("h5py", "h5py").check_string_dtype(dataset.dtype), dataset.file
    if kind is None or kind.length is not None or dataset.ndim != 1:
        return None
    is_usual = file.userblock_size == 0 and file.id.get_create_plist().get_sizes() == (8, 8)
    return dataset.id.get_offset() if is_usual else None


def _heap(raw: BinaryIO, address: int) -> bytes | None:
    raw.seek(address)
    header = raw.read(_HEADER)
    size = int.from_bytes(header[8:], "little")
    if not (header.startswith(b"GCOL\x01") and _HEADER <= size <= _LARGEST_HEAP):
        return None
    return header + raw.read(size - _HEADER)


def _copy_from_heaps(raw: BinaryIO, references: Array, starts: Array, out: Array) -> bool:
    """Copy strings from the global heaps of the HDF5 file `raw` into `out`, and return whether all were found.

    `references` has each string's heap, number and length, and `starts` its offset in `out`.
    """
    rows = np.flatnonzero(references["length"])
    rows = rows[references["heap"][rows].argsort(kind="stable")]
    heaps, wanted = references["heap"][rows], np.empty((len(rows), 3), np.int64)
    wanted[:, 0], wanted[:, 1], wanted[:, 2] = references["number"][rows], references["length"][rows], starts[rows]
    edges = [0, *(np.flatnonzero(heaps[1:] != heaps[:-1]) + 1).tolist(), len(rows)] if len(rows) else []
    for low, high in itertools.pairwise(edges):
        if (heap := _heap(raw, int(heaps[low]))) is None:
            return False
        words, places = np.frombuffer(heap, np.int64, len(heap) // 8), np.zeros(wanted[low:high, 0].max() + 1, np.int64)
        if not _kernels.copy_strings(words, np.frombuffer(heap, np.uint8), places, wanted[low:high], out):
            return False
    return True


def read_strings(raw: BinaryIO, start: int, rows: range) -> Any:
    """Read consecutive `rows` of an HDF5 dataset of strings from the file `raw`, as a ``large_binary`` array.

    `start` is the dataset's offset from `references_start`. Return None if anything is not as expected, so that h5py
    reads the strings or reports the damage.
    """
    size = raw.seek(0, os.SEEK_END)
    if start + rows.stop * _REFERENCE.itemsize > size:
        return None
    raw.seek(start + rows.start * _REFERENCE.itemsize)
    references = np.frombuffer(raw.read(len(rows) * _REFERENCE.itemsize), _REFERENCE)
    starts = np.zeros(len(references) + 1, np.int64)
    np.cumsum(references["length"], dtype=np.int64, out=starts[1:])
    if starts[-1] > size or references["heap"].max() > size or references["number"].max() > _MAX_NUMBER:
        return None
    out = np.empty(starts[-1], np.uint8)
    if not _copy_from_heaps(raw, references, starts, out) or not out.all():  # The library ends a string at a zero.
        return None
    return pa.Array.from_buffers(pa.large_binary(), len(references), [None, pa.py_buffer(starts), pa.py_buffer(out)])
