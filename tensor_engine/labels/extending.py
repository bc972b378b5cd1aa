"""Extending a stored axis when a batch is appended, and finding the new positions of the stored and the new entries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensor_engine.labels.axes import Axis, are_equal, check_repeats, listed
from tensor_engine.labels.bins import bin_labels, starts_between, ticks_of
from tensor_engine.labels.columns import missing
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.libraries import pa
from tensor_engine.labels.matching import alike, check_room, places_among
from tensor_engine.labels.order import has_order, is_ascending, sort_keys
from tensor_engine.labels.tables import LabelTable, beside, chained_annotations, chained_labels, subset
from tensor_engine.model import Array, Span, complement

#: An axis of numbers is kept in order while it has at most this many labels. A longer one holds ids, and putting each
#: new id in its place would rewrite the stored entries with every append.
MAX_ORDERED_NUMBERS = 1000


class Extension(NamedTuple):
    """Describes a stored axis after an append: the axis, its length, and where stored and appended positions go."""

    axis: Axis
    size: int
    #: This has the new position of each position of the batch, or -1 if it is left out. It is None if none moves.
    places: Array | None = None
    #: This pair has the stored positions that are kept, and their new positions. It is None if none moves.
    move: tuple[Span, Span] | None = None


def _missing_labels_error(dim: str, old: Axis) -> ValueError:
    return ValueError(
        f"Only the {'stored' if old.labels else 'new'} tensor has labels on {dim!r}, so the positions cannot be "
        "matched. Label both with with_labels."
    )


def check_order_stays(old: Axis, new: Axis, dim: str) -> None:
    """Raise ValueError if the labels of `old` are ordered categories, and appending those of `new` loses the order."""
    if not (old.labels and new.labels and any(column.is_ordered for column in old.labels.columns)):
        return
    for before, after in zip(old.labels.columns, chained_labels([old.labels, new.labels], dim).columns, strict=True):
        # Intervals have the same order without being categories.
        if old.labels.length and before.is_ordered and not (after.is_ordered or pa.types.is_struct(after.type)):
            categories = listed(before.category_type.categories.tolist())
            raise ValueError(
                f"The stored labels of {dim!r} are ordered categories: {categories}. "
                "The new tensor has others, or another order, so it is not known where its labels go. Give its column "
                "as pd.Categorical(column, categories, ordered=True), with the stored categories and the new ones."
            )


def continued(old: Axis, new: Axis, sizes: Sequence[int], dim: str) -> Axis:
    """Return the stored axis `old` with all positions of `new` added at its end. `sizes` has the two lengths."""
    if all(sizes) and (old.labels is None) != (new.labels is None):
        raise _missing_labels_error(dim, old)
    if not sizes[1]:
        return old
    tables = [axis.labels for axis in (old, new) if axis.labels] if new.labels else []
    return replace(
        old if old.labels and tables else new,
        name=dim if new.has_tables else old.name,
        labels=chained_labels(tables, dim) if tables else None,
        annotations=chained_annotations([old.annotations, new.annotations], sizes),
    )


def _adds_annotations(old: Axis, new: Axis, rows: Array, places: Array, memory: int) -> bool:
    """Return whether an appended batch's axis `new` has an annotation value that the stored axis `old` is missing.

    The positions `rows` of `new` are compared with the positions `places` of `old`, pair by pair.
    """
    assert new.annotations
    names, known = new.annotation_names, old.annotation_names
    for start, arrays in subset(new.annotations, rows).stretches(memory):
        stored = old.annotations.take(places[start : start + len(arrays[0])]) if old.annotations else []
        for name, array in zip(names, arrays, strict=True):
            if (~missing(array) & (name not in known or missing(stored[known.index(name)]))).any():
                return True
    return False


def _with_batch_annotations(
    old: Axis, new: Axis, sizes: Sequence[int], places: Array | None, dim: str, memory: int
) -> Axis:
    """Return the stored axis `old` with its missing annotations filled in from `new`, the axis of an appended batch.

    `sizes` has the lengths of the two axes. `places` has the stored position of each position of `new`, or -1 for one
    that is not stored. If it is None, equal positions correspond.
    """
    if not new.annotations or (old.annotations and old.annotations.token == new.annotations.token):
        return old
    rows = np.arange(min(sizes)) if places is None else np.flatnonzero(places >= 0)
    places = rows if places is None else places[rows]
    if not _adds_annotations(old, new, rows, places, memory):
        return old
    check_room(8 * sizes[0], memory, f"Adding annotations to the stored labels of {dim!r}")
    origins = np.full(sizes[0], -1)
    origins[places] = rows
    return replace(old, name=dim, annotations=beside([old.annotations, subset(new.annotations, origins)]))


def by_position(old: Axis, new: Axis, sizes: Sequence[int], dim: str, memory: int) -> Extension:
    """Append the axis `new` to the stored axis `old` by matching equal positions. Return the result and its length.

    This applies if either axis has no labels, or if both have the same labels. `sizes` has their lengths, and the
    result has the greater one. Raise ValueError if the lengths differ, neither is 0, and an axis has labels.
    """
    if sizes[0] != sizes[1] and all(sizes) and (old.labels or new.labels):
        raise _missing_labels_error(dim, old)
    if sizes[0] == sizes[1] and new.labels and not old.labels:
        old = replace(new, name=dim, annotations=old.annotations)
    old, more = _with_batch_annotations(old, new, sizes, None, dim, memory), range(sizes[0], max(sizes))
    return Extension(continued(old, new.taken(more), [sizes[0], len(more)], dim), max(sizes))


def matched(old: Axis, new: Axis, dim: str, memory: int) -> Array | None:
    """Return the position on the stored axis `old` of each label of the appended axis `new`, or -1 for a new label.

    Return None if the axes are matched by position, because their labels are equal or one has none. Raise
    `RepeatedLabelError` if a repeated label makes the match ambiguous.
    """
    if not (old.labels and new.labels):
        return None
    if are_equal(old.labels, new.labels, memory):
        check_repeats(old, new, memory)
        return None
    return places_among(old.labels, new.labels, dim, memory)


def _empty_bins(frequency: Frequency, stored: LabelTable, added: LabelTable, dim: str, memory: int) -> LabelTable:
    """Return the labels of the time bins that fill the gaps when the bins `added` are put before or after `stored`.

    Gaps among the stored bins are not filled, so bins that were deleted stay out.
    """
    new = ticks_of(frequency, added)
    ends = ticks_of(frequency, subset(stored, np.array([0, stored.length - 1]))) if stored.length else new[:1].repeat(2)
    spans = (min(new.min(), ends[0]), ends[0]), (ends[1], max(new.max(), ends[1]))
    every = np.concatenate([starts_between(frequency, int(low), int(high), dim, memory) for low, high in spans])
    column = (stored if stored.length else added).columns[0]
    return bin_labels(frequency, np.setdiff1d(every, np.append(new, ends)), column)


def _is_kept_in_order(stored: LabelTable, added: LabelTable, dim: str, memory: int) -> bool:
    """Return whether the labels `added` are to be inserted among `stored` in sorted order, and not put after them.

    That is so if the labels are quantities, such as times, and the stored ones ascend. Plain numbers must also be at
    most `MAX_ORDERED_NUMBERS` in all.
    """
    stored, added = alike([stored, added], dim)
    if not has_order(added):
        return False
    column = added.columns[0]
    is_plain = not column.categories and not column.dtype.startswith("period")
    is_number = is_plain and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type))
    return not (is_number and stored.length + added.length > MAX_ORDERED_NUMBERS) and is_ascending(stored, memory)


def _sorted_places(stored: LabelTable, added: LabelTable, dim: str, memory: int) -> Array:
    """Return the position that each label of `added` gets when it is merged in order into the ascending `stored`."""
    stored, added = alike([stored, added], dim)
    keys = sort_keys(added.whole()[0])
    order, places = keys.argsort(), np.empty(len(keys), np.int64)
    keys = keys[order]
    places[order] = np.arange(len(keys))
    for _, (array,) in stored.stretches(memory):
        places[order] += sort_keys(array).searchsorted(keys)
    return places


def _with_added(old: Axis, added: Axis, dim: str, memory: int) -> Extension:
    """Return the stored axis `old` extended by the labels of `added`, which it lacks, and where the positions go.

    The labels go at the end, unless the stored ones are ascending times, intervals or ordered categories, or a few
    ascending numbers. Those are kept in order, and time bins get empty bins to fill any gap before or after the stored
    ones.
    """
    assert old.labels and added.labels
    stored, count = old.labels, added.labels.length
    if not (count and _is_kept_in_order(stored, added.labels, dim, memory)):
        places = np.arange(stored.length, stored.length + count)
        return Extension(continued(old, added, [stored.length, count], dim), stored.length + count, places)
    if isinstance(old.bins, Frequency):
        empty = _empty_bins(old.bins, stored, added.labels, dim, memory)
        added = continued(added, Axis(dim, empty), [count, empty.length], dim)
    assert added.labels
    places, size = _sorted_places(stored, added.labels, dim, memory), stored.length + added.labels.length
    whole, first = continued(old, added, [stored.length, len(places)], dim), int(places.min())
    # The labels before the first added one are left as they are, so that their files are used again.
    check_room(16 * (size - first), memory, f"Putting new labels among the stored ones of {dim!r}")
    origins = np.full(size - first, -1)
    origins[places - first] = np.arange(stored.length, size)
    origins[origins < 0] = np.arange(first, stored.length)
    axis = continued(old.taken(range(first)), whole.taken(origins), [first, size - first], dim)
    move = None if first == stored.length else (range(stored.length), complement(np.sort(places), size))
    return Extension(axis, size, places[:count], move)


def by_label(old: Axis, new: Axis, places: Array, join: str | None, dim: str, memory: int) -> Extension:
    """Append the axis `new` to the stored axis `old` by matching labels. Return the result and where positions go.

    `places` has the position on `old` of each label of `new`, or -1 for a new label. New labels are added unless `join`
    is "left" or "inner". Annotations that `old` is missing are filled in from `new`.
    """
    assert old.labels
    size, places = old.labels.length, places.copy()
    old = _with_batch_annotations(old, new, [size, len(places)], places, dim, memory)
    if join in ("left", "inner"):  # The caller has checked that an inner join loses no stored label.
        return Extension(old, size, places)
    is_added = places < 0
    grown = _with_added(old, new.taken(np.flatnonzero(is_added)), dim, memory)
    if grown.move:
        stored = grown.move[1]
        places = places + stored.start if isinstance(stored, range) else stored[places]
    places[is_added] = grown.places
    return grown._replace(places=places)
