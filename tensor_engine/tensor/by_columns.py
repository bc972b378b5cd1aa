"""Reads a matrix that its file stores by columns. The entries are sorted by rows only when that is needed."""

import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.execute import materialize
from tensor_engine.ingest import ColumnReader, ReaderIntake
from tensor_engine.ingest.compressed_scan import CompressedScan
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import KeySpace, fill_of
from tensor_engine.plan import Read, transpose
from tensor_engine.runtime import DriverShare, Engine, Job, Watch
from tensor_engine.sources import StoredFile, require_visible
from tensor_engine.storage.damage import decoding
from tensor_engine.store import Scan, TensorData, reading_need
from tensor_engine.tensor.build import BuildOptions, Destination, from_intake

_FEW_ENTRIES = 2**18  # This many entries are sorted in less time than it takes to open a file.
#: These are the relative costs of reading the rows before they are sorted, and of reading the file. They make a pass in
#: any order read the file, while a slice of rows sorts them, which later slices gain from.
_UNSORTED_COST, _FILE_COST = 4, 2


def _stamps(files: Sequence[StoredFile]) -> list[Any]:
    """Return a stamp for each file that changes when the file does, or None for a file that has no stamp.

    If any of the files is gone, return ``[None]``.
    """
    try:
        return [storage.stamp(name) for storage, name in files]
    except FileNotFoundError:
        return [None]


class _ColumnsInFile(TensorData):
    """The transpose of a matrix that the caller's file holds as compressed sparse columns, read in place."""

    read_cost = _FILE_COST

    def __init__(self, space: KeySpace, fill: np.generic, scan: Scan, files: Sequence[StoredFile], watch: Watch):
        super().__init__(space, fill)
        self._scan, self._files, self.watch = scan, files, watch
        self.nnz, self.max_entries, self.token = None, scan.count, uuid.uuid4().hex

    def scan(self, job: Job) -> Scan:
        job.watch([self.watch])
        if not job.shares_memory:
            require_visible(job, self._files)
        return self._scan


class _ByColumns(TensorData):
    """A matrix that is backed by its transpose. Its rows are sorted when they are first read, and are then kept."""

    read_cost = _UNSORTED_COST

    def __init__(self, columns: TensorData, name: str, engine: Engine) -> None:
        super().__init__(KeySpace(columns.space.shape[::-1]), columns.fill)
        self._columns, self._name, self._engine = columns, name, engine
        self._rows: TensorData | None = None
        self.nnz, self.max_entries, self.origin = columns.nnz, columns.max_entries, columns.origin
        self.token, self.need = uuid.uuid4().hex, reading_need(self.schema, self.max_entries)
        self.label, columns.label = (
            f"{name}, which is first sorted by rows and kept",
            f"{name}, in its order by columns",
        )

    @property
    def transposes(self) -> Mapping[tuple[int, ...], TensorData]:
        if self._rows and isinstance(self._columns, _ColumnsInFile) and self._columns.watch.has_changed():
            return {}
        return {(1, 0): self._columns}

    def persisted(self) -> TensorData:
        if self._rows is None:
            with Job(self._engine) as job:
                (rows,) = materialize(job, [transpose(Read(self._columns), (1, 0))])
                job.check_watches()
            self._rows, self.read_cost, self.label = rows, 1, f"{self._name}, as it was sorted by rows"
        return self._rows

    def scan(self, job: Job) -> Scan:
        return self.persisted().scan(job)


def _in_file(
    vectors: Sequence[Vector], space: KeySpace, options: BuildOptions, name: str, engine: Engine
) -> TensorData | None:
    """Return a matrix's transpose as data that is read straight from a file of compressed sparse columns.

    `vectors` are the file's pointers, indices and values. Return None if they cannot be read from any offset, if a
    change to the file could not be noticed, or if the pointers are invalid or too many to hold.
    """
    pointers, indices, values = vectors
    files = [file for vector in vectors for file in vector.files()]
    can_seek = all(vector.is_seekable for vector in vectors) and space.words == 1
    if not (can_seek and files and all(_stamps(files))) or 8 * pointers.length > DriverShare.BLOCK.of(engine.memory):
        return None
    advice = "Read it again. To keep a tensor while its file changes, call persist() on what te.read returns."
    watch = Watch(partial(_stamps, files), name, advice)
    with decoding(name):
        starts = np.concatenate(list(pointers.read(0, pointers.length, pointers.length))).astype(np.int64)
    if starts[0] or starts[-1] != values.length or (np.diff(starts) < 0).any():
        return None
    scan = CompressedScan(space, starts, indices, values, options.aggregator(space, values.dtype))
    data = _ColumnsInFile(space, fill_of(options.fill_value, values.dtype), scan, files, watch)
    data.need = indices.need + values.need
    with Job(engine, data.need) as job:
        data.origin = job.origin_of(scan)
    return data


def by_columns(reader: ColumnReader, space: KeySpace, options: BuildOptions, name: str, engine: Engine) -> Read | None:
    """Return a node for a matrix that a file stores by columns, which puts off sorting it until rows are needed.

    The entries stay in the file if it can be read from any offset, and are otherwise copied in their order. Return None
    if the caller must sort them now: if the file is not stored by columns, is small or has invalid entries, or if
    `options` ask for another type or another rule for duplicates than the sum.
    """
    turned, is_as_given = reader.transposed, options.duplicates == "sum"
    if turned is None or (turned.count or 0) < _FEW_ENTRIES or not is_as_given:
        return None
    if options.dtype is not None and np.dtype(options.dtype) != turned.dtype:
        return None
    turned_space = KeySpace(space.shape[::-1])
    columns = turned.compressed_rows and _in_file(turned.compressed_rows, turned_space, options, name, engine)
    if not columns:
        try:
            columns = from_intake(ReaderIntake(turned, turned_space), options, Destination(engine)).data
        except (CoordinateError, OverflowError):  # The build raises the same error with the axes in their true order.
            return None
    return Read(_ByColumns(columns, name, engine))
