"""Scans, which are sorted entries that can be cut into key ranges, and the partitions that read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tensor_engine.model import Array, Block, Schema, batches, key_at
from tensor_engine.runtime import Partition, Task
from tensor_engine.store.blocks.packed import Packed, can_stay_packed

#: A step that turns a task's blocks into other blocks, a few at a time.
Transform: TypeAlias = Callable[[Task, Iterator[Block]], Iterator[Block]]

#: A partition that a task reads as blocks.
Blocks: TypeAlias = Partition[Task, Block]

_GRAINS = 8  # The length of a key range is known to about one part in this many.


class Scan(ABC):
    """A sorted sequence of entries with distinct keys, which can be narrowed to a key range."""

    schema: Schema
    #: No key of the scan is smaller than this.
    first = 0

    @property
    @abstractmethod
    def count(self) -> int:
        """Return an upper bound on the number of entries, or only an estimate if they are a product of tensors.

        The result is zero only if there are no entries.
        """

    @property
    @abstractmethod
    def memory(self) -> int:
        """Return the number of bytes of stored blocks that are loaded at any time while the scan is read."""

    @abstractmethod
    def read(self, task: Task) -> Iterator[Block]:
        """Yield the entries in key order, in blocks that are not empty."""

    def read_packed(self, task: Task) -> Iterator[Block | Packed]:
        """Yield the entries in key order, for compiled code that can decode bit-packed blocks itself.

        Stored blocks may come undecoded, as `Packed`. Blocks may be empty or long.
        """
        return self.read(task)

    def read_long(self, task: Task, length: int) -> Iterator[Block]:
        """Yield the entries in key order, in blocks of up to `length` that need not stay in the processor's cache."""
        if length <= task.batch(2 * self.schema.entry_bytes) or not can_stay_packed(self.schema):
            yield from batches(self.read(task), length)
            return
        for entries in self.read_packed(task):
            blocks = entries.decoded(self.schema, length) if isinstance(entries, Packed) else [entries]
            for block in batches(blocks, length):
                task.checkpoint()
                yield block
                del block
            del entries, blocks

    @abstractmethod
    def narrow(self, low: int, high: int | None) -> "Scan":
        """Return a scan of only the entries with ``low <= key < high``. A `high` of None means no upper limit.

        It holds no reference to stored pieces that lie wholly outside that range, so it is cheap to send to a task.
        """

    @abstractmethod
    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        """Divide the entries into consecutive groups of about `grain`, and yield each group's first key and size.

        The sizes are upper estimates. For any key, those of the groups that start below it add up to at least the
        number of entries below it. The excess is at most about `grain`, plus the entries that reading drops or
        combines.
        """

    @property
    @abstractmethod
    def free_grain(self) -> int:
        """Return the smallest group size for which `first_keys` can divide the scan without reading any entries.

        For groups of at least that size, it needs only the indexes of the stored blocks.
        """

    def unwrapped(self) -> tuple["Scan", list[Transform]]:
        """Return the scan that lies below any `Mapped` wrappers, and their transforms in the order of application.

        A scan that is not mapped returns itself and an empty list.
        """
        return self, []

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        """Yield the entries whose keys are among `keys`, in blocks that may be empty.

        `keys` must be sorted, distinct and not empty.
        """
        span = self.narrow(key_at(keys, 0), key_at(keys, -1) + 1)
        return (block.among(keys) for block in span.read(task))


class Wrapper(Scan):
    """A scan that reads one inner scan, and has no more entries than the inner one."""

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
    """A scan that yields the entries of `inner` after passing their blocks through ``transform(task, blocks)``.

    The transform may change values or drop entries, but must not change keys. `schema` describes what it yields.
    """

    def __init__(self, inner: Scan, transform: Transform, schema: Schema) -> None:
        self._inner, self._transform, self.schema = inner, transform, schema
        self.first = inner.first

    def unwrapped(self) -> tuple[Scan, list[Transform]]:
        """Return the scan that lies below all `Mapped` wrappers, and their transforms in the order of application."""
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
    """A callable that takes a task and yields the entries of `scan` in blocks.

    It is used in place of the method `scan.read`, so that a task can get at the scan itself and ask it for undecoded
    blocks.
    """

    scan: Scan

    def __call__(self, task: Task) -> Iterator[Block]:
        return self.scan.read(task)


def key_ranges(
    scan: Scan, size: int, floor: Callable[[int], int] | None = None, grain: int = 0
) -> Iterator[tuple[int, int | None, int]]:
    """Cut a scan into key ranges of about `size` entries, however skewed it is, and yield their low, high and count.

    `floor` maps a key to the start of its group of keys. No group is cut, and a range that is longer than `size` is one
    group. Counts are off by at most about an eighth of `size`, or by `grain` if that is more.
    """
    if scan.count <= size:
        yield from [(0, None, scan.count)] * bool(scan.count)
        return
    # The current range has `before` entries below the key `group`, and `within` entries from that key on.
    low = group = before = within = 0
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
    """Cut a scan into consecutive key ranges of about `size` entries, and yield each as a partition for a task to read.

    `floor` maps a key to the first key of a group that must stay in one partition. A partition may have up to half as
    many entries again, if that avoids reading the keys to find where to cut.
    """
    grain = scan.free_grain
    for low, high, count in key_ranges(scan, size, floor, grain if grain <= size // 2 else 0):
        yield Partition(ScanReader(scan.narrow(low, high)), count)
