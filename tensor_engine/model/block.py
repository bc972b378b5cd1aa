"""Blocks, which hold entries in memory, their schemas, and functions that join and divide them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.model.keys import first_at_least, key_at, locate
from tensor_engine.model.space import KeySpace
from tensor_engine.model.tiles import Tile


class Block:
    """Some entries of a sparse tensor in memory: an array of keys, and columns with a row for each key.

    A key is the row-major offset of an entry's cell. Code that is handed a block must not write to it.
    """

    __slots__ = ("arrays",)

    def __init__(self, keys: Array, *columns: Array) -> None:
        self.arrays = (keys, *columns)

    @property
    def keys(self) -> Array:
        return self.arrays[0]

    @property
    def columns(self) -> tuple[Array, ...]:
        return self.arrays[1:]

    @property
    def values(self) -> Array:
        """The entries' values, which are the first array after the keys."""
        return self.arrays[1]

    @property
    def first(self) -> int:
        return key_at(self.arrays[0], 0)

    @property
    def last(self) -> int:
        return key_at(self.arrays[0], -1)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: slice) -> "Block":
        return Block(*[array[rows] for array in self.arrays])

    def take(self, rows: Array) -> "Block":
        return Block(*[array.take(rows, axis=0) for array in self.arrays])

    def where(self, mask: Array) -> "Block":
        if isinstance(mask, Tile):
            return Block(*mask.select(self.arrays))
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def between(self, low: int, high: int | None) -> "Block":
        """Return the entries of this sorted block with ``low <= key < high``."""
        stop = None if high is None else first_at_least(self.keys, high)
        return self[first_at_least(self.keys, low) : stop]

    def among(self, keys: Array) -> "Block":
        """Return the entries of this sorted block whose keys are among the sorted `keys`. Neither may repeat a key."""
        if len(self):
            keys = keys[first_at_least(keys, self.first) : first_at_least(keys, self.last + 1)]
        positions, found = locate(self.keys, keys)
        return self.take(positions[found])

    def owned(self) -> "Block":
        """Return the same entries, copying arrays that are views, so that no larger array is kept alive."""
        return Block(*[array if array.base is None else array.copy() for array in self.arrays])


@dataclass(frozen=True)
class Field:
    """Describes one array in a block of tensor entries: its dtype, and the shape of what it holds for each entry."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def empty(self, count: int) -> Array:
        return np.empty((count, *self.shape), self.dtype)


@dataclass(frozen=True)
class Schema:
    """Describes the arrays in a block of tensor entries, by a dtype and a row shape for each. The keys come first."""

    fields: tuple[Field, ...]

    @classmethod
    def of(cls, space: KeySpace, *columns: Field) -> Self:
        return cls((Field(space.dtype, space.key_shape), *columns))

    @property
    def columns(self) -> tuple[Field, ...]:
        return self.fields[1:]

    @property
    def words(self) -> int:
        return math.prod(self.fields[0].shape)

    @cached_property
    def entry_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def empty(self, count: int = 0) -> Block:
        return Block(*[field.empty(count) for field in self.fields])


def concatenate(blocks: Sequence[Block]) -> Block:
    """Join one or more blocks end to end, into a new block."""
    return Block(*map(np.concatenate, zip(*[block.arrays for block in blocks], strict=True)))


def _joined(blocks: list[Block]) -> Block:
    """Return the list's blocks joined into one, and empty the list."""
    block = blocks[0] if len(blocks) == 1 else concatenate(blocks)
    blocks.clear()
    return block


def exact_batches(blocks: Iterable[Block], length: int) -> Iterator[Block]:
    """Yield the entries of `blocks` in blocks of exactly `length`. The last one may be shorter."""
    waiting: list[Block] = []
    room = length
    for block in blocks:
        start = 0
        while len(block) - start >= room:
            waiting.append(block[start : start + room])
            start, room = start + room, length
            yield _joined(waiting)
        if start < len(block):
            waiting.append(block[start:].owned() if start else block)
            room -= len(block) - start
        del block  # This frees the block before the next one is made.
    if waiting:
        yield _joined(waiting)


def batches(blocks: Iterable[Block], maximum: int, minimum: int = 1) -> Iterator[Block]:
    """Yield the entries of `blocks` in non-empty blocks of at most `maximum`, joining those shorter than `minimum`."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        if waiting and (len(block) >= minimum or count + len(block) > maximum):
            count = 0
            yield _joined(waiting)
        if len(block) > maximum:
            step = -(-len(block) // -(-len(block) // maximum))
            yield from (block[start : start + step] for start in range(0, len(block), step))
        elif len(block) >= max(1, minimum):
            yield block
        elif len(block):
            waiting.append(block.owned())
            count += len(block)
            if count >= minimum:
                count = 0
                yield _joined(waiting)
        del block  # This frees the block before the next one is made.
    if waiting:
        yield _joined(waiting)
