"""Judging from a table's column names whether its last column is unlikely to be the value.

The names never change how a table is read. They can only lead to an error that says which options settle the matter.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from tensor_engine.tables.names import INDEX_WORDS, folded, words_of


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_VALUES = _set("value values val count")
#: These names often mark the value, but may also be an axis of a table of totals, such as `movie, rating, votes`.
_MEASURES = _set("rating ratings stars weight score amount quantity qty counts")
_TOTALS = _VALUES | _set("counts n num number freq frequency total sum size votes prob probability")
#: These name the columns of `groupby(...).agg([...])`, of which only one can be the value and none is an axis.
_STATISTICS = _set("sum mean avg median min max std var count size nunique")
#: If all other columns are named like coordinates, one of these is the value. R's Matrix uses `x`, and scipy `data`.
_VALUE_LIKE = _VALUES | _MEASURES | _TOTALS | _set("x v data")
_STAMPS = _set("timestamp tstamp datetime unix unixts unixtime")
_DATES = _set("time ts date day week month year hour epoch created updated")
#: With one of these before it, `time` is a moment. Otherwise it may be a duration, as in `travel_time`.
_EVENTS = _set("event start end create created creation update click view review rating order purchase epoch utc date")
_STARTS = _set("source src from")
_ENDS = _set("to dst dest destination tgt trg")
_AXES = (
    _STARTS
    | _ENDS
    | _set(
        "sink origin head tail start end sender receiver recipient follower followee "
        "followed friend neighbor neighbour citing cited parent child subject relation predicate object node vertex "
        "row col i j k lat lon dim axis user customer session item movie product song track artist book business "
        "author paper page tag doc document word term cell barcode gene protein uid iid nid pre post"
    )
)
_ID_SUFFIXES = _set("nodeid node id idx index")
#: An id of one of these things, such as `cluster_id`, is a value in a map of labels, and not an axis.
_LABELS = _set("class label cluster category type group region zone segment community")


def _is_time(name: Any) -> bool:
    words = words_of(name)
    if len(words) < 2:
        return bool(words) and words[0] in _STAMPS | _DATES
    return bool(_STAMPS.intersection(words)) or (
        words[-1] in ("date", "ts", "at", "stamp") or (words[-1] == "time" and words[-2] in _EVENTS)
    )


def _stem(word: str) -> str:
    """Remove a suffix such as `id` from a word for an axis, so that `fromnodeid` gives `from`."""
    stems = (word.removesuffix(suffix) for suffix in _ID_SUFFIXES)
    return next((stem for stem in stems if len(stem) > 1 and stem in _AXES | {"target"}), word)


def _is_axis(name: Any, before: Any = None) -> bool:
    """Return whether a column is named like a coordinate.

    `before` is the name of the column to its left, since `target` is an axis after `source` and a value after `id`.
    """
    words = list(map(_stem, words_of(name)))
    # Endings as in node1 or geneB are dropped, but a name such as col1 says nothing.
    if len(words) > 1 and (words[-1].isdigit() or words[-1] in ("a", "b")):
        words = [] if words[0] == "col" else words[:-1]
    if not words or _LABELS.intersection(words):
        return False
    known = _AXES | INDEX_WORDS
    if _STARTS.intersection(map(_stem, words_of(before))):
        known |= {"target"}
    return words[-1] == "id" or known.issuperset(words)


def _are_ends(first: Any, second: Any) -> bool:
    """Return whether two names differ only in the words for an edge's ends, as `source_forum` and `target_forum` do."""
    ours, theirs = set(words_of(first)), set(words_of(second))
    return bool(ours - theirs and theirs - ours) and ours - theirs <= _STARTS and theirs - ours <= _ENDS | {"target"}


def is_series(names: Sequence[Any]) -> bool:
    """Return whether column names differ only in a number at their end, as those of a dense matrix often do."""
    stems = [re.fullmatch(r"(.*?)\d+", name) if isinstance(name, str) else None for name in names]
    return len(names) > 1 and all(stems) and len({stem[1] for stem in stems if stem}) == 1


def is_value(name: Any) -> bool:
    """Return whether a column's name has a word that is usual for a tensor's values, such as `count` or `weight`."""
    return bool((_VALUE_LIKE | {"imag"}).intersection(words_of(name)))


def names_entries(names: Sequence[Any]) -> bool:
    """Return whether column names suggest a table with one tensor entry in each row, and not a dense matrix.

    They do if the first is a usual name for a coordinate, such as `row`, or the last is one for a value, such as
    `count`.
    """
    return is_value(names[-1]) or _is_axis(names[0]) or bool({"dim", *INDEX_WORDS}.intersection(words_of(names[0])))


def objection(names: Sequence[Any], has_axes: bool) -> tuple[str, dict[str, Any]] | None:
    """Return a reason to doubt that the last of a table's column `names` holds the tensor's values, or None.

    The reason is text for an error message, such as that the name is that of a time. It comes with a dict of the likely
    settings for `value_column` and perhaps `columns`. `has_axes` says that the coordinate columns have been picked, and
    are not among `names`.
    """
    *others, last = names
    statistics = list(itertools.takewhile(lambda name: folded(name) in _STATISTICS, reversed(names)))[::-1]
    if 1 < len(statistics) < len(names) and not has_axes:
        reason = f"{statistics[0]!r} is a statistic too"
        return reason, {"columns": list(names[: -len(statistics)]), "value_column": statistics[0]}
    if not others or folded(last) in _VALUES:
        return None
    values = [name for name in others if folded(name) in _VALUES]
    measures = [name for name in others if folded(name) in _MEASURES]
    is_edge = (
        list(map(folded, names)) in (["u", "v"], ["u", "i"])
        or _are_ends(others[-1], last)
        or (_is_axis(last, others[-1]) and (_is_axis(others[-1]) or _is_time(others[-1]) or others[-1] in measures))
    )
    if values and not has_axes:
        reason = f"another is named {values[0]!r}"
    elif _is_time(last):
        reason = f"its name, {last!r}, is that of a time"
    elif is_edge:
        reason = f"its name, {last!r}, is that of a coordinate"
    elif not _TOTALS.intersection(words_of(last)) and (late := [n for n in others[2:] if n in measures]):
        reason = f"another is named {late[0]!r}"
    else:
        return None
    odd = [name for name in others if not (_is_axis(name) or _is_time(name))]
    if is_edge:
        odd = odd if len(odd) == 1 < len(others) and folded(odd[0]) in _VALUE_LIKE else []
    else:  # In `user, item, plays, timestamp`, the value is the column before the last.
        odd = [name for name in others[2:][-1:] if name in odd]
    value = next(iter(values + measures[::-1] + odd), False)
    options: dict[str, Any] = {"value_column": value}
    axes = [name for name in names if name is not value]
    if not has_axes and len(axes) > 1 and (_is_time(last) or (value and not values and not is_edge)):
        options = {"columns": axes[:-1], **options}
    return reason, options
