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
        """Convert `results`, a dense matrix with a row for each of these fibres (rows of a tensor), to a block of
        entries.

        Every cell becomes an entry. Its key is made of its fibre's position on the other axes and its column in
        `results`.
        """
        return unfold_rows(self.outer, results.shape[1], Block(self.keys, results))

    def keys_at(self, width: int, lengths: Array, positions: Array) -> Array:
        """Return the keys, or row-major offsets, of result entries in a tensor whose last axis has `width` cells.

        The other axes are those that tell these fibres (rows of the input) apart. Fibre i gets ``lengths[i]`` entries,
        and `positions` has each entry's index on the last axis.
        """
        target = KeySpace((*self.outer.shape, width))
        if target.words == 1:
            origins = self.keys.astype(target.dtype) * target.dtype.type(width % 2 ** (8 * target.key_bytes))
            return origins.repeat(lengths) + positions.astype(target.dtype, copy=False)
        coords = self.outer.decode(self.keys, by_axis=True).repeat(lengths, axis=1)
        return target.encode(*coords, positions.astype(np.int64))

    def split(self, maximum: int) -> Iterator["Fibres"]:
        """Yield the same entries in batches of at most `maximum` fibres, which are rows along the last axes."""
        for start in range(0, len(self.keys), maximum):
            edges, keys = self.edges[start : start + maximum + 1], self.keys[start : start + maximum]
            yield Fibres(self.space, self.block[edges[0] : edges[-1]], self.outer, keys, edges - edges[0])


class Room(NamedTuple):
    """Limits on the memory of an operation along a tensor's rows, both counted in entries.

    `results` is the most in one block of results. `kept` is the most to carry over from one batch of input to the next.
    """

    results: int
    kept: int


@dataclass(frozen=True, eq=False)
class FibreKernel(ABC):
    """An operation, such as a sort, that makes a result from each *fibre* of a tensor that has stored entries.

    A fibre is all the cells that differ only on the last axes, such as a row of a matrix. The operation knows nothing
    of the other axes, so a slice of those can be taken before it runs.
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
        """The few words that describe this operation in the plan that `explain` prints."""

    @property
    @abstractmethod
    def result_fill(self) -> np.generic:
        """The value of the result's unstored cells, which also gives the result's type."""

    @abstractmethod
    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        """Apply the operation to some fibres, such as rows of a matrix, and yield sorted blocks of the results'
        entries.

        `batches` is one batch of whole fibres, or the batches of one long fibre. `room` limits the entries in a block
        of results, and those that are kept between batches.
        """

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of the result that the operation makes of one fibre, such as one row of a matrix."""
        return self.shape

    @property
    def growth(self) -> int:
        """The most result entries that the operation can make for each stored entry of its input."""
        return math.prod(self.result_shape)

    @property
    def usual_growth(self) -> int:
        """The expected number of result entries for each stored entry of the input, which is used to size tasks."""
        return self.growth

    @property
    def fibre_bytes(self) -> int:
        """The working memory that the operation needs for each fibre, such as a matrix row, besides its entries."""
        return 32

    @property
    def table_bytes(self) -> int:
        """The total bytes of the NumPy arrays among this object's attributes, such as look-up tables."""
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray))

    @property
    def held(self) -> int:
        """The most entries of one fibre, such as a row of a matrix, that the operation needs in memory at once."""
        return math.prod(self.shape)


def fibre_batches(blocks: Iterable[Block], length: int, longest: int, may_cut: bool) -> Iterator[Block]:
    """Regroup sorted blocks of entries, and yield blocks that hold whole fibres, which are rows of `length` cells.

    If more than `longest` entries of one fibre have to be held while waiting for its end, that fibre is yielded in
    several blocks that hold nothing else. Without `may_cut`, BudgetError is raised instead.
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
