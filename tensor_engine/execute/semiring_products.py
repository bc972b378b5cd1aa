"""Products with dense operands in any semiring: entries times rows of a matrix, and two matrices at a mask's cells."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.execute.loading import Loaded
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, Schema, Semiring, batches
from tensor_engine.plan import Accumulate, MultiplyInSemiring, SampleProducts
from tensor_engine.runtime import Task

_kernels = LazyModule("tensor_engine.kernels.semirings")
_products = LazyModule("tensor_engine.kernels.products")


def _read_only(array: Array) -> Array:
    """Return a view that cannot be written, so that one compiled version of a kernel serves all callers."""
    view = array.view()
    view.flags.writeable = False
    return view


def _values(semiring: Semiring, block: Block, dtype: np.dtype[Any]) -> Array:
    return np.require(block.values, dtype, ["C", "W", "A"]) if semiring.reads(0) else np.empty(len(block), dtype)


def multiply_in_semiring(
    action: MultiplyInSemiring, get: Callable[[], Loaded], dtype: np.dtype[Any], task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    semiring, matrix = action.semiring, _read_only(get().values)
    for block in batches(blocks, batch := task.batch(64 + 3 * matrix.shape[1] * dtype.itemsize), batch // 8):
        (keys, edges), rows = action.targets.stretches(block.keys), action.rows.keys(block.keys)
        places = np.arange(len(keys), dtype=np.uint32).repeat(np.diff(edges))
        out = np.full((len(keys), matrix.shape[1]), semiring.identity_of(dtype))
        _kernels.combine_rows(semiring.code, places, rows, _values(semiring, block, dtype), matrix, out)
        yield Block(keys, out)


def scatter_in_semiring(
    semiring: Semiring,
    action: Accumulate,
    get: Callable[[], Loaded],
    totals: Sequence[Array],
    seen: Array,
    block: Block,
) -> None:
    """Add the products of entries in any order to their rows of an accumulator."""
    assert action.rows and action.targets
    (out,), keys, rows = totals, action.targets.keys(block.keys), action.rows.keys(block.keys)
    _kernels.combine_rows(semiring.code, keys, rows, _values(semiring, block, out.dtype), _read_only(get().values), out)
    _products.mark(keys, seen)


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
                factors += [rows.keys(block.keys), _read_only(next(matrices)().values)]
            else:
                own = next(columns).reshape(len(block), -1)
                own = np.require(own, dtype if own.dtype == np.float16 else None, ["C", "A"])
                factors += [np.arange(len(block), dtype=np.uint32), _read_only(own)]
        out = np.full(len(block), action.semiring.identity_of(dtype))
        _kernels.dot_rows(action.semiring.code, *factors, out)
        yield Block(block.keys, out)
