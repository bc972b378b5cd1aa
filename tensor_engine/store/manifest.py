"""The JSON documents of a store."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import numpy as np

from tensor_engine.errors import CorruptionError, FormatError
from tensor_engine.model import KeySpace
from tensor_engine.storage import Storage, checksum

FORMAT = 4
PART_FORMAT = 2  # Formats 3 and 4 changed the manifest, and left the parts as they were.
_ENVELOPE = re.compile(rb'\{"crc32c":"([0-9a-f]{8})","content":(.*)\}\n', re.DOTALL)


def damage(storage: Storage, name: str, state: str) -> CorruptionError:
    return CorruptionError(f"{storage.describe(name)} is {state}. Restore it from a backup.")


def check_format(number: Any, label: str) -> None:
    if isinstance(number, int) and number > FORMAT:
        raise FormatError(
            f"{label} is in format {number}, and this release reads formats up to {FORMAT}. Upgrade tensor_engine."
        )


def _text(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def dump(content: Any) -> bytes:
    """Encode `content` as a JSON document with its own checksum. An iterator becomes an array, an item at a time."""
    text = b"[%s]" % b",".join(map(_text, content)) if isinstance(content, Iterator) else _text(content)
    return b'{"crc32c":"%08x","content":%s}\n' % (checksum(text), text)


def load(storage: Storage, name: str, expected: int | None = None, convert: Callable[[Any], Any] | None = None) -> Any:
    """Read a document, check its checksum, and return its content.

    `expected` is the checksum of the whole file, if another document records it. Each JSON object goes through
    `convert` as it is parsed.
    """
    try:
        data = storage.read(name)
    except FileNotFoundError:
        raise damage(storage, name, "missing") from None
    return _parsed(data, storage, name, expected, convert)


def _parsed(
    data: bytes, storage: Storage, name: str, expected: int | None = None, convert: Callable[[Any], Any] | None = None
) -> Any:
    match = _ENVELOPE.fullmatch(data)
    if not match or int(match[1], 16) != checksum(match[2]) or expected not in (None, checksum(data)):
        raise damage(storage, name, "damaged: its checksum does not match")
    return json.loads(match[2], object_hook=convert)


def known(kind: Any, members: dict[str, Any]) -> Any:
    """Make the dataclass `kind` from a JSON object, ignoring any members that a later release has added."""
    return kind(*(members[each.name] for each in fields(kind)))


@dataclass(frozen=True)
class Layer:
    """Describes one sorted list of entries in a store. A version is a stack of such layers, with the oldest lowest.

    `existing` names the rule, such as "sum", that combines a value in this layer with the same cell's value in older
    ones.
    """

    name: str
    checksum: int  # This is the checksum of the document that lists its parts.
    entries: int
    block_length: int  # This is the greatest block length among its parts.
    shape: list[int]  # Its keys were made for this shape.
    existing: str
    first: list[int]  # Its parts may hold earlier entries, which were dropped.
    last: list[int]
    format: int = PART_FORMAT  # Its parts are in this format.
    parts: str = "parts.json"  # This document in its folder lists its parts.

    @property
    def file(self) -> str:
        return f"layers/{self.name}/{self.parts}"

    @property
    def identity(self) -> str:
        """Return a string that identifies the layer's entries, made of its file name and its first coordinates.

        The file name is not enough, as a later version may use the same files without their leading entries.
        """
        return f"{self.file} from {self.first}"


def _layers(described: list[dict[str, Any]]) -> list[Layer]:
    return [known(Layer, {"format": 1, "parts": "parts.json", **layer}) for layer in described]


@dataclass(frozen=True)
class Order:
    """A further copy of a version's entries, which is sorted with other axes first."""

    axes: list[int]  # These come first, and the others follow in their own order.
    layers: list[Layer]  # These are copies of the version's layers, with their axes in that order.


def parts_file(layer: str) -> str:
    return f"layers/{layer}/parts.json"


@dataclass(frozen=True)
class Manifest:
    """The document that describes one version of a stored tensor."""

    version: int
    token: str  # The token tells this commit from any other with the same number.
    parent: str | None  # This is the token of the previous version.
    time: float
    shape: list[int]
    dtype: str
    fill_value: str  # The value's little-endian bytes are written in hexadecimal.
    entries: int | None  # The number is unknown while layers overlap.
    bounds: list[int] | None  # No integer value lies outside these bounds.
    layers: list[Layer]
    commit_ids: list[Any]  # `store.commits` reads and writes these records.
    older_commit_ids: dict[str, Any] | None  # This has the name and checksum of a document that lists them.
    # Each axis has its name, its labels, its annotations and how its labels were made.
    axes: list[dict[str, Any]] | None
    store_id: str  # The id is the same in all versions of one store.
    duplicates: str | None  # This rule combined the values of one cell. It is None if they were read or computed.
    appends: dict[str, Any] | None = None  # `store.commits` notes here the plain appends that led to this version.
    orders: list[Order] = field(default_factory=list)
    same_as: int | None = None  # If this is set, only the orders have changed since that version.

    @property
    def all_layers(self) -> list[Layer]:
        """Return the version's sorted lists of entries (*layers*), followed by their copies in other axis orders."""
        return [*self.layers, *(layer for order in self.orders for layer in order.layers)]

    @property
    def space(self) -> KeySpace:
        return KeySpace(self.shape)

    @property
    def fill(self) -> np.generic:
        return np.frombuffer(bytes.fromhex(self.fill_value), self.dtype)[0]

    def dump(self) -> bytes:
        return dump({"format": FORMAT, **asdict(self)})

    @classmethod
    def load(cls, storage: Storage, version: int, data: bytes | None = None) -> Self:
        """Read and parse the manifest of a version, or parse `data` if the bytes of its file are given.

        Raise CorruptionError if it is missing or damaged, and FormatError if it is in a newer format.
        """
        name = manifest_file(version)
        content = load(storage, name) if data is None else _parsed(data, storage, name)
        if isinstance(content, dict):
            check_format(content.pop("format", None), storage.describe(name))
            if content.get("version") == version and "layers" in content:
                layers = _layers(content["layers"])
                orders = [Order(order["axes"], _layers(order["layers"])) for order in content.get("orders", ())]
                earlier_formats = {"axes": None, "store_id": content["token"], "duplicates": "sum", "appends": None}
                return known(cls, {**earlier_formats, "same_as": None, **content, "layers": layers, "orders": orders})
        raise damage(storage, name, f"not the manifest of version {version}")


def manifest_file(version: int) -> str:
    return f"versions/{version}.json"


def seal_file(version: int) -> str:
    return f"versions/{version}.seal"
