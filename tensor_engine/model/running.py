"""The kernels that walk along each fibre: running sums, and statistics of rolling windows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block, concatenate
from tensor_engine.model.fibre_kernel import FibreKernel, Fibres, Room

_kernels = LazyModule("tensor_engine.kernels.running")

#: The statistics are listed in the order of their numbers in the compiled kernel.
ROLLING_STATISTICS = "sum", "mean", "min", "max"
_SHORT_WINDOW = 32  # For windows of up to this many cells, it is faster to add each entry to all of its windows.
_NO_TABLE = np.zeros(0, np.int64)


def _with_stops(batches: Iterator[Fibres], length: int) -> Iterator[tuple[Fibres, int]]:
    """Yield each batch of a fibre with the index on the last axis at which the next batch starts.

    The last batch comes with `length`, the length of a fibre.
    """
    fibres = next(batches)
    for following in batches:
        yield fibres, following.block.first % length
        fibres = following
    yield fibres, length


def _walk(
    kernel: Callable[..., int],
    fibres: Fibres,
    state: Array,
    stop: int,
    room: int,
    types: tuple[Any, ...],
    *options: Any,
) -> Iterator[Block]:
    """Call a compiled loop for running sums or rolling windows until all `fibres` are done, and yield its results.

    Each call of the loop, `kernel`, gives one block of at most `room` entries, and notes in `state` where to go on.
    Results are made for the positions of a fibre before `stop`. `types` has the type that the loop reads, the type that
    it writes, and the type to yield. The `options` are passed on to the loop.
    """
    space, (given, written, final), length = fibres.space, types, fibres.space.shape[-1]
    is_wide = space.words > 1  # Then the kernel writes positions, which are turned into keys afterwards.
    origins = np.zeros(len(fibres.keys), np.uint64) if is_wide else fibres.keys * np.uint64(length)
    arrays = fibres.edges, origins, fibres.positions().astype(np.int64), fibres.block.values.astype(given)
    state[:2] = 0
    while state[0] < len(origins):
        keys, values, lengths = np.empty(room, space.dtype), np.empty(room, written), np.zeros(len(origins), np.int64)
        if count := kernel(arrays, state, stop, (keys, values, lengths), *options):
            keys = fibres.keys_at(length, lengths, keys[:count]) if is_wide else keys[:count]
            yield Block(keys, values[:count].astype(final, copy=False))


@dataclass(frozen=True, eq=False)
class RunningSum(FibreKernel):
    """Computes the running sums of each fibre from its first entry on, in the type of the input."""

    label = "take the running sum of each fibre"
    streams = True
    held = 1

    @property
    def result_fill(self) -> np.generic:
        return self.fill

    @property
    def is_steady(self) -> bool:
        """Whether adding the fill value to itself leaves it unchanged, as with zero, an infinity or NaN."""
        fill: Any = self.fill
        return fill.dtype.kind == "b" or all(part == 0 or not np.isfinite(part) for part in (fill.real, fill.imag))

    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        dtype = self.fill.dtype
        wide = np.dtype({"f": np.float64, "c": np.complex128}.get(dtype.kind, np.int64))
        state, options = np.zeros(3, np.int64), (self.fill.astype(wide), self.is_steady, np.zeros(1, wide))
        for fibres, stop in _with_stops(batches, self.shape[0]):
            yield from _walk(_kernels.accumulate, fibres, state, stop, room.results, (wide, wide, dtype), *options)


@dataclass(frozen=True, eq=False)
class RollingStatistic(FibreKernel):
    """Computes a statistic of each rolling window that holds an entry.

    The result is NaN if the window has fewer than `min_periods` cells that are not NaN.
    """

    statistic: str
    min_periods: int
    #: The cells that a window has before and after its own. Near the ends of a fibre it has fewer.
    before: int
    after: int
    #: These are set if windows differ in length. They have the first window that is past each position, and the number
    #: of cells in each window.
    exits: Array | None = None
    sizes: Array | None = None

    streams = True

    @property
    def label(self) -> str:
        return f"take the rolling {self.statistic} of each fibre"

    @property
    def held(self) -> int:
        return min(self.before + 1 + self.after, self.shape[0])

    @property
    def growth(self) -> int:
        return self.held if self.exits is None else int((self.exits - np.arange(self.shape[0])).max())

    def of_unstored(self, cells: int) -> np.generic:
        """Return the result for a window of `cells` cells that are all unstored."""
        dtype = self.fill.dtype if self.fill.dtype.kind == "f" else np.dtype(np.float64)
        value = float(self.fill) * (cells if self.statistic == "sum" else 1) if cells >= self.min_periods else np.nan
        with np.errstate(over="ignore"):
            return np.float64(value).astype(dtype)

    @property
    def result_fill(self) -> np.generic:
        return self.of_unstored(self.before + 1 + self.after)

    def _still_needed(self, fibres: Fibres, place: int, maximum: int) -> Block:
        """Return the entries of one fibre that the windows from index `place` on will need.

        Raise BudgetError if there are more than `maximum`.
        """
        origin = fibres.block.first - fibres.block.first % self.shape[0]
        if len(needed := fibres.block.between(origin + place - self.before, None)) > maximum:
            raise BudgetError(
                f"A rolling window holds more than {maximum:,} entries, which is the most that the budget allows. "
                "Give a larger memory=, or use a shorter window."
            )
        return needed.owned()

    def _adds_entries(self, fibres: Fibres, room: int) -> bool:
        """Return whether these fibres can be computed by adding each entry to all its windows, which is faster.

        That needs a sum or mean over short windows of one fixed length, a fill value of zero and no NaN. No fibre may
        give more than `room` results.
        """
        return (
            self.statistic in ("sum", "mean")
            and self.fill == 0
            and self.sizes is None
            and self.held <= _SHORT_WINDOW
            and min(self.shape[0], (self.before + 1 + self.after) * int(np.diff(fibres.edges).max())) <= room
            and not np.isnan(fibres.block.values).any()
        )

    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        length, dtype, state, earlier = self.shape[0], self.result_fill.dtype, np.zeros(3, np.int64), None
        tables = (
            _NO_TABLE if each is None else np.require(each, None, ["C", "W"]) for each in (self.exits, self.sizes)
        )
        windows = length, min(self.before, length - 1), min(self.after, length - 1), *tables
        statistic = ROLLING_STATISTICS.index(self.statistic), self.min_periods, float(self.fill)
        types = np.float64, np.promote_types(dtype, np.float32), dtype
        for fibres, following in _with_stops(batches, length):
            if earlier is None and following == length and self._adds_entries(fibres, room.results):
                wide = np.float64, np.float64, dtype
                yield from _walk(_kernels.add_to_windows, fibres, state, length, room.results, wide, windows, statistic)
                return
            if earlier is not None:
                block = concatenate([earlier, fibres.block])
                fibres = fibres._replace(block=block, edges=np.array([0, len(block)]))
            stop, suffixes = max(0, following - self.after * (following < length)), np.empty(len(fibres.block))
            yield from _walk(_kernels.roll, fibres, state, stop, room.results, types, windows, statistic, suffixes)
            earlier = self._still_needed(fibres, stop, room.kept) if following < length else None
