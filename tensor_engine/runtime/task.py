"""The context that a running task gets from its job."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from tensor_engine.runtime.budget import Buffers, Ledger, Lifetime, Reservation
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.runtime.shares import TaskShare

_BATCH = 2**17  # Larger batches fall out of the processor's caches, and save little overhead.
_LONG_BATCH = 2**20  # With this many entries in a batch, the steps in Python take little of the time.
#: A stored block has at most this many entries.
BLOCK_ENTRIES = 2**15


def batch_length(memory: int, entry_bytes: int) -> int:
    """Return how many entries a task with `memory` bytes handles at once, if each takes `entry_bytes` in all.

    That is as many as fit `TaskShare.BATCH` of the memory, but at least one, and no more than suit the processor's
    caches.
    """
    return max(1, min(_BATCH, TaskShare.BATCH.of(memory) // max(1, entry_bytes)))


class Cancelled(Exception):
    """The exception that ends a task whose job has stopped. Callers never see it."""


@dataclass
class Task:
    """The working memory, scratch space, stop signal and counters of one running task.

    `ledger` is the account of the engine's memory, in which the task can reserve room for results that outlive it. On a
    cluster it is None, so such results are written to scratch space.
    """

    memory: int  # This is the working memory, in bytes.
    scratch: ScratchDir
    ledger: Ledger | None = None
    holdable: int = 0
    stopped: threading.Event | None = None
    counts: Counter[str] = field(default_factory=Counter)
    buffers: Buffers = field(default_factory=Buffers)
    readers: int = 1  # The task reads this many scans side by side.

    def checkpoint(self) -> None:
        """Raise Cancelled if the job has stopped. Call it between blocks, so that a stopped job ends promptly."""
        if self.stopped is not None and self.stopped.is_set():
            raise Cancelled

    def batch(self, entry_bytes: int) -> int:
        """Return how many entries to work on at once, if each takes `entry_bytes` with its temporaries."""
        return batch_length(self.memory, entry_bytes)

    def long_batch(self, entry_bytes: int) -> int:
        """Return how many entries to pass at once to compiled code that does not need them all in the cache.

        Each takes `entry_bytes` with its temporaries. If there is room, the result is a multiple of the usual length of
        a stored block, so that batches can be written without being copied.
        """
        fitting = max(1, min(_LONG_BATCH, TaskShare.BATCH.of(self.memory) // entry_bytes))
        return fitting - fitting % BLOCK_ENTRIES or fitting

    def hold(self, nbytes: int, lifetime: Lifetime) -> Reservation | None:
        """Return a reservation to keep `nbytes` in memory after the task ends, or None if there is no room."""
        return self.ledger.hold(nbytes, lifetime, self.holdable) if self.ledger else None
