"""The state that the tasks in one worker process share: an engine's budget, operands, and which jobs have stopped.

A task sets up whatever is missing, so a worker that has just joined needs no preparation.
"""

import pickle
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tensor_engine.runtime import machine
from tensor_engine.runtime.budget import Buffers, Ledger
from tensor_engine.runtime.shares import BudgetShare
from tensor_engine.storage import Storage

_HALT_SECONDS = 10  # A task that is stuck in a caller's code is waited for only this long.

_lock = threading.Lock()
_ledgers: weakref.WeakValueDictionary[str, Ledger] = weakref.WeakValueDictionary()
_running: dict[threading.Event, str] = {}  # This maps each running task's stop signal to its job.
# Stopped jobs are remembered, because a task that was on its way may start after its job has stopped.
_halted: deque[str] = deque(maxlen=256)
_fetching = threading.Lock()
# This maps a job and a name to an operand and its size. The oldest operand comes first.
_operands: dict[tuple[str, str], tuple[Any, int]] = {}


@dataclass(frozen=True)
class WorkerSlot:
    """A gate at which a job's tasks wait in a worker process until the engine's memory `budget` has room for them."""

    engine: str
    job: str
    budget: int

    @contextmanager
    def running(self, nbytes: int) -> Iterator[threading.Event]:
        """Wait until there is room for a task of `nbytes`, and yield the event that tells the task to stop.

        A worker may have more threads than the budget has room for.
        """
        stopped = threading.Event()
        with _lock:
            ledger = _ledgers.setdefault(self.engine, Ledger(self.budget))
            _running[stopped] = self.job
            machine.reuse_freed_memory(nbytes // 8)
            if self.job in _halted:
                stopped.set()
        try:
            with ledger.running(nbytes, Buffers()):
                yield stopped
        finally:
            with _lock:
                del _running[stopped]
                if not _running:
                    machine.reuse_freed_memory(None)


def shared(job: str, storage: Storage, name: str, budget: int) -> Any:
    """Return the value that is pickled in the file `name` of `storage`, and cache it for this process's tasks of `job`.

    It stays cached until the job ends, or until newer values need the room. The cache may take a fixed share of the
    memory `budget`.
    """
    with _fetching:
        if (found := _operands.get((job, name))) is None:
            data = storage.read(name)
            for old in list(_operands):
                if len(data) + sum(size for _, size in list(_operands.values())) > BudgetShare.OPERANDS.of(budget):
                    _operands.pop(old, None)
            found = _operands[job, name] = pickle.loads(data), len(data)
        return found[0]


async def halt(job: str) -> None:
    """Stop a job's running tasks and wait for them, so that none writes after its files are removed."""
    import asyncio  # It is slow to load, and only clusters need it.

    with _lock:
        _halted.append(job)
        tasks = [stopped for stopped, owner in _running.items() if owner == job]
    for stopped in tasks:
        stopped.set()
    deadline = time.monotonic() + _HALT_SECONDS
    while any(stopped in _running for stopped in tasks) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    for key in list(_operands):
        if key[0] == job:
            _operands.pop(key, None)
