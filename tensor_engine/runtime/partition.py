"""Partitions, which describe what one task reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from tensor_engine.runtime.collections import Chunk

Limit = TypeVar("Limit")
Batch = TypeVar("Batch")
Other = TypeVar("Other")


def _chained(read: Callable[[Any], Any], transform: Callable[[Any, Any], Any], limit: Any) -> Any:
    return transform(limit, read(limit))


@dataclass(frozen=True)
class Partition(Generic[Limit, Batch]):
    """One task's share of the input, given as a function that reads it. It can be sent to a worker and read repeatedly.

    `read` yields the data in batches, and its argument limits their length. If the batches are blocks of a tensor's
    entries, that argument is the running Task, whose memory sets the limit. If they are the columns of a table, it is a
    number of rows.
    """

    read: Callable[[Limit], Iterator[Batch]]
    #: The number of entries is an estimate, unless the code that made the partition says otherwise. It is zero if
    #: nothing is known.
    count: int = 0
    #: Error messages use these: the partition begins at row `start` of the input that `label` names.
    start: int = 0
    label: str = ""
    #: `read` needs these chunks of dask collections.
    inputs: Sequence[Chunk] = ()

    def then(self, transform: Callable[[Limit, Iterator[Batch]], Iterator[Other]]) -> "Partition[Limit, Other]":
        """Return a partition whose batches are those of this one, passed through ``transform(limit, batches)``."""
        return replace(self, read=partial(_chained, self.read, transform))  # type: ignore[return-value]


def _read_in_turn(partitions: Sequence[Partition[Limit, Batch]], limit: Limit) -> Iterator[Batch]:
    for partition in partitions:
        yield from partition.read(limit)


def grouped(partitions: Iterable[Partition[Limit, Batch]], size: int) -> Iterator[Partition[Limit, Batch]]:
    """Join neighbouring partitions, each the input of one task, and yield ones of at most `size` entries.

    A partition that is already larger stays whole. One that needs dask chunks (`inputs`) is never joined, as a task
    holds all of those at once. The results have no `start` or `label`.
    """
    group: list[Partition[Limit, Batch]] = []
    count = 0
    for partition in partitions:
        if group and (count + partition.count > size or partition.inputs or group[0].inputs):
            yield Partition(partial(_read_in_turn, group), count, inputs=group[0].inputs)
            group, count = [], 0
        group.append(partition)
        count += partition.count
    if group:
        yield Partition(partial(_read_in_turn, group), count, inputs=group[0].inputs)
