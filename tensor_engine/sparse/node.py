"""What a tensor is made of: a node, which can give its entries to a job."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensor_engine.blocks import BlockList, Field, MemoryPart, Piece, Scan, Schema, Target, block_bytes, cut, write_list
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Area, Engine, Job, Need, Task
from tensor_engine.sort import piece_size

_INLINE_BYTES = 2**15  # a tensor in memory that is no larger than this is pickled by value
COUNTING_PIECE = 2**24  # entries for a task whose result is small


class Node(ABC):
    """Entries of a key and a value, and the value of all other cells."""

    #: The number of entries, if it is known without work.
    nnz: int | None = None
    need = Need()

    def __init__(self, space: KeySpace, fill: np.generic) -> None:
        self.space, self.fill = space, fill
        self.shape, self.dtype = space.shape, fill.dtype
        self.schema = Schema.of(space, Field(self.dtype))
        self.token = uuid.uuid4().hex

    @abstractmethod
    def scan(self, job: Job) -> Scan:
        """The entries, readable until `job` ends. Any sorts that they need are done first."""

    def count(self, job: Job) -> int:
        scan = self.scan(job)
        return count_entries(job, cut(scan, piece_size(job, scan.count, COUNTING_PIECE)))


def _count(task: Task, piece: Piece) -> int:
    return sum(map(len, piece.read(task)))


def count_entries(job: Job, pieces: Iterator[Piece]) -> int:
    return sum(job.map("count", _count, pieces, weigh=lambda piece: piece.count))


def reading_need(schema: Schema, count: int) -> Need:
    """For one stored list, read in step with others."""
    return Need(2 * block_bytes(schema, count), "a block of each stored layer")


class Held(Node):
    """Entries in memory or in scratch space, which go with the last reference to the node."""

    nnz: int

    def __init__(self, space: KeySpace, fill: np.generic, entries: BlockList, area: Area | None, engine: Engine):
        super().__init__(space, fill)
        self._entries, self._area, self._engine = entries, area, engine
        self.nnz = entries.count
        if entries.memory:
            self.need = reading_need(self.schema, self.nnz)

    def scan(self, job: Job) -> Scan:
        if self._area and self._entries.memory:
            self._engine._check_open()
        return self._entries

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the same scratch space, which therefore stays until the engine closes."""
        parts = self._entries.parts
        if self._area and sum(part.block.nbytes for part in parts if isinstance(part, MemoryPart)) > _INLINE_BYTES:
            task = Task(self._engine.memory // 4, self._area)
            self._entries = write_list(task, self._entries.read(task), self.schema, Target(None))
            self.need = reading_need(self.schema, self.nnz)
        if self._area and self._entries.memory and self._area not in self._engine._kept:
            self._engine._kept.append(self._area)
        return {**self.__dict__, "_area": None}
