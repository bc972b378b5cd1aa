"""Sorting a block, and combining the entries that share a key."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from tensor_engine.blocks import Block, concatenate
from tensor_engine.keys import Array, group_starts, is_sorted, sort_distinct, stable_order

#: Given a sorted block and where each group of equal keys starts, the columns with one row per group.
#: It must be associative; each group is in input order.
Combine: TypeAlias = Callable[[Block, Array], tuple[Array, ...]]


def sorted_batches(block: Block, batch: int) -> Iterator[Block]:
    """The entries in stable order, `batch` at a time. The block's keys are overwritten."""
    keys, rows = block.keys, None
    if not block.columns:
        keys = sort_distinct(keys)
    elif not is_sorted(keys):
        keys, rows = stable_order(keys)
    for start in range(0, len(keys), batch):
        span = slice(start, start + batch)
        columns = [column[span] if rows is None else column.take(rows[span], axis=0) for column in block.columns]
        yield Block(keys if len(keys) <= batch else keys[span], *columns)


def combined(block: Block, combine: Combine | None) -> Block:
    """One entry for each key of a sorted block. Without `combine`, the keys are known to be distinct."""
    if combine is None or (starts := group_starts(block.keys)) is None:
        return block
    return Block(block.keys.take(starts, axis=0), *combine(block, starts))


def combine_neighbours(blocks: Iterable[Block], combine: Combine | None) -> Iterator[Block]:
    """As `combined`, for non-empty sorted blocks in which a key may go on from one to the next."""
    held = None
    for block in blocks:
        if held is not None:
            if held.last == block.first:
                block, held = concatenate([held[-1:], block]), held[:-1]
            if len(held):
                yield held
        held = combined(block, combine)
    if held is not None:
        yield held
