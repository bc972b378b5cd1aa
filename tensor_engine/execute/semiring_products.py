"""Products with dense operands in any semiring: entries times rows of a matrix, and two matrices at a mask's cells."""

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
    Schema,
    Semiring,
    Tile,
    Untraceable,
    batches,
    look_up,
    multiply_values,
    ones,
)
from tensor_engine.plan import Accumulate, MultiplyInSemiring, SampleProducts
from tensor_engine.runtime import Task

_kernels = LazyModule("tensor_engine.kernels.semirings")


def _combine(
    semiring: Semiring, targets: Array, rows: Array, values: Array, matrix: Array, out: Array, seen: Array
) -> None:
    values = np.require(values, out.dtype, ["C", "W", "A"]) if semiring.reads(0) else np.empty(len(values), out.dtype)
    _kernels.combine_rows(
        semiring.code, semiring.identity_of(out.dtype), targets, rows, values, read_only(matrix), out, seen
    )


def _vector_products(semiring: Semiring, rows: Projection, matrix: Array, dtype: np.dtype[Any], block: Block) -> Block:
    """Return a block with each value multiplied, in the semiring, by its element of a matrix of one column.

    `rows` maps an entry's key to that element's row. The block may hold arrays, or placeholders that record the
    operations for a compiled loop.
    """
    if not semiring.reads(1):
        return Block(block.keys, block.values.astype(dtype) if semiring.reads(0) else ones(block))
    factors = look_up(matrix.reshape(-1), rows.keys(block.keys))
    return Block(block.keys, multiply_values(semiring, dtype, block.values, factors))


@dataclass(frozen=True)
class MultipliedInSemiring(Traceable):
    """A transform that multiplies a sparse tensor's blocks by the dense matrix that `get` returns, in any semiring.

    Each entry is multiplied by one row of the matrix, and the products are combined for each row of the result. The
    entries must come in the order of those result rows.
    """

    action: MultiplyInSemiring
    get: Callable[[], Loaded]
    dtype: np.dtype[Any]

    def _by_vector(self, block: Block) -> Any:
        action = self.action
        products = _vector_products(action.semiring, action.rows, self.get().values, self.dtype, block)
        return action.semiring.aggregator(self.dtype).lift_stretches(products, *action.targets.stretches(block.keys))

    def _by_matrix(self, block: Block) -> Block:
        action, matrix = self.action, self.get().values
        (keys, edges), rows = action.targets.stretches(block.keys), action.rows.keys(block.keys)
        places = np.arange(len(keys), dtype=np.uint32).repeat(np.diff(edges))
        out = np.empty((len(keys), matrix.shape[1]), self.dtype)
        _combine(action.semiring, places, rows, block.values, matrix, out, np.zeros(len(keys), bool))
        return Block(keys, out)

    def trace(self, task: Task, block: Block) -> Block:
        if self.get().values.shape[1] > 1:
            raise Untraceable
        combined = self._by_vector(block)
        return Block(combined.keys, combined.values.as_rows())

    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        width = self.get().values.shape[1]
        for block in batches(blocks, batch := task.batch(64 + 3 * width * self.dtype.itemsize), batch // 8):
            with np.errstate(all="ignore"):
                block = self._by_matrix(block) if width > 1 else self._by_vector(block)
            yield Block(block.keys, np.require(block.values.reshape(-1, width), None, ["C", "W"]))


def scatter_in_semiring(
    semiring: Semiring,
    action: Accumulate,
    get: Callable[[], Loaded],
    totals: Sequence[Array],
    seen: Array,
    block: Block,
) -> None:
    """Multiply each entry of a block by a row of the dense matrix ``get()``, and add that to a row of ``totals[0]``.

    Both operations are the semiring's. `action` says which rows an entry's key picks, and `seen` marks the rows of the
    totals that were added to, at least where the total is zero. The entries may be in any order.
    """
    assert action.rows and action.targets
    (out,), keys, matrix = totals, action.targets.keys(block.keys), get().values
    if out.shape[1] == 1:
        products = _vector_products(semiring, action.rows, matrix, out.dtype, block)
        semiring.aggregator(out.dtype).scatter_lifted([out.reshape(-1)], seen, Block(keys, products.values))
    elif isinstance(keys, Tile):
        raise Untraceable
    else:
        _combine(semiring, keys, action.rows.keys(block.keys), block.values, matrix, out, seen)


def sample_products(
    action: SampleProducts,
    loaded: Sequence[Callable[[], Loaded]],
    given: Schema,
    dtype: np.dtype[Any],
    task: Task,
    blocks: Iterator[Block],
) -> Iterator[Block]:
    for block in batches(blocks, batch := task.batch(64 + 5 * given.entry_bytes), batch // 8):
        matrices, columns, factors = iter(loaded), iter(block.columns), []
        for rows in action.rows:
            if rows:
                factors += [rows.keys(block.keys), read_only(next(matrices)().values)]
            else:
                own = next(columns).reshape(len(block), -1)
                own = np.require(own, dtype if own.dtype == np.float16 else None, ["C", "A"])
                factors += [np.arange(len(block), dtype=np.uint32), read_only(own)]
        out = np.full(len(block), action.semiring.identity_of(dtype))
        _kernels.dot_rows(action.semiring.code, *factors, out)
        yield Block(block.keys, out)
