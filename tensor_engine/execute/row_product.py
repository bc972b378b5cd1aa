"""The product of two tensors, row by row, with the right one held whole or a panel at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.execute.flow import Flow, result_partitions
from tensor_engine.execute.loading import Reserved
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, Schema, batches, sort_distinct
from tensor_engine.plan import LoadPanel, PanelProduct, RowByRow
from tensor_engine.runtime import Job, Lifetime, Task
from tensor_engine.store import LONGEST_SCAN, BlockList, Scan, deliver, write_partitions

_RENUMBERED = 2**14  # columns at a time

_kernels = LazyModule("tensor_engine.kernels.row_product")


class Panel(NamedTuple):
    """Compressed rows. They are the sorted `rows`, or if that is None, all from `first` on."""

    first: int
    rows: Array | None
    pointers: Array
    columns: Array
    values: Array
    #: The column that each number in `columns` stands for. It is empty if they stand for themselves.
    names: Array

    def spans(self, wanted: Array) -> tuple[Array, Array]:
        """Where the entries of each row start and stop."""
        if self.rows is None:
            places = wanted.astype(np.int64) - self.first
            return self.pointers.take(places, mode="clip"), self.pointers.take(places + 1, mode="clip")
        places = self.rows.searchsorted(wanted)
        found = self.rows.take(places, mode="clip") == wanted
        return self.pointers.take(places), self.pointers.take(places + found, mode="clip")


class HeldPanel(NamedTuple):
    get: Callable[[], Panel]
    #: The mean number of entries in a row that has any.
    row_length: int


def _next_panel(action: LoadPanel, blocks: Iterator[Block], waiting: list[Block]) -> tuple[Panel, int]:
    """Up to `length` entries, and their number of rows. The rest of the last block is left `waiting`."""
    max_rows = min(action.length, action.rows.target.cells)
    rows, pointers = np.empty(max_rows, action.rows.target.dtype), np.empty(max_rows + 1, np.int64)
    columns, values = np.empty(action.length, action.columns.target.dtype), np.empty(action.length, action.dtype)
    count = known = 0
    while count < action.length and (block := waiting.pop() if waiting else next(blocks, None)) is not None:
        block, rest = block[: action.length - count], block[action.length - count :]
        waiting += [rest] if len(rest) else []
        own, edges = action.rows.stretches(block.keys)
        skipped = int(known and rows[known - 1] == own[0])
        new, known = slice(known, known + len(own) - skipped), known + len(own) - skipped
        rows[new], pointers[new] = own[skipped:], count + edges[skipped:-1]
        span, count = slice(count, count + len(block)), count + len(block)
        columns[span], values[span] = action.columns.keys(block.keys), block.values
    pointers[known] = count
    rows, pointers, columns, values = rows[:known], pointers[: known + 1], columns[:count], values[:count]
    names = columns[:0]
    if action.renumbers and count:
        names = sort_distinct(columns.copy())
        for start in range(0, count, _RENUMBERED):
            columns[start : start + _RENUMBERED] = names.searchsorted(columns[start : start + _RENUMBERED])
    entries = columns, values, names.astype(np.uint64)
    if count and rows[-1] < 2**62 and rows[-1] - rows[0] < 2 * max_rows:  # Rows are then found without a search.
        steps: Array = np.diff(rows.astype(np.int64), prepend=int(rows[0]) - 1, append=int(rows[-1]) + 1)
        return Panel(int(rows[0]), None, pointers.repeat(steps), *entries), known
    return Panel(0, rows, pointers, *entries), known


def _panels(job: Job, action: LoadPanel, entries: Scan) -> Iterator[HeldPanel]:
    """Whoever takes one lets go of it before asking for the next."""
    reservation, waiting = job.hold(action.nbytes, Lifetime.JOB), list[Block]()
    blocks = deliver(job, "read", result_partitions(job, entries, entries.schema), entries.schema, paced=True)
    blocks = batches(blocks, job.local_task().batch(64))
    while True:
        panel, rows = _next_panel(action, blocks, waiting)
        if not rows:
            return
        yield HeldPanel(Reserved(job.share(panel), reservation), -(-len(panel.values) // rows))
        del panel


def load_panel(job: Job, action: LoadPanel, entries: Scan) -> HeldPanel | None:
    """None if there are no entries."""
    found = list(_panels(job, action, entries))
    assert len(found) <= 1
    return found[0] if found else None


class ProductScan(Scan):
    """Its counts are estimates: they take the rows that the left entries pick to be of the mean length."""

    def __init__(
        self, action: RowByRow, left: Scan, right: HeldPanel, schema: Schema, low: int = 0, high: int | None = None
    ) -> None:
        self._action, self._right, self.schema, self._low, self._high = action, right, schema, low, high
        group, width = action.targets.group, action.width
        self._left = left.narrow(low // width * group, None if high is None else -(-high // width) * group)
        self.first = self._image(self._left.first)

    def _image(self, key: int) -> int:
        return max(self._low, key // self._action.targets.group * self._action.width)

    @property
    def count(self) -> int:
        return self._left.count * self._right.row_length

    @property
    def memory(self) -> int:
        return self._left.memory

    @property
    def free_grain(self) -> int:
        return self._left.free_grain * self._right.row_length

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        length = self._right.row_length
        return ((self._image(key), count * length) for key, count in self._left.first_keys(max(1, grain // length)))

    def narrow(self, low: int, high: int | None) -> Scan:
        high = min((bound for bound in (high, self._high) if bound is not None), default=None)
        return type(self)(self._action, self._left, self._right, self.schema, max(low, self._low), high)

    def _left_arrays(self, panel: Panel, block: Block, dtype: np.dtype[Any]) -> list[Array]:
        origins = self._action.targets.keys(block.keys).astype(np.uint64) * np.uint64(self._action.width % 2**64)
        starts, stops = panel.spans(self._action.rows.keys(block.keys))
        arrays = [origins, starts, stops, block.values.astype(dtype)]
        return list(Block(*arrays).where(starts < stops).arrays)

    def read(self, task: Task) -> Iterator[Block]:
        panel, dtype = self._right.get(), self.schema.columns[0].dtype
        width = len(panel.names) or self._action.width
        lines = -(-width // 4096) * 8
        row = np.zeros(1, np.uint64), np.zeros(width, dtype), np.zeros(8 * lines, np.uint64), np.zeros(lines, np.uint8)
        room = 64 + task.batch(4 * self.schema.entry_bytes)
        for block in itertools.chain(batches(self._left.read(task), task.batch(256)), [self._left.schema.empty()]):
            left, is_last = self._left_arrays(panel, block, dtype), not len(block)
            while len(left[0]) or (is_last and row[3].any()):
                task.checkpoint()
                out = self.schema.empty(room)
                taken, given = _kernels.multiply_rows(tuple(left), panel[3:], row, is_last, *out.arrays)
                left = [array[taken:] for array in left]
                if len(out := out[:given].between(self._low, self._high)):
                    yield out


def product_scan(action: RowByRow, left: Scan, right: HeldPanel | None, schema: Schema) -> Scan:
    return ProductScan(action, left, right, schema) if right else BlockList(schema, ())


def multiply_by_panels(job: Job, action: PanelProduct, left: Scan, right: Scan, schema: Schema, sorter: Sorter) -> Scan:
    def runs() -> Iterator[BlockList]:
        for held in _panels(job, action.panel, right):
            product = Flow.of(ProductScan(action.product, left, held, schema))
            yield from write_partitions(job, "multiply", product.cut(job, LONGEST_SCAN), schema, sorter.target)
            del held, product

    return sorter.finish(runs())
