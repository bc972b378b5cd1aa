"""Sorting a block, and combining the entries that share a key."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from tensor_engine.kernels import PIECE_BITS
from tensor_engine.model import (
    Array,
    Block,
    Schema,
    distribute,
    is_sorted,
    sort_distinct,
    sorted_by_groups,
    stable_order,
    take,
)

_CACHED = 2**18  # This many entries can be put in order without a cache miss for each.
_LONG_ENTRY = 32  # For entries longer than this many bytes, a cache miss for each matters little.


def run_bytes(schema: Schema) -> int:
    """Return the bytes that sorting a block with `sorted_batches` takes per entry, including the entry itself.

    Keys without values need a second buffer. An entry with values needs a row number of 8 bytes and a packed key. A
    small entry may instead need a second buffer and a bucket number of one byte, and the greater need counts.
    """
    if not schema.columns:
        return 2 * schema.entry_bytes
    in_one = schema.entry_bytes + 8 + max(8, schema.fields[0].nbytes)
    return max(in_one, 2 * schema.entry_bytes + 1) if schema.entry_bytes <= _LONG_ENTRY else in_one


def spare_for(block: Block) -> Block | None:
    """Allocate and return a block like `block`, as working space for sorting it.

    Return None if the sort would not use one, because the block has few entries or each entry has large values.
    """
    is_long = len(block) > _CACHED and (not block.columns or block.nbytes <= _LONG_ENTRY * len(block))
    return Block(*map(np.empty_like, block.arrays)) if is_long else None


def sorted_batches(block: Block, batch: int, spare: Block | None = None, group: int = 1) -> Iterator[Block]:
    """Return a block's entries stably sorted by key, at most `batch` at a time.

    If the block has no values, repeated keys are dropped. The block and `spare`, which is working space of the same
    size, may be overwritten. The sort may be faster if keys with the same quotient by `group` are already in order.
    """
    if spare is not None and block.columns and len(block) > _CACHED:
        return _sort_by_buckets(block, spare, batch, group)
    return _sort_at_once(block, batch, group, spare=None if spare is None else spare.keys)


def _sort_by_buckets(block: Block, spare: Block, batch: int, group: int) -> Iterator[Block]:
    """Sort a long block by first moving its entries into short key ranges, each of which is sorted within the cache."""
    if len(block) <= batch or is_sorted(block.keys):
        yield from _sort_at_once(block, batch, group)
        return
    piece = 2**PIECE_BITS if block.keys.ndim == 1 else batch
    edges = distribute(block.arrays, spare.arrays, min(piece, batch * 3 // 4))
    while len(edges) > 1:
        count = max(1, bisect.bisect_right(edges, edges[0] + batch) - 1)
        some = slice(edges[0], edges[count])
        if count == 1:
            yield from _sort_by_buckets(spare[some], block[some], batch, group)
        else:
            yield from _sort_at_once(spare[some], batch, group, [at - some.start for at in edges[: count + 1]])
        del edges[:count]


def _sort_at_once(
    block: Block, batch: int, group: int, edges: Sequence[int] = (), spare: Array | None = None
) -> Iterator[Block]:
    """Sort a block as `sorted_batches` does, but without buckets. `edges` are as for `stable_order`."""
    keys, rows = block.keys, None
    if not block.columns:
        keys = sort_distinct(keys, spare)
    elif not is_sorted(keys):
        if len(keys) <= batch and (ordered := sorted_by_groups(block, group)) is not None:
            yield ordered
            return
        keys, rows = stable_order(keys, edges)
    for start in range(0, len(keys), batch):
        span = slice(start, start + batch)
        columns = [column[span] if rows is None else take(column, rows[span]) for column in block.columns]
        yield Block(keys if len(keys) <= batch else keys[span], *columns)
