"""What the tasks in one worker process share: an engine's budget, operands, and the news that a job has stopped.

A task sets up whatever of it is missing, so a worker that has just joined lacks nothing.
"""

import asyncio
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

_HALT_SECONDS = 10  # a task that is stuck in a caller's code is not waited for any longer

_lock = threading.Lock()
_ledgers: weakref.WeakValueDictionary[str, Ledger] = weakref.WeakValueDictionary()
_running: dict[threading.Event, str] = {}  # each task's stop signal, and its job
_halted: deque[str] = deque(maxlen=256)  # a task that was on its way may start after its job has stopped
_fetching = threading.Lock()
_operands: dict[tuple[str, str], tuple[Any, int]] = {}  # by job and name, with their sizes, the oldest first


@dataclass(frozen=True)
class WorkerSlot:
    """Admits a job's tasks to a worker."""

    engine: str
    job: str
    budget: int

    @contextmanager
    def running(self, nbytes: int) -> Iterator[threading.Event]:
        """Wait for room, which a worker with more threads than the budget can feed may lack."""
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
    """A value that the driver put in scratch space for all tasks. It stays until the job ends or others need room."""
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
