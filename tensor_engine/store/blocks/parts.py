"""Parts, which hold consecutive entries of a block list in memory or in a few files."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.errors import CorruptionError
from tensor_engine.model import Array, Block, first_at_least, key_at, locate
from tensor_engine.runtime import Reservation
from tensor_engine.storage import Storage, checksum
from tensor_engine.store.blocks import codec, layout
from tensor_engine.store.blocks.codec import Chunks, DamagedChunk
from tensor_engine.store.blocks.layout import PartLayout
from tensor_engine.store.blocks.packed import Packed, PackedChunks, PackedFiles, can_stay_packed

# This much is decoded at once. Less would spend its time in Python, and more would not fit in the cache.
_DECODED_BYTES = 2**21
_COMPILED_ROOM = 2**20  # With this much memory, a reader has room for the buffers of compiled code.
_LONG_PART = 2**20  # A part with this many entries takes far longer to read than to announce to the disk.
# `first_keys` makes stretches of several blocks this many times shorter than asked, so that tasks come out even.
_FINER = 4


class Part(ABC):
    """A piece of a list of tensor entries, which holds one or more consecutive entries in memory or in files.

    `first` and `last` are the keys of its end entries. They, and reading by key, mean something only if the list is
    sorted.
    """

    __slots__ = ()
    count: int
    first: int
    last: int

    @abstractmethod
    def read(self, low: int = 0, high: int | None = None, room: int = 0, ahead: int = 0) -> Iterator[Block]:
        """Yield the entries with ``low <= key < high``, in blocks that may be empty.

        Reading may use `room` bytes, and `ahead` more bytes for one request at a time.
        """

    def read_packed(self, low: int, high: int | None, room: int, ahead: int, buffer: Array) -> Iterator[Block | Packed]:
        """Yield the entries with ``low <= key < high`` in blocks, which come undecoded, as `Packed`, where possible.

        Reading may use `room` bytes of memory, and `ahead` more for one read from storage at a time. Stored bytes may
        be read into `buffer`. The entries must be of a kind that `can_stay_packed`.

        The caller may pass over a `PackedFiles` without loading it. Its entries then follow in the other forms.
        """
        return self.read(low, high, room, ahead)

    @abstractmethod
    def first_keys(self, grain: int, low: int, high: int | None) -> Iterator[tuple[int, int]]:
        """Split the entries with ``low <= key < high`` into groups, and yield each group's first key and size.

        A group has at most `grain` entries. The first and the last may also include entries outside that range.
        """

    @abstractmethod
    def find(self, keys: Array) -> Iterator[Block]:
        """Yield the entries whose keys are among the sorted `keys`. Only the blocks that can hold them are read."""

    def expect_read(self) -> None:  # noqa: B027
        """Hint that the part will soon be read from its start."""

    def delete(self) -> None:  # noqa: B027
        """Remove the part's files."""


def _stretch_starts(keys: Array, grain: int) -> list[tuple[int, int]]:
    """Split `keys` into consecutive groups of `grain`, and return the first key and the size of each group."""
    return [(key_at(keys, start), min(grain, len(keys) - start)) for start in range(0, len(keys), grain)]


def _blocks_between(firsts: Array, lasts: Array, low: int, high: int | None) -> range:
    """Return the numbers of the blocks that can hold keys in a range, given each block's first and last key."""
    return range(first_at_least(lasts, low), len(firsts) if high is None else first_at_least(firsts, high))


class MemoryPart(Part):
    __slots__ = ("block", "count", "first", "last", "reservation")

    def __init__(self, block: Block, reservation: Reservation | None) -> None:
        self.block, self.reservation = block, reservation
        self.count, self.first, self.last = len(block), block.first, block.last

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPart, (self.block, None)

    def read(self, low: int = 0, high: int | None = None, room: int = 0, ahead: int = 0) -> Iterator[Block]:
        yield self.block.between(low, high) if low or high is not None else self.block

    def first_keys(self, grain: int, low: int, high: int | None) -> Iterator[tuple[int, int]]:
        return iter(_stretch_starts(self.block.between(low, high).keys, grain))

    def find(self, keys: Array) -> Iterator[Block]:
        yield self.block.among(keys)


class _Request(NamedTuple):
    """Reads from storage that have been started for the blocks of entries from number `first` up to `stop`."""

    first: int
    stop: int
    #: For each file, this holds the offset of the requested bytes and a function that waits for them.
    reads: dict[str, tuple[int, Callable[[], bytes]]]


@dataclass(frozen=True, slots=True)
class StoredPart(Part):
    """A handle to consecutive entries that are stored in files, as compressed blocks and an index of those blocks.

    The handle has the checksum of the index, and the index has the checksums of the blocks.
    """

    storage: Storage
    name: str
    layout: PartLayout
    count: int
    first: int
    last: int
    block_length: int
    checksum: int
    index_start: int = 0

    @property
    def files(self) -> list[str]:
        return [self.name + file for file in self.layout.files]

    def _damage(self, file: str, state: str) -> OSError:
        return CorruptionError(
            f"{self.storage.describe(self.name + file)} is {state}. Restore it from a backup, or make the data again."
        )

    def _load(self, file: str, start: int = 0, length: int | None = None) -> bytes:
        try:
            return self.storage.read(self.name + file, start, length)
        except FileNotFoundError:
            raise self._damage(file, "missing") from None

    @property
    def _index_bytes(self) -> int:
        return 8 * self.layout.index_width * -(-self.count // self.block_length)

    def _index_rows(self) -> Array:
        data = self._load(self.layout.index_file, self.index_start, (size := self._index_bytes) + 1)
        if len(data) != size or checksum(data) != self.checksum:
            raise self._damage(self.layout.index_file, "damaged: the checksum of the index does not match")
        return np.frombuffer(data, "<u8").reshape(-1, self.layout.index_width)

    def _ends(self, index: Array) -> tuple[Array, Array]:
        """Return the first and the last key of each block."""
        words = self.layout.schema.words
        return (index[:, 0], index[:, 1]) if words == 1 else (index[:, :words], index[:, words : 2 * words])

    def _places(self, index: Array) -> Array:
        """Return where the part's blocks lie in its files, according to its `index`.

        The result has the shape (arrays, blocks, 3). It holds the offset, size and checksum of the compressed bytes of
        each array (the keys or a column) in each block.
        """
        facts = index.view(np.int64)[:, 2 * self.layout.schema.words :]
        places = np.empty((len(self.layout.chunk_files), len(index), 3), np.int64)
        places.T[0], places.T[1], places.T[2] = self.layout.starts(facts[:, ::2]), facts[:, ::2], facts[:, 1::2]
        return places

    def _index(self) -> tuple[Array, Array, Array]:
        index = self._index_rows()
        return *self._ends(index), self._places(index)

    def _length(self, number: int) -> int:
        return min(self.block_length, self.count - number * self.block_length)

    def _extents(self, places: Array, start: int, stop: int) -> dict[str, tuple[int, int]]:
        """Return the range of bytes that the blocks from number `start` up to `stop` take in each file."""
        extents = dict[str, tuple[int, int]]()
        for array, file in zip(range(len(places)), self.layout.chunk_files.values(), strict=False):
            low = extents[file][0] if file in extents else places.item(array, start, 0)
            extents[file] = low, places.item(array, stop - 1, 0) + places.item(array, stop - 1, 1)
        return extents

    def _request(self, places: Array, start: int, stop: int, buffer: Array | None = None) -> _Request:
        """Start reading the blocks from number `start` up to `stop`, and return the pending request.

        `places` has the offset, size and checksum of each chunk, by array and block. It may cover the keys alone. Each
        file gets one read, which goes into `buffer` if that has room.
        """
        reads: dict[str, tuple[int, Callable[[], Any]]] = {}
        used = 0
        for file, (low, high) in self._extents(places, start, stop).items():
            if buffer is None or used + high - low > len(buffer):
                reads[file] = low, self.storage.start_read(self.name + file, low, high - low)
            else:
                room, used = buffer.data[used : used + high - low], used + (high - low + 7) // 8 * 8
                reads[file] = low, self.storage.start_read_into(self.name + file, low, room)
        return _Request(start, stop, reads)

    def _wait_for_chunks(self, places: Array, request: _Request) -> tuple[list[Chunks], bool]:
        """Wait for the file reads of `request`, and check their checksums.

        Return each array's compressed chunks, and whether they are all bit-packed.
        """
        (start, stop, reads), files = request, dict[str, tuple[Array, int]]()
        while reads:
            file, (origin, wait) = reads.popitem()
            try:
                files[file] = np.frombuffer(wait(), np.uint8), origin
            except FileNotFoundError:
                raise self._damage(file, "missing") from None
        length = min(stop * self.block_length, self.count) - start * self.block_length
        arrays, are_frames = [], True
        for array, file in zip(range(len(places)), self.layout.chunk_files.values(), strict=False):
            arrays.append(Chunks(*files[file], places[array, start:stop], self.block_length, length))
            try:
                are_frames &= arrays[-1].check()
            except DamagedChunk as error:
                block = f"block {start + error.number}"
                if error.is_cut_short:
                    raise self._damage(file, f"cut short in {block}") from None
                raise self._damage(file, f"damaged: the checksum of {block} does not match") from None
        return arrays, are_frames

    def _undecodable(self, file: str, first: int) -> OSError:
        return self._damage(file, f"damaged: it cannot be decoded from block {first} on")

    def _block(self, first: int, fetched: list[Chunks]) -> Block:
        """Decode the `fetched` chunks of each array into one block. Errors cite the block number `first`."""
        fields = self.layout.schema.fields
        arrays = {i: field.empty(fetched[0].length) for i, field in enumerate(fields) if not field.nbytes}
        for (position, file), chunks in zip(self.layout.chunk_files.items(), fetched, strict=False):
            try:
                arrays[position] = codec.decode(chunks, fields[position], not position)
            except ValueError:
                raise self._undecodable(file, first) from None
        return Block(*(arrays[position] for position in sorted(arrays)))

    def _load_spans(
        self,
        spans: Iterable[tuple[int, int]],
        places: Array,
        step: int = 1,
        early: bool = True,
        buffer: Array | None = None,
    ) -> Iterator[Any]:
        """Read each (start, stop) range of block numbers in `spans`, and yield its entries, `step` blocks at a time.

        `places` has the file offset, size and checksum of each array of each block. If there is a `buffer` to read
        into, a range whose blocks are all bit-packed is yielded undecoded, as one `Packed`. With `early`, the read of
        the next range starts before the current one is decoded, and otherwise only after the current one's bytes are
        freed.
        """
        requests = (self._request(places, start, stop, buffer) for start, stop in spans)
        following = next(requests, None)
        while request := following:
            following = next(requests, None) if early else None
            (fetched, are_frames), count = self._wait_for_chunks(places, request), request.stop - request.first
            if buffer is not None and are_frames:
                yield PackedChunks(partial(self._undecodable, "", request.first), 0, None, fetched[0].length, fetched)
                fetched.clear()
                following = following or next(requests, None)
                continue
            for start in range(0, count, step):
                blocks = [
                    self._block(
                        request.first + start,
                        fetched if count <= step else [chunks.some(start, step) for chunks in fetched],
                    )
                ]
                if start + step >= count:
                    fetched.clear()
                    following = following or next(requests, None)
                yield blocks.pop()

    def find(self, keys: Array) -> Iterator[Block]:
        *ends, places = self._index()
        (starts, _), (stops, found) = (locate(keys, each.astype(keys.dtype)) for each in ends)
        spans = ((number, number + 1) for number in np.flatnonzero(starts < stops + found).tolist())
        return (block.among(keys) for block in self._load_spans(spans, places))

    def value_at(self, key: int, fill: np.generic) -> np.generic | None:
        """Return the value at `key`, or `fill` if the key is absent, without decoding a whole block.

        Return None if the block is compressed with blosc or is damaged, and so has to be read in the usual way. The
        part must be in a store and have real values and keys of one word, and `key` must not lie after its last key.
        """
        index = self._index_rows()
        number = int(index[:, 1].searchsorted(np.uint64(key)))
        first, _, *facts = index[number].tolist()
        wanted, value = key if first <= key else -1, fill
        for array, field in enumerate(self.layout.schema.fields):
            if wanted < 0:
                return fill
            start, size = int(np.add.reduce(index[:number, 2 + 2 * array])), facts[2 * array]
            chunk = self._load(self.layout.chunk_files[array], start, size)
            is_whole = len(chunk) == size and checksum(chunk) == facts[2 * array + 1]
            if not is_whole or not (
                found := codec.look_in(chunk, self._length(number), field.dtype, wanted, not array)
            ):
                return None
            wanted, value = found
        return value

    def _spans(self, numbers: range, places: Array, step: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """Cut a range of block numbers into (start, stop) ranges that take up to `nbytes` in the files.

        Each has a multiple of `step` blocks, and at least that many, except for the last.
        """

        def size(stop: int) -> int:
            return sum(high - low for low, high in self._extents(places, start, stop).values())

        start = numbers.start
        while numbers.stop - start > step and size(numbers.stop) > nbytes:
            stops = range(start + step, numbers.stop, step)
            yield start, (start := stops[max(0, bisect.bisect_right(stops, nbytes, key=size) - 1)])
        if start < numbers.stop:
            yield start, numbers.stop

    def _step(self, room: int) -> int:
        """Return how many blocks to decode at once. Half of `room` is for reading, and half for two decoded batches."""
        return max(1, min(_DECODED_BYTES, room // 4) // (self.block_length * self.layout.schema.entry_bytes))

    def _read_blocks(
        self, numbers: range, places: Array, room: int, ahead: int, buffer: Array | None = None
    ) -> Iterator[Any]:
        if not numbers:
            return iter(())
        step = self._step(room)
        nbytes = min(self.storage.long_read, ahead or room // 4) if buffer is None or ahead else len(buffer)
        return self._load_spans(self._spans(numbers, places, step, nbytes), places, step, not ahead, buffer)

    def expect_read(self) -> None:
        if self.count >= _LONG_PART:
            self.storage.expect_read(self.name + self.layout.index_file, self.index_start, self._index_bytes)
            for file in set(self.layout.chunk_files.values()):
                self.storage.expect_read(self.name + file, 0, _DECODED_BYTES)

    def _packed_files(self, low: int, high: int | None, buffer: Array) -> PackedFiles | None:
        """Return the part's files for compiled code to read into `buffer`, unless it cannot or would gain nothing."""
        path = self.storage.local_path(self.name)
        if not path or self.count <= self.block_length or self.layout.format == 1:
            return None
        files = self.layout.chunk_files
        paths = path + files[0], path + files[len(files) - 1], path + self.layout.index_file
        index = self.index_start, self._index_bytes, self.checksum
        damage = partial(self._damage, "", "damaged: it cannot be decoded")
        return PackedFiles(damage, low, high, self.count, paths, index, self.block_length, buffer)

    def _read_from(
        self, start: int | None, low: int, high: int | None, room: int, ahead: int, buffer: Array | None = None
    ) -> Iterator[Any]:
        """Read the entries with ``low <= key < high`` in Python, from the block `start` on, or none if that is None."""
        if start is None:
            return
        firsts, lasts, places = self._index()
        numbers = _blocks_between(firsts, lasts, low, high)
        for entries in self._read_blocks(numbers[max(0, start - numbers.start) :], places, room, ahead, buffer):
            if isinstance(entries, Packed):
                entries.low, entries.high = low, high
            elif (low and entries.first < low) or (high is not None and entries.last >= high):
                entries = entries.between(low, high)
            yield entries
            del entries  # Its memory is free for the next.

    def read(self, low: int = 0, high: int | None = None, room: int = 0, ahead: int = 0) -> Iterator[Block]:
        schema = self.layout.schema
        start: int | None = 0
        if room >= _COMPILED_ROOM and not ahead and can_stay_packed(schema):
            if files := self._packed_files(low, high, np.empty(min(_DECODED_BYTES, room // 4), np.uint8)):
                yield from files.decoded(schema, self._step(room) * self.block_length)
                start = files.resume_at
            del files
        yield from self._read_from(start, low, high, room, ahead)

    def read_packed(self, low: int, high: int | None, room: int, ahead: int, buffer: Array) -> Iterator[Block | Packed]:
        start: int | None = 0
        if not ahead and (files := self._packed_files(low, high, buffer)):
            yield files
            start = files.resume_at
        yield from self._read_from(start, low, high, room, ahead, buffer)

    def first_keys(self, grain: int, low: int, high: int | None) -> Iterator[tuple[int, int]]:
        if self.count <= grain:
            yield self.first, self.count
            return
        firsts, lasts = self._ends(index := self._index_rows())
        numbers, step = _blocks_between(firsts, lasts, low, high), max(1, grain // (_FINER * self.block_length))
        for number in numbers[::step]:
            if step > 1:
                stop = min(min(number + step, numbers.stop) * self.block_length, self.count)
                yield key_at(firsts, number), stop - number * self.block_length
            elif self._length(number) <= grain:
                yield key_at(firsts, number), self._length(number)
            else:  # An open stream waits here for each of its runs, so the keys are not kept.
                keys = next(self._load_spans([(number, number + 1)], self._places(index)[:1])).keys
                samples = _stretch_starts(Block(keys).between(low, high).keys, grain)
                del keys
                yield from samples

    def verify(self) -> None:
        """Check every byte of every file of a store's part, also those that only other readers use."""
        for _ in self.read():
            pass
        self._verify_metadata(self._index()[2][:, :, 1])

    def _verify_metadata(self, sizes: Array) -> None:
        """Check the bytes that belong to neither a block nor the index: the ends of the files and the zarr metadata."""
        for file, column in zip(self.layout.chunk_files.values(), sizes, strict=True):
            footer = layout.shard_footer(column) if self.layout.format == 1 else b""
            if self._load(file, int(column.sum()) - 1, len(footer) + 2)[1:] != footer:
                raise self._damage(file, "damaged: what follows its last block is wrong")
        for file, content in self.layout.metadata(self.count, self.block_length, sizes.sum(axis=1).tolist()).items():
            if self._load(file, 0, len(content) + 1) != content:
                raise self._damage(file, "damaged: it does not describe the data")

    def check_bytes(self) -> None:
        """Check the checksums and metadata of a part that this release wrote, in a store or in scratch space.

        Unlike `verify`, this decodes nothing.
        """
        places = self._index()[2]
        for file, chunks in zip(self.layout.chunk_files.values(), places.tolist(), strict=True):
            step = max(1, _DECODED_BYTES // max(1, *(size for _, size, _ in chunks)) // len(self.layout.chunk_files))
            for some in (chunks[first : first + step] for first in range(0, len(chunks), step)):
                data, origin = self._load(file, some[0][0], some[-1][0] + some[-1][1] - some[0][0]), some[0][0]
                if any(checksum(data[start - origin : start - origin + size]) != crc for start, size, crc in some):
                    raise self._damage(file, "damaged: the checksum of a block does not match")
        if self.layout.format != layout.SCRATCH:
            self._verify_metadata(places[:, :, 1])

    def identity(self) -> tuple[int, ...]:
        """Return the part's entry count, first and last key, block length and checksum, which identify its content."""
        return self.count, self.first, self.last, self.block_length, self.checksum

    def delete(self) -> None:
        """Remove the file of a part that is in scratch space."""
        self.storage.delete(self.name)
