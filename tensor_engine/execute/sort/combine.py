"""Sorting a block, and combining the entries that share a key."""

from collections.abc import Iterator

import numpy as np

from tensor_engine.model import (
    Array,
    Block,
    Schema,
    counted_by_groups,
    distribute,
    is_sorted,
    record_bytes,
    sort_distinct,
    sorted_by_groups,
    stable_order,
    take,
)

_CACHED = 2**18  # entries that can be put in order without missing the cache for each
_LONG_ENTRY = 32  # bytes beyond which a miss for each matters little
_ALIGNMENT = 64  # bytes, at multiples of which the arrays of a second buffer start


def run_bytes(schema: Schema, group: int = 1) -> int:
    """Return the bytes that `sorted_batches` takes for each entry, the entry included.

    Keys alone are sorted through a second buffer. With values, an entry has a row number of 8 bytes and a packed key;
    or, if it is short, it is first moved to a second buffer, by a bucket number of one byte. The entries of a
    transposed tensor are moved as records, with up to one counter of 4 bytes for each.
    """
    if not schema.columns:
        return 2 * schema.entry_bytes
    in_one = schema.entry_bytes + 8 + max(8, schema.fields[0].nbytes)
    by_buckets = 2 * schema.entry_bytes + 1 if schema.entry_bytes <= _LONG_ENTRY else 0
    return max(in_one, by_buckets, schema.entry_bytes + record_bytes(schema, group) + 4)


def spare_for(schema: Schema, count: int, group: int) -> Array | None:
    """Return the bytes of the second buffer that up to `count` entries are sorted through, if they need one."""
    if count <= _CACHED or (schema.columns and schema.entry_bytes > _LONG_ENTRY):
        return None
    padding = _ALIGNMENT * len(schema.fields)
    return np.empty(count * max(schema.entry_bytes, record_bytes(schema, group)) + padding, np.uint8)


def _like(block: Block, spare: Array) -> Block:
    """Lay out arrays like those of `block` in the `spare` bytes."""
    arrays, start = [], 0
    for array in block.arrays:
        arrays.append(np.ndarray(array.shape, array.dtype, spare, start))
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    return Block(*arrays)


def sorted_batches(block: Block, batch: int, spare: Array | None = None, group: int = 1) -> Iterator[Block]:
    """Give the entries in stable order, at most `batch` at a time. The block is overwritten, and so is its `spare`.

    Keys that have the same quotient by `group` must ascend already.
    """
    if group > 1 and (counted := counted_by_groups(block, group, batch, spare)):
        return counted
    if spare is not None and block.columns and len(block) > _CACHED:
        return _by_buckets(block, _like(block, spare), batch, group)
    return _in_one(block, batch, group, None if spare is None else _like(block, spare).keys)


def _by_buckets(block: Block, spare: Block, batch: int, group: int) -> Iterator[Block]:
    """Entries move into short key ranges first, so that each range is sorted within the cache."""
    if len(block) <= batch:
        yield from sorted_batches(block, batch, None, group)
        return
    if is_sorted(block.keys):
        yield from _in_one(block, batch, group)
        return
    for bucket in distribute(block.arrays, spare.arrays, batch * 3 // 4):
        yield from _by_buckets(spare[bucket], block[bucket], batch, group)


def _in_one(block: Block, batch: int, group: int, spare: Array | None = None) -> Iterator[Block]:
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
