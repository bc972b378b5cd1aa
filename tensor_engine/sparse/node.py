"""What a tensor is made of: a node, which can give its entries to a job."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensor_engine.blocks import (
    BlockList,
    Field,
    MemoryPart,
    Piece,
    Scan,
    Schema,
    Target,
    Transform,
    block_bytes,
    cut,
    write_list,
)
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Area, Engine, Job, Need, Task
from tensor_engine.sort import piece_size
from tensor_engine.sort.survey import surveyed

_INLINE_BYTES = 2**15  # a tensor in memory that is no larger than this is pickled by value
COUNTING_PIECE = 2**24  # entries for a task whose result is small


@dataclass(frozen=True)
class Flow:
    """Entries in any order."""

    #: Given about how many entries a piece should have, the pieces.
    pieces: Callable[[int], Iterator[Piece]]
    #: At most, if that is known.
    count: int | None

    @classmethod
    def of(cls, scan: Scan) -> "Flow":
        return cls(partial(cut, scan), scan.count)

    def then(self, transform: Transform, growth: int = 1) -> "Flow":
        """`transform` makes up to `growth` entries of each."""

        def pieces(length: int) -> Iterator[Piece]:
            for piece in self.pieces(max(1, length // max(1, growth))):
                yield Piece(piece.read, piece.count * growth).then(transform)

        return Flow(pieces, None if self.count is None else self.count * growth)


@dataclass(frozen=True)
class Outline:
    """How a node would give its entries."""

    label: str
    #: The nodes that it reads, each with whether their entries must be in order.
    inputs: Sequence[tuple["Node", bool]] = ()
    #: The bytes that go through each of its sorts, and through each list that it writes without sorting.
    sorts: Sequence[int] = ()
    spools: Sequence[int] = ()


class Node(ABC):
    """Entries of a key and a value, and the value of all other cells."""

    #: The number of entries, if it is known without work.
    nnz: int | None = None
    #: What a task needs in the most demanding phase.
    need = Need()
    #: False if `flow` saves a sort that `scan` has to do.
    is_ordered = True
    label = "read entries"

    def __init__(self, space: KeySpace, fill: np.generic) -> None:
        self.space, self.fill = space, fill
        self.shape, self.ndim, self.dtype = space.shape, space.ndim, fill.dtype
        self.schema = Schema.of(space, Field(self.dtype))
        self.token = uuid.uuid4().hex
        #: A bound on the number of entries.
        self.most = space.cells

    @property
    def reading(self) -> int:
        """The part of `need` that is in use while the scan is read."""
        return self.need.nbytes

    @abstractmethod
    def scan(self, job: Job) -> Scan:
        """The entries, readable until `job` ends. Any sorts that they need are done first."""

    def flow(self, job: Job) -> Flow:
        return Flow.of(self.scan(job))

    def pushed(self, ranges: Sequence[range]) -> "Node | None":
        """A box of this node, made from boxes of its inputs, if it can be. Steps are positive."""
        return None

    def outline(self, ordered: bool) -> Outline:
        return Outline(self.label)

    @cached_property
    def depth(self) -> int:
        """Of the calls from node to node that making its scan takes."""
        return 1 + max((node.depth for node, _ in self.outline(True).inputs), default=0)

    @cached_property
    def breadth(self) -> int:
        """How many inputs of elementwise steps its scan reads in step. One that is read twice counts twice."""
        outline = self.outline(True)
        if outline.sorts or outline.spools:
            return 1
        return max((node.breadth for node, ordered in outline.inputs if ordered), default=1)

    def count(self, job: Job) -> int:
        flow = self.flow(job)
        return count_entries(job, flow.pieces(piece_size(job, flow.count or 2**62, COUNTING_PIECE)))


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
        self.nnz = self.most = entries.count
        if entries.memory:
            self.need = reading_need(self.schema, self._entries.memory // self.schema.entry_bytes)

    def scan(self, job: Job) -> Scan:
        if not self._entries.memory:
            return self._entries
        if self._area:
            self._engine._check_open()
        return surveyed(job, self._entries)

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the same scratch space, which therefore stays until the engine closes."""
        parts = self._entries.parts
        if self._area and sum(part.block.nbytes for part in parts if isinstance(part, MemoryPart)) > _INLINE_BYTES:
            task = Task(self._engine.memory // 4, self._area)
            self._entries = write_list(task, self._entries.read(task), self.schema, Target(None))
            self.need = reading_need(self.schema, self._entries.memory // self.schema.entry_bytes)
        if self._area and self._entries.memory and self._area not in self._engine._kept:
            self._engine._kept.append(self._area)
        return {**self.__dict__, "_area": None}
