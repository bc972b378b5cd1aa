"""The variables of classic netCDF, which are flat arrays behind a header. netCDF 4 is HDF5."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.cf.packing import bounds_units, may_be_bounds
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.sources import RawSource, Source, map_file
from tensor_engine.sources.memory import array_source
from tensor_engine.sources.variables import scipy_attributes, scipy_name
from tensor_engine.storage import File, temporary_folder
from tensor_engine.storage.damage import decoding

MAGIC = b"CDF\x01", b"CDF\x02", b"CDF\x05"
_STREAMING = b"\xff" * 4  # A streaming file has this in place of the number of records.
_HEADER_BYTES = 2**16, 2**20, 2**24  # These lengths are tried in turn for the header of a remote file.


@dataclass(frozen=True)
class NetcdfVariable:
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    dims: tuple[str, ...]
    #: `attrs` has the variable's text attributes, and `cf_attributes` has those that bear on its values.
    attrs: dict[str, Any]
    cf_attributes: dict[str, Any]


def _describe_variable(variable: Any) -> NetcdfVariable:
    """Return the file offset, shape, strides, type, dimensions and attributes of a scipy netCDF variable.

    The offset is found from the array's address within the memory-mapped file, so no data is read.
    """
    array = whole = variable.data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    offset, dims = array.ctypes.data - whole.ctypes.data, tuple(map(scipy_name, variable.dimensions))
    attrs = {name: value for name, value in vars(variable).items() if isinstance(value, bytes)}
    return NetcdfVariable(offset, array.shape, array.strides, array.dtype, dims, attrs, scipy_attributes(variable))


def _parse(stream: BinaryIO) -> tuple[dict[str, NetcdfVariable], int]:
    """Parse the header of a local file, and return its variables by name and the header's length."""
    with import_extra("scipy.io", "scipy").netcdf_file(stream, mmap=True) as dataset:
        found, length = (
            {scipy_name(name): _describe_variable(each) for name, each in dataset.variables.items()},
            stream.tell(),
        )
    for name, variable in found.items():
        if may_be_bounds(variable.shape):
            inherited = bounds_units(name, (each.attrs for each in found.values()))
            variable.cf_attributes.update(inherited | variable.cf_attributes)
    return found, length


@contextmanager
def _stand_in(head: bytes, size: int) -> Iterator[BinaryIO]:
    """Give a sparse local file that has the start and the size of a remote one, so that scipy can parse its header.

    No library has a public way to read only the header and tell where the variables lie. `scipy.io.netcdf_file` (1.17)
    either maps a local file or loads every variable as it opens, and xarray's scipy backend is built on it. kerchunk
    overrides private methods of that class. netCDF4 reports no offsets, and cannot read from a Python stream.
    """
    with tempfile.TemporaryFile(dir=temporary_folder()) as stream:
        stream.write(head)
        stream.truncate(size)
        stream.seek(0)
        yield stream


def variables(file: File) -> dict[str, NetcdfVariable]:
    with file.open() as stream:
        start = stream.read(8)
        if start.startswith(MAGIC[2]) or start.endswith(_STREAMING):
            raise FormatError(
                f"{file} is netCDF in the 64-bit data (CDF-5) or streaming variant, which is not read by its path. "
                "Give netCDF4.Dataset(path)[name] as the source, or convert it with `nccopy -k nc4`."
            )
        stream.seek(0)
        if file.path:
            with decoding(file):
                return _parse(stream)[0]
        head, size = b"", file.size()
        for nbytes in _HEADER_BYTES:
            head += stream.read(nbytes - len(head))
            try:
                with decoding(file), _stand_in(head, size) as local:
                    found, length = _parse(local)
                if length <= len(head):
                    return found
            except FormatError:
                if len(head) == size:
                    raise
    raise FormatError(f"The header of {file} is damaged, or longer than 16 MiB. Download the file, and open the copy.")


def source(file: File, name: str, variable: NetcdfVariable, *, may_map: bool = True) -> Source:
    """Return a variable as a source. A local file is mapped if `may_map`, and stays open as long as the source."""
    offset, shape, dtype, strides = variable.offset, variable.shape, variable.dtype, variable.strides
    if file.path and may_map:
        opened = array_source(map_file(file.path, offset, shape, dtype, strides))
    else:
        opened = RawSource(*file.in_storage(), offset, shape, dtype, strides=strides)
    opened.label, opened.attributes = f"{file}/{name}", variable.cf_attributes
    return opened.named(variable.dims)
