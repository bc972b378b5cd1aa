"""Keeping record batches between tasks: in memory while there is room, and in scratch space beyond that."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tensor_engine.runtime import Lifetime, Reservation, ScratchDir, ScratchFile, Spiller, Task
from tensor_engine.tables import arrow

_COLUMN_OVERHEAD = 600  # The objects around an array take about this many bytes.


@dataclass(frozen=True)
class KeptBatch:
    count: int
    #: This is the batch, or the file that holds it.
    content: Any
    reservation: Reservation | None = None

    def read(self) -> Any:
        if isinstance(self.content, ScratchFile):
            return pa.ipc.open_stream(self.content.read(), memory_pool=arrow.POOL).read_next_batch()
        return self.content

    def delete(self) -> None:
        if isinstance(self.content, ScratchFile):
            self.content.delete()


def _keep(spiller: Spiller, batch: Any) -> KeptBatch:
    if reservation := spiller.hold(batch.nbytes + _COLUMN_OVERHEAD * batch.num_columns):
        return KeptBatch(len(batch), batch, reservation)
    sink = pa.BufferOutputStream(arrow.POOL)
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return KeptBatch(len(batch), spiller.spill(sink.getvalue()))


def keep(
    task: Task,
    batches: Iterable[Any],
    lifetime: Lifetime | None,
    scratch: ScratchDir | None = None,
    max_held: float = math.inf,
) -> list[KeptBatch]:
    """Store the non-empty Arrow batches in memory or in scratch space, and return handles that read them back.

    Up to `max_held` bytes may stay in memory. `lifetime` says for how long, and if it is None, all go to `scratch`.
    """
    spiller, kept = Spiller(task, lifetime, scratch, max_held), []
    for batch in batches:
        task.checkpoint()
        if len(batch):
            kept.append(_keep(spiller, batch))
        del batch
    return kept
