"""Choosing a table's columns by name or position, and matching them to a source's dimensions."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

from tensor_engine.errors import CoordinateError

#: These words say only that a column holds positions, as in `lat_index`.
INDEX_WORDS = frozenset({"id", "idx", "ind", "index", "ix"})
_SYNONYMS = {"latitude": "lat", "longitude": "lon", "long": "lon", "lng": "lon", "column": "col"}


def folded(name: Any) -> Any:
    """Return a name without surrounding spaces and in lower case, for comparison."""
    return name.strip().casefold() if isinstance(name, str) else name


def as_spelled(names: Sequence[Any], column: Any) -> Any:
    """Return `column` as `names` spells it, ignoring letter case and surrounding spaces if there is no exact match.

    If no name matches, `column` is returned as it is.
    """
    if column in names or not isinstance(column, str):
        return column
    return next((name for name in names if folded(name) == folded(column)), column)


def words_of(name: Any) -> list[str]:
    """Split a column name into lower-case words, so that `FromNodeID2` and `from_node_id_2` give from, node, id, 2.

    Synonyms such as `latitude` and `lat` give the same word. A name that is not text has no words.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name) if isinstance(name, str) else ""
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", spaced.casefold())]


def listed(names: Sequence[Any]) -> str:
    return ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)


def _stem(name: Any) -> list[str]:
    return [word for word in words_of(name) if word not in INDEX_WORDS]


def match_dims(names: Sequence[Any], candidates: list[int], dims: Sequence[str] | None, label: str) -> list[int]:
    """Return the positions among `candidates` of the columns that are named after `dims`, in the order of `dims`.

    If some dimension has no such column, return the candidates as they are, or raise if their names suggest another
    order.
    """
    if not dims:
        return candidates
    for spelling in (str, folded):
        matches = [[i for i in candidates if spelling(names[i]) == spelling(dim)] for dim in dims]
        if all(len(match) == 1 for match in matches) and len({match[0] for match in matches}) == len(dims):
            return [match[0] for match in matches]
    stems = list(map(_stem, dims))
    chosen = [names[i] for i in candidates]
    if len(chosen) == len(dims) and any(
        stem and stem != own and stem in stems for stem, own in zip(map(_stem, chosen), stems, strict=True)
    ):
        raise CoordinateError(
            f"The columns of {label} are {listed(chosen)}, but the source's dimensions are {listed(dims)}, which "
            "seems to be another order. Give a column for each dimension, in the source's order, with columns=."
        )
    return candidates


def check_width(names: Sequence[Any], count: int, ndim: int | None, label: str) -> None:
    if ndim is not None and count != ndim:
        raise CoordinateError(
            f"{ndim} axes are indexed, but {count} columns of {label} would be coordinates. "
            f"Pick one column per axis with columns= from {listed(names)}."
        )


def choose_columns(
    names: Sequence[Any],
    columns: Sequence[Any] | None,
    value: Any,
    ndim: int | None,
    dims: Sequence[str] | None = None,
    label: str = "the table",
) -> list[int]:
    """Return the positions of the coordinate columns, followed by that of the `value` column unless it is None.

    A column is given by its name, or else by its position. Without `columns`, the names are matched to `dims`.
    """
    names = list(names)

    def position(column: Any) -> int:
        if names.count(column) > 1:
            raise CoordinateError(f"Several columns of {label} are named {column!r}. Pick one by its position.")
        if column in names:
            return names.index(column)
        if isinstance(column, numbers.Integral) and -len(names) <= int(column) < len(names):
            return int(column) % len(names)
        raise CoordinateError(f"There is no column {column!r} in {label}. Its columns are {listed(names)}.")

    last = [] if value is None else [position(value)]
    if columns is None:
        chosen = match_dims(names, [i for i in range(len(names)) if i not in last], dims, label)
    else:
        chosen = list(map(position, columns))
    check_width(names, len(chosen), ndim, label)
    return chosen + last


def from_start(column: Any, stored: Sequence[Any]) -> Any:
    """Convert a negative position among the column names `stored` to the same position counted from the start.

    It then stays valid if more columns are appended. Any other `column`, such as a name, is returned as it is.
    """
    is_position = isinstance(column, numbers.Integral) and column not in stored
    return int(column) + len(stored) if is_position and -len(stored) <= int(column) < 0 else column
