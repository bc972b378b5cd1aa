"""The product of two tensors, row by row, with the right one held whole or a panel at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.execute.flow import Flow
from tensor_engine.execute.panels import HeldPanel, Panel, magnitude_of, panels_of
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, Schema, batches, concatenate, first_at_least
from tensor_engine.plan import PanelProduct, RowByRow
from tensor_engine.runtime import Job, Task
from tensor_engine.store import LONGEST_SCAN, BlockList, Scan, write_partitions

#: The arrays in which a row is added up, as the kernel takes them.
_Row: TypeAlias = tuple[Array, Array, Array, Array]

_kernels = LazyModule("tensor_engine.kernels.row_product")


class ProductScan(Scan):
    """A scan of the product of two sparse matrices: the sorted scan `left`, and `right`, which is held in memory.

    It gives the entries with ``low <= key < high``. Its counts are estimates, which assume rows of the mean length.
    """

    def __init__(
        self, action: RowByRow, left: Scan, right: HeldPanel, schema: Schema, low: int = 0, high: int | None = None
    ) -> None:
        self._action, self._right, self.schema, self._low, self._high = action, right, schema, low, high
        group, width = action.targets.group, action.width
        self._left = left.narrow(low // width * group, None if high is None else -(-high // width) * group)
        self.first = self._image(self._left.first)
        #: About how many entries each left entry makes.
        self._growth = right.row_length

    def _image(self, key: int) -> int:
        return max(self._low, key // self._action.targets.group * self._action.width)

    @property
    def count(self) -> int:
        return self._left.count * self._growth

    @property
    def memory(self) -> int:
        return self._left.memory

    @property
    def free_grain(self) -> int:
        return self._left.free_grain * self._growth

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        length = self._growth
        return ((self._image(key), count * length) for key, count in self._left.first_keys(max(1, grain // length)))

    def _within(self, low: int, high: int | None) -> tuple[int, int | None]:
        return max(low, self._low), min((bound for bound in (high, self._high) if bound is not None), default=None)

    def narrow(self, low: int, high: int | None) -> Scan:
        return type(self)(self._action, self._left, self._right, self.schema, *self._within(low, high))

    def _left_arrays(self, panel: Panel, block: Block, dtype: np.dtype[Any]) -> list[Array]:
        origins = self._action.targets.keys(block.keys).astype(np.uint64) * np.uint64(self._action.width % 2**64)
        starts, stops = panel.spans(self._action.rows.keys(block.keys))
        factors = block.values.astype(dtype) if self._action.semiring.reads(0) else np.zeros(len(block), dtype)
        return list(Block(origins, starts, stops, factors).where(starts < stops).arrays)

    def _left_batches(self, task: Task, panel: Panel, blocks: Iterable[Block]) -> Iterator[Block]:
        """Return the left matrix's blocks in batches, for multiplying by `panel`, the right matrix's rows in memory.

        If the panel lacks a good part of the rows, the entries that would need those are dropped first.
        """
        (start, stop), rows, length = panel.row_range, self._action.rows, task.batch(256)

        def within(block: Block) -> Block:
            picked = rows.keys(block.keys)
            return block.where((start <= picked) & (picked < stop))

        if 4 * (stop - start) > 3 * rows.target.cells:
            return batches(blocks, length)
        return batches(map(within, batches(blocks, 2 * length)), length, length // 4)

    def _new_row(self, length: int) -> _Row:
        lines, identity = -(-length // 4096) * 8, self._action.semiring.identity_of(self.schema.columns[0].dtype)
        totals = np.full(length, identity) if identity else np.zeros(length, identity.dtype)
        return np.zeros(4, np.uint64), totals, np.zeros(8 * lines, np.uint64), np.zeros(lines, np.uint8)

    def _multiply(
        self, task: Task, panel: Panel, blocks: Iterable[Block], row: _Row, mask: tuple[Array, ...] | None = None
    ) -> Iterator[Block]:
        semiring, dtype = self._action.semiring, self.schema.columns[0].dtype
        code, identity, room = semiring.code, semiring.identity_of(dtype), 64 + task.batch(4 * self.schema.entry_bytes)
        row[0][:] = 0
        for block in itertools.chain(self._left_batches(task, panel, blocks), [self._left.schema.empty()]):
            left, is_last, done = self._left_arrays(panel, block, dtype), not len(block), 0
            while done < len(left[0]) + is_last:
                task.checkpoint()
                out, rest = self.schema.empty(room), tuple(array[done:] for array in left)
                taken, given = _kernels.multiply_rows(code, identity, rest, *panel[3:], row, mask, is_last, *out.arrays)
                done += taken
                if len(out := out[:given].between(self._low, self._high)):
                    yield out

    def read(self, task: Task) -> Iterator[Block]:
        panel = self._right.get()
        yield from self._multiply(
            task, panel, self._left.read(task), self._new_row(len(panel.names) or self._action.width)
        )


def _cut_between_rows(blocks: Iterable[Block], width: int, length: int) -> Iterator[Array]:
    """Yield the keys of sorted blocks in arrays of up to twice `length`, cut between rows of `width` cells.

    Only a very long row is cut in the middle.
    """
    rest: list[Block] = []
    for block in batches((Block(each.keys) for each in blocks), length, length // 4):
        block = concatenate([*rest, block])
        count = first_at_least(block.keys, block.last - block.last % width)
        count = len(block) if len(block) - count > length else count
        rest = [block[count:].owned()] if count < len(block) else []
        if count:
            yield block.keys[:count]
    yield from (block.keys for block in rest)


def _blocks_below(stop: int, blocks: Iterator[Block], waiting: list[Block]) -> Iterator[Block]:
    """Take sorted blocks from `waiting` and then from `blocks`, and yield their entries until a key reaches `stop`.

    The unused rest of the last block is put in `waiting` for the next call.
    """
    while (block := waiting.pop() if waiting else next(blocks, None)) is not None:
        count = first_at_least(block.keys, stop)
        yield block[:count]
        if count < len(block):
            waiting.append(block[count:])
            return


class MaskedProductScan(ProductScan):
    """A scan of the product of two sparse matrices, computed only at the cells that `mask` stores.

    It reads a batch of the mask, and then the rows of `left` that this batch needs.
    """

    def __init__(
        self,
        action: RowByRow,
        left: Scan,
        right: HeldPanel,
        mask: Scan,
        schema: Schema,
        low: int = 0,
        high: int | None = None,
    ) -> None:
        super().__init__(action, left, right, schema, low, high)
        self._mask = mask.narrow(low, high)
        self._growth = max(1, min(self._growth, -(-self._mask.count // max(1, self._left.count))))

    @property
    def memory(self) -> int:
        return 2 * self._left.memory + self._mask.memory

    def narrow(self, low: int, high: int | None) -> Scan:
        inputs = self._left, self._right, self._mask
        return MaskedProductScan(self._action, *inputs, self.schema, *self._within(low, high))

    def _may_use_mask(self, task: Task) -> bool:
        """Return whether the cells of the product that lie outside the mask may be skipped.

        They may not if ``action.finite_in`` is set and one of them could be infinite or NaN in that type.
        """
        if (dtype := self._action.finite_in) is None:
            return True
        # A sum below this limit is also too small to decide whether that of another panel overflows.
        limit = float(np.finfo(dtype).max) * float(np.finfo(dtype).eps)
        scale = self._right.magnitude * self._action.rows.target.cells
        return all(magnitude_of(block.values) * scale < limit for block in self._left.read(task))

    def _mask_arrays(self, panel: Panel, keys: Array) -> tuple[Array, ...]:
        """Split a mask's flat keys into two arrays: the key at which each one's row starts, and its column.

        `panel` is the part of the right matrix that is in memory. If it has renumbered its columns, those numbers are
        returned, and cells in the columns that it lacks are dropped.
        """
        width, keys = self._action.width, keys.astype(np.uint64, copy=False)
        origins = keys // np.uint64(width) * np.uint64(width) if width < 2**64 else np.zeros_like(keys)
        columns = keys - origins
        if not len(panel.names):
            return origins, columns
        places = panel.names.searchsorted(columns)
        return Block(origins, places.view(np.uint64)).where(panel.names.take(places, mode="clip") == columns).arrays

    def _left_row(self, panel: Panel, row: int) -> Scan:
        """Return a scan of one row of the left matrix, to be multiplied by `panel`, some rows of the right matrix.

        If the keys' order allows, the scan skips the columns outside the range of those rows.
        """
        group = self._action.targets.group
        start, stop = panel.row_range if self._action.rows_trail else (0, group)
        return self._left.narrow(row * group + start, row * group + stop)

    def _read_masked(self, task: Task) -> Iterator[Block]:
        panel, width, group = self._right.get(), self._action.width, self._action.targets.group
        words, length = -(-(len(panel.names) or width) // 64), task.batch(128)
        row = self._new_row(longest := min(width, 2 * length))
        working = np.zeros(words, np.uint64), np.empty(words, np.uint32), np.empty(longest + 1, np.uint64)
        blocks, waiting, next_row = self._left.read(task), list[Block](), 0
        for keys in _cut_between_rows(self._mask.read(task), width, length):
            first_row, stop_row = keys.item(0) // width, keys.item(-1) // width + 1
            left = _blocks_below(stop_row * group, blocks, waiting)
            if first_row < next_row:  # The last stretch ended within this row.
                left = itertools.chain(self._left_row(panel, first_row).read(task), left)
            yield from self._multiply(task, panel, left, row, (*self._mask_arrays(panel, keys), *working))
            next_row = stop_row

    def read(self, task: Task) -> Iterator[Block]:
        yield from self._read_masked(task) if self._may_use_mask(task) else super().read(task)


def product_scan(action: RowByRow, inputs: Sequence[Any], schema: Schema) -> Scan:
    """Return a scan of the product of two sparse matrices.

    `inputs` has the scan of the left one, the right one in memory or None if it is empty, and optionally a mask's scan.
    """
    left, right, *masks = inputs
    if not right:
        return BlockList(schema, ())
    return (
        MaskedProductScan(action, left, right, masks[0], schema) if masks else ProductScan(action, left, right, schema)
    )


def multiply_by_panels(job: Job, action: PanelProduct, inputs: Sequence[Scan], schema: Schema, sorter: Sorter) -> Scan:
    left, right, *masks = inputs

    def runs() -> Iterator[BlockList]:
        for held in panels_of(job, action.panel, right):
            product = Flow.of(product_scan(action.product, [left, held, *masks], schema))
            yield from write_partitions(job, "multiply", product.cut(job, LONGEST_SCAN), schema, sorter.target)
            del held, product

    return sorter.finish(runs())
