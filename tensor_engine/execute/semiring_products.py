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


def _read_only(array: Array) -> Array:
    """Return a view that cannot be written, so that one compiled version of a kernel serves all callers."""
    view = array.view()
    view.flags.writeable = False
    return view


def _combine(
    semiring: Semiring, targets: Array, rows: Array, values: Array, matrix: Array, out: Array, seen: Array
) -> None:
    values = np.require(values, out.dtype, ["C", "W", "A"]) if semiring.reads(0) else np.empty(len(values), out.dtype)
    _kernels.combine_rows(semiring.code, semiring.identity_of(out.dtype), targets, rows, values, matrix, out, seen)


def multiply_in_semiring(
    action: MultiplyInSemiring, get: Callable[[], Loaded], dtype: np.dtype[Any], task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    semiring, matrix = action.semiring, _read_only(get().values)
    for block in batches(blocks, batch := task.batch(64 + 3 * matrix.shape[1] * dtype.itemsize), batch // 8):
        (keys, edges), rows = action.targets.stretches(block.keys), action.rows.keys(block.keys)
        places = np.arange(len(keys), dtype=np.uint32).repeat(np.diff(edges))
        out = np.empty((len(keys), matrix.shape[1]), dtype)
        _combine(semiring, places, rows, block.values, matrix, out, np.zeros(len(keys), bool))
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
    _combine(semiring, keys, rows, block.values, _read_only(get().values), out, seen)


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
