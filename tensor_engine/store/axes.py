"""Reads and writes the labels and annotations of a stored version. Each table is a document that lists Arrow files."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

from tensor_engine import labels
from tensor_engine.errors import CorruptionError
from tensor_engine.labels import Arrays, Axis, AxisList, Bins, ChainedTable, Column, Edges, Frequency, LabelTable, Piece
from tensor_engine.model import Array
from tensor_engine.runtime import DriverShare
from tensor_engine.store import manifest as documents
from tensor_engine.store.manifest import Manifest
from tensor_engine.store.versions import Store

#: A function that writes a file of a new version, given its suffix and its bytes, and returns its name and checksum.
WriteFile = Callable[[str, bytes], dict[str, Any]]


@contextmanager
def _reading(store: Store, version: int) -> Iterator[None]:
    """Turn a CorruptionError in the block into an error saying that vacuum has deleted `version`, if it has."""
    try:
        yield
    except CorruptionError:
        if store.was_vacuumed(version):
            raise store.vacuumed(version) from None
        raise


def _fetch(store: Store, version: int, file: dict[str, Any]) -> bytes:
    with _reading(store, version):
        return labels.read_checked(store.storage, file["name"], file["checksum"])


class StoredTable(LabelTable):
    """The labels or annotations of one axis in a store. Nothing is read until its rows or types are needed.

    `entry` is the table's description in the manifest.
    """

    def __init__(self, store: Store, version: int, entry: dict[str, Any], length: int) -> None:
        self._store, self._version, self.entry, self.length, self.token = store, version, entry, length, entry["name"]
        self.fetch = partial(_fetch, store, version)

    def identity(self) -> Any:
        return self.entry, self.length

    @cached_property
    def document(self) -> dict[str, Any]:
        with _reading(self._store, self._version):
            return documents.load(self._store.storage, self.entry["name"], self.entry["checksum"])

    @property
    def files(self) -> list[dict[str, Any]]:
        return [self.document["columns"], *self.document["pieces"]]

    @cached_property
    def _pieces(self) -> ChainedTable:
        columns = labels.load_columns(self.fetch(self.document["columns"]))
        pieces = [
            Piece(columns, file["rows"], file["bytes"], file["name"], partial(self.fetch, file))
            for file in self.document["pieces"]
        ]
        return labels.of_pieces(columns, pieces)

    @property
    def columns(self) -> Sequence[Column]:
        return self._pieces.columns

    @property
    def summary(self) -> list[tuple[str | None, str]]:
        return [(name, kind) for name, kind in self.entry["columns"]]

    @property
    def row_bytes(self) -> int:
        return self._pieces.row_bytes

    def read(self, start: int, stop: int) -> Arrays:
        return self._pieces.read(start, stop)

    def take(self, positions: Array) -> Arrays:
        return self._pieces.take(positions)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTable, (self._store, self._version, self.entry, self.length)


def _bins(described: dict[str, Any] | None) -> Bins | None:
    if described is None:
        return None
    return documents.known(Edges if "checksum" in described else Frequency, described)


def stored_axes(store: Store, manifest: Manifest) -> AxisList:
    def axis(described: dict[str, Any], size: int) -> Axis:
        entries = described["labels"], described["annotations"]
        own, annotations = (StoredTable(store, manifest.version, entry, size) if entry else None for entry in entries)
        is_found = described.get("found", own is not None)  # Format 2 has no member "found".
        return Axis(
            described["name"], own, annotations, is_found, _bins(described.get("bins")), described.get("shared")
        )

    if manifest.axes is None:
        return labels.unnamed(len(manifest.shape))
    return tuple(map(axis, manifest.axes, manifest.shape))


def stored_tables(axes: Sequence[Axis]) -> Iterator[StoredTable]:
    return (table for axis in axes for table in (axis.labels, axis.annotations) if isinstance(table, StoredTable))


def _kept_pieces(table: LabelTable, own: set[str]) -> list[dict[str, Any]]:
    """Return the descriptions of the stored files that already hold the first rows of `table`, and can be reused.

    There are some only if `table` begins with the rows of a stored table of labels or annotations whose `token` is in
    `own`, and keeps that table's columns. Short files at the end are left out, so that they are merged with the new
    rows and the files stay few.
    """
    if not (isinstance(table, ChainedTable) and table.members):
        return []
    old, length = labels.prefix(table.members[0])
    if not (isinstance(old, StoredTable) and old.token in own):
        return []
    if list(table.places[0][: len(old.columns)]) != list(range(len(old.columns))):
        return []
    if not all(map(labels.keeps_values, old.columns, table.columns)):
        return []
    ends = itertools.accumulate(piece["rows"] for piece in old.document["pieces"])
    pieces = [piece for piece, end in zip(old.document["pieces"], ends, strict=True) if end <= length]
    count = table.length - sum(piece["rows"] for piece in pieces)
    while pieces and pieces[-1]["rows"] <= count and pieces[-1]["bytes"] < labels.PIECE_BYTES // 4:
        count += pieces.pop()["rows"]
    return pieces


def _write_table(table: LabelTable | None, own: set[str], write: WriteFile, memory: int) -> dict[str, Any] | None:
    """Store a table of labels or annotations through `write`, and return its entry for the store's manifest.

    `own` has the `token`, or unique name, of each table that is already in the store. The files of such a table are
    reused if `table` is that table or extends it. A `table` of None gives None.
    """
    if table is None:
        return None
    if isinstance(table, StoredTable) and table.token in own:
        return table.entry
    pieces = _kept_pieces(table, own)
    rest = labels.subset(table, range(sum(piece["rows"] for piece in pieces), table.length))
    for arrays in labels.cut_rows((arrays for _, arrays in rest.stretches(memory, 16)), DriverShare.BLOCK.of(memory)):
        sizes = {"rows": len(arrays[0]), "bytes": sum(array.nbytes for array in arrays)}
        pieces.append(write(".arrow", labels.dump_rows(arrays)) | sizes)
    document = {"columns": write(".arrow", labels.dump_columns(table.columns)), "pieces": pieces}
    return write(".json", documents.dump(document)) | {"columns": table.summary}


def write_axes(
    axes: Sequence[Axis], base: Sequence[Axis], write: WriteFile, memory: int
) -> list[dict[str, Any]] | None:
    """Write the labels and annotations of `axes` through `write`, and return each axis's entry for the manifest.

    `base` holds the axes of the store's previous version, whose files are reused where possible. If no axis has a name,
    nothing is written and None is returned.
    """
    if not labels.has_names(axes):
        return None
    table = partial(_write_table, own={table.token for table in stored_tables(base)}, write=write, memory=memory)
    firsts, described = labels.sharing(axes, memory), list[dict[str, Any]]()
    for place, (axis, first) in enumerate(zip(axes, firsts, strict=True)):
        described.append(
            {
                "name": axis.name,
                "labels": table(axis.labels) if first == place else described[first]["labels"],
                "annotations": table(axis.annotations),
                "found": axis.is_found,
                "bins": axis.bins and asdict(axis.bins),
                "shared": axes[first].name if firsts.count(first) > 1 else None,
            }
        )
    return described
