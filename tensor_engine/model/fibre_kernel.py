"""The interface of an operation along fibres, and the batches of entries that it is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.kernels import Array
from tensor_engine.model.block import Block, concatenate
from tensor_engine.model.fibres import fibre_indices
from tensor_engine.model.keys import first_at_least
from tensor_engine.model.rekeying import unfold_rows
from tensor_engine.model.space import KeySpace


class Fibres(NamedTuple):
    """Sorted entries of `space`, divided into *fibres*, the rows of cells along its last axes.

    Fibre i has the entries from ``edges[i]`` to ``edges[i + 1]``.
    """

    space: KeySpace
    block: Block
    #: The axes that tell fibres apart, and the key of each fibre on those.
    outer: KeySpace
    keys: Array
    edges: Array

    def positions(self) -> Array:
        """Return each entry's index on the last axis, for fibres that lie along that axis alone."""
        return fibre_indices(self.space, self.block.keys, self.edges)

    def for_entries(self, of_fibres: Array) -> Array:
        """Repeat each element of `of_fibres`, which has one for each row (*fibre*), once for each entry of that row."""
        return of_fibres.repeat(np.diff(self.edges), axis=0)

    def rows(self, results: Array) -> Block:
        """Return a block with an entry for each cell of `results`, a dense matrix with a row for each fibre."""
        return unfold_rows(self.outer, results.shape[1], Block(self.keys, results))

    def keys_at(self, width: int, lengths: Array, positions: Array) -> Array:
        """Return the keys of result entries, where each of these fibres becomes one of `width` cells.

        Fibre i gets ``lengths[i]`` entries. `positions` has each entry's index within its fibre.
        """
        target = KeySpace((*self.outer.shape, width))
        if target.words == 1:
            origins = self.keys.astype(target.dtype) * target.dtype.type(width % 2 ** (8 * target.key_bytes))
            return origins.repeat(lengths) + positions.astype(target.dtype, copy=False)
        coords = self.outer.decode(self.keys, by_axis=True).repeat(lengths, axis=1)
        return target.encode(*coords, positions.astype(np.int64))

    def split(self, maximum: int) -> Iterator["Fibres"]:
        """Yield the same entries, with at most `maximum` fibres at a time."""
        for start in range(0, len(self.keys), maximum):
            edges, keys = self.edges[start : start + maximum + 1], self.keys[start : start + maximum]
            yield Fibres(self.space, self.block[edges[0] : edges[-1]], self.outer, keys, edges - edges[0])


class Room(NamedTuple):
    """Memory limits for an operation along fibres, in entries: for one block of results, and kept between batches."""

    results: int
    kept: int


@dataclass(frozen=True, eq=False)
class FibreKernel(ABC):
    """An operation that makes a result fibre from each input fibre that has entries. Fibres lie on the last axes.

    A kernel knows nothing of the other axes, so a slice of those can be taken before it runs.
    """

    #: The shape of one fibre of the input, and the value of its unstored cells.
    shape: tuple[int, ...]
    fill: np.generic

    #: Whether the kernel can take a fibre in several batches, so that the fibre's length does not matter.
    streams = False
    #: Whether a fibre's result depends on nothing but its cells.
    is_uniform = True
    #: The memory that the kernel takes for each entry of a batch, including temporaries and the entry itself.
    entry_bytes = 96

    @property
    @abstractmethod
    def label(self) -> str:
        """The text that `explain` shows for this kernel."""

    @property
    @abstractmethod
    def result_fill(self) -> np.generic:
        """The value of the result's unstored cells, which also gives the result's type."""

    @abstractmethod
    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        """Apply the operation, and yield sorted blocks of results within the size limits of `room`.

        `batches` is one batch of whole fibres, or the batches of one long fibre.
        """

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of the result that the operation makes of one fibre, such as one row of a matrix."""
        return self.shape

    @property
    def growth(self) -> int:
        """The most entries that the kernel makes for one entry of the input."""
        return math.prod(self.result_shape)

    @property
    def usual_growth(self) -> int:
        """An estimate of the entries made for one entry of the input, by which work is divided into tasks."""
        return self.growth

    @property
    def fibre_bytes(self) -> int:
        """The bytes that the operation takes for each fibre, such as a row of a matrix, in a batch."""
        return 32

    @property
    def table_bytes(self) -> int:
        """The memory of the arrays that the kernel itself holds."""
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray))

    @property
    def held(self) -> int:
        """The most entries of one fibre, such as a row of a matrix, that the operation needs in memory at once."""
        return math.prod(self.shape)


def fibre_batches(blocks: Iterable[Block], length: int, longest: int, may_cut: bool) -> Iterator[Block]:
    """Yield sorted entries in blocks of whole fibres of `length` cells.

    A fibre with more than `longest` entries is cut, and has its blocks to itself. Without `may_cut` that is an error.
    """
    waiting: list[Block] = []
    count = long_end = 0
    for block in blocks:
        if continued := first_at_least(block.keys, long_end):
            yield block[:continued]
            if not len(block := block[continued:]):
                continue
        start = block.last // length * length
        if (ended := first_at_least(block.keys, start)) or (waiting and waiting[0].first < start):
            whole, waiting, count = concatenate([*waiting, block[:ended]]), [], 0
            yield whole
            del whole
        waiting.append(block[ended:].owned())
        if (count := count + len(block) - ended) > longest:
            if not may_cut:
                raise BudgetError(
                    f"Row {start // length:,} has more than {longest:,} entries, which is the most that one task can "
                    "hold whole. Give a larger memory=, or fewer workers=."
                )
            yield from waiting
            waiting, count, long_end = [], 0, start + length
    if waiting:
        whole, waiting = concatenate(waiting), []
        yield whole
