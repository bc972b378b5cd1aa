"""Columns that a table's files do not hold, such as the keys in the names of Hive's folders (`day=1/`)."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from tensor_engine.errors import FileCoordinateError
from tensor_engine.notes import warn
from tensor_engine.storage import File
from tensor_engine.tables.choice import LAST, pick_columns
from tensor_engine.tables.names import folded, from_start, listed

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_keys(file: File) -> dict[str, str | None]:
    """Return the column names and values in the Hive-style folder names above `file`, so `day=1/` gives {"day": "1"}.

    The values are text, or None where the folder's name stands for a null.
    """
    pairs = (folder.partition("=") for folder in file.folders)
    return {unquote(name): None if text == _NULL else unquote(text) for name, mark, text in pairs if name and mark}


def pick_partitioned(
    files: Sequence[File],
    stored: Sequence[Any],
    columns: Sequence[Any] | None,
    value: Any,
    ndim: int | None,
    ignored: Sequence[int] = (),
    dims: Sequence[str] | None = None,
    index: Sequence[str] = (),
    written: Sequence[str] = (),
) -> tuple[list[Any], list[int], list[int]]:
    """Pick the coordinate and value columns of files that hold the columns `stored`, and may be in partition folders.

    Return the names of all columns, and the positions of the coordinates and of the value among them, as chosen by
    `pick_columns`. The names are `stored`, followed by the levels of `index` and the `partition_keys` that are not
    stored. `index` comes first among the coordinates, and the keys last, as pandas, dask, Polars and Spark read them.
    `written` is the order of the columns before they were partitioned, if the writer recorded it.
    """
    label, known = str(files[0]), set(map(folded, stored))
    rows = [{name: key for name, key in partition_keys(file).items() if folded(name) not in known} for file in files]
    is_split = any(row != rows[0] for row in rows)
    keys = list(dict.fromkeys(name for row in rows for name in row))
    names = [*stored, *(name for name in dict.fromkeys([*index, *keys]) if name not in stored)]
    leading = [names.index(name) for name in index]
    trailing = [i for i in range(len(stored), len(names)) if i not in leading]
    columns = None if columns is None else [from_start(column, stored) for column in columns]
    value = from_start(value, stored)

    def pick(count: int | None, without: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        return pick_columns(names, columns, value, count, label, [*ignored, *without], dims, leading, trailing)

    if columns is not None or len(names) == len(stored):
        return names, *pick(ndim)
    axes, values = pick(None)
    if dims and [folded(names[i]) for i in axes] == list(map(folded, dims)):
        return names, axes, values
    added = [i for i in axes if i >= len(stored)]
    used_keys = [i for i in added if i in trailing]
    if len(axes) - len(added) == ndim and not (is_split and value is LAST):
        if is_split and (unused := [names[i] for i in added if names[i] in keys]):
            warn(
                f"The folders of {label} are named for {listed(unused)}, which is not used, as the files have a "
                f"column for each of the {ndim} axes. Say which columns are the coordinates with columns=."
            )
        return names, *pick(ndim, added)
    if not is_split and len(used_keys) < len(axes) != ndim:  # A single partition is read as a table by itself.
        return names, *pick(ndim, used_keys)

    order = [names[i] for i in axes]
    is_noted = set(written).issuperset(names[i] for i in (*axes, *values))
    noted = sorted(order, key=[*index, *written].index) if is_noted else order
    if used_keys and len(axes) > 1 and (noted != order or (value is LAST and not is_noted)):
        folder = next(folder for file in files for folder in file.folders if "=" in folder)
        raise FileCoordinateError(
            f"{label} is in a table that is partitioned into folders such as {folder}, and it is not clear where "
            f"{listed([names[i] for i in used_keys])} stands among the axes. Give their order, as in columns={noted}"
            + (f", value_column={names[values[0]]!r}." if value is LAST and len(values) == 1 else ".")
        )
    return names, *pick(ndim)
