"""The one description of what a task reads."""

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
    """The entries that one task works through. It can be sent to a worker and read more than once.

    `read` is told what limits the length of a batch. That is the Task where the batches are blocks of keys, and a
    number of rows where they are the columns of a table.
    """

    read: Callable[[Limit], Iterator[Batch]]
    #: An estimate, unless whoever made the partition says otherwise. Zero if nothing is known.
    count: int = 0
    #: For messages: the rows are those from `start` on, of the input that `label` names.
    start: int = 0
    label: str = ""
    #: The chunks of dask collections that `read` needs.
    inputs: Sequence[Chunk] = ()

    def then(self, transform: Callable[[Limit, Iterator[Batch]], Iterator[Other]]) -> "Partition[Limit, Other]":
        return replace(self, read=partial(_chained, self.read, transform))  # type: ignore[return-value]


def _read_in_turn(partitions: Sequence[Partition[Limit, Batch]], limit: Limit) -> Iterator[Batch]:
    for partition in partitions:
        yield from partition.read(limit)


def grouped(partitions: Iterable[Partition[Limit, Batch]], size: int) -> Iterator[Partition[Limit, Batch]]:
    """Neighbouring partitions joined into ones of at most `size` entries, where they are shorter.

    Those with `inputs` stay apart, as a task holds all of its inputs at once.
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
