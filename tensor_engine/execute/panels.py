"""Holding the right side of a product as compressed rows, whole or a panel at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensor_engine.execute.flow import result_partitions
from tensor_engine.execute.loading import Reserved
from tensor_engine.model import Array, Block, batches, sort_distinct
from tensor_engine.plan import LoadPanel
from tensor_engine.runtime import Job, Lifetime
from tensor_engine.store import Scan, deliver

_RENUMBERED = 2**14  # Columns are renumbered this many at a time.


class Panel(NamedTuple):
    """Some rows of a product's right matrix, held in memory in compressed sparse row (CSR) form.

    `rows` has their sorted numbers, or is None if they are all the rows from `first` on.
    """

    first: int
    rows: Array | None
    pointers: Array
    columns: Array
    #: The values, or None if the semiring does not read them.
    values: Array | None
    #: The column that each number in `columns` stands for. It is empty if they stand for themselves.
    names: Array

    @property
    def row_range(self) -> tuple[int, int]:
        """Return the number of the first matrix row that is held here, and one more than the number of the last."""
        if self.rows is None:
            return self.first, self.first + len(self.pointers) - 1
        return self.rows.item(0), self.rows.item(-1) + 1

    def spans(self, wanted: Array) -> tuple[Array, Array]:
        """Return two arrays, with the positions in `columns` at which each of the `wanted` rows starts and stops."""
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
    #: A bound on the absolute values, or NaN if one of them is NaN.
    magnitude: float


def magnitude_of(values: Array | None) -> float:
    """Return an upper bound on the absolute values, or NaN if any of them is NaN. Return 1 if `values` is None."""
    if values is None:
        return 1.0
    if values.dtype.kind == "c":
        return magnitude_of(values.real) + magnitude_of(values.imag)
    return abs(float(values.min())) + abs(float(values.max()))


def _next_panel(action: LoadPanel, blocks: Iterator[Block], waiting: list[Block]) -> tuple[Panel, int]:
    """Read as many entries of a sorted matrix as `action` has room for, and return them in CSR form.

    Also return the number of rows that have entries, which is 0 when the input is exhausted. Entries are taken from
    `waiting` and then from `blocks`. The rest of the last block is left in `waiting`.
    """
    max_rows = action.max_rows
    rows, pointers = np.empty(max_rows, action.rows.target.dtype), np.empty(max_rows + 1, np.int64)
    columns = np.empty(action.length, action.columns.target.dtype)
    values = None if action.dtype is None else np.empty(action.length, action.dtype)
    count, known, is_full = 0, 0, False
    while not is_full and (block := waiting.pop() if waiting else next(blocks, None)) is not None:
        own, edges = action.rows.stretches(block.keys[: action.length - count])
        skipped = int(known and rows[known - 1] == own[0])
        own = own[: max_rows - known + skipped]
        edges = edges[: len(own) + 1]
        block, rest = block[: edges[-1]], block[edges[-1] :]
        waiting += [rest] if len(rest) else []
        new, known = slice(known, known + len(own) - skipped), known + len(own) - skipped
        rows[new], pointers[new] = own[skipped:], count + edges[skipped:-1]
        span, count = slice(count, count + len(block)), count + len(block)
        columns[span], is_full = action.columns.keys(block.keys), bool(waiting) or count == action.length
        if values is not None:
            values[span] = block.values
    pointers[known] = count
    rows, pointers, columns = rows[:known], pointers[: known + 1], columns[:count]
    names = columns[:0]
    if action.renumbers and count:
        names = sort_distinct(columns.copy())
        for start in range(0, count, _RENUMBERED):
            columns[start : start + _RENUMBERED] = names.searchsorted(columns[start : start + _RENUMBERED])
    entries = columns, None if values is None else values[:count], names.astype(np.uint64)
    if count and rows[-1] < 2**62 and rows[-1] - rows[0] < 2 * max_rows:  # Rows are then found without a search.
        steps: Array = np.diff(rows.astype(np.int64), prepend=int(rows[0]) - 1, append=int(rows[-1]) + 1)
        return Panel(int(rows[0]), None, pointers.repeat(steps), *entries), known
    return Panel(0, rows, pointers, *entries), known


def panels_of(job: Job, action: LoadPanel, entries: Scan) -> Iterator[HeldPanel]:
    """Yield a sorted matrix in *panels*, which are pieces in CSR form that each fit in memory.

    The caller must let go of each panel before it asks for the next.
    """
    reservation, waiting = job.hold(action.nbytes, Lifetime.JOB), list[Block]()
    blocks = deliver(job, "read", result_partitions(job, entries, entries.schema), entries.schema, paced=True)
    blocks = batches(blocks, job.local_task().batch(64))
    while True:
        panel, rows = _next_panel(action, blocks, waiting)
        if not rows:
            return
        get = Reserved(job.share(panel), reservation)
        yield HeldPanel(get, -(-len(panel.columns) // rows), magnitude_of(panel.values))
        del panel


def load_panel(job: Job, action: LoadPanel, entries: Scan) -> HeldPanel | None:
    """Load a sorted matrix that fits in memory in CSR form, and return it. Return None if it has no entries."""
    found = list(panels_of(job, action, entries))
    assert len(found) <= 1
    return found[0] if found else None
