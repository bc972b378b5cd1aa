"""Multiplying entries by the rows of a dense matrix that is held in memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.execute.loading import Loaded
from tensor_engine.execute.tiles import Traceable
from tensor_engine.kernels import LazyModule, read_only
from tensor_engine.model import (
    Array,
    Block,
    Projection,
    Tile,
    Untraceable,
    batches,
    counting_sort,
    filled_by,
    for_kernel,
    for_loop,
    kernel_type,
    look_up,
    run_loop,
)
from tensor_engine.plan import Multiply
from tensor_engine.runtime import Task, TaskShare

_CACHED_BYTES = 2**20
_GATHERED = 2**19  # At most this many entries are gathered, as more are sorted too slowly.
_ENTRY_BYTES = 64  # An entry takes this much with its row, its converted value, and its share of the stretches.
_STRIP = 52  # The sums of this many columns take 13 of AVX2's 16 registers.

_kernels = LazyModule("tensor_engine.kernels.products")
_totals = LazyModule("tensor_engine.kernels.totals")
_wide = LazyModule("tensor_engine.kernels.wide_products")


def _add_stretches(first: int, edges: Array, sources: Array, values: Array, matrix: Array, out: Array) -> None:
    """Multiply a sparse matrix in CSR form by the dense `matrix`, and add the result to ``out[first:]``.

    `edges`, `sources` and `values` are the sparse matrix's row pointers, column indices and values.
    """
    width = out.shape[1]
    if width < 4 or out.dtype != np.float64 or matrix.dtype.kind != "f":
        _kernels.add_stretches(first, edges, sources, values, matrix, out)
        return
    strips = -(-width // _STRIP)
    add, cells, totals = _wide.stretch_adder(-(-width // (4 * strips))), matrix.reshape(-1), out[first:].reshape(-1)
    arrays = for_loop(edges), for_loop(sources), for_loop(values)
    for start, stop in itertools.pairwise(width * strip // strips for strip in range(strips + 1)):
        add(len(edges) - 1, *arrays, cells[start:], width, stop - start, totals[start:])


@dataclass(frozen=True)
class Multiplied(Traceable):
    """A transform that multiplies a sparse tensor's blocks by the dense matrix that `get` returns.

    Each entry scales one row of the matrix, and the products are added up for each row of the result. The entries must
    come in the order of those result rows.
    """

    action: Multiply
    get: Callable[[], Loaded]
    dtype: np.dtype[Any]

    def _dotted(self, block: Block, matrix: Array) -> Block:
        """Multiply a block by a dense matrix of one column, and return a block with a sum for each result row."""
        (keys, edges), rows = self.action.targets.stretches(block.keys), self.action.rows
        values = for_loop(block.values.astype(kernel_type(block.values.dtype, self.dtype), copy=False))
        # If the row is all that follows the target in a key, the loop finds it by a subtraction.
        is_rest = rows.takes_last_axes and rows.target.cells == self.action.targets.group and block.keys.ndim == 1
        group, places = (rows.target.cells, block.keys) if is_rest else (0, rows.keys(block.keys))
        arguments = edges, for_loop(keys), group, for_loop(places), values, matrix
        return Block(keys, filled_by(_totals.dot_stretches, keys, self.dtype, *arguments))

    def trace(self, task: Task, block: Block) -> Block:
        if (matrix := read_only(self.get().values)).shape[1] > 1:
            raise Untraceable
        dotted: Any = self._dotted(block, matrix)
        return Block(dotted.keys, dotted.values.as_rows())

    def long_batch(self, task: Task) -> int:
        return task.long_batch(_ENTRY_BYTES)

    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        matrix, action = read_only(self.get().values), self.action
        max_rows = task.batch(3 * matrix.shape[1] * self.dtype.itemsize)
        for block in batches(blocks, batch := self.long_batch(task), batch // 8):
            if matrix.shape[1] == 1:
                dotted = self._dotted(block, matrix)
                yield Block(dotted.keys, dotted.values[:, None])
                continue
            (keys, edges), rows = action.targets.stretches(block.keys), action.rows.keys(block.keys)
            values = for_kernel(block.values, self.dtype)
            for start in range(0, len(keys), max_rows):
                some = edges[start : start + max_rows + 1]
                out = np.zeros((len(some) - 1, matrix.shape[1]), self.dtype)
                _add_stretches(0, some, rows, values, matrix, out)
                yield Block(keys[start : start + max_rows], out)


def _sorts_targets(out: Array) -> bool:
    """Return whether to sort entries by their row of `out` first, so that a popular row is fetched only once."""
    return out.nbytes > _CACHED_BYTES and out[0].nbytes > 64


def gathered_length(task: Task, out: Array, entry_bytes: int) -> int:
    """Return the most entries of `entry_bytes` to collect before adding their products to `out`, or 0 not to wait.

    Each call of `scatter_products` may bring all of `out` into the cache, so a large `out` favours few, long calls.
    """
    fitting = TaskShare.BATCH.of(task.memory) // (4 * entry_bytes + 32)
    return min(fitting, _GATHERED) if _sorts_targets(out) and len(out) <= fitting else 0


def scatter_products(
    rows: Projection, targets: Projection, get: Callable[[], Loaded], totals: Sequence[Array], seen: Array, block: Block
) -> None:
    """Multiply each entry of a block by a row of the dense matrix ``get()``, and add that to a row of ``totals[0]``.

    `rows` maps an entry's key to its row of the matrix, and `targets` to its row of the totals. `seen` marks the rows
    that were added to, at least where the total is zero. The entries may be in any order.
    """
    (out,), keys = totals, targets.keys(block.keys)
    if out.shape[1] == 1:
        factors = look_up(read_only(get().values).reshape(-1), rows.keys(block.keys)).astype(out.dtype, copy=False)
        products = factors * block.values.astype(out.dtype, copy=False)
        run_loop(_totals.add_at, keys, for_loop(keys), products, 1, out, len(out), seen)
        return
    if isinstance(keys, Tile):
        raise Untraceable
    entries = Block(rows.keys(block.keys), for_kernel(block.values, out.dtype))
    if _sorts_targets(out) and (counted := counting_sort(keys, entries)):
        entries, low, ends = counted
        edges = np.append(0, ends)
        _add_stretches(low, edges, entries.keys, entries.values, read_only(get().values), out)
        seen[low : low + len(ends)] |= edges[1:] > edges[:-1]
    else:
        _kernels.add_rows(
            keys, entries.keys, entries.values.astype(out.dtype, copy=False), read_only(get().values), out
        )
        _kernels.mark(keys, seen)
