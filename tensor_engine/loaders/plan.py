"""Plans the order in which an epoch draws its rows.

Rows on disk are cut into *blocks*. The blocks are put in random order, and each rank takes an equal stretch of
that order. This much depends on the data and the seed alone, so ranks agree on it whatever their budgets. A rank
then packs its blocks into *windows* that fit its budget, and draws the rows of each window in random order.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.model import Array
from tensor_engine.runtime import DriverShare, MinMemory, format_size

ORDERS = "sequential", "shuffle", "bootstrap"
# A window in sequential order has this many bytes. With nothing to mix, more would only delay the first batch.
_SEQUENTIAL_WINDOW = 2**24
_LOAD_BYTES = 2**23  # One task reads about this many bytes.
_ROW_BYTES = 40  # A row's number, its place in the order and its pointers take this many bytes.
_BLOCKS_IN_WINDOW = 64  # Blocks are cut smaller, where the storage allows, until a window has this many.
_BLOCKS_OF_RANK = 16  # With several ranks, blocks are cut smaller until each rank has this many.
_MAX_BLOCKS = 2**16  # At most this many blocks are planned at once.


def rows_in(starts: Array, stops: Array) -> Array:
    """Return all the row numbers in the ranges from `starts` to `stops`, one range after another."""
    lengths = stops - starts
    rows = np.repeat(stops - lengths.cumsum(), lengths)
    rows += np.arange(len(rows))
    return rows


@dataclass(frozen=True)
class RowLayout:
    """How the bytes of one stored array are spread over its rows, and in what units it is best read."""

    positions: Array  # These row numbers ascend from 0 to the number of rows.
    before: Array  # The rows before each position take this many bytes in memory.
    block_bytes: int  # This many bytes are worth a read of their own.
    grain: int  # Reading fewer rows than this saves nothing.
    aligned: bool = True  # This says whether chunks start at the multiples of `grain`.

    def nbytes(self, starts: Array, stops: Array) -> Array:
        """Estimate the bytes that each range of rows takes in memory."""
        return np.interp(stops, self.positions, self.before) - np.interp(starts, self.positions, self.before)


@dataclass(frozen=True)
class Sampling:
    """The settings that decide which rows one training process, number `rank` of `world_size`, draws in an epoch."""

    count: int  # This is the number of rows for all ranks together.
    batch_size: int
    order: str
    seed: int
    drop_last: bool
    rank: int
    world_size: int

    @property
    def share(self) -> int:
        """Return the number of rows that are allotted to each training process, before any rounding to whole batches.

        An uneven division is rounded up, or with `drop_last` down, except in bootstrap order.
        """
        rounds_down = self.drop_last and self.order != "bootstrap"
        return self.count // self.world_size if rounds_down else -(-self.count // self.world_size)

    @property
    def draws(self) -> int:
        """Return the number of rows in all the batches that one training process gets in an epoch."""
        if self.order == "bootstrap":
            return self.share + -self.share % self.batch_size
        return self.share - self.share % self.batch_size if self.drop_last else self.share

    def random(self, epoch: int, *stream: int) -> np.random.Generator:
        """Return a random generator that depends only on the seed, the epoch and the integers `stream`.

        Without `stream`, it gives the same numbers in all training processes.
        """
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, *stream)))

    def stretches(self) -> list[tuple[int, int]]:
        """Return the ranges of positions, in an epoch's order of all rows, that belong to this training process.

        There is one range, or two if it passes the end and wraps round.
        """
        low = self.rank * self.share % self.count
        high = low + self.share
        return [(low, high)] if high <= self.count else [(low, self.count), (0, high - self.count)]

    def resident_rows(self, epoch: int) -> Array:
        """Return the numbers of the rows that this training process draws in an epoch, in order.

        This applies only if all the loader's arrays are in memory, so that the rows can be taken in any order.
        """
        if self.order == "bootstrap":
            return self.random(epoch, self.rank).integers(0, self.count, self.draws)
        places = rows_in(*np.array(self.stretches()).T)[: self.draws]
        return places if self.order == "sequential" else self.random(epoch).permutation(self.count)[places]


@dataclass(frozen=True)
class ShuffleWindow:
    """Ranges of rows that are loaded into memory together and shuffled with each other. The ranges ascend."""

    starts: Array
    stops: Array
    sizes: Array  # The sizes are in bytes.
    draws: int
    order: str
    seed: int

    def positions(self) -> Array:
        """Return the order in which to draw the rows that are loaded together, as positions among those rows.

        There are `draws` positions. They are sequential, shuffled or drawn with replacement, as `order` says.
        """
        count, random = int((self.stops - self.starts).sum()), np.random.default_rng(self.seed)
        if self.order == "bootstrap":
            return random.integers(0, count, self.draws)
        return np.arange(self.draws) if self.order == "sequential" else random.permutation(count)[: self.draws]

    def loads(self, nbytes: int) -> list[tuple[Array, Array]]:
        """Divide the reading of these ranges of rows into tasks of about `nbytes`, and return each task's starts and
        stops.

        Ranges that touch within a task are joined into one.
        """
        numbers = (self.sizes.cumsum() - self.sizes) // nbytes
        loads = []
        for first, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(numbers)]):
            starts, stops = self.starts[first:stop], self.stops[first:stop]
            apart = starts[1:] != stops[:-1]
            loads.append((starts[np.append(True, apart)], stops[np.append(apart, True)]))
        return loads


def cut_at(starts: Array, stops: Array, step: int) -> tuple[Array, Array]:
    """Cut ranges of rows at the multiples of `step`, and return the new starts and stops."""
    firsts, ends = starts // step, -(-stops // step)
    edges, counts = rows_in(firsts, ends) * step, ends - firsts
    return np.maximum(edges, starts.repeat(counts)), np.minimum(edges + step, stops.repeat(counts))


class Planner:
    """Divides an epoch's rows on disk into shuffle windows, which are sets of row ranges that fit the budget.

    The largest array decides where the ranges are cut.
    """

    def __init__(self, sampling: Sampling, stored: Sequence[RowLayout], memory: int, need: MinMemory) -> None:
        self._sampling, self._stored = sampling, stored
        count, largest = max(1, sampling.count), max(stored, key=lambda each: each.before[-1])
        row_bytes = sum(each.before[-1] for each in stored) / count + _ROW_BYTES
        self.window_bytes = max(DriverShare.SMALL_BLOCK.of(memory), DriverShare.WINDOW.of(memory - 2 * need.nbytes))
        self._max_row_bytes = max(self.window_bytes, DriverShare.LARGEST_ROW.of(memory))

        grain = min(largest.grain, count)
        layer = int(grain * row_bytes) if largest.aligned else 0
        grain = 1 if grain == count else grain  # If all rows share their chunks, any choice of rows costs the same.
        unit = grain if largest.aligned else 1
        rows = int(largest.block_bytes / row_bytes)
        if sampling.world_size > 1:
            rows = min(rows, count // (_BLOCKS_OF_RANK * sampling.world_size))
        self._block_rows = max(1, rows // unit, -(-count // (_MAX_BLOCKS * unit))) * unit
        finer = max(grain, int(self.window_bytes / _BLOCKS_IN_WINDOW / row_bytes) // unit * unit)
        self._finer_rows = min(self._block_rows, finer)

        if sampling.order == "sequential":
            self.window_bytes = min(self.window_bytes, max(_SEQUENTIAL_WINDOW, 2 * layer))
        usual = self._finer_rows * row_bytes
        self._block_bytes = min(self.window_bytes, int(max(self.window_bytes / 32, 1.5 * usual)))
        self.load_bytes = min(self.window_bytes, max(layer, min(_LOAD_BYTES, self.window_bytes // 8)))
        #: Each task needs this much memory, because its result stays in memory until the window takes it.
        self.need = need + MinMemory(self.load_bytes + self._block_bytes, "a block of rows")

    def _nbytes(self, starts: Array, stops: Array) -> Array:
        return sum((each.nbytes(starts, stops) for each in self._stored), (stops - starts) * float(_ROW_BYTES))

    def _share(self, epoch: int) -> tuple[Array, Array]:
        """Return the starts and stops of the ranges of rows that this training process reads in an epoch."""
        sampling = self._sampling
        starts = np.arange(0, sampling.count, self._block_rows)
        if sampling.order != "sequential":
            sampling.random(epoch).shuffle(starts)
        lengths = np.minimum(self._block_rows, sampling.count - starts)
        places = lengths.cumsum() - lengths
        bounds = [starts + np.clip(np.array(each)[:, None] - places, 0, lengths) for each in sampling.stretches()]
        starts, stops = np.concatenate(bounds, axis=1)
        return starts[starts < stops], stops[starts < stops]

    def _split_blocks(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Split ranges of rows until each is a small part of the budget. Return the new starts and stops.

        The rows keep their order.
        """
        starts, stops = cut_at(starts, stops, self._finer_rows)
        while (heavy := (self._nbytes(starts, stops) > self._block_bytes) & (stops - starts > 1)).any():
            middles, at = (starts[heavy] + stops[heavy]) // 2, np.flatnonzero(heavy)
            starts, stops = np.insert(starts, at + 1, middles), np.insert(stops, at, middles)
        return starts, stops

    def _pack_windows(self, starts: Array, stops: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Group ranges of rows into windows that fit in memory, and yield each window's starts, stops and byte sizes.

        The windows are about equally large, so that the last one mixes as well as the others.
        """
        sizes = self._nbytes(starts, stops)
        if (size := sizes.max()) > self._max_row_bytes:
            raise BudgetError(
                f"Row {starts[sizes.argmax()]} takes about {format_size(size)}, over a quarter of the budget. "
                f"Give the loader an engine with memory='{int(size) // 2**18 + 1}MiB' or more."
            )
        totals, first = np.append(0, sizes.cumsum()), 0
        while first < len(starts):
            left = totals[-1] - totals[first]
            even = int(totals.searchsorted(totals[first] + left / np.ceil(left / self.window_bytes)))
            maximum = int(totals.searchsorted(totals[first] + self.window_bytes, "right")) - 1
            stop = max(first + 1, min(even, maximum))
            yield starts[first:stop], stops[first:stop], sizes[first:stop]
            first = stop

    def windows(self, epoch: int) -> Iterator[ShuffleWindow]:
        sampling = self._sampling
        random, order = sampling.random(epoch, sampling.rank), sampling.order
        all_starts, all_stops = self._share(epoch)
        rows_left, draws_left = sampling.share, sampling.draws
        # A rank whose share wraps round keeps the two stretches apart in sequential order.
        step = max(1, _MAX_BLOCKS * self._finer_rows // self._block_rows)
        wraps = np.flatnonzero(np.diff(all_starts) < 0) + 1 if order == "sequential" else ()
        for first, stop in itertools.pairwise(sorted({*range(0, len(all_starts), step), *wraps, len(all_starts)})):
            blocks = self._split_blocks(all_starts[first:stop], all_stops[first:stop])
            mixed = slice(None) if order == "sequential" else random.permutation(len(blocks[0]))
            for starts, stops, sizes in self._pack_windows(blocks[0][mixed], blocks[1][mixed]):
                rows, rising = int((stops - starts).sum()), np.argsort(starts)
                # A binomial draw for each window in turn spreads the rows just as independent draws would.
                is_drawn = order == "bootstrap"
                draws = int(random.binomial(draws_left, rows / rows_left)) if is_drawn else min(rows, draws_left)
                rows_left, draws_left = rows_left - rows, draws_left - draws
                if draws:
                    yield ShuffleWindow(
                        starts[rising], stops[rising], sizes[rising], draws, order, int(random.integers(2**63))
                    )
