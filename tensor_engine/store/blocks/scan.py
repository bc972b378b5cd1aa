"""Scans: sorted entries that can be cut into key ranges, and the partitions of work that read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tensor_engine.model import Array, Block, Schema, key_at
from tensor_engine.runtime import Partition, Task
from tensor_engine.store.blocks.parts import Packed

#: A step that turns a task's blocks into other blocks, a few at a time.
Transform: TypeAlias = Callable[[Task, Iterator[Block]], Iterator[Block]]

#: What a task reads, as blocks.
Blocks: TypeAlias = Partition[Task, Block]

_GRAINS = 8  # a key range's length is known to about one part in this many


class Scan(ABC):
    """Entries with distinct keys, in order."""

    schema: Schema
    #: No key is smaller.
    first = 0

    @property
    @abstractmethod
    def count(self) -> int:
        """There are at most this many entries, or for a product about this many. It is zero only if there are none."""

    @property
    @abstractmethod
    def memory(self) -> int:
        """The bytes of stored blocks that reading has loaded at any time."""

    @abstractmethod
    def read(self, task: Task) -> Iterator[Block]:
        """The entries, in blocks that are not empty."""

    def read_packed(self, task: Task) -> Iterator[Block | Packed]:
        """As `read`, for a tile program, which unpacks stored blocks by itself. Blocks may be empty or long."""
        return self.read(task)

    @abstractmethod
    def narrow(self, low: int, high: int | None) -> "Scan":
        """The entries with ``low <= key < high``, described without the parts that hold none of them."""

    @abstractmethod
    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        """Ascending keys, each with a count of entries at or after it.

        The counts of the first keys below any key exceed the entries below it by at most about `grain`, and
        by whatever reading drops or combines.
        """

    @property
    @abstractmethod
    def free_grain(self) -> int:
        """The finest grain at which `first_keys` needs only indexes, and reads no block."""

    def unwrapped(self) -> tuple["Scan", list[Transform]]:
        """Return a scan, and transforms that turn its entries into those of this one."""
        return self, []

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        """The entries whose keys are among the sorted, distinct, non-empty `keys`. Blocks may be empty."""
        span = self.narrow(key_at(keys, 0), key_at(keys, -1) + 1)
        return (block.among(keys) for block in span.read(task))


class Wrapper(Scan):
    """A scan that reads one other, and gives no more entries than that has."""

    _inner: Scan

    @property
    def count(self) -> int:
        return self._inner.count

    @property
    def memory(self) -> int:
        return self._inner.memory

    @property
    def free_grain(self) -> int:
        return self._inner.free_grain


class Mapped(Wrapper):
    """A scan through a transform that changes columns or drops entries, and keeps the keys."""

    def __init__(self, inner: Scan, transform: Transform, schema: Schema) -> None:
        self._inner, self._transform, self.schema = inner, transform, schema
        self.first = inner.first

    def unwrapped(self) -> tuple[Scan, list[Transform]]:
        """Return the first scan below that is not mapped, and the transforms that lead from there to here."""
        scan, transforms = self._inner.unwrapped()
        return scan, [*transforms, self._transform]

    def read(self, task: Task) -> Iterator[Block]:
        return filter(len, self._transform(task, self._inner.read(task)))

    def narrow(self, low: int, high: int | None) -> Scan:
        return Mapped(self._inner.narrow(low, high), self._transform, self.schema)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        return self._inner.first_keys(grain)

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        return self._transform(task, filter(len, self._inner.find(task, keys)))


@dataclass(frozen=True)
class ScanReader:
    """The `read` of a partition that is all of a scan. A task that has one may also read the scan packed."""

    scan: Scan

    def __call__(self, task: Task) -> Iterator[Block]:
        return self.scan.read(task)


def key_ranges(
    scan: Scan, size: int, floor: Callable[[int], int] | None = None, grain: int = 0
) -> Iterator[tuple[int, int | None, int]]:
    """Cut a scan into ranges of about `size` entries, whatever its skew: each one's low, high and count.

    `floor` gives the start of the group of keys that a key is in. No group is cut, and a range that is
    longer than `size` is one group. Counts are off by at most about an eighth of `size`, or `grain` if that is more.
    """
    if scan.count <= size:
        yield from [(0, None, scan.count)] * bool(scan.count)
        return
    low = group = before = within = 0  # the range so far: `before` entries, then `within` from `group` on
    for key, count in scan.first_keys(max(1, size // _GRAINS, grain)):
        start = floor(key) if floor else key
        if start > group:
            before, within, group = before + within, 0, start
        within += count
        if before and before + within > size:
            yield low, group, before
            low, before = group, 0
    yield low, None, before + within


def cut(scan: Scan, size: int, floor: Callable[[int], int] | None = None) -> Iterator[Blocks]:
    """Partitions to read a block at a time. One may be half as long again, if that saves reading all keys twice."""
    grain = scan.free_grain
    for low, high, count in key_ranges(scan, size, floor, grain if grain <= size // 2 else 0):
        yield Partition(ScanReader(scan.narrow(low, high)), count)
