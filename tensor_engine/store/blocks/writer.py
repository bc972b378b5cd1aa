"""Writes block lists, to memory while there is room and to storage beyond that."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from tensor_engine.model import Array, Block, Schema, batches, key_at
from tensor_engine.runtime import BLOCK_ENTRIES, Job, Lifetime, ScratchDir, Spiller, Task, TaskShare
from tensor_engine.storage import Storage, Upload, checksum
from tensor_engine.store.blocks.encoding import Encoder
from tensor_engine.store.blocks.layout import SCRATCH, PartLayout
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.parts import MemoryPart, Part, StoredPart
from tensor_engine.store.blocks.scan import Blocks
from tensor_engine.store.manifest import PART_FORMAT

_BLOCK_BYTES = 2**19
_BATCH_ENTRIES = 2**20  # This many are encoded at once, so that Python takes little of the time.
_PART_BLOCKS = 512  # This limit keeps a part's index small enough to read for the sake of one block.
_PART_OVERHEAD = 600  # The Python objects of a part in memory take about this many bytes.


@dataclass(frozen=True)
class Target:
    """Says whether a list of entries that is written may stay in memory, where its files go, and their sizes."""

    #: This says how long the list is needed. It is None if the list must not stay in memory.
    lifetime: Lifetime | None
    #: The list goes to scratch space, by default the job's, or to a store, whose files are made durable.
    place: ScratchDir | Storage | None = None
    folder: str = ""
    block_length: int | None = None
    #: This is False if the caller makes a store's files durable itself.
    syncs: bool = True
    #: A part has at most this many entries, unless one block has more.
    part_length: int = 2**62

    def identity(self) -> tuple[object, ...]:
        """Return the settings that must be equal for a resumed run to reuse entries that were written with this target.

        They leave out the lifetime, since results that are kept for resuming are never in memory. They also leave out
        which store is written to, since such results lie in that very store.
        """
        return isinstance(self.place, Storage) or self.place, self.folder, self.block_length, self.part_length


def block_bytes(schema: Schema, count: int) -> int:
    """Return the most bytes that one block takes in a list of `count` entries with the default block length."""
    return min(min(count, BLOCK_ENTRIES) * schema.entry_bytes, _BLOCK_BYTES)


def _block_length(reader: Task, schema: Schema) -> int:
    return max(1, min(BLOCK_ENTRIES, min(_BLOCK_BYTES, TaskShare.BLOCK.of(reader.memory)) // schema.entry_bytes))


def write_list(task: Task, blocks: Iterable[Block], schema: Schema, target: Target) -> BlockList:
    """Write blocks of entries to memory or to files, and return a `BlockList` that reads them back.

    They stay in memory while `target` and the memory budget allow, and the rest go to files with new, unique names. A
    block that stays in memory is not copied if it owns its arrays.
    """
    length = target.block_length or _block_length(task, schema)
    parts: list[Part] = []
    rest = iter(blocks)
    if target.lifetime is not None:
        spiller, rest = Spiller(task, target.lifetime), batches(rest, 2**62, length // 4 + 1)
        for block in rest:
            if not (reservation := spiller.hold(block.nbytes + _PART_OVERHEAD)):
                rest = itertools.chain(iter([block]), rest)
                del block
                break
            parts.append(MemoryPart(block.owned(), reservation))
            del block
    files = PartLayout(schema, PART_FORMAT if isinstance(target.place, Storage) else SCRATCH)
    # The entries that are encoded at once and their encoded bytes share the room for data in flight.
    batch = min(_BATCH_ENTRIES, TaskShare.BLOCK.of(task.memory) // (2 * schema.entry_bytes))
    waiting = _WholeBlocks(rest, schema, length, max(1, batch // length))
    while waiting.has_more():
        parts.append(_write_part(task, waiting, files, target))
    return BlockList(schema, parts)


class _WholeBlocks:
    """Regroups a stream of entries, which come in `batches` of any size, into multiples of `length` entries.

    Each call of `take` copies at most `maximum` times `length` entries. Only the end of the stream may be a remainder.
    """

    def __init__(self, batches: Iterator[Block], schema: Schema, length: int, maximum: int) -> None:
        self._batches, self._schema, self.length, self._maximum = filter(len, batches), schema, length, maximum
        self._rest: Block | None = None
        self._buffer: Block | None = None

    def has_more(self) -> bool:
        self._rest = self._rest or next(self._batches, None)
        return self._rest is not None

    def _cut(self, count: int) -> Block:
        rest = self._rest
        assert rest
        self._rest = rest[count:] if count < len(rest) else None
        return rest[:count] if self._rest else rest

    def take(self, blocks: int) -> Block:
        """Remove and return the next entries: a multiple of `length`, at most `blocks` times it, or all that remain.

        `has_more` must be true. The result may be a view of a buffer that the next call overwrites.
        """
        wanted, filled = min(blocks, self._maximum) * self.length, 0
        while filled < wanted and self.has_more():
            count = min(len(self._rest or ()), wanted - filled)
            if 2 * len(self._rest or ()) >= max(wanted, 2 * self.length):
                if not filled:  # Entries that are not copied leave their room to more encoded bytes.
                    count = min(len(self._rest or ()), min(blocks, 2 * self._maximum) * self.length)
                    return self._cut(count - count % self.length)
                if not (count := -filled % self.length):
                    break
            self._buffer = self._buffer or self._schema.empty(self._maximum * self.length)
            self._copy(self._cut(count), self._buffer[filled : filled + count])
            filled += count
        assert self._buffer
        return self._buffer[:filled]

    @staticmethod
    def _copy(source: Block, target: Block) -> None:
        for array, place in zip(source.arrays, target.arrays, strict=True):
            place[...] = array


class _BlockWriter:
    """Encodes entries in blocks of `length`, appends them to the open files of a part, and collects its index."""

    def __init__(self, files: PartLayout, length: int) -> None:
        self._positions, self._length = list(files.chunk_files), length
        self._encode = Encoder([files.schema.fields[i] for i in self._positions], length, files.format != SCRATCH)
        self._firsts: list[Array] = []
        self._lasts: list[Array] = []
        self._chunks: list[Array] = []
        self.count = self.nbytes = 0

    def write(self, entries: Block, uploads: Iterable[Upload]) -> None:
        """Write entries. Their number must be a multiple of the block length, except in the last call."""
        keys, length = entries.keys, self._length
        self._firsts.append(keys[::length].copy())
        self._lasts.append(keys[length - 1 :: length].copy())
        if len(keys) % length:
            self._lasts.append(keys[-1:].copy())
        files, chunks = self._encode([entries.arrays[i] for i in self._positions])
        self._chunks.append(chunks)
        self.count += len(keys)
        for upload, buffers in zip(uploads, files, strict=True):
            self.nbytes += sum(map(len, buffers))
            upload.write_all(buffers)

    def index(self) -> Array:
        """Return a row for each block: its first and last key, and each array's size and checksum."""
        columns = np.concatenate(self._firsts), np.concatenate(self._lasts), np.concatenate(self._chunks)[:, :, 1:]
        return np.concatenate([each.reshape(len(each), -1) for each in columns], 1, dtype="<u8", casting="unsafe")


def _write_part(task: Task, waiting: _WholeBlocks, files: PartLayout, target: Target) -> StoredPart:
    """Take entries from `waiting`, write them with an index to a new set of files, and return the handle to those.

    Writing stops when the entries end, or when the files reach the size that `target` and the task's memory allow. At
    least one entry must be waiting.
    """
    place = target.place or task.scratch
    storage = place.storage() if isinstance(place, ScratchDir) else place
    name = target.folder + uuid.uuid4().hex
    length, words = waiting.length, files.schema.words
    max_blocks = max(1, min(_PART_BLOCKS, target.part_length // length))
    if target.block_length:  # Many such lists are read at once, so a part's index must be small beside a block.
        max_blocks = min(max_blocks, max(32, length * files.schema.entry_bytes // (40 * files.index_width)))
    blocks, uploads = _BlockWriter(files, length), dict[str, Upload]()
    try:
        for file in dict.fromkeys(files.chunk_files.values()):
            uploads[file] = storage.upload(name + file)
            uploads[file].room = TaskShare.OUTPUT.of(task.memory)
        while (room := max_blocks - -(-blocks.count // length)) and waiting.has_more():
            task.checkpoint()
            # An upload that is held in memory ends after the same block, however the entries were cut into batches.
            blocks.write(waiting.take(1 if storage.buffers_uploads else room), uploads.values())
            if storage.buffers_uploads and blocks.nbytes > TaskShare.OUTPUT.of(task.memory):
                break
        index_rows, count, written = blocks.index(), blocks.count, blocks.nbytes
        length, index = min(length, count), index_rows.tobytes()
        if files.format == SCRATCH:
            uploads[files.index_file].write(index)
        for upload in uploads.values():
            upload.finish()
    finally:
        for upload in uploads.values():
            upload.abandon()
    if files.format != SCRATCH:
        small = {
            files.index_file: index,
            **files.metadata(count, length, index_rows[:, 2 * words :: 2].sum(0).tolist()),
        }
        storage.put_all({name + file: content for file, content in small.items()})
    index_start = written if files.format == SCRATCH else 0
    first, last = key_at(index_rows[:, :words], 0), key_at(index_rows[:, words : 2 * words], -1)
    part = StoredPart(storage, name, files, count, first, last, length, checksum(index), index_start)
    if isinstance(place, ScratchDir):
        task.counts["bytes_spilled"] += written
    elif target.syncs:
        storage.sync(part.files)
    return part


def _write_partition(schema: Schema, target: Target, task: Task, partition: Blocks) -> BlockList:
    return write_list(task, partition.read(task), schema, target)


def write_partitions(
    job: Job,
    phase: str,
    partitions: Iterable[Blocks],
    schema: Schema,
    target: Target,
    total: int | None = None,
    *,
    paced: bool = False,
) -> Iterator[BlockList]:
    """Write each partition as a block list in a task of its own, and yield the lists in order."""
    write = partial(_write_partition, schema, target)
    keep = target.lifetime is not Lifetime.TRANSIT
    return job.map(phase, write, partitions, total=total, weigh=attrgetter("count"), paced=paced, keep=keep)


def deliver(
    job: Job, phase: str, partitions: Iterable[Blocks], schema: Schema, total: int | None = None, *, paced: bool = False
) -> Iterator[Block]:
    """Compute each partition in a task, and yield the resulting blocks in order in the caller's thread.

    `phase` and `total` are for the progress bar. With `paced`, a task starts only when an earlier result is taken.
    """
    target = Target(Lifetime.TRANSIT, block_length=_block_length(job.local_task(), schema))
    for written in write_partitions(job, phase, partitions, schema, target, total, paced=paced):
        parts = list(reversed(written.parts))
        del written
        while parts:  # Each part's memory is freed as soon as the part has been read.
            for block in parts[-1].read():
                job.check_running()
                yield block
            del block
            parts.pop().delete()
