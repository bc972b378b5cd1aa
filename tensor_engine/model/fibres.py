"""Finding fibres in sorted blocks. Here a fibre's entries differ only on the last axis, like a row of a matrix."""

from collections.abc import Iterable, Iterator

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block, concatenate
from tensor_engine.model.keys import first_at_least
from tensor_engine.model.rekeying import Projection
from tensor_engine.model.sorting import stretches
from tensor_engine.model.space import KeySpace

_kernels = LazyModule("tensor_engine.kernels.gram")
_best = LazyModule("tensor_engine.kernels.best")


def fibre_edges(space: KeySpace, keys: Array) -> Array:
    """Return where each row along the last axis starts in the sorted `keys`, followed by the number of keys."""
    if space.words > 1:
        return stretches(Projection(space, range(space.ndim - 1)).keys(keys))[1]
    edges = np.empty(len(keys) + 1, np.int64)  # Only the filled front becomes resident.
    return edges[: 1 + _kernels.find_rows(np.ascontiguousarray(keys), np.uint64(space.shape[-1]), edges)].copy()


def fibre_indices(space: KeySpace, keys: Array, edges: Array) -> Array:
    """Return the index on the last axis of each sorted key. `edges` has where each row starts among the `keys`."""
    indices = np.empty(len(keys), np.uint32 if space.shape[-1] <= 2**32 else np.uint64)
    if space.words > 1:
        indices[:] = space.decode(keys, by_axis=True)[-1]
    else:
        _kernels.find_columns(np.ascontiguousarray(keys), np.uint64(space.shape[-1]), edges, indices)
    return indices


def whole_fibres(blocks: Iterable[Block], length: int) -> Iterator[Block]:
    """Yield the entries of sorted `blocks` in blocks that never split a fibre, which is a row of `length` cells.

    Only fibres that were cut are copied.
    """
    waiting: list[Block] = []
    for block in blocks:
        if waiting:
            count = first_at_least(block.keys, (waiting[0].first // length + 1) * length)
            waiting.append(block[:count])
            if not len(block := block[count:]):
                continue
            yield concatenate(waiting)
        if count := first_at_least(block.keys, block.last // length * length):
            yield block[:count]
        waiting = [block[count:].owned()]
    if waiting:
        yield concatenate(waiting)


def best_of_fibres(space: KeySpace, count: int, largest: bool, block: Block) -> Block:
    """Return the `count` largest, or else smallest, stored entries of each row along the last axis of a sorted block.

    The entries keep their order. NaN is chosen last, and ties go to the lower index.
    """
    if len(block) <= count:
        return block
    values = block.values
    if values.dtype.itemsize < 4:  # These are exact as float32, which saves compiling the kernel for each.
        values = values.astype(np.float32)
    values, kept = np.ascontiguousarray(values).view(), np.zeros(len(block), bool)
    values.flags.writeable = False
    heap = np.empty(count, values.dtype), np.empty(count, np.uint64)
    _best.mark_best(values, fibre_edges(space, block.keys), largest, *heap, kept)
    return block.where(kept)
