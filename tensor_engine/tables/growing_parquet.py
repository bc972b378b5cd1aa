"""Parquet that another process can go on writing.

A *segment* is the row groups of some partitions. Each is added to the end of a file by a writer of its own, whose
footer goes into a record. The footers are joined when all rows are there.
"""

import io
import itertools
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tensor_engine.runtime import Records, digest
from tensor_engine.storage import File, whole_parts
from tensor_engine.storage.local import start_sync
from tensor_engine.tables.parquet_output import GROUP_ROWS, groups_per_part, writer_settings

Item = TypeVar("Item")

_MAGIC_BYTES = 4
_FILLER_BYTES = 2**24  # that are never touched, and so take no memory
_READ_BYTES = 2**18

_new_checksum = xxhash.xxh3_128


def _stretch_checksum(path: str, start: int, stop: int) -> str:
    """That of some bytes of a local file, or of as many as are there."""
    content = _new_checksum()
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as stream:
        stream.seek(start)
        while start < stop and (data := stream.read(min(_READ_BYTES, stop - start))):
            content.update(data)
            start += len(data)
    return content.hexdigest()


class _Tail(io.RawIOBase):
    """Takes a file's bytes from position 0. It appends those that follow the `present` ones, until it `has_ended`."""

    def __init__(self, file: BinaryIO, present: int) -> None:
        self._file, self._present, self.has_ended = file, present, False
        self.content = _new_checksum()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if not self.has_ended:
            self._file.write(new := memoryview(data)[self._present :])
            self.content.update(new)
            self._present = max(0, self._present - len(data))
        return len(data)


@dataclass(frozen=True)
class _Segment:
    #: The fingerprints of its partitions.
    partitions: Sequence[str]
    #: The number of its file, and its bytes there.
    part: int
    start: int
    stop: int
    checksum: str
    footer: Any


class GrowingParquet:
    def __init__(self, records: Records, schema: Any, footer_bytes: int) -> None:
        self._records, self._schema, self._per_part = records, schema, groups_per_part(schema, footer_bytes)
        #: For each file, the numbers of its segments.
        self._parts: list[list[int]] = [[]]
        self._end = self._groups = 0
        #: The checksum of the latest segment, and the names of all records so far.
        self._chain = ""
        self._names: list[str] = []

    def _path(self, part: int) -> str:
        return self._records.folder.describe(f"part-{part}")

    def _next_name(self) -> str:
        return digest([self._per_part, self._names[-1:], self._chain])

    def _take(self, segment: _Segment) -> None:
        if segment.part == len(self._parts):
            self._parts.append([])
            self._groups = 0
        self._parts[-1].append(len(self._names))
        self._names.append(self._next_name())
        self._chain, self._end = segment.checksum, segment.stop
        self._groups += segment.footer.num_row_groups

    def unwritten(self, partitions: Iterable[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
        """Of partitions with their fingerprints, those from the first whose rows are not in an intact segment."""
        rest = iter(partitions)
        while segment := self._records.load(self._next_name()):
            ahead = list(itertools.islice(rest, len(segment.partitions)))
            is_same = [name for name, _ in ahead] == segment.partitions
            path = self._path(segment.part)
            if not is_same or _stretch_checksum(path, segment.start, segment.stop) != segment.checksum:
                return itertools.chain(ahead, rest)
            self._take(segment)
        return rest

    def add(self, groups: Iterable[Any], partitions: list[str]) -> None:
        """Write a segment. `partitions` is read when the groups have been."""
        is_full = self._groups >= self._per_part
        part, start, footers = len(self._parts) - (not is_full), 0 if is_full else self._end, list[Any]()
        first, settings = start or _MAGIC_BYTES, writer_settings(self._schema)
        with open(self._path(part), "ab") as file, pa.PythonFile(tail := _Tail(file, start), "w") as sink:
            if file.tell() != start:
                file.truncate(start)
            with pq.ParquetWriter(sink, self._schema, metadata_collector=footers, **settings) as to:
                # A writer starts only at position 0, and takes the offsets in its footer from the sink's position.
                filler = memoryview(mmap.mmap(-1, _FILLER_BYTES))
                while gap := first - sink.tell():
                    sink.write(filler[:gap])
                for group in groups:
                    to.write(group, 2 * GROUP_ROWS)
                    del group
                stop, tail.has_ended = sink.tell(), True
            start_sync(file.fileno(), start)
        if footers[0].num_row_groups:
            column = footers[0].row_group(0).column(0)
            assert (column.dictionary_page_offset or column.data_page_offset) == first
        segment = _Segment(partitions, part, start, stop, tail.content.hexdigest(), footers[0])
        self._records.save(self._next_name(), segment)
        self._take(segment)

    def _finish(self, part: int) -> None:
        segments = (self._records.load(self._names[number]) for number in self._parts[part])
        footer, stop = (first := next(segments)).footer, first.stop
        for segment in segments:
            footer.append_row_groups(segment.footer)
            stop = segment.stop
        footer.write_metadata_file(encoded := pa.BufferOutputStream())
        os.truncate(self._path(part), stop)
        with open(self._path(part), "ab") as file:
            file.write(encoded.getvalue()[_MAGIC_BYTES:])
        self._records.folder.sync([os.path.basename(self._path(part))])  # while a kill would lose nothing

    def publish(self, file: File, overwrite: bool) -> None:
        if not self._names:
            self.add([], [])
        for part in range(len(self._parts)):
            self._finish(part)
        with whole_parts(file, ".parquet", overwrite) as paths:
            for part, path in zip(range(len(self._parts)), paths, strict=False):
                shutil.move(self._path(part), path, shutil.copyfile)
