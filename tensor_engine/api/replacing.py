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

_MAX_LISTED = 20
_OWN_COLUMN = re.compile(r"dim_\d+|value(_real|_imag)?(_\d+)*")


def _advice(lost: Sequence[str]) -> str:
    """Return a sentence that says how to keep the `lost` parts of an AnnData file, or "" if there is no way."""
    folders = {re.split("[/_]", name)[0] for name in lost}
    if folders & {"layers", "obsm", "varm", "obsp", "varp", "uns", "raw"}:
        return (
            "To keep layers, obsm, varm, obsp, varp, uns and raw, read with labels=True and give the file as carry=. "
        )
    return "To keep names and annotations, read with labels=True. " if folders & {"obs", "var"} else ""


def _check(label: object, find: Callable[[], Iterable[str]], kept: Collection[str] = ()) -> None:
    """Raise ExistsError if overwriting the file `label` would lose any of the contents that ``find()`` lists.

    Those in `kept` are written again, so they are not lost. A damaged file may be overwritten.
    """
    lost: list[str] = []
    with suppress(FormatError):
        try:
            with decoding(label):
                lost.extend(itertools.islice((name for name in find() if name not in kept), _MAX_LISTED + 1))
        except UnsupportedError:
            lost.append("parts that cannot be read here")
    if lost:
        listing = ", ".join(lost[:_MAX_LISTED]) + ", and more" * (len(lost) > _MAX_LISTED)
        raise ExistsError(
            f"Replacing {label} would lose what else it holds: {listing}. {_advice(lost)}To keep the whole file, write "
            "to another name. If you mean to lose these parts, remove the file first, or move the new file over it."
        )


def _losses(container: Container, opened: Any, are_lost: Callable[[list[str]], list[str]] = list) -> Iterator[str]:
    """Yield the names of what an `opened` file holds besides a tensor, which overwriting it would lose.

    `container` is its kind, such as "hdf5". `are_lost` picks the columns of a table that would be lost. Only formats
    that can list such contents are considered, so any other file is read as the default format of its kind.
    """
    can_tell = [each for each in registry.held_by(container) if each.extras or each.columns or each.magic]
    format = registry.identify(container, opened, Request(), can_tell)
    if format.extras:
        yield from format.extras(opened)
    if format.columns:
        yield from are_lost(format.columns(opened))


def _file_losses(file: File, are_lost: Callable[[list[str]], list[str]]) -> Iterator[str]:
    """Open a file, and return the names of what it holds besides a tensor, which overwriting it would lose.

    If it is a table, `are_lost` is given the names of its columns, and returns those to report.
    """
    from tensor_engine.tables.text.lines import Text

    container = registry.container_of(file)
    openers: dict[Container, Callable[[File], Any]] = {"hdf5": hdf5.Hdf5Tree, "zip": groups.Archive, "text": Text.of}
    return _losses(container, openers[container](file) if container in openers else file, are_lost)


def check_contents(file: File, width: int, kept: Collection[str] = ()) -> None:
    """Raise ExistsError if replacing `file` with a tensor would lose parts such as layers or further columns.

    The parts named in `kept` are written again, and do not count. `width` is the number of columns that the new tensor
    takes as a table.
    """

    def are_lost(columns: list[str]) -> list[str]:
        others = [name for name in columns if not _OWN_COLUMN.fullmatch(name)]
        if "dim_0" in columns:
            return [f"the column {name}" for name in others]
        # Which of another writer's columns were read is not known.
        return [_describe_lost_columns(columns, width)] if len(columns) > width else []

    if file.is_file():
        _check(file, lambda: _file_losses(file, are_lost), kept)


def _describe_lost_columns(columns: Sequence[str], width: int) -> str:
    """Describe how many of a file's `columns` are lost if only `width` are written."""
    listing = ", ".join(columns[:_MAX_LISTED]) + ", ..." * (len(columns) > _MAX_LISTED)
    return f"{len(columns) - width} of its {len(columns)} columns ({listing})"


def check_columns(file: File, written: Sequence[str]) -> None:
    """Raise if replacing `file` with a table of the `written` columns would lose anything."""

    def are_lost(columns: list[str]) -> list[str]:
        return [f"the column {name}" for name in columns if name not in written and not _OWN_COLUMN.fullmatch(name)]

    if file.is_file():
        _check(file, lambda: _file_losses(file, are_lost))


def _written_group(location: Location, options: StorageOptions, label: str) -> groups.Tree | None:
    """Open the zarr group at `location` if it is in a format that `write` writes, and otherwise return None."""
    formats = [each for each in registry.held_by("zarr") if each.write]
    with suppress(FormatError, FileNotFoundError, NotADirectoryError):
        tree = groups.ZarrTree(*zarr_store(location, options), label)
        if not tree.is_array("") and (anndata.is_marked(tree) or registry.recognised(tree, Request(), formats)):
            return tree
    return None


def is_written_group(location: Location) -> bool:
    """Return whether `location` holds a zarr group in a format that `write` writes. No other is ever replaced."""
    return _written_group(location, None, "the store") is not None


def check_members(location: Location, options: StorageOptions, label: str, kept: Collection[str]) -> None:
    """Raise if the AnnData or binsparse group at `location` holds more than its tensor and the `kept` members."""
    if tree := _written_group(location, options, label):
        _check(label, lambda: _losses("zarr", tree), kept)
