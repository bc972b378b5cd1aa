"""Keeping an engine within its memory budget, whose shares are named in `shares`.

Half of it is for running tasks, in equal shares. Most of the rest *holds* data between tasks. Data that is
refused room goes to scratch instead, so nothing waits for held memory and jobs cannot deadlock on it. Each open job
also has a little for its driver, which is the caller's thread that feeds it and takes its results.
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
_MIN_DRIVER = 2**13  # bytes, however many jobs are open
_OPEN_JOBS = 128  # that any budget covers
_JOB_BYTES = 2**15  # what an open job takes beside its blocks: its plan, indexes and generators


class Lifetime(enum.Enum):
    """How long data is held, as the share of the budget that all data of that kind may take."""

    TRANSIT = BudgetShare.HELD_IN_TRANSIT  # until the next task, or the caller, takes it
    JOB = BudgetShare.HELD_FOR_JOB  # until the job ends
    TENSOR = BudgetShare.HELD_FOR_TENSORS  # as long as a tensor is referenced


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
        raise ValueError(f"memory must be bytes or a size such as '512MiB'; got {memory!r}.") from None
    if nbytes < MIN_MEMORY:
        raise SmallBudgetError(f"memory={memory!r} is below the least budget. Give 16MiB or more.")
    return nbytes


class SmallBudgetError(BudgetError, ValueError):
    """A budget that no work can fit, which makes it a bad argument too."""


@dataclass(frozen=True)
class MinMemory:
    """Memory that each task needs beyond its share, for something that cannot be cut smaller."""

    nbytes: int = 0
    what: str = ""
    advice: str = "store the data in smaller chunks"
    #: What another library's allocator keeps of that once it is freed. It counts once, and costs no thread.
    retained: int = 0

    def __add__(self, other: "MinMemory") -> "MinMemory":
        larger, retained = self if self.nbytes >= other.nbytes else other, max(self.retained, other.retained)
        return MinMemory(self.nbytes + other.nbytes, larger.what, larger.advice, retained)


@dataclass(frozen=True)
class Shares:
    """One job's division of the budget."""

    threads: int  # tasks that run at once in one process
    working: int  # what each of them may use
    reserved: int  # that, plus the job's `MinMemory`
    holdable: int  # what is left for held data


def max_threads(memory: int) -> int:
    return max(1, BudgetShare.TASKS.of(memory) // MIN_SHARE)


def divide(memory: int, threads: int, need: MinMemory) -> Shares:
    """Share out `memory`. A large `need` costs threads first, and then the room for held data."""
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
    """Room for held data. It is given back when the last reference to it goes."""

    def identity(self) -> None:
        """No result depends on it."""


class Buffers:
    """Working memory that a task leaves to the next of its phase, which saves the system from clearing new pages.

    Meanwhile it lies in the share of a task that is not running, so it goes as soon as any other work starts.
    """

    def __init__(self) -> None:
        self.idle: list[Any] = []

    def take(self) -> Any:
        """None if there is none."""
        with suppress(IndexError):
            return self.idle.pop()


class Ledger:
    """The memory in use by all of an engine's jobs in this process."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._changed = threading.Condition()
        self._running: dict[object, int] = {}  # the bytes of each running task
        self._drivers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._held = dict.fromkeys(Lifetime, 0)
        self._reservations: dict[weakref.ref[Reservation], tuple[Lifetime, int]] = {}
        # A reservation that ends is only put in this queue, which runs no Python code. A `__del__` method would swallow
        # a Ctrl-C that arrives while it runs, and could meet a reservation that a Ctrl-C has left half made.
        self._ended: deque[weakref.ref[Reservation]] = deque()
        self._buffers: weakref.WeakSet[Buffers] = weakref.WeakSet()

    @contextmanager
    def running(self, nbytes: int, buffers: Buffers) -> Iterator[None]:
        """Wait for room to run a task. A task that is alone always has room."""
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
        """Admit a job. Returns what its driver may use, as a fraction of what that of a job alone may."""
        with self._changed:
            pool, taken = BudgetShare.DRIVERS.of(self._memory), list(self._drivers.values())
            if len(taken) >= (maximum := max(_OPEN_JOBS, DriverShare.BOOKKEEPING.of(self._memory) // _JOB_BYTES)):
                raise BudgetError(
                    f"{maximum} streams and jobs are open, which is all that a budget of {format_size(self._memory)} "
                    "can cover. Close or finish some first, or give a larger memory=."
                )
            # Each takes a part of what is left, so that there is some for every later one.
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
        with self._changed:
            while self._ended:
                kind, nbytes = self._reservations.pop(self._ended.popleft(), (lifetime, 0))
                self._held[kind] -= nbytes
            of_kind = lifetime.value.of(self._memory) - self._held[lifetime]
            # One job's driver is part of what is not planned. The others take the place of held data.
            drivers = sorted(self._drivers.values())[:-1]
            others = sum(drivers) + len(drivers) * _JOB_BYTES
            # Several jobs leave holes in the heap, and each caller's thread has a heap of its own.
            if len(drivers) > 1:
                others += BudgetShare.HEAP_HOLES.of(self._memory)
            return max(0, min(of_kind, holdable - others - sum(self._held.values())))

    def hold(self, nbytes: int, lifetime: Lifetime, holdable: int) -> Reservation | None:
        with self._changed:
            if nbytes > self.room(lifetime, holdable):
                return None
            reservation = Reservation()
            reference = weakref.ref(reservation, self._ended.append)
            self._held[lifetime] += nbytes
            self._reservations[reference] = lifetime, nbytes
            return reservation
