"""Writing block lists: to memory while there is room, and to storage beyond that."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from tensor_engine.model import Block, Schema, batches, exact_batches, to_keys
from tensor_engine.runtime import Job, Lifetime, ScratchDir, Spiller, Task, TaskShare
from tensor_engine.storage import Storage, Upload, checksum
from tensor_engine.store.blocks.codec import Encoder
from tensor_engine.store.blocks.layout import SCRATCH, PartLayout
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.parts import MemoryPart, Part, StoredPart
from tensor_engine.store.blocks.scan import Blocks
from tensor_engine.store.manifest import PART_FORMAT

_BLOCK_ENTRIES = 2**15
_BLOCK_BYTES = 2**19
_PART_BLOCKS = 512  # keeps a part's index small enough to read for one block
_PART_OVERHEAD = 600  # bytes of Python objects around a part in memory


@dataclass(frozen=True)
class Target:
    """Where a list goes."""

    #: How long the list is needed, or None if it must not stay in memory.
    lifetime: Lifetime | None
    #: Scratch space (by default the job's), or a store, whose files are made durable.
    place: ScratchDir | Storage | None = None
    folder: str = ""
    block_length: int | None = None
    #: False if the caller makes a store's files durable itself.
    syncs: bool = True
    #: The most entries in a part, unless one block has more.
    part_length: int = 2**62

    def identity(self) -> tuple[object, ...]:
        """Work that is kept is never in memory, and lies in its own folder or in the store that it is for."""
        return isinstance(self.place, Storage) or self.place, self.folder, self.block_length, self.part_length


def block_bytes(schema: Schema, count: int) -> int:
    """The most that a block takes in a list of `count` entries with the default block length."""
    return min(min(count, _BLOCK_ENTRIES) * schema.entry_bytes, _BLOCK_BYTES)


def _block_length(reader: Task, schema: Schema) -> int:
    return max(1, min(_BLOCK_ENTRIES, min(_BLOCK_BYTES, TaskShare.BLOCK.of(reader.memory)) // schema.entry_bytes))


def write_list(task: Task, blocks: Iterable[Block], schema: Schema, target: Target) -> BlockList:
    """Write blocks under names that no other attempt uses. Blocks that own their arrays are not copied."""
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
    rest = exact_batches(rest, length)
    for block in rest:
        parts.append(_write_part(task, block, rest, files, target))
    return BlockList(schema, parts)


def _write_part(task: Task, block: Block, more: Iterator[Block], files: PartLayout, target: Target) -> StoredPart:
    """Write `block`, and as many of `more` as a part takes."""
    place = target.place or task.scratch
    storage = place.storage() if isinstance(place, ScratchDir) else place
    name = target.folder + uuid.uuid4().hex
    length, first, words = len(block), block.first, files.schema.words
    max_blocks = max(1, min(_PART_BLOCKS, target.part_length // length))
    if target.block_length:  # it is for reading many lists at once, each with its part's index beside its block
        max_blocks = min(max_blocks, max(32, length * files.schema.entry_bytes // (40 * files.index_width)))
    encoders = {position: Encoder(not position, files.format != SCRATCH) for position in files.chunk_files}
    uploads: dict[str, Upload] = {}
    rows = []
    count = written = 0
    try:
        for file in dict.fromkeys(files.chunk_files.values()):
            uploads[file] = storage.upload(name + file)
            uploads[file].room = TaskShare.OUTPUT.of(task.memory)
        for block in itertools.chain([block], itertools.islice(more, max_blocks - 1)):  # noqa: B020
            task.checkpoint()
            row = to_keys([block.first, block.last], words).ravel().tolist()
            for position, file in files.chunk_files.items():
                data = encoders[position](block.arrays[position])
                uploads[file].write(data)
                row += len(data), checksum(data)
                written += len(data)
            rows.append(row)
            count += len(block)
            if storage.buffers_uploads and written > TaskShare.OUTPUT.of(task.memory):
                break
        index_rows = np.array(rows, "<u8")
        index = index_rows.tobytes()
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
    part = StoredPart(storage, name, files, count, first, block.last, length, checksum(index), index_start)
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
    """Run a task for each partition, and give the lists that they write, in order."""
    write = partial(_write_partition, schema, target)
    keep = target.lifetime is not Lifetime.TRANSIT
    return job.map(phase, write, partitions, total=total, weigh=attrgetter("count"), paced=paced, keep=keep)


def deliver(
    job: Job, phase: str, partitions: Iterable[Blocks], schema: Schema, total: int | None = None, *, paced: bool = False
) -> Iterator[Block]:
    """Run a task for each partition, and bring their blocks to the driver as it asks for them."""
    target = Target(Lifetime.TRANSIT, block_length=_block_length(job.local_task(), schema))
    for written in write_partitions(job, phase, partitions, schema, target, total, paced=paced):
        parts = list(reversed(written.parts))
        del written
        while parts:  # each part's room is free again as soon as it has been read
            for block in parts[-1].read():
                job.check_running()
                yield block
            del block
            parts.pop().delete()
