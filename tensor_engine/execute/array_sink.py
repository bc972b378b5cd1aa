"""Putting a node's entries, in order, into arrays in the caller's memory that have an item for each entry."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

from tensor_engine.execute.flow import Flow, blocks_in_driver, result_partitions
from tensor_engine.execute.sinks import open_entries_of
from tensor_engine.model import Array, Block
from tensor_engine.plan import Node, SinkKind
from tensor_engine.runtime import Engine, Job, Task
from tensor_engine.store import LONGEST_SCAN, BlockList, Blocks, Scan

#: A function that writes a block to its stretch of each array. Several threads may call it at once.
Put: TypeAlias = Callable[..., None]

_FIRST_LENGTH = 2**20  # Arrays for an unknown number of entries start with this length.


def expected_entries(node: Node) -> int:
    """Return the length to give new arrays that will receive the entries of the tensor `node`.

    That is its number of entries if this is known, and otherwise an upper bound on it, but no more than 2**20.
    """
    return min(node.max_entries, _FIRST_LENGTH) if node.nnz is None else node.nnz


def append_blocks(blocks: Iterable[Block], arrays: Sequence[Array], put: Put) -> None:
    """Copy blocks one after another into `arrays`, which grow as needed and are cut to length at the end.

    ``put(block, *slices)`` does the copying, and gets the block's slice of each array. The arrays are resized in place,
    which moves no data if they are large. So there must be no views of them.
    """
    count = 0
    for block in blocks:
        start, count = count, count + len(block)
        for array in arrays if count > len(arrays[0]) else ():
            array.resize(count + count // 8, refcheck=False)
        put(block, *(array[start:count] for array in arrays))
    for array in arrays:
        array.resize(count, refcheck=False)


def _has_exact_partitions(entries: Scan | Flow, nnz: int | None) -> bool:
    """Return whether the number of entries in each partition is known before it is read.

    It is if `entries` scans one block list and keeps all `nnz` of its entries, as the list's index then has the counts.
    """
    return isinstance(entries, Scan) and isinstance(entries.unwrapped()[0], BlockList) and entries.count == nnz


def _put_partition(arrays: Sequence[Array], put: Put, task: Task, item: tuple[Blocks, int]) -> None:
    partition, start = item
    for block in partition.read(task):
        put(block, *(array[start : start + len(block)] for array in arrays))
        start += len(block)
    assert start == item[1] + partition.count


def fill_with_entries(node: Node, engine: Engine, arrays: Sequence[Array], put: Put) -> None:
    """Compute the tensor `node` and copy its entries, in order, into `arrays` of the length ``expected_entries(node)``.

    ``put(block, *slices)`` does the copying, and gets the block's slice of each array. If tasks share this process's
    memory and it is known where each one's entries start, they call it in parallel. Otherwise the calling thread calls
    it, and resizes the arrays to fit.
    """
    with Job(engine) as job:
        entries = open_entries_of(job, node, SinkKind.ORDERED)
        if job.shares_memory and _has_exact_partitions(entries, node.nnz):
            partitions = list(Flow.of(entries).cut(job, LONGEST_SCAN))
            starts = itertools.accumulate((partition.count for partition in partitions), initial=0)
            work, items = partial(_put_partition, arrays, put), zip(partitions, starts, strict=False)
            list(job.map("read", work, items, total=node.nnz, weigh=lambda item: item[0].count, keep=False))
        else:
            partitions_in_transit = result_partitions(job, entries, node.schema)
            append_blocks(blocks_in_driver(job, "read", entries, partitions_in_transit, node.schema), arrays, put)
