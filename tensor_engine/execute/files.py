"""Helpers with which file formats read a file in tasks or write one. They handle resuming, so a format need not."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, BinaryIO, TypeAlias, TypeVar

from tensor_engine.execute.flow import Flow
from tensor_engine.execute.sinks import node_blocks, open_entries_of, origin_of_nodes
from tensor_engine.labels import Axis
from tensor_engine.model import Array, Block, KeySpace, batches
from tensor_engine.plan import Node, SinkKind, plan_origin
from tensor_engine.runtime import (
    NO_ORIGIN,
    DriverShare,
    Engine,
    Fingerprints,
    Job,
    Origin,
    Output,
    ScratchDir,
    ScratchFile,
    Task,
    TaskShare,
    digest,
    kept_output,
)
from tensor_engine.storage import Location, StorageOptions
from tensor_engine.store import Blocks, labels_fingerprint

Item = TypeVar("Item")
Result = TypeVar("Result")
#: A function that takes coordinates, their values and a memory limit in bytes, and returns the bytes to write.
Encoder: TypeAlias = Callable[[Array, Array, int], Iterable[Any]]

_FILE_BYTES = 2**23
_PARTITION_ENTRIES = 2**19  # This many entries fill about one file. A kill loses only the partitions in flight.


def _with_scratch(scratch: ScratchDir, function: Callable[[Task, Item], Result], task: Task, item: Item) -> Result:
    return function(replace(task, scratch=scratch), item)


def read_input(
    job: Job,
    phase: str,
    source: Any,
    function: Callable[[Task, Item], Result],
    items: Iterable[Item],
    scratch: ScratchDir | None = None,
    **options: Any,
) -> tuple[list[Result], Origin]:
    """Run ``function(task, item)`` for each item in a task of its own, so that a resumed program need not repeat it.

    Return the list of results, and an `Origin` with their fingerprint. This is for reading input files outside a plan.
    `source` is all that decides the function and the items, such as the files and the options for reading them. Files
    that the tasks write last as long as `scratch`, if that is given. The `options` are those of `Job.map`.
    """
    with job.keeping(origin := job.origin_of(source)):
        work = partial(_with_scratch, scratch if scratch and not job.is_keeping else job.new_scratch(), function)
        # If all tasks were done before, no item is drawn, so that compressed text is not decompressed again.
        return job.recall(digest([phase, job.memory]), lambda: list(job.map(phase, work, items, **options))), origin


def _encoded(space: KeySpace, encode: Encoder, task: Task, blocks: Iterable[Block], memory: int) -> Iterable[Any]:
    for block in batches(blocks, task.batch(8 * space.ndim + 32)):
        task.checkpoint()
        yield from encode(space.decode(block.keys), block.values, memory)


def _encode_to_files(space: KeySpace, encode: Encoder, task: Task, partition: Blocks) -> list[ScratchFile]:
    files, data = [], bytearray()
    for some in _encoded(space, encode, task, partition.read(task), TaskShare.LARGE_BATCH.of(task.memory)):
        data += some
        if len(data) >= min(_FILE_BYTES, TaskShare.BLOCK.of(task.memory)):
            files.append(ScratchFile.write(task, data))
            data = bytearray()
    return [*files, ScratchFile.write(task, data)] if data else files


def write_encoded(stream: BinaryIO, engine: Engine, node: Node, encode: Encoder) -> None:
    """Write the bytes that `encode` makes of a node's entries, in row-major order.

    If the work can be resumed, tasks encode the entries and keep the bytes, so that the next run only copies them.
    """
    with Job(engine) as job, job.keeping(origin_of_nodes(job, [node], encode)):
        if job.is_keeping:
            entries, work = open_entries_of(job, node, SinkKind.ORDERED), partial(_encode_to_files, node.space, encode)
            partitions = Flow.of(entries).cut(job, _PARTITION_ENTRIES)
            for files in job.map("write", work, partitions, total=entries.count, weigh=attrgetter("count")):
                for file in files:
                    stream.write(file.read())
        else:
            blocks = node_blocks(job, node, SinkKind.ORDERED, paced=True)
            for data in _encoded(
                node.space, encode, job.local_task(), blocks, DriverShare.SMALL_BLOCK.of(engine.memory)
            ):
                stream.write(data)
        job.check_watches()


def tensor_output(
    engine: Engine,
    location: Location,
    options: StorageOptions,
    overwrite: bool,
    content: tuple[Sequence[Node], Sequence[Axis], Any] | None,
) -> AbstractContextManager[Output]:
    """Return a context manager for writing tensors to a file, which lets a resumed program skip a finished write.

    It gives an `Output`, whose `is_written` tells the caller that an earlier attempt has written the same content.
    `content` has the plan nodes of the tensors, their axes, and whatever else goes into the file. It is None if any of
    that is unknown.
    """
    origin = NO_ORIGIN
    if engine._journal and content:
        nodes, axes, rest = content
        origin = plan_origin(Fingerprints(), nodes, rest, labels_fingerprint(axes))
    return kept_output(engine, location, options, overwrite, origin)
