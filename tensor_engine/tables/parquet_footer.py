"""Building the footer of a Parquet file whose row groups were encoded separately.

A footer gives the position of each column's pages, counted from the start of the file. Arrow cannot change those
positions, so this module does. The footer is a struct in Thrift's compact protocol, and the numbers of its fields are
those of parquet.thrift in the Parquet specification. Only footers that Arrow has just written are read here.
"""

import io
from collections.abc import Sequence
from typing import Any, TypeAlias

MAGIC = b"PAR1"

#: A struct maps each field's number to its type and value. The value of a list is its items' type and its items.
_Struct: TypeAlias = dict[int, tuple[int, Any]]

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_FIXED_BYTES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}
_NUM_ROWS, _ROW_GROUPS = 3, 4  # These are fields of FileMetaData.
_COLUMNS, _GROUP_OFFSET, _ORDINAL = 1, 5, 7  # These are fields of RowGroup.
_CHUNK_OFFSET, _META_DATA = 2, 3  # These are fields of ColumnChunk.
_PAGE_OFFSETS = 9, 10, 11  # These are fields of ColumnMetaData.


def _read_varint(stream: io.BytesIO) -> int:
    number = shift = 0
    while (byte := stream.read(1)[0]) >= 128:
        number, shift = number | (byte - 128) << shift, shift + 7
    return number | byte << shift


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read(stream: io.BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        number = _read_varint(stream)
        return number >> 1 ^ -(number & 1)
    if kind == _LIST:
        count, kind = divmod(stream.read(1)[0], 16)
        return kind, [_read(stream, kind) for _ in range(count if count < 15 else _read_varint(stream))]
    if kind == _STRUCT:
        fields, number = {}, 0
        while header := stream.read(1)[0]:
            step, kind = divmod(header, 16)
            number = number + step if step else _read(stream, _I16)
            fields[number] = kind, None if kind in (_TRUE, _FALSE) else _read(stream, kind)
        return fields
    return stream.read(_read_varint(stream) if kind == _BINARY else _FIXED_BYTES[kind])


def _encode(kind: int, value: Any) -> bytes:
    """Encode a value of the type code `kind` in Thrift's compact protocol, which Parquet's footers use.

    A struct may be given as the bytes that it was encoded to before.
    """
    if kind in (_I16, _I32, _I64):
        return _varint(value << 1 ^ value >> 63)
    if kind == _LIST:
        kind, items = value
        header = bytes([min(len(items), 15) << 4 | kind]) + (_varint(len(items)) if len(items) >= 15 else b"")
        return header + b"".join(_encode(kind, item) for item in items)
    if isinstance(value, dict):
        encoded, last = bytearray(), 0
        for number, (kind, item) in value.items():
            is_near = 0 < number - last < 16
            encoded += bytes([number - last << 4 | kind]) if is_near else bytes([kind]) + _encode(_I16, number)
            encoded += b"" if item is None else _encode(kind, item)
            last = number
        return bytes(encoded) + b"\0"
    return _varint(len(value)) + value if kind == _BINARY else value


def _split(file: Any) -> tuple[memoryview, _Struct]:
    """Return the pages and the footer of a whole Parquet file."""
    content = memoryview(file)[len(MAGIC) : -len(MAGIC)]
    end = len(content) - 4 - int.from_bytes(content[-4:], "little")
    return content[:end], _read(io.BytesIO(content[end:]), _STRUCT)


def _shift(struct: _Struct, numbers: Sequence[int], distance: int) -> None:
    for number in numbers:
        if number in struct and struct[number][1]:  # A position of zero means that there is none.
            struct[number] = _I64, struct[number][1] + distance


class GrowingFooter:
    """This builds the footer of a Parquet file as row groups are added.

    `empty` is a Parquet file with the same columns and no rows.
    """

    def __init__(self, empty: Any) -> None:
        self._fields, self._rows = _split(empty)[1], 0
        self._groups: list[bytes] = []

    def add(self, file: Any, position: int) -> memoryview:
        """Add the row groups of a whole Parquet file. Return their pages, which must be written at `position`."""
        (pages, fields), distance = _split(file), position - len(MAGIC)
        self._rows += fields[_NUM_ROWS][1]
        for group in fields[_ROW_GROUPS][1][1]:
            group.pop(_ORDINAL, None)  # Only encrypted files need it.
            _shift(group, [_GROUP_OFFSET], distance)
            for column in group[_COLUMNS][1][1]:
                _shift(column, [_CHUNK_OFFSET], distance)
                _shift(column[_META_DATA][1], _PAGE_OFFSETS, distance)
            self._groups.append(_encode(_STRUCT, group))
        return pages

    def to_bytes(self) -> bytes:
        """Return the bytes that end the file: the footer, its length and the magic number."""
        own = {_NUM_ROWS: (_I64, self._rows), _ROW_GROUPS: (_LIST, (_STRUCT, self._groups))}
        encoded = _encode(_STRUCT, self._fields | own)
        return encoded + len(encoded).to_bytes(4, "little") + MAGIC
