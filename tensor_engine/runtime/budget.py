"""Keeping an engine within its memory budget. The fractions of the budget are named in the module `shares`.

Half of the budget is for running tasks, in equal shares. Most of the rest *holds* data between tasks. Data that is
refused room goes to scratch space instead, so nothing waits for held memory and jobs cannot deadlock on it. Each open
job also has a little for its driver, which is the caller's thread that feeds it and takes its results.
"""

import enum
import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes

from tensor_engine.errors import BudgetError
from tensor_engine.runtime.shares import BudgetShare, DriverShare, RoomShare

MIB = 2**20
MIN_MEMORY = 16 * MIB
MIN_SHARE = 3 * MIB // 2
# If the tasks have n * n times this much memory, a sort is fastest with n threads. The figure is estimated from how
# long builds and sums of tensors hold the GIL with 2 to 16 threads on two cores.
_ONE_THREAD = 16 * MIB
_MIN_DRIVER = 2**13  # A driver gets at least this many bytes, however many jobs are open.
_OPEN_JOBS = 128  # Any budget allows at least this many open jobs.
_JOB_BYTES = 2**15  # An open job takes this much for its plan, indexes and generators, beside its blocks.


class Lifetime(enum.Enum):
    """How long data is held in memory. Each value is the share of the budget that all data of that kind may take."""

    TRANSIT = BudgetShare.HELD_IN_TRANSIT  # The data is held until the next task, or the caller, takes it.
    JOB = BudgetShare.HELD_FOR_JOB  # The data is held until the job ends.
    TENSOR = BudgetShare.HELD_FOR_TENSORS  # The data is held as long as a tensor is referenced.


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.1f}".removesuffix(".0") + f" {unit}"


def parse_memory(memory: int | str) -> int:
    try:
        if isinstance(memory, str):
            nbytes = parse_bytes(memory)
        else:
            nbytes = int(memory) if isinstance(memory, float) else operator.index(memory)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"memory must be a number of bytes or a size such as '512MiB'; got {memory!r}.") from None
    if nbytes < MIN_MEMORY:
        raise SmallBudgetError(f"memory={memory!r} is below the smallest possible budget. Give 16MiB or more.")
    return nbytes


class SmallBudgetError(BudgetError, ValueError):
    """A budget is too small for any work. That makes it a bad argument too, so this is also a ValueError."""


@dataclass(frozen=True)
class MinMemory:
    """The memory that each task needs beyond its share, for something that cannot be cut smaller, such as a chunk.

    If the budget cannot cover `nbytes`, the error names the thing as `what`, and suggests `advice`.
    """

    nbytes: int = 0
    what: str = ""
    advice: str = "store the data in smaller chunks"
    #: Another library's allocator keeps this many bytes after they are freed. They count once for the process, not once
    #: for each thread.
    retained: int = 0

    def __add__(self, other: "MinMemory") -> "MinMemory":
        larger, retained = self if self.nbytes >= other.nbytes else other, max(self.retained, other.retained)
        return MinMemory(self.nbytes + other.nbytes, larger.what, larger.advice, retained)


@dataclass(frozen=True)
class Shares:
    """The division of the memory budget for one job: how many tasks run at once, and how many bytes each one gets.

    What is left over, `holdable`, is for data that stays in memory between tasks.
    """

    threads: int  # This many tasks run at once in one process.
    working: int  # Each task may use this many bytes of working memory.
    reserved: int  # Each task takes this much in all: its working memory and the job's `MinMemory`.
    holdable: int  # This many bytes are left for held data.


def max_threads(memory: int) -> int:
    return max(1, BudgetShare.TASKS.of(memory) // MIN_SHARE)


def threads_with_long_batches(memory: int) -> int:
    """Return the number of threads with which work that takes steps in Python for each batch is fastest.

    Each further thread shortens all batches, so the time that holds the GIL grows with ``threads / memory``, while the
    rest shrinks with ``1 / threads``. Their sum is least for a multiple of the root of the memory.
    """
    return max(2, math.ceil(math.sqrt(BudgetShare.TASKS.of(memory) / _ONE_THREAD)))


def divide(memory: int, threads: int, need: MinMemory) -> Shares:
    """Divide a budget of `memory` bytes among at most `threads` tasks, which each also have a fixed `need`.

    A large need reduces the number of threads first, and then the room for held data. If even one task does not fit,
    this raises BudgetError.
    """
    planned = BudgetShare.PLANNED.of(memory) - need.retained
    pool = min(BudgetShare.TASKS.of(memory), planned)
    minimum = max(MIN_SHARE, min(need.nbytes, BudgetShare.MIN_WORKING.of(memory)))
    threads = max(1, min(threads, pool // (need.nbytes + minimum)))
    working = max(pool // threads - need.nbytes, minimum)
    reserved = working + need.nbytes
    if threads * reserved > planned:
        nbytes = need.nbytes + need.retained
        enough = (nbytes + MIN_SHARE) / (BudgetShare.PLANNED - BudgetShare.MIN_WORKING)
        raise BudgetError(
            f"Reading {need.what} takes {format_size(nbytes)}, which a budget of {format_size(memory)} cannot "
            f"cover. Give memory='{math.ceil(enough / MIB) + 1}MiB' or more, or {need.advice}."
        )
    return Shares(threads, working, reserved, planned - threads * reserved)


class Reservation:
    """Room in the budget for data that stays in memory, which is given back with the last reference to this object."""

    def identity(self) -> None:
        """Return None as this object's part of a fingerprint, which identifies work for resuming. No result depends on
        it.
        """


class Buffers:
    """A pool of work arrays that finished tasks leave for later tasks of the same `Job.map` call to use again.

    That saves the system from clearing new pages. Idle arrays take the memory of a task that is not running, so they
    are dropped as soon as any other work starts.
    """

    def __init__(self) -> None:
        self.idle: list[Any] = []

    def take(self) -> Any:
        """Remove and return an idle buffer, or return None if there is none."""
        with suppress(IndexError):
            return self.idle.pop()


class Ledger:
    """The record of the memory that all of an engine's jobs are using in this process."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._changed = threading.Condition()
        self._running: dict[object, int] = {}  # This has the bytes of each running task.
        self._drivers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._held = dict.fromkeys(Lifetime, 0)
        self._reservations: dict[weakref.ref[Reservation], tuple[Lifetime, int]] = {}
        # A reservation that ends is only put in this queue, which runs no Python code. A `__del__` method would swallow
        # a Ctrl-C that arrives while it runs, and could meet a reservation that a Ctrl-C has left half made.
        self._ended: deque[weakref.ref[Reservation]] = deque()
        self._buffers: weakref.WeakSet[Buffers] = weakref.WeakSet()

    @contextmanager
    def running(self, nbytes: int, buffers: Buffers) -> Iterator[None]:
        """Wait until there is room for a task of `nbytes`, and count it as running during the block.

        A task that is alone always has room. All idle buffers other than its own `buffers` are dropped.
        """
        task, room = object(), BudgetShare.TASKS.of(self._memory) - nbytes
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._running or sum(self._running.values()) <= room)
                self._running[task] = nbytes
                self._buffers.add(buffers)
                self.drop_buffers(buffers)
            yield
        finally:
            with self._changed:
                self._running.pop(task, None)
                self._changed.notify_all()

    def open_driver(self, job: object) -> float:
        """Set memory aside for the work that a newly opened job does in the caller's thread.

        Return that memory as a fraction of what the job would get if no other were open. Raise BudgetError if too many
        jobs are open.
        """
        with self._changed:
            pool, taken = BudgetShare.DRIVERS.of(self._memory), list(self._drivers.values())
            if len(taken) >= (maximum := max(_OPEN_JOBS, DriverShare.BOOKKEEPING.of(self._memory) // _JOB_BYTES)):
                raise BudgetError(
                    f"{maximum} streams and jobs are open, which is all that a budget of {format_size(self._memory)} "
                    "can cover. Close or finish some first, or give a larger memory=."
                )
            # Each driver takes only a part of what is left, so that there is some for every later one.
            alone, left = BudgetShare.ONE_DRIVER.of(self._memory), pool - sum(taken)
            nbytes = max(RoomShare.LATER_DRIVER.of(left), min(_MIN_DRIVER, alone)) if taken else alone
            self._drivers[job] = nbytes
            return nbytes / alone

    def close_driver(self, job: object) -> None:
        with self._changed:
            self._drivers.pop(job, None)

    def drop_buffers(self, kept: Buffers | None = None) -> None:
        with self._changed:
            for buffers in list(self._buffers) if self._buffers else ():
                if buffers is not kept:
                    buffers.idle.clear()

    def room(self, lifetime: Lifetime, holdable: int) -> int:
        """Return how many more bytes of data with this `lifetime` may be held, if `holdable` may be held in all."""
        with self._changed:
            while self._ended:
                kind, nbytes = self._reservations.pop(self._ended.popleft(), (lifetime, 0))
                self._held[kind] -= nbytes
            of_kind = lifetime.value.of(self._memory) - self._held[lifetime]
            # The largest driver is paid for outside `BudgetShare.PLANNED`. The others take the place of held data.
            drivers = sorted(self._drivers.values())[:-1]
            others = sum(drivers) + len(drivers) * _JOB_BYTES
            # Several jobs leave holes in the heap, and each caller's thread has a heap of its own.
            if len(drivers) > 1:
                others += BudgetShare.HEAP_HOLES.of(self._memory)
            return max(0, min(of_kind, holdable - others - sum(self._held.values())))

    def hold(self, nbytes: int, lifetime: Lifetime, holdable: int) -> Reservation | None:
        """Reserve `nbytes` for data that stays in memory for `lifetime`, and return the reservation.

        Return None if there is no room. `holdable` is the most bytes that all such data may take together.
        """
        with self._changed:
            if nbytes > self.room(lifetime, holdable):
                return None
            reservation = Reservation()
            reference = weakref.ref(reservation, self._ended.append)
            self._held[lifetime] += nbytes
            self._reservations[reference] = lifetime, nbytes
            return reservation
