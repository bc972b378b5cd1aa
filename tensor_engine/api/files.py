"""Choosing the format of a path."""

import errno
import os
from typing import TYPE_CHECKING

from tensor_engine.errors import FormatError
from tensor_engine.formats import npy
from tensor_engine.storage import ZARR_ROOTS, File

if TYPE_CHECKING:
    from tensor_engine.tables.text.lines import Text

_PARQUET, HDF5, ZIP = b"PAR1", b"\x89HDF", (b"PK\x03\x04", b"PK\x05\x06")
_HDF5_SIGNATURE = HDF5 + b"\r\n\x1a\n"
#: The text formats that have no header of their own.
TABLES = ("csv", "tsv", "tns")
TEXTS = ("tns", "sptensor", "mtx", "ttx", "csv", "tsv")
#: The text formats that are read but not written.
READ_ONLY = ("dense", "libsvm")
_LIBSVM_SUFFIXES = (".svm", ".libsvm", ".svmlight")
TEXT_SUFFIXES = {**{f".{name}": name for name in TEXTS}, ".mm": "mtx"}
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
#: The kind of file that a suffix promises.
_CONTAINERS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".h5", ".hdf5", ".h5ad"), "hdf5"),
    **dict.fromkeys((".npz", ".zip"), "zip"),
    ".npy": "npy",
}


def magic_of(file: File) -> bytes:
    """The first eight bytes, or else HDF5's signature if that follows a user block."""
    if file.path and not os.path.isfile(file.path):
        raise FormatError(f"{file} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    with file.open() as stream:
        head = stream.read(512)
        if not head.startswith((_PARQUET, HDF5, *ZIP, npy.MAGIC)) and head[257:262] != b"ustar":
            # A user block has 512 bytes, or 1024, and so on. At a URL, each far offset would cost a request.
            # A tar archive is left out because its members start at such offsets too.
            end = min(stream.seek(0, os.SEEK_END), 2**40 if file.path else 2**18)
            for power in range(9, end.bit_length()):
                stream.seek(2**power)
                if stream.read(8) == _HDF5_SIGNATURE:
                    return _HDF5_SIGNATURE
        return head[:8]


def missing(file: File) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", str(file))


def is_zarr(file: File) -> bool:
    return any(file.child(name).is_file() for name in ZARR_ROOTS)


def suffix_of(file: File) -> tuple[str, str]:
    """That of the format, in lower case, and the codec that a further suffix names, if there is one."""
    stem, suffix = os.path.splitext(file.name.lower())
    return (os.path.splitext(stem)[1], _CODECS[suffix]) if suffix in _CODECS else (suffix, "")


def container_of(file: File) -> str:
    """One of parquet, hdf5, zip, npy and text: by the first bytes, or else by the suffix."""
    magic = magic_of(file)
    for kind, start in ("parquet", _PARQUET), ("hdf5", HDF5), ("zip", ZIP), ("npy", npy.MAGIC):
        if magic.startswith(start):
            return kind
    suffix, codec = suffix_of(file)
    return "text" if codec else _CONTAINERS.get(suffix, "text")


def text_format(text: "Text") -> str:
    """By the first lines, or else by the suffix."""
    from tensor_engine.formats import libsvm, matrix_market, sptensor

    suffix = suffix_of(File(text.content.member) if text.content.member else text.content.file)[0]
    if suffix in _LIBSVM_SUFFIXES:
        return "libsvm"
    if matrix_market.recognises(text):
        return "mtx"
    if sptensor.recognises(text):
        return "sptensor"
    format = TEXT_SUFFIXES.get(suffix) or ("libsvm" if libsvm.recognises(text) else "csv")
    return "mtx" if format == "ttx" else format
