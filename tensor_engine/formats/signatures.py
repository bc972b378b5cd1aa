"""What the name and the first bytes of a file say about it."""

import errno
import os

from numpy.lib import format as npy

from tensor_engine.errors import FormatError
from tensor_engine.formats.format import Container
from tensor_engine.storage import ZARR_ROOTS, File

_PARQUET, HDF5, ZIP = b"PAR1", b"\x89HDF", (b"PK\x03\x04", b"PK\x05\x06")
NPY = npy.MAGIC_PREFIX
_HDF5_SIGNATURE = HDF5 + b"\r\n\x1a\n"
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
CONTAINER_MAGIC: dict[Container, bytes | tuple[bytes, ...]] = {"parquet": _PARQUET, "hdf5": HDF5, "zip": ZIP}
CONTAINER_SUFFIXES: dict[str, Container] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".h5ad": "hdf5",
    ".npz": "zip",
    ".zip": "zip",
}


def magic_of(file: File) -> bytes:
    """Return the first eight bytes of a file, or HDF5's signature if that follows a user block."""
    if file.path and not os.path.isfile(file.path):
        raise FormatError(f"{file} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    with file.open() as stream:
        head = stream.read(512)
        if not head.startswith((_PARQUET, HDF5, *ZIP, NPY)) and head[257:262] != b"ustar":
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
    """Return a file's format suffix in lower case, and the codec that a further suffix such as .gz names, or ""."""
    stem, suffix = os.path.splitext(file.name.lower())
    return (os.path.splitext(stem)[1], _CODECS[suffix]) if suffix in _CODECS else (suffix, "")
