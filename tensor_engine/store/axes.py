"""The labels and annotations of a stored version. Each is a document that lists Arrow files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from tensor_engine import labels
from tensor_engine.errors import CorruptionError
from tensor_engine.labels import Arrays, Axis, AxisList, Chained, Column, LabelTable, Piece
from tensor_engine.model import Array
from tensor_engine.store import manifest as documents
from tensor_engine.store.manifest import Manifest
from tensor_engine.store.versions import Store

#: Writes a file of a new version, given its suffix and its bytes. Returns its name and checksum.
WriteFile = Callable[[str, bytes], dict[str, Any]]


@contextmanager
def _reading(store: Store, version: int) -> Iterator[None]:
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
    """Nothing is read until its rows or its types are needed. `entry` is what the manifest says of it."""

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
    def _pieces(self) -> Chained:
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


def stored_axes(store: Store, manifest: Manifest) -> AxisList:
    def table(entry: dict[str, Any] | None, size: int) -> StoredTable | None:
        return StoredTable(store, manifest.version, entry, size) if entry else None

    if manifest.axes is None:
        return labels.unnamed(len(manifest.shape))
    return tuple(
        Axis(axis["name"], table(axis["labels"], size), table(axis["annotations"], size))
        for axis, size in zip(manifest.axes, manifest.shape, strict=True)
    )


def stored_tables(axes: Sequence[Axis]) -> Iterator[StoredTable]:
    return (table for axis in axes for table in (axis.labels, axis.annotations) if isinstance(table, StoredTable))


def _kept_pieces(table: LabelTable, own: set[str]) -> list[dict[str, Any]]:
    """The files that stay if `table` continues one of the store's `own`.

    Short files at the end are written again with the new rows, as layers are merged, so that they stay few.
    """
    if not (isinstance(table, Chained) and table.parts):
        return []
    if not (isinstance(old := table.parts[0], StoredTable) and old.token in own):
        return []
    if list(table.places[0][: len(old.columns)]) != list(range(len(old.columns))):
        return []
    if not all(map(labels.keeps_values, old.columns, table.columns)):
        return []
    pieces, count = list(old.document["pieces"]), table.length - old.length
    while pieces and pieces[-1]["rows"] <= count and pieces[-1]["bytes"] < labels.PIECE_BYTES // 4:
        count += pieces.pop()["rows"]
    return pieces


def _write_table(table: LabelTable | None, own: set[str], write: WriteFile, memory: int) -> dict[str, Any] | None:
    if table is None:
        return None
    if isinstance(table, StoredTable) and table.token in own:
        return table.entry
    pieces = _kept_pieces(table, own)
    rest = labels.subset(table, range(sum(piece["rows"] for piece in pieces), table.length))
    for arrays in labels.cut_rows((arrays for _, arrays in rest.stretches(memory, 16)), memory):
        sizes = {"rows": len(arrays[0]), "bytes": sum(array.nbytes for array in arrays)}
        pieces.append(write(".arrow", labels.dump_rows(arrays)) | sizes)
    document = {"columns": write(".arrow", labels.dump_columns(table.columns)), "pieces": pieces}
    return write(".json", documents.dump(document)) | {"columns": table.summary}


def write_axes(
    axes: Sequence[Axis], base: Sequence[Axis], write: WriteFile, memory: int
) -> list[dict[str, Any]] | None:
    """What a manifest is to say of them. Files of `base`, the axes of the version before, are not written again."""
    if not labels.has_names(axes):
        return None
    table = partial(_write_table, own={table.token for table in stored_tables(base)}, write=write, memory=memory)
    return [{"name": axis.name, "labels": table(axis.labels), "annotations": table(axis.annotations)} for axis in axes]
