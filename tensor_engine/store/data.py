"""A tensor's entries as they lie in a store, in scratch space or in memory."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor_engine.model import Field, KeySpace, Schema
from tensor_engine.runtime import NO_ORIGIN, DriverShare, Engine, Job, MinMemory, ScratchDir, Task
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.parts import MemoryPart
from tensor_engine.store.blocks.scan import Blocks, Scan
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.blocks.writer import Target, block_bytes, write_list
from tensor_engine.store.history import History

_INLINE_BYTES = 2**15  # A tensor in memory that is no larger than this is pickled by value.
LONGEST_SCAN = 2**24  # A task whose result is small reads up to this many entries.


class TensorData(ABC):
    """The stored entries of a tensor, each a key and a value, and the fill value of all other cells."""

    #: `nnz` is the number of entries if it is known without work, and `max_entries` is a bound on it.
    nnz: int | None
    max_entries: int
    #: A task needs this much memory to read the entries.
    need = MinMemory()
    #: Two objects have the same token only if they have the same entries.
    token: str
    label = "entries"
    #: This identifies the work that computed the entries.
    origin = NO_ORIGIN
    history = History()
    #: Reading an entry takes this many times as long as it does in a plain stored list.
    read_cost = 1.0

    def __init__(self, space: KeySpace, fill: np.generic) -> None:
        self.space, self.fill, self.dtype = space, fill, fill.dtype
        self.schema = Schema.of(space, Field(self.dtype))

    def identity(self) -> Any:
        return self.space, self.fill, self.origin

    @property
    def transposes(self) -> Mapping[tuple[int, ...], "TensorData"]:
        """Return the transposed copies of these entries that are already sorted, keyed by axis permutation."""
        return {}

    def persisted(self) -> "TensorData":
        """Return the same entries in a form that does not depend on a caller's file."""
        return self

    def value_at(self, key: int) -> np.generic | None:
        """Return the value of the cell with this key if it can be looked up directly, without tasks, and else None."""
        return None

    @abstractmethod
    def scan(self, job: Job) -> Scan: ...


def _count(task: Task, partition: Blocks) -> int:
    return sum(map(len, partition.read(task)))


def count_entries(job: Job, partitions: Iterable[Blocks]) -> int:
    return sum(job.map("count", _count, partitions, weigh=lambda partition: partition.count))


def reading_need(schema: Schema, count: int) -> MinMemory:
    """Return the memory needed to read one of several stored lists of entries that are merged as they are read.

    That is room for two of its blocks, each of at most `count` entries.
    """
    return MinMemory(2 * block_bytes(schema, count), "a block of each stored layer")


class Materialized(TensorData):
    """Entries in memory or in scratch space, which are freed with the last reference to this object."""

    nnz: int

    def __init__(self, space: KeySpace, fill: np.generic, entries: BlockList, area: ScratchDir | None, engine: Engine):
        super().__init__(space, fill)
        self._entries, self._area, self._engine = entries, area, engine
        self.nnz = self.max_entries = entries.count
        self.token = uuid.uuid4().hex
        if entries.memory:
            self.need = reading_need(self.schema, self._entries.memory // self.schema.entry_bytes)

    def identity(self) -> Any:
        """Return the values that are hashed to recognise these entries when a run is resumed.

        They are the shape, the fill value and the list of entries, and also the computation that made them if any are
        in files.
        """
        return self.space, self.fill, self._entries, self.origin if self._entries.memory else None

    def scan(self, job: Job) -> Scan:
        if not self._entries.memory:
            return self._entries
        if self._area:
            self._engine._check_open()
        return surveyed(job, self._entries)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, after moving the entries from memory to scratch files unless they are few.

        An unpickled copy reads the same files, so those are then kept until the engine closes.
        """
        parts = self._entries.parts
        if self._area and sum(part.block.nbytes for part in parts if isinstance(part, MemoryPart)) > _INLINE_BYTES:
            task = Task(DriverShare.WORKING.of(self._engine.memory), self._area)
            self._entries = write_list(task, self._entries.read(task), self.schema, Target(None))
            self.need = reading_need(self.schema, self._entries.memory // self.schema.entry_bytes)
        if self._area and self._entries.memory and self._area not in self._engine._kept:
            self._engine._kept.append(self._area)
        return {**self.__dict__, "_area": None}
