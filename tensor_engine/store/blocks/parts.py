"""Parts: consecutive entries of a block list, in memory or in a few files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.errors import CorruptionError
from tensor_engine.model import Array, Block, accumulate, first_at_least, key_at, locate
from tensor_engine.runtime import Lease
from tensor_engine.storage import Storage, checksum
from tensor_engine.store.blocks import layout
from tensor_engine.store.blocks.layout import INDEX_FILE, PartLayout


class Part(ABC):
    """At least one entry. Keys and key ranges mean something only if the part is sorted."""

    __slots__ = ()
    count: int
    first: int
    last: int

    @abstractmethod
    def read(self, low: int = 0, high: int | None = None) -> Iterator[Block]:
        """The entries with ``low <= key < high``, in blocks that may be empty."""

    @abstractmethod
    def fences(self, grain: int, low: int, high: int | None) -> Iterator[tuple[int, int]]:
        """The first key and length of stretches of at most `grain` entries that cover a key range."""

    @abstractmethod
    def find(self, keys: Array) -> Iterator[Block]:
        """The entries whose keys are among the sorted `keys`, from only the blocks that can hold them."""

    def delete(self) -> None:  # noqa: B027
        """Remove the part's files."""


def _sampled(keys: Array, grain: int) -> list[tuple[int, int]]:
    return [(key_at(keys, start), min(grain, len(keys) - start)) for start in range(0, len(keys), grain)]


class MemoryPart(Part):
    __slots__ = ("block", "count", "first", "last", "lease")

    def __init__(self, block: Block, lease: Lease | None) -> None:
        self.block, self.lease = block, lease
        self.count, self.first, self.last = len(block), block.first, block.last

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPart, (self.block, None)

    def read(self, low: int = 0, high: int | None = None) -> Iterator[Block]:
        yield self.block.between(low, high) if low or high is not None else self.block

    def fences(self, grain: int, low: int, high: int | None) -> Iterator[tuple[int, int]]:
        return iter(_sampled(self.block.between(low, high).keys, grain))

    def find(self, keys: Array) -> Iterator[Block]:
        yield self.block.among(keys)


@dataclass(frozen=True, slots=True)
class StoredPart(Part):
    """A small descriptor. Its checksum covers the part's index, whose checksums cover the blocks."""

    storage: Storage
    name: str
    layout: PartLayout
    count: int
    first: int
    last: int
    block_length: int
    checksum: int

    @property
    def files(self) -> list[str]:
        return [f"{self.name}/{file}" for file in self.layout.files]

    def _damage(self, file: str, state: str) -> OSError:
        return CorruptionError(
            f"{self.storage.describe(f'{self.name}/{file}')} is {state}. "
            "Restore it from a backup, or make the data again."
        )

    def _load(self, file: str, start: int = 0, length: int | None = None) -> bytes:
        try:
            return self.storage.read(f"{self.name}/{file}", start, length)
        except FileNotFoundError:
            raise self._damage(file, "missing") from None

    def _index(self) -> Array:
        shape = -(-self.count // self.block_length), self.layout.index_width
        data = self._load(INDEX_FILE, 0, 8 * shape[0] * shape[1] + 1)
        if len(data) != 8 * shape[0] * shape[1] or checksum(data) != self.checksum:
            raise self._damage(INDEX_FILE, "damaged: its checksum does not match")
        return np.frombuffer(data, "<u8").reshape(shape)

    def _blocks(self, low: int, high: int | None, wanted: Array | None = None) -> Iterator[tuple[int, Array, Array]]:
        """For each block that can hold keys of a range, or `wanted` ones: its number, first key and place."""
        index, words = self._index(), self.layout.schema.words
        firsts, lasts = (index[:, 0], index[:, 1]) if words == 1 else (index[:, :words], index[:, words : 2 * words])
        sizes, sums = index[:, 2 * words :: 2], index[:, 2 * words + 1 :: 2]
        places = np.stack([sizes.cumsum(axis=0) - sizes, sizes, sums], axis=2)
        numbers = np.arange(first_at_least(lasts, low), len(index) if high is None else first_at_least(firsts, high))
        if wanted is not None:
            (starts, _), (stops, found) = (
                locate(wanted, keys[numbers].astype(wanted.dtype)) for keys in (firsts, lasts)
            )
            numbers = numbers[starts < stops + found]
        for number in numbers.tolist():
            yield number, firsts[number : number + 1], places[number]

    def _length(self, number: int) -> int:
        return min(self.block_length, self.count - number * self.block_length)

    def _request(self, position: int, place: Array) -> tuple[Callable[[], bytes], int, int]:
        """A way to wait for a chunk, its size and its checksum."""
        start, size, expected = place.tolist()
        return self.storage.start_read(f"{self.name}/{self.layout.shards[position]}", start, size), size, expected

    def _array(self, position: int, number: int, wait: Callable[[], bytes], size: int, expected: int) -> Array:
        file = self.layout.shards[position]
        try:
            data = wait()
        except FileNotFoundError:
            raise self._damage(file, "missing") from None
        if len(data) < size:
            raise self._damage(file, f"cut short in block {number}")
        if checksum(data) != expected:
            raise self._damage(file, f"damaged: the checksum of block {number} does not match")
        array = layout.decode(data, self.layout.schema.fields[position], self.block_length)
        if (length := self._length(number)) < self.block_length:
            array = array[:length]
        if position == 0:
            accumulate(array)
        return array

    def _block(self, number: int, requests: dict[int, Any]) -> Block:
        arrays = (
            self._array(i, number, *requests.pop(i)) if field.nbytes else field.empty(self._length(number))
            for i, field in enumerate(self.layout.schema.fields)
        )
        return Block(*arrays)

    def _loaded(self, blocks: Iterator[tuple[int, Array, Array]]) -> Iterator[Block]:
        """Object storage fetches a block's chunks side by side, and while the block before is in use."""
        ahead = None
        for number, _, places in blocks:
            requests = {i: self._request(i, place) for i, place in zip(self.layout.shards, places, strict=True)}
            if ahead:
                yield self._block(*ahead)
            ahead = number, requests
        if ahead:
            yield self._block(*ahead)

    def find(self, keys: Array) -> Iterator[Block]:
        return (block.among(keys) for block in self._loaded(self._blocks(0, None, keys)))

    def read(self, low: int = 0, high: int | None = None) -> Iterator[Block]:
        for block in self._loaded(self._blocks(low, high)):
            inside = (not low or low <= block.first) and (high is None or block.last < high)
            yield block if inside else block.between(low, high)

    def fences(self, grain: int, low: int, high: int | None) -> Iterator[tuple[int, int]]:
        if self.count <= grain:
            yield self.first, self.count
            return
        for number, first, places in self._blocks(low, high):
            if self._length(number) <= grain:
                yield key_at(first, 0), self._length(number)
            else:
                keys = self._array(0, number, *self._request(0, places[0]))
                samples = _sampled(Block(keys).between(low, high).keys, grain)
                del keys  # An open stream waits here, for each of its runs.
                yield from samples

    def verify(self) -> None:
        """Check every byte of every file, also those that only other readers use."""
        for _ in self.read():
            pass
        sizes = self._index()[:, 2 * self.layout.schema.words :: 2]
        for file, column in zip(self.layout.shards.values(), sizes.T, strict=True):
            footer = layout.shard_footer(column)
            if self._load(file, int(column.sum()), len(footer) + 1) != footer:
                raise self._damage(file, "damaged: its shard index is wrong")
        for file, content in self.layout.metadata(self.count, self.block_length).items():
            if self._load(file, 0, len(content) + 1) != content:
                raise self._damage(file, "damaged: it does not describe the data")

    def delete(self) -> None:
        self.storage.delete_all(self.files)
        self.storage.prune(self.name)
