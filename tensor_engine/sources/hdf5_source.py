"""HDF5 datasets as sources. The variables of netCDF 4 files are such datasets too."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tensor_engine import runtime
from tensor_engine.cf import packing
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.model import Array
from tensor_engine.runtime import Job, MinMemory, NotFingerprintable
from tensor_engine.sources import hdf5_files
from tensor_engine.sources.chunks import VIRTUAL_CHUNK_BYTES, regular_grid, virtual_grid
from tensor_engine.sources.copied import Copied
from tensor_engine.sources.source import (
    ChunkReader,
    Index,
    Source,
    StoredFile,
    dimension_names,
    local_file,
    require_present,
    stamps,
)
from tensor_engine.storage import File, FileStamp

#: netCDF puts this before the name of a variable that is named like a dimension without being its coordinate.
NON_COORDINATE = "_nc4_non_coord_"


class Hdf5Source(Source):
    """A source that reads an HDF5 dataset.

    It reads through `dataset` while that is open. After that, and on a worker, each reader opens the file for itself.

    `file` is the dataset's file if the engine opened it, and None if the caller did. `shape` may exceed the dataset's
    own, and the extra cells then hold its fill value. With `is_scanned`, the dataset is a vector that is read from
    front to back, so its short chunks are read together, up to `chunk_bytes`.
    """

    def __init__(
        self,
        dataset: Any,
        file: File | None = None,
        attributes: Mapping[str, Any] | None = None,
        shape: Index | None = None,
        chunk_bytes: int = VIRTUAL_CHUNK_BYTES,
        is_scanned: bool = False,
    ) -> None:
        driver, dtype = dataset.file.driver, dataset.dtype
        self.portable = file is not None or driver in ("sec2", "stdio", "direct")
        self._file, self._name = file or File(os.path.abspath(dataset.file.filename)), dataset.name
        label = f"{file or dataset.file.filename}{dataset.name}"
        if dataset.shape is None or dtype.shape:
            raise FormatError(f"{label} has no shape, or cells that are arrays. Write it as a plain dataset.")
        shape = shape or dataset.shape
        grid = virtual_grid(shape, dtype.itemsize, (), chunk_bytes)
        if chunks := dataset.chunks:
            count = max(1, chunk_bytes // (chunks[0] * dtype.itemsize)) if is_scanned and len(chunks) == 1 else 1
            grid = regular_grid(shape, (count * chunks[0], *chunks[1:]))
        super().__init__(grid, dtype, label, attributes)
        self._dataset, self._fill = dataset, dataset.fillvalue if shape != dataset.shape else None
        paths, source_chunk = hdf5_files.linked_files(dataset, label, driver != "fileobj")
        self._linked_files = list(map(local_file, sorted(paths)))
        # HDF5 decodes into a buffer of its own, which it may then keep in the dataset's cache.
        self.overhead = 3.0 if dataset.compression else 2.0
        cache = min(dataset.id.get_access_plist().get_chunk_cache()[1], dataset.nbytes) if dataset.chunks else 0
        self._extra = MinMemory(cache if self.chunk_bytes <= cache else 0, f"through the chunk cache of {label}")
        self._extra += MinMemory(2 * source_chunk, f"a chunk of the sources of {label}")

    @property
    def need(self) -> MinMemory:
        return super().need + self._extra

    def files(self) -> Iterable[StoredFile]:
        return [self._file.in_storage(), *self._linked_files] if self.portable else []

    def identity(self) -> Any:
        if not self.portable or (self._dataset and self._dataset.file.mode != "r"):
            raise NotFingerprintable(f"{self.label}, which is in memory or open for writing")
        if self._dataset and self._dataset.file.driver == "sec2":
            held = os.fstat(self._dataset.file.id.get_vfd_handle())
            if self._file.stamp() != FileStamp.of(held):
                raise NotFingerprintable(f"{self.label}, whose file was replaced after it was opened")
        return runtime.attributes(self, "_dataset", "_linked_files", "_extra"), stamps(self._linked_files)

    def for_workers(self, job: Job) -> Source:
        return super().for_workers(job) if self.portable else Copied(self, job)

    def __getstate__(self) -> dict[str, Any]:
        if self._dataset:  # A dataset is false once its file is closed.
            self._dataset.file.flush()
        return {**self.__dict__, "_dataset": None}

    def __copy__(self) -> "Hdf5Source":
        source = object.__new__(Hdf5Source)
        source.__dict__.update(self.__dict__)
        return source

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        require_present(self._linked_files)
        with ExitStack() as stack:
            if not (dataset := self._dataset):
                with hdf5_files.waiting_for(self._file):
                    dataset = stack.enter_context(hdf5_files.opened(self._file))[self._name]
                    if dataset.external:  # Relative names of external files may mean other files in this process.
                        hdf5_files.linked_files(dataset, self.label, bool(self._file.path))
            yield partial(self._read, dataset, hdf5_files.waiting_for(self._file))

    def _read(self, dataset: Any, waiting: Any, index: Index) -> Array:
        spans = self.spans(index)
        with waiting:
            stored = np.asarray(dataset[spans], self.stored_dtype)
        if self._fill is None:
            return stored
        missing = [(0, span.stop - span.start - size) for span, size in zip(spans, stored.shape, strict=True)]
        return np.pad(stored, missing, constant_values=self._fill)


def _scales(dataset: Any) -> list[Any]:
    """Return the dimension scale of each axis, or None for an axis without one.

    Broken references count as no scale. Copying a dataset to another file leaves them broken.
    """
    if dataset.ndim == 1 and dataset.is_scale:
        return [dataset]
    with suppress(KeyError, OSError, RuntimeError, ValueError):
        if "DIMENSION_LIST" in dataset.attrs:
            return [axis[0] if len(axis) else None for axis in dataset.dims]
    return [None] * dataset.ndim


def _dimension_length(scale: Any) -> int:
    """Return the length of an unlimited netCDF dimension, which is that of the longest variable on it."""
    users = scale.attrs.get("REFERENCE_LIST", ())
    return max([len(scale), *(scale.file[reference].shape[axis] for reference, axis in users)])


def _siblings(dataset: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the attributes of each member of a dataset's group, skipping soft links and links to other files."""
    group, hard_link = dataset.parent, import_extra("h5py", "h5py").HardLink
    return (group[name].attrs for name in group if isinstance(group.get(name, getlink=True), hard_link))


def is_netcdf(dataset: Any) -> bool:
    return "_NCProperties" in dataset.file.attrs or any(name.startswith("_Netcdf4") for name in dataset.attrs)


def of_dataset(dataset: Any, file: File | None = None, *, as_netcdf: bool = False) -> Source:
    """Return a source for an h5py dataset, with its CF (netCDF) attributes and the names of its dimensions.

    `file` is the dataset's file if the engine opened it. With `as_netcdf`, the source also gets netCDF's default fill
    value, and is padded to the full length of each unlimited dimension.
    """
    if dataset.shape is None:
        return Hdf5Source(dataset, file)
    scales, shape = _scales(dataset), dataset.shape
    attributes = packing.cf_attributes(dataset.attrs)
    if packing.may_be_bounds(shape) and dataset.name and (as_netcdf or scales[0] is not None):
        attributes = packing.bounds_units(posixpath.basename(dataset.name), _siblings(dataset)) | attributes
    if as_netcdf:
        attributes = packing.netcdf_attributes(attributes, dataset.dtype)
        axes = zip(shape, dataset.maxshape, scales, strict=True)
        shape = tuple(size if maximum or scale is None else _dimension_length(scale) for size, maximum, scale in axes)
    source = Hdf5Source(dataset, file, attributes, shape)
    source.dims = dimension_names(hdf5_dims(dataset))
    return source


def hdf5_dims(dataset: Any) -> list[str | None]:
    """Return the name of each axis of a dataset, from its label or its dimension scale, or None if it has neither."""
    labels = dataset.attrs.get("DIMENSION_LABELS", [None] * dataset.ndim)
    return [
        packing.plain_attribute(label) or (scale and posixpath.basename(scale.name or ""))
        for label, scale in zip(labels, _scales(dataset), strict=False)
    ]
