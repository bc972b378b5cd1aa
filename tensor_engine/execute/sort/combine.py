"""Sorting a block, and combining the entries that share a key."""

from collections.abc import Iterator

import numpy as np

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
    """Return the memory that `sorted_batches` takes for each entry, including the entry itself.

    Keys alone are sorted through a second buffer. With values, an entry has a row number of 8 bytes and a packed key;
    or, if it is short, it is first moved to a second buffer, by a bucket number of one byte.
    """
    if not schema.columns:
        return 2 * schema.entry_bytes
    in_one = schema.entry_bytes + 8 + max(8, schema.fields[0].nbytes)
    return max(in_one, 2 * schema.entry_bytes + 1) if schema.entry_bytes <= _LONG_ENTRY else in_one


def spare_for(block: Block) -> Block | None:
    """Return the second buffer through which a long block is sorted, or None if it needs none."""
    is_long = len(block) > _CACHED and (not block.columns or block.nbytes <= _LONG_ENTRY * len(block))
    return Block(*map(np.empty_like, block.arrays)) if is_long else None


def sorted_batches(block: Block, batch: int, spare: Block | None = None, group: int = 1) -> Iterator[Block]:
    """Return a block's entries stably sorted, at most `batch` at a time. The block and its `spare` are overwritten.

    If the keys already ascend within each `group` of consecutive keys, the sort may be faster.
    """
    if spare is not None and block.columns and len(block) > _CACHED:
        return _sort_by_buckets(block, spare, batch, group)
    return _sort_at_once(block, batch, group, None if spare is None else spare.keys)


def _sort_by_buckets(block: Block, spare: Block, batch: int, group: int) -> Iterator[Block]:
    """Sort a long block by first moving its entries into short key ranges, each of which is sorted within the cache."""
    if len(block) <= batch or is_sorted(block.keys):
        yield from _sort_at_once(block, batch, group)
        return
    for bucket in distribute(block.arrays, spare.arrays, batch * 3 // 4):
        yield from _sort_by_buckets(spare[bucket], block[bucket], batch, group)


def _sort_at_once(block: Block, batch: int, group: int, spare: Array | None = None) -> Iterator[Block]:
    keys, rows = block.keys, None
    if not block.columns:
        keys = sort_distinct(keys, spare)
    elif not is_sorted(keys):
        if len(keys) <= batch and (ordered := sorted_by_groups(block, group)) is not None:
            yield ordered
            return
        keys, rows = stable_order(keys)
    for start in range(0, len(keys), batch):
        span = slice(start, start + batch)
        columns = [column[span] if rows is None else take(column, rows[span]) for column in block.columns]
        yield Block(keys if len(keys) <= batch else keys[span], *columns)
