"""The index file: sorted keys and their values, in LevelDB's layout.

Data blocks come first, then an empty metaindex block, a block that points to the data blocks, and a footer.
Keys share prefixes with their predecessors, except at a block's *restart points*.
"""

import struct
from collections.abc import Iterable, Iterator

from tensor_engine.formats.checkpoint.wire import Malformed, Mismatch, WireReader, masked_crc, varint

_MAGIC = bytes.fromhex("57fb808b247547db")
_HANDLES = 40  # The footer has this many bytes before the magic number.
_TRAILER = 5
_RAW, _SNAPPY = 0, 1
_SNAPPY_GROWTH = 22  # Three bytes of Snappy decompress to at most 64.
_RESTART_INTERVAL = 16
_BLOCK_BYTES = 2**18


def _shared(first: bytes, second: bytes) -> int:
    """Return the length of the common prefix of two keys."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class _BlockBuilder:
    def __init__(self, interval: int) -> None:
        self._interval, self._data, self._restarts = interval, bytearray(), [0]
        self.count, self.last = 0, b""

    @property
    def nbytes(self) -> int:
        return len(self._data) + 4 * len(self._restarts) + 4

    def add(self, key: bytes, value: bytes) -> None:
        shared = 0
        if self.count % self._interval:
            shared = _shared(self.last, key)
        elif self.count:
            self._restarts.append(len(self._data))
        self._data += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        self.count, self.last = self.count + 1, key

    def append_to(self, content: bytearray) -> bytes:
        """Append the block and its checksum to `content`, and return its handle, which encodes its offset and size."""
        block = bytes(self._data) + struct.pack(
            f"<{len(self._restarts) + 1}IB", *self._restarts, len(self._restarts), 0
        )
        handle = varint(len(content)) + varint(self.nbytes)
        content += block + struct.pack("<I", masked_crc([block]))
        return handle


def _separator(last: bytes, following: bytes | None) -> bytes:
    """Return a short key that is at least `last` and below `following`, to mark the end of a block in LevelDB's index.

    `last` is the block's last key. `following` is the next block's first key, or None if there is no next block.
    """
    if following is None:
        at = len(last) - len(last.lstrip(b"\xff"))
        can_shorten = at < len(last)
    else:
        at = _shared(last, following)
        can_shorten = at < min(len(last), len(following)) and last[at] + 1 < following[at]
    return last[:at] + bytes([last[at] + 1]) if can_shorten else last


def encode_index(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
    content, block, index = bytearray(), _BlockBuilder(_RESTART_INTERVAL), _BlockBuilder(1)
    for key, value in sorted(entries):
        if block.nbytes >= _BLOCK_BYTES:
            index.add(_separator(block.last, key), block.append_to(content))
            block = _BlockBuilder(_RESTART_INTERVAL)
        block.add(key, value)
    index.add(_separator(block.last, None), block.append_to(content))
    handles = _BlockBuilder(1).append_to(content) + index.append_to(content)
    return bytes(content) + handles.ljust(_HANDLES, b"\0") + _MAGIC


def _decompressed(data: bytes) -> bytes:
    import cramjam

    if (length := WireReader(data).varint()) > _SNAPPY_GROWTH * len(data):
        raise Malformed(f"a Snappy block of {len(data)} bytes claims to hold {length}")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise Malformed(f"a Snappy block cannot be decompressed: {error}") from None


def _block(content: bytes, handle: WireReader) -> bytes:
    offset, size = handle.varint(), handle.varint()
    if offset + size + _TRAILER > len(content) - _HANDLES - len(_MAGIC):
        raise Malformed(f"a block of {size} bytes at byte {offset} lies outside the file")
    data = content[offset : offset + size]
    kind, expected = struct.unpack_from("<BI", content, offset + size)
    if masked_crc([data, bytes([kind])]) != expected:
        raise Mismatch(f"the checksum of the block at byte {offset} does not match")
    if kind not in (_RAW, _SNAPPY):
        raise Malformed(f"the block at byte {offset} has the unknown compression {kind}")
    return _decompressed(data) if kind == _SNAPPY else data


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise Malformed("a block has more restart points than room for them")
    reader, key = WireReader(block[:end]), b""
    while reader.left:
        shared, fresh, length = reader.varint(), reader.varint(), reader.varint()
        if shared > len(key):
            raise Malformed("a key shares more bytes than the key before it has")
        key = key[:shared] + reader.take(fresh)
        yield key, reader.take(length)


def check_footer(ending: bytes) -> None:
    if len(ending) < _HANDLES + len(_MAGIC) or not ending.endswith(_MAGIC):
        raise Malformed("it does not end as an index does, so it is cut short or of another kind")


def decode_index(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of an index file in order, after verifying each block's checksum."""
    check_footer(content)
    footer = WireReader(content[-_HANDLES - len(_MAGIC) : -len(_MAGIC)])
    _block(content, footer)
    index = _block(content, footer)
    if any(footer.take(footer.left)):
        raise Malformed("the footer's padding is not zero")
    previous = None
    for _, handle in _entries(index):
        for key, value in _entries(_block(content, WireReader(handle))):
            if previous is not None and key <= previous:
                raise Malformed(f"the key {key[:100]!r} is out of order")
            previous = key
            yield key, value
