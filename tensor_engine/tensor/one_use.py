"""The base class of streams, whose job starts when its results are asked for and runs only once."""

import inspect
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, fields
from typing import Any, Self

from tensor_engine.errors import UsageError
from tensor_engine.runtime import Engine, Job

USED = "This stream has been used or closed. Make a new one; each can be used once."


@dataclass(frozen=True)
class Stats:
    """Counts of the work that a stream has done so far."""

    entries_in: int
    entries_out: int
    runs: int
    merge_passes: int
    bytes_spilled: int
    chunks_read: int


class OneUse(ABC):
    def __init__(self, engine: Engine, same_as: "OneUse | None" = None) -> None:
        """Make an unused stream. If it is another form of `same_as`, using either stream uses up both."""
        engine._check_open()
        self._engine = engine
        self._counts: Counter[str] = same_as._counts if same_as else Counter()
        self._unused: threading.Lock = same_as._unused if same_as else threading.Lock()
        self._jobs: weakref.WeakSet[Job] = same_as._jobs if same_as else weakref.WeakSet()
        self._own_iterator: Generator[Any, None, None] | None = None

    @property
    def stats(self) -> Stats:
        """Counts of the work done so far.

        ``entries_in`` and ``entries_out`` are the entries that were read and delivered. ``runs`` are the sorted pieces
        that the data was cut into, and ``merge_passes`` the passes that merged them. ``bytes_spilled`` went to scratch
        space, and ``chunks_read`` counts the reads of chunks of dense arrays that are not in memory.
        """
        return Stats(*(self._counts[field.name] for field in fields(Stats)))

    def _open(self, engine: Engine | None = None) -> Job:
        """Start the stream's only job, or raise if the stream has been used."""
        if not self._unused.acquire(blocking=False):
            raise UsageError(USED)
        self._jobs.add(job := Job(engine or self._engine, counts=self._counts))
        return job

    @abstractmethod
    def _items(self) -> Generator[Any, None, None]:
        """Start the job, and return an iterator over its results, such as blocks or record batches.

        The stream keeps no reference to the iterator, so leaving the loop ends the job.
        """

    def __iter__(self) -> Generator[Any, None, None]:
        if self._own_iterator is not None:  # A loop goes on where `next` left off.
            rest, self._own_iterator = self._own_iterator, None
            if inspect.getgeneratorstate(rest) == inspect.GEN_SUSPENDED:
                return rest
        return self._items()

    def __next__(self) -> Any:
        self._own_iterator = self._own_iterator or self.__iter__()
        return next(self._own_iterator)

    def close(self) -> None:
        """Stop the work and remove its scratch space."""
        self._unused.acquire(blocking=False)
        for job in list(self._jobs):
            job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'used' if self._unused.locked() else 'not started'}>"
