"""Writing entries as lines of text."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tensor_engine.execute import Flow, open_entries_of
from tensor_engine.model import Array, KeySpace, batches
from tensor_engine.plan import Node, Sink
from tensor_engine.runtime import DriverShare, Engine, Job, ScratchFile, Task, TaskShare
from tensor_engine.store import Blocks
from tensor_engine.tables import arrow
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tensor import BaseTensor

_FILE_BYTES = 2**23
_PARTITION_LINES = 2**19  # about one file; a kill loses the partitions in flight


def _floats(values: Array) -> Any:
    """The shortest text that reads back as the same float64, and never as an integer."""
    values = values.astype(np.float64)
    strings = pc.cast(values, pa.string())
    if not (values == np.trunc(values)).any():
        return strings
    are_digits = pc.ascii_is_decimal(pc.ascii_ltrim(strings, "-"))
    return pc.binary_join_element_wise(strings, pc.if_else(are_digits, ".0", ""), "")


def _value_columns(values: Array) -> list[Any]:
    if values.dtype.kind == "c":
        return [_floats(values.real), _floats(values.imag)]
    return [_floats(values) if values.dtype.kind == "f" else values.view(np.uint8) if values.dtype == bool else values]


def _lines(coords: Array, values: Array, delimiter: str, base: int, memory: int) -> Iterator[Any]:
    options = csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none", batch_size=2**12)
    step = max(1, min(2**16, memory // (48 * coords.shape[1] + 200)))
    for start in range(0, len(values), step):
        columns = [axis + base for axis in coords[start : start + step].T]
        columns += _value_columns(values[start : start + step])
        lines = pa.BufferOutputStream(arrow.POOL)
        csv.write_csv(pa.table(columns, list(map(str, range(len(columns))))), lines, options, arrow.POOL)
        yield lines.getvalue()


def _keep_lines(space: KeySpace, delimiter: str, base: int, task: Task, partition: Blocks) -> list[ScratchFile]:
    files, text = [], bytearray()
    room = TaskShare.LARGE_BATCH.of(task.memory)
    for block in batches(partition.read(task), task.batch(8 * space.ndim + 32)):
        for lines in _lines(space.decode(block.keys), block.values, delimiter, base, room):
            text += lines
            if len(text) >= min(_FILE_BYTES, TaskShare.BLOCK.of(task.memory)):
                files.append(ScratchFile.write(task, text))
                text = bytearray()
    return [*files, ScratchFile.write(task, text)] if text else files


def _write_resumably(stream: BinaryIO, node: Node, engine: Engine, delimiter: str, base: int) -> bool:
    """Tasks keep the lines, so that the next run only copies them. False if the entries have no fingerprint."""
    with Job(engine) as job, job.resuming(node, delimiter, base):
        if job.is_keeping:
            entries, keep = open_entries_of(job, node, Sink.ORDERED), partial(_keep_lines, node.space, delimiter, base)
            partitions = Flow.of(entries).cut(job, _PARTITION_LINES)
            for files in job.map("write", keep, partitions, total=entries.count, weigh=attrgetter("count"), keep=True):
                for file in files:
                    stream.write(file.read())
    return isinstance(job.origin, str)


def write_lines(stream: BinaryIO, tensor: BaseTensor, engine: Engine, delimiter: str, base: int) -> None:
    if engine._journal and _write_resumably(stream, tensor._node, engine, delimiter, base):
        return
    with tensor.blocks(engine=engine) as blocks:
        for coords, values in blocks:
            for lines in _lines(coords, values, delimiter, base, DriverShare.SMALL_BLOCK.of(engine.memory)):
                stream.write(lines)
