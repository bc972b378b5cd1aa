"""Entries times rows of a dense matrix that is held whole."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.execute.loading import Loaded
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, Projection, batches, stretches
from tensor_engine.plan import Multiply
from tensor_engine.runtime import Task

_kernels = LazyModule("tensor_engine.kernels.products")


def _matrix(get: Callable[[], Loaded]) -> Array:
    matrix = get().values.view()
    matrix.flags.writeable = False  # Then one compiled version of the kernel serves all callers.
    return matrix


def multiply(
    action: Multiply, get: Callable[[], Loaded], dtype: np.dtype[Any], task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    matrix = _matrix(get)
    most_rows = task.batch(3 * matrix.shape[1] * dtype.itemsize)
    for block in batches(blocks, batch := task.batch(64), batch // 2):
        keys, edges = stretches(action.targets.keys(block.keys))
        rows, values = action.rows.keys(block.keys), block.values.astype(dtype)
        for start in range(0, len(keys), most_rows):
            some = edges[start : start + most_rows + 1]
            span, out = slice(some[0], some[-1]), np.zeros((len(some) - 1, matrix.shape[1]), dtype)
            targets = np.arange(len(out), dtype=np.uint32).repeat(np.diff(some))
            _kernels.add_rows(targets, rows[span], values[span], matrix, out)
            yield Block(keys[start : start + most_rows], out)


def scatter_products(
    rows: Projection, targets: Projection, get: Callable[[], Loaded], totals: Sequence[Array], seen: Array, block: Block
) -> None:
    """For entries in any order. No product is held, as each is added at once."""
    keys = targets.keys(block.keys)
    _kernels.add_rows(keys, rows.keys(block.keys), block.values.astype(totals[0].dtype), _matrix(get), totals[0])
    seen[keys] = True
