"""What a running task knows of its job."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from tensor_engine.runtime.budget import Buffers, Ledger, Lifetime, Reservation
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.runtime.shares import TaskShare

_BATCH = 2**17  # larger batches fall out of the processor's caches and save no overhead worth having


def batch_length(memory: int, entry_bytes: int) -> int:
    """How many entries a task works on at once, if each takes `entry_bytes` with its temporaries."""
    return max(1, min(_BATCH, TaskShare.BATCH.of(memory) // max(1, entry_bytes)))


class Cancelled(Exception):
    """Ends a task whose job has stopped. Callers never see it."""


@dataclass
class Task:
    """On a cluster there is no ledger, and all results go through scratch."""

    memory: int  # working memory, in bytes
    scratch: ScratchDir
    ledger: Ledger | None = None
    holdable: int = 0
    stopped: threading.Event | None = None
    counts: Counter[str] = field(default_factory=Counter)
    buffers: Buffers = field(default_factory=Buffers)
    readers: int = 1  # how many scans it reads side by side

    def checkpoint(self) -> None:
        """Call between blocks, so that a stopped job ends promptly."""
        if self.stopped is not None and self.stopped.is_set():
            raise Cancelled

    def batch(self, entry_bytes: int) -> int:
        return batch_length(self.memory, entry_bytes)

    def hold(self, nbytes: int, lifetime: Lifetime) -> Reservation | None:
        """Room to keep `nbytes` in memory after the task ends, if there is any."""
        return self.ledger.hold(nbytes, lifetime, self.holdable) if self.ledger else None
