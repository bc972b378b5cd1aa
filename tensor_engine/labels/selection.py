"""Converting the arguments of `SparseTensor.sel` to the positions that they select on each axis."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis, axis_number, dims_of, merged
from tensor_engine.labels.given import is_numbering, label_table, to_index
from tensor_engine.labels.libraries import pd
from tensor_engine.labels.selector import Selector
from tensor_engine.labels.tables import LabelTable, PickedTable

#: A selection is a single position, which drops its axis, or several positions.
Selection: TypeAlias = int | range | Array


class _Options(NamedTuple):
    memory: int
    skips_unknown: bool
    is_deleting: bool


def _is_single(wanted: Any, table: LabelTable | None) -> bool:
    if isinstance(wanted, tuple):
        return table is not None and len(table.summary) > 1 and not any(isinstance(each, tuple) for each in wanted)
    return isinstance(wanted, str | bytes) or not np.iterable(wanted)


def _mask(wanted: Any, axis: Axis, size: int, dim: str, memory: int) -> Array | None:
    """Return the positions that a boolean mask over the axis selects, or None if `wanted` is not boolean."""
    if hasattr(wanted, "todense") and wanted.dtype == bool and wanted.ndim == 1:
        merged([axis, *getattr(wanted, "_axes", ())], memory)
        wanted = wanted.todense()
    if (index := to_index(wanted, f"The labels to select on {dim!r}")).dtype.kind != "b":
        return None
    if len(index) != size:
        raise IndexError(
            f"The mask for {dim!r} has {len(index):,} items, but the axis has {size:,} positions. Give one for each."
        )
    if isinstance(wanted, pd.Series) and not is_numbering(wanted.index):
        merged([axis, Axis(None, label_table(wanted.index, dim))], memory)
    return np.flatnonzero(index.to_numpy(bool, na_value=False))


def _by_position(wanted: Any, size: int, dim: str, skips_unknown: bool) -> Selection:
    try:
        if isinstance(wanted, slice):
            return range(size)[wanted]
        positions = np.asarray(wanted)
        if skips_unknown and positions.dtype.kind in "iu":
            positions = positions[(-size <= positions) & (positions < size)]
        if positions.size and (
            positions.dtype.kind not in "iu" or not -size <= positions.min() <= positions.max() < size
        ):
            raise TypeError
    except TypeError:
        raise KeyError(
            f"The axis {dim!r} has no labels, and {wanted!r:.80} is not among its {size:,} positions."
        ) from None
    positions = positions.astype(np.int64) % max(1, size)
    return positions if positions.ndim else int(positions)


def _select(
    table: LabelTable | None, wanted: Any, axis: Axis, size: int, dim: str, options: _Options
) -> tuple[Selection, bool]:
    """Return the positions on `axis` that `wanted`, a label, a list, a slice or a boolean mask, selects.

    `table` has the labels or the annotation to search. If it is None, `wanted` holds positions. Also return whether
    `wanted` is a list of labels or positions, whose order must be kept.
    """
    wanted = wanted.values[()] if hasattr(wanted, "coords") and not wanted.ndim else wanted
    wanted = wanted[()] if isinstance(wanted, np.ndarray) and not wanted.ndim else wanted
    wanted = sorted(wanted) if isinstance(wanted, set | frozenset) else wanted
    wanted = list(wanted) if hasattr(wanted, "__next__") else wanted
    is_list = not isinstance(wanted, slice) and not _is_single(wanted, table)
    has_booleans = table is not None and table.summary[0][1] in ("bool", "boolean")
    if is_list and not has_booleans and (mask := _mask(wanted, axis, size, dim, options.memory)) is not None:
        return mask, False
    if table is None:
        return _by_position(wanted, size, dim, options.skips_unknown), is_list
    bins = axis.bins if table is axis.labels else None
    selector = Selector(table, dim, options.memory, axis.is_found, bins, options.is_deleting)
    if isinstance(wanted, slice):
        return selector.sliced(wanted), False
    return (selector.listed if is_list else selector.one)(wanted, options.skips_unknown), is_list


def has_annotation_value(axis: Axis, name: str, value: Any, memory: int) -> bool:
    """Return whether the axis has an annotation of this name, and some position has this value there."""
    try:
        return bool(len(Selector(axis.annotation([name], name), name, memory).listed([value])))
    except KeyError:
        return False


def as_array(selection: Selection) -> Array:
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step)
    return np.atleast_1d(selection)


def _column(axes: Sequence[Axis], name: str) -> tuple[int, LabelTable] | None:
    """Return the annotation or level of labels with this name and the number of its axis, or None if there is none."""
    found = [
        (place, PickedTable(table, [number]))
        for place, axis in enumerate(axes)
        for table in (axis.annotations if name in axis.annotation_names else axis.labels,)
        if table
        for number, (own, _) in enumerate(table.summary)
        if own == name
    ]
    if len(found) > 1:
        raise ValueError(f"Several axes have an annotation {name!r}. Select with a mask of the one that you mean.")
    return found[0] if found else None


def selection_keys(axes: Sequence[Axis]) -> set[str]:
    """Return the names by which one can select: those of the axes, their annotations and their levels."""
    tables = (table for axis in axes for table in (axis.labels, axis.annotations) if table)
    return {*dims_of(axes), *(name for table in tables for name, _ in table.summary if name)}


def selections(
    axes: Sequence[Axis],
    shape: Sequence[int],
    wanted: Mapping[Any, Any],
    memory: int,
    *,
    skips_unknown: bool = False,
    is_deleting: bool = False,
) -> dict[int, Selection]:
    """Return the selected positions by the number of their axis. A key of `wanted` names an axis or an annotation.

    With `skips_unknown`, a label that the axis lacks selects nothing. With `is_deleting`, a time that is only a part of
    its bin is an error, because the rest of the bin would be lost with it.
    """
    options = _Options(memory, skips_unknown, is_deleting)
    dims, found = dims_of(axes), dict[int, list[tuple[Selection, bool]]]()
    for key, labels in sorted(wanted.items(), key=lambda item: isinstance(item[0], str) and item[0] not in dims):
        if isinstance(key, str) and key not in dims and (column := _column(axes, key)):
            place, table = column
            chosen, is_listed = _select(table, labels, axes[place], shape[place], key, options)
            found.setdefault(place, []).append((as_array(chosen), is_listed))
        else:
            place = range(len(axes))[axis_number(axes, key)]
            own = _select(axes[place].labels, labels, axes[place], shape[place], dims[place], options)
            found.setdefault(place, []).append(own)
    return {place: _as_range_if_consecutive(_intersection(each)) for place, each in found.items()}


def _intersection(found: Sequence[tuple[Selection, bool]]) -> Selection:
    """Return the positions that are in all the selections `found`, each paired with whether it was given as a list.

    The result is in the order of the first list, or else of the first selection.
    """
    chosen, *others = (selection for selection, _ in sorted(found, key=lambda each: not each[1]))
    for allowed in others:
        chosen = as_array(chosen)[np.isin(as_array(chosen), as_array(allowed))]
    return chosen


def _as_range_if_consecutive(selection: Selection) -> Selection:
    """Return an array of consecutive ascending positions as a range, and any other selection as it is.

    With a range, only the part of the tensor that holds the positions is read.
    """
    if isinstance(selection, np.ndarray) and (np.diff(selection) == 1).all():
        return range(int(selection[0]), int(selection[-1]) + 1) if len(selection) else range(0)
    return selection
