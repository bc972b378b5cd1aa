"""A scan of the entries in a box."""

import itertools
from collections.abc import Iterable, Iterator

from tensor_engine.model import Array, Block, Box, KeySpace, Schema, batches, move, moving_bytes
from tensor_engine.runtime import Task
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.scan import Scan, Wrapper

_WORTH_SKIPPING = 2**16  # It pays to jump over this many entries, which are about two blocks.


def skipped_keys(space: KeySpace, count: int, loaded: int = 0) -> int:
    """Return the smallest gap between wanted keys that is faster to jump over than to read through.

    The list has `count` entries in `space`. `loaded` is the number of entries that a jump has to read in any case.
    """
    return max(1, max(_WORTH_SKIPPING, 2 * loaded) * space.cells // max(1, count))


def moved(source: Box, target: Box, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield the entries of `blocks` that lie among the cells `source`, with the keys of the matching cells of `target`.

    Each of the two selects some positions on every axis, and cells match by their place in the selection.
    """
    maximum = task.batch(moving_bytes(source))
    return filter(len, (move(block, source, target) for block in batches(blocks, maximum)))


class Window(Wrapper):
    """A scan of the entries of `inner` among the cells `source`, with the keys of the matching cells of `target`.

    Each of the two selects some positions on every axis, as a slice of a tensor does.
    """

    def __init__(
        self, inner: Scan, source: Box, target: Box, low: int = 0, high: int | None = None, gap: int = 0
    ) -> None:
        """Make a scan that selects the cells `source` from `inner`, and gives them the keys of the cells `target`.

        Only entries whose new key is at least `low` and below `high` are included. Reading skips stretches of `gap` or
        more unselected keys. If `gap` is 0, it is chosen from the density of `inner`.
        """
        self._source, self._target = source, target
        start, stop = target.rank(low), target.rank(high)
        self._gap = gap or (0 if source.is_stretch else skipped_keys(source.space, inner.count, inner.free_grain))
        self._ranges = source.key_ranges(self._gap, start, stop) or [(0, 0)]
        self._inner = inner.narrow(self._ranges[0][0], self._ranges[-1][1])
        self._cells, self._is_plain = max(0, stop - start), source.is_stretch and isinstance(inner, BlockList)
        self.schema = Schema.of(target.space, *inner.schema.columns)
        self.first = self._target_key(self._inner.first)

    @property
    def count(self) -> int:
        """Return an upper bound on the number of entries of the inner scan that have to be read.

        It includes entries that are read and then dropped as not selected, because it is used to divide the work among
        tasks.
        """
        if len(self._ranges) > 1:
            return min(self._inner.count, sum(high - low for low, high in self._ranges))
        return min(self._inner.count, self._cells) if self._is_plain else self._inner.count

    def _target_key(self, key: int) -> int:
        return self._target.key(self._source.rank(key))

    def _stretches(self) -> Iterable[tuple[int, Scan]]:
        """Return a pair for each key range of the inner scan that has to be read, in key order.

        A pair has a key that none in the range is below, and the inner scan narrowed to the range.
        """
        if len(self._ranges) == 1:
            return [(0, self._inner)]
        return ((low, self._inner.narrow(low, high)) for low, high in self._ranges)

    def read(self, task: Task) -> Iterator[Block]:
        blocks = itertools.chain.from_iterable(scan.read(task) for _, scan in self._stretches())
        return moved(self._source, self._target, task, blocks)

    def narrow(self, low: int, high: int | None) -> Scan:
        return type(self)(self._inner, self._source, self._target, low, high, self._gap)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        for low, scan in self._stretches():
            yield from ((self._target_key(max(low, key)), count) for key, count in scan.first_keys(grain))

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        if len(wanted := move(Block(keys), self._target, self._source)):
            for block in filter(len, self._inner.find(task, wanted.keys)):
                yield move(block, self._source, self._target)


def grown(scan: Scan, old: KeySpace, new: KeySpace) -> Scan:
    """Return a scan of the same points with the keys of the space `new`, which is no smaller than `old` on any axis."""
    if old.shape[1:] == new.shape[1:] and old.key_bytes == new.key_bytes:
        return scan
    whole = Box.whole(old)
    return Window(scan, whole, Box(new, whole.spans))
