"""Refusing to replace a file that holds more than is written in its place."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tensor_engine.errors import ExistsError, FormatError
from tensor_engine.formats import anndata, groups, hdf5, registry
from tensor_engine.formats.entries import Request
from tensor_engine.formats.format import Container
from tensor_engine.storage import File, Location, StorageOptions, zarr_store
from tensor_engine.storage.damage import UnsupportedError, decoding

_LISTED = 20
_OWN_COLUMN = re.compile(r"dim_\d+|value(_real|_imag)?(_\d+)*")


def _advice(lost: Sequence[str]) -> str:
    folders = {re.split("[/_]", name)[0] for name in lost}
    if folders & {"layers", "obsm", "varm", "obsp", "varp", "uns", "raw"}:
        return (
            "To keep layers, obsm, varm, obsp, varp, uns and raw, read with labels=True and give the file as carry=. "
        )
    return "To keep names and annotations, read with labels=True. " if folders & {"obs", "var"} else ""


def _check(label: object, find: Callable[[], Iterable[str]], kept: Collection[str] = ()) -> None:
    """Raise if `find` names anything but what is `kept`, which is written again. A damaged file can be replaced."""
    lost: list[str] = []
    with suppress(FormatError):
        try:
            with decoding(label):
                lost.extend(itertools.islice((name for name in find() if name not in kept), _LISTED + 1))
        except UnsupportedError:
            lost.append("parts that cannot be read here")
    if lost:
        listing = ", ".join(lost[:_LISTED]) + ", and more" * (len(lost) > _LISTED)
        raise ExistsError(
            f"Replacing {label} would lose what else it holds: {listing}. {_advice(lost)}To keep the whole file, write "
            "to another name. If you mean to lose these parts, remove the file first, or move the new file over it."
        )


def _losses(container: Container, opened: Any, are_lost: Callable[[list[str]], list[str]] = list) -> Iterator[str]:
    """Name what an opened container holds besides a tensor. `are_lost` picks from the columns of a table.

    Only the formats that can tell are considered, so any other file is looked at as its container's default format.
    """
    can_tell = [each for each in registry.held_by(container) if each.extras or each.columns or each.magic]
    format = registry.identify(container, opened, Request(), can_tell)
    if format.extras:
        yield from format.extras(opened)
    if format.columns:
        yield from are_lost(format.columns(opened))


def _of_file(file: File, are_lost: Callable[[list[str]], list[str]]) -> Iterator[str]:
    from tensor_engine.tables.text.lines import Text

    container = registry.container_of(file)
    openers: dict[Container, Callable[[File], Any]] = {"hdf5": hdf5.Hdf5Tree, "zip": groups.Archive, "text": Text.of}
    return _losses(container, openers[container](file) if container in openers else file, are_lost)


def check_contents(file: File, width: int, kept: Collection[str] = ()) -> None:
    """For a file that a tensor replaces. As a table, that tensor has `width` columns."""

    def are_lost(columns: list[str]) -> list[str]:
        others = [name for name in columns if not _OWN_COLUMN.fullmatch(name)]
        if "dim_0" in columns:
            return [f"the column {name}" for name in others]
        # Which of another writer's columns were read is not known.
        return [_beyond(columns, width)] if len(columns) > width else []

    if file.is_file():
        _check(file, lambda: _of_file(file, are_lost), kept)


def _beyond(columns: Sequence[str], width: int) -> str:
    listing = ", ".join(columns[:_LISTED]) + ", ..." * (len(columns) > _LISTED)
    return f"{len(columns) - width} of its {len(columns)} columns ({listing})"


def check_columns(file: File, written: Sequence[str]) -> None:
    """For a file that a table with these columns replaces."""

    def are_lost(columns: list[str]) -> list[str]:
        return [f"the column {name}" for name in columns if name not in written and not _OWN_COLUMN.fullmatch(name)]

    if file.is_file():
        _check(file, lambda: _of_file(file, are_lost))


def _written_group(location: Location, options: StorageOptions, label: str) -> groups.Tree | None:
    """Open the zarr group at a place if it is in a format that is written here."""
    formats = [each for each in registry.held_by("zarr") if each.write]
    with suppress(FormatError, FileNotFoundError, NotADirectoryError):
        tree = groups.ZarrTree(*zarr_store(location, options), label)
        if not tree.is_array("") and (anndata.is_marked(tree) or registry.recognised(tree, Request(), formats)):
            return tree
    return None


def is_written_group(location: Location) -> bool:
    """Return whether there is a zarr group in a format that is written here. No other is ever replaced."""
    return _written_group(location, None, "the store") is not None


def check_members(location: Location, options: StorageOptions, label: str, kept: Collection[str]) -> None:
    """Raise if such a group has other extras than those that are `kept`."""
    if tree := _written_group(location, options, label):
        _check(label, lambda: _losses("zarr", tree), kept)
