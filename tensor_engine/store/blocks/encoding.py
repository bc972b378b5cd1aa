"""Encodes entries as the chunks that `codec.py` decodes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc

from tensor_engine.kernels import BITS, FRAME, STEPS, WHOLE, LazyModule, address_of
from tensor_engine.model import Array, Field, differences, for_loop
from tensor_engine.storage import checksum
from tensor_engine.store.blocks.codec import BLOSC_LEVEL, is_zarr_type, row_format

# The packer counts this many extra bits for an exception, which is a number too wide for its frame. Scratch data is
# read only once, so its speed matters more than its size.
_STORE_PENALTY, _SCRATCH_PENALTY = 6, 100
_FEW_CHUNKS = 8  # The library computes this many checksums quickly, and a small job need not compile the loop for them.

_checksums = LazyModule("tensor_engine.kernels.checksums")
_packing = LazyModule("tensor_engine.kernels.packing")


def compressed(array: Array, is_keys: bool) -> bytes:
    """Compress an array with blosc into one chunk, which is padded with zeros to a multiple of eight bytes.

    With `is_keys`, the differences between rows are compressed. Blosc is several times slower than bit-packing, but
    finds patterns that repeat.
    """
    width = array.itemsize if is_zarr_type(array.dtype) else 1
    if array.nbytes == 16 * len(array) and width == 8:  # A high word is mostly zeros, which have to lie side by side.
        width = 16
    data = np.ascontiguousarray(differences(array) if is_keys else array).reshape(-1).view(np.uint8)
    chunk: bytes = blosc.compress(data, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, typesize=width)
    return chunk + bytes(-len(chunk) % 8)


@lru_cache(2)
def _packer(size: int) -> int:
    """Return the address of the compiled function that bit-packs numbers of `size` bytes."""
    lines, room, words, used = (np.empty(0, kind) for kind in (f"i{size}", f"u{size}", np.uint64, np.int64))
    return int(_packing.pack.address(lines, 0, 0, 0, 0, 0, 0, room, words, used))


@lru_cache(1)
def _checksummer() -> int:
    return int(_checksums.compute.address(np.empty(0, np.uint64), np.empty(0, np.int64), 0))


class _Trials:
    """Tries blosc on some blocks of one array. A success is followed by another trial, and a failure by a wait."""

    _GROWTH, _LONGEST_GAP = 8, 128  # The blocks from one trial to the next grow by this factor, up to this number.
    _SAVING = 1 / 32  # Blosc must save this fraction of the size to be worth its slower reading.

    def __init__(self) -> None:
        self._next, self._gap = 0, 2

    def run(self, array: Array, is_keys: bool, length: int, sizes: Array) -> Iterator[tuple[int, bytes]]:
        """Yield the number and the chunk of each block that blosc makes clearly smaller than its item of `sizes`."""
        while (number := self._next) < len(sizes):
            chunk = compressed(array[number * length : (number + 1) * length], is_keys)
            if len(chunk) < sizes.item(number) * (1 - self._SAVING):
                self._gap = 1
                yield number, chunk
            else:
                self._gap = min(self._GROWTH * self._gap, self._LONGEST_GAP)
            self._next += self._gap
        self._next -= len(sizes)


class Encoded(NamedTuple):
    #: This has the buffers to append to each file. A store has a file for each array, and scratch space one for all.
    files: list[list[Any]]
    #: This has three numbers for each block and array. The last two are the size of its chunk and the checksum.
    chunks: Array


class Encoder:
    """Compresses entries in blocks of `length`, into a chunk for each block and each of `fields`, the keys first.

    Chunks are bit-packed, all in one compiled call. Blosc takes the types that zarr 3 lacks. With `is_for_store`, it is
    also tried on others now and then, and is used where it gives clearly fewer bytes.
    """

    def __init__(self, fields: Sequence[Field], length: int, is_for_store: bool) -> None:
        self._length, self._is_for_store = length, is_for_store
        self._trials = [_Trials() for _ in fields]
        self._room, self._table = np.empty(3 * FRAME, np.uint64), np.zeros((len(fields), 6), np.int64)
        self._forms = {i: row_format(f.dtype, f.shape, not i) for i, f in enumerate(fields) if is_zarr_type(f.dtype)}
        for i, form in self._forms.items():
            mode = STEPS if not i else WHOLE if form.own.kind == "f" else BITS
            self._table[i] = _packer(form.wide.itemsize), 0, form.columns, mode, address_of(self._room), form.repeats

    def _packed(self, arrays: Sequence[Array]) -> tuple[memoryview, Array]:
        """Bit-pack the arrays that can be, and return the bytes and each chunk's start, size and checksum."""
        count, held, size = len(arrays[0]), [], 0
        blocks = -(-count // self._length)
        for i, form in self._forms.items():
            numbers = for_loop(arrays[i])
            if not form.is_direct:
                numbers = np.ascontiguousarray(numbers.view(form.own).reshape(-1, form.columns).T, form.wide)
            held.append(numbers)
            self._table[i, 1] = address_of(numbers)
            size += numbers.nbytes // 8 + 90 * form.columns * (count * form.repeats // FRAME + blocks)
        words, width = np.empty(size, np.uint64), len(arrays)
        if self._is_for_store:
            chunks, order = np.empty((width, blocks, 3), np.int64).swapaxes(0, 1), (1, _STORE_PENALTY)
        else:
            chunks, order = np.empty((blocks, width, 3), np.int64), (width, _SCRATCH_PENALTY)
        checksummer = _checksummer() if blocks * width > _FEW_CHUNKS else 0
        _packing.pack_blocks(self._table, width, count, self._length, *order, words, chunks, checksummer)
        data = words.data.cast("B")
        if chunks.item(0, 0, 2) < 0:
            rows = chunks.tolist()
            chunks[:, :, 2] = [[checksum(bytes(data[at : at + size])) for at, size, _ in row] for row in rows]
        return data, chunks

    def _with_blosc(self, arrays: Sequence[Array], chunks: Array) -> Iterator[tuple[int, int, bytes]]:
        """Yield the block, the array and the bytes of each chunk that is to be compressed with blosc instead."""
        for i, array in enumerate(arrays):
            if i not in self._forms:
                for block, low in enumerate(range(0, len(array), self._length)):
                    yield block, i, compressed(array[low : low + self._length], not i)
            elif self._is_for_store:
                for block, chunk in self._trials[i].run(array, not i, self._length, chunks[:, i, 1]):
                    yield block, i, chunk

    def __call__(self, arrays: Sequence[Array]) -> Encoded:
        """Compress the next entries. Their number must be a multiple of the block length, except in the last call."""
        data, chunks = self._packed(arrays)
        edges = [chunks.item(0, i, 0) for i in range(len(arrays) if self._is_for_store else 1)]
        stops = [*edges[1:], chunks.item(-1, -1, 0) + chunks.item(-1, -1, 1)]
        files: list[list[Any]] = [[] for _ in edges]
        for block, i, chunk in sorted(self._with_blosc(arrays, chunks)):
            file, (start, size, _) = i * self._is_for_store, chunks[block, i].tolist()
            files[file] += data[edges[file] : start], chunk
            edges[file], chunks[block, i, 1:] = start + size, (len(chunk), checksum(chunk))
        for buffers, start, stop in zip(files, edges, stops, strict=True):
            buffers.append(data[start:stop])
        return Encoded(files, chunks)
