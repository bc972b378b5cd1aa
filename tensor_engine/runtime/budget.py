"""How an engine's memory is divided.

Half of it is for running tasks, in equal shares. Most of the rest *holds* data between tasks. Data that is
refused room goes to scratch instead, so nothing waits for held memory and jobs cannot deadlock on it.
"""

import enum
import math
import operator
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from dask.utils import parse_bytes

from tensor_engine.errors import BudgetError

MIB = 2**20
LEAST_MEMORY = 16 * MIB
LEAST_SHARE = 3 * MIB // 2
_TASKS = 0.5  # the fraction for running tasks
_PLANNED = 0.92  # the fraction for tasks and held data together; the rest is the driver's and the allocator's


class Stay(enum.Enum):
    """How long data is held, as the fraction of the budget that all data of that kind may take."""

    TRANSIT = 0.42  # until the next task, or the caller, takes it
    JOB = 0.3  # until the job ends
    TENSOR = 0.1  # as long as a tensor is referenced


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
    if nbytes < LEAST_MEMORY:
        raise SmallBudgetError(f"memory={memory!r} is below the least budget. Give 16MiB or more.")
    return nbytes


class SmallBudgetError(BudgetError, ValueError):
    """A budget that no work can fit, which makes it a bad argument too."""


@dataclass(frozen=True)
class Need:
    """Memory that each task needs beyond its share, for something that cannot be cut smaller."""

    nbytes: int = 0
    what: str = ""
    advice: str = "store the data in smaller chunks"

    def __add__(self, other: "Need") -> "Need":
        return replace(self if self.nbytes >= other.nbytes else other, nbytes=self.nbytes + other.nbytes)


@dataclass(frozen=True)
class Shares:
    """One job's division of the budget."""

    threads: int  # tasks that run at once in one process
    working: int  # what each of them may use
    reserved: int  # that, plus the job's `Need`
    holdable: int  # what is left for held data


def task_pool(memory: int) -> int:
    """What all running tasks share."""
    return int(memory * _TASKS)


def most_threads(memory: int) -> int:
    return max(1, task_pool(memory) // LEAST_SHARE)


def divide(memory: int, threads: int, need: Need) -> Shares:
    """Share out `memory`. A large `need` costs threads first, and then the room for held data."""
    pool, planned = task_pool(memory), int(memory * _PLANNED)
    least = max(LEAST_SHARE, min(need.nbytes, memory // 32))
    threads = max(1, min(threads, pool // (need.nbytes + least)))
    working = max(pool // threads - need.nbytes, least)
    reserved = working + need.nbytes
    if threads * reserved > planned:
        enough = (need.nbytes + LEAST_SHARE) / (_PLANNED - 1 / 32)
        raise BudgetError(
            f"Reading {need.what} takes {format_size(need.nbytes)}, which a budget of {format_size(memory)} cannot "
            f"cover. Give memory='{math.ceil(enough / MIB) + 1}MiB' or more, or {need.advice}."
        )
    return Shares(threads, working, reserved, planned - threads * reserved)


class Lease:
    """Room for held data. It is given back when the last reference to it goes."""

    def __init__(self, ledger: "Ledger", stay: Stay, nbytes: int) -> None:
        self._ledger, self._stay, self._nbytes = ledger, stay, nbytes

    def __del__(self) -> None:
        with self._ledger._changed:
            self._ledger._held[self._stay] -= self._nbytes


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
        self._changed = threading.Condition()  # re-entrant, as a Lease may be collected at any point
        self._running = 0
        self._held = dict.fromkeys(Stay, 0)
        self._buffers: weakref.WeakSet[Buffers] = weakref.WeakSet()

    @contextmanager
    def running(self, nbytes: int, buffers: Buffers) -> Iterator[None]:
        """Wait for room to run a task. A task that is alone always has room."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running or self._running + nbytes <= task_pool(self._memory))
            self._running += nbytes
            self._buffers.add(buffers)
            self.drop_buffers(buffers)
        try:
            yield
        finally:
            with self._changed:
                self._running -= nbytes
                self._changed.notify_all()

    def drop_buffers(self, kept: Buffers | None = None) -> None:
        with self._changed:
            for buffers in list(self._buffers):
                if buffers is not kept:
                    buffers.idle.clear()

    def room(self, stay: Stay, holdable: int) -> int:
        with self._changed:
            of_kind = int(self._memory * stay.value) - self._held[stay]
            return max(0, min(of_kind, holdable - sum(self._held.values())))

    def hold(self, nbytes: int, stay: Stay, holdable: int) -> Lease | None:
        with self._changed:
            if nbytes > self.room(stay, holdable):
                return None
            self._held[stay] += nbytes
            return Lease(self, stay, nbytes)
