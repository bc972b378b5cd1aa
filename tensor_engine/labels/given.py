"""Converting the names, labels and annotations that a caller gives into axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.labels.axes import Axis, AxisList, axis_number, check_repeats, dims_of, first_difference, listed
from tensor_engine.labels.columns import from_pandas
from tensor_engine.labels.libraries import pa, pc, pd
from tensor_engine.labels.tables import HeldTable, LabelTable, PickedTable, beside
from tensor_engine.runtime.machine import check_fits_machine

_EXACT_IN_FLOAT = 2**53  # A float64 holds every integer up to this one.


def _with_exact_integers(values: Any) -> Any:
    """Return a list or an Arrow column in a form in which pandas rounds no integer. Return anything else as it is.

    pandas makes floats of integers of which some are missing, and so would merge large ids.
    """
    if isinstance(values, pa.Array | pa.ChunkedArray) and pa.types.is_integer(values.type) and values.null_count:
        is_large = any(abs(each or 0) > _EXACT_IN_FLOAT for each in pc.min_max(values).as_py().values())
        return pd.array(np.zeros(0, values.type.to_pandas_dtype())).dtype.__from_arrow__(values) if is_large else values
    if not isinstance(values, list | tuple) or not pd.api.types.infer_dtype(values).startswith(("int", "mixed-int")):
        return values
    integers = [int(each) for each in values if isinstance(each, int | np.integer)]
    if max(map(abs, integers), default=0) <= _EXACT_IN_FLOAT:
        return values
    objects = np.fromiter((None if pd.isna(each) is True else each for each in values), object, len(values))
    if len(integers) + sum(each is None for each in objects) < len(values):
        return objects
    try:
        held = pa.array(objects, pa.uint64() if max(integers) >= 2**63 else pa.int64())
    except (OverflowError, pa.ArrowException):
        return objects
    return _with_exact_integers(held) if held.null_count else held.to_numpy()


def to_index(values: Any, what: str) -> Any:
    """Convert 1-D values from any library to a pandas Index. `what` names them in error messages."""
    if isinstance(values, pd.Index):
        return values
    name = getattr(values, "name", None)
    if type(values).__module__.startswith("polars") and getattr(values, "ndim", 1) == 1 and values.dtype.is_integer():
        values = values.to_arrow()
    values = _with_exact_integers(values)
    # Arrow, Polars and xarray objects have this method, and so do tensors.
    if not isinstance(values, pd.Series) and hasattr(values, "to_pandas"):
        values = values.to_index() if hasattr(values, "coords") and values.ndim == 1 else values.to_pandas()
    is_unordered = isinstance(values, set | frozenset | Mapping)
    if isinstance(values, str | bytes) or is_unordered or not np.iterable(values) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{what} must be a list or a 1-D array, with an item for each position; got {values!r:.80}.")
    if isinstance(values, range):
        check_fits_machine(8 * len(values), what, f"Give something shorter than {values}")
        return pd.RangeIndex(values)
    if isinstance(values, np.ma.MaskedArray):
        values = _with_exact_integers(pa.array(values)) if values.dtype.kind in "iu" else pd.Series(values)
        values = values.to_pandas() if isinstance(values, pa.Array) else values
    elif isinstance(values, np.ndarray) and values.dtype.kind in "TS":
        values = values.astype(str) if values.dtype.kind == "S" else values.astype(object)
    elif isinstance(values, np.ndarray) and (values.dtype == np.float16 or not values.dtype.isnative):
        values = values.astype(np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("="))
    elif isinstance(values, tuple) or not hasattr(values, "__len__"):
        values = _with_exact_integers(list(values))
    return pd.Index(values, name=name) if isinstance(name, str) and name else pd.Index(values)


def _held_table(named: Sequence[tuple[Any, Any]], what: str) -> LabelTable:
    """Copy pairs of a column name and pandas values into a label table in memory.

    `what` starts the TypeError for a column that Arrow cannot hold. In it, "{}" stands for the column's name.
    """
    columns, arrays = [], []
    for name, values in named:
        try:
            column, array = from_pandas(name if name is None else str(name), values)
        except TypeError as error:
            raise TypeError(f"{what.replace('{}', repr(name))}: {error}. Give it one type, as with astype.") from None
        columns.append(column)
        arrays.append(array)
    return HeldTable(columns, arrays)


def _level(index: Any, number: int) -> Any:
    """Return the values of one level of a MultiIndex, whose integers stay exact even if some are missing."""
    level, codes = index.levels[number], index.codes[number]
    if isinstance(level.dtype, np.dtype) and level.dtype.kind in "iu" and len(level) and (codes < 0).any():
        return to_index(np.ma.MaskedArray(level.to_numpy()[codes], codes < 0), "")
    return index.get_level_values(number)


def label_table(values: Any, dim: str) -> LabelTable:
    index = to_index(values, f"The labels of {dim!r}")
    levels = [(name, _level(index, i) if index.nlevels > 1 else index) for i, name in enumerate(index.names)]
    return _held_table(levels, f"The index of {dim!r} cannot be its labels")


def _to_frame(values: Any, dim: str, size: int) -> Any:
    """Return annotations as a DataFrame. A single value in a dict stands for all `size` positions."""
    if isinstance(values, pd.Series) and values.name is not None:
        return values.to_frame()
    if isinstance(values, pd.DataFrame):
        return values
    if isinstance(values, Mapping):
        check_fits_machine(8 * size, f"An annotation of the {size:,} positions of {dim!r}", "Annotate a part of them")
        columns = {
            name: to_index(each, f"The annotation {name!r}").array if _may_lose_digits(each) else each
            for name, each in values.items()
        }
        try:
            return pd.DataFrame(columns, None if any(map(pd.api.types.is_list_like, columns.values())) else range(size))
        except ValueError as error:
            raise ValueError(
                f"The annotations of {dim!r} do not form a table: {error}. Give columns of one length."
            ) from None
    if hasattr(values, "__arrow_c_stream__") and not isinstance(values, pd.Series):
        frame = (table := pa.table(values)).to_pandas()
        exact = {name: _with_exact_integers(table[name]) for name in frame.columns if name in table.schema.names}
        return frame.assign(**{name: each for name, each in exact.items() if not isinstance(each, pa.ChunkedArray)})
    raise TypeError(
        f"The annotations of {dim!r} must be a DataFrame or a dict of columns; got {type(values).__name__}."
    )


def _may_lose_digits(column: Any) -> bool:
    """Return whether a column must go through `to_index`, as a DataFrame could round its integers."""
    if isinstance(column, np.ma.MaskedArray) or type(column).__module__.startswith(("polars", "pyarrow")):
        return True
    return _with_exact_integers(column) is not column


def annotation_table(frame: Any, dim: str) -> LabelTable | None:
    """Copy the columns of a DataFrame, without its index, into a table. Return None if it has no columns."""
    names = list(frame.columns)
    if odd := [name for name in names if not isinstance(name, str) or names.count(name) > 1]:
        raise ValueError(
            f"The annotations of {dim!r} have a column {odd[0]!r}. Give each column a different string as its name."
        )
    return _held_table(list(frame.items()), f"The annotation {{}} of {dim!r} cannot be kept") if names else None


def is_numbering(index: Any) -> bool:
    """Return whether an index is a RangeIndex without a name, such as pandas gives to data that has no index."""
    return isinstance(index, pd.RangeIndex) and index.name is None


def _checked_dims(dims: Any, old: Sequence[str]) -> list[str]:
    if isinstance(dims, Mapping):
        renamed = {axis_number([Axis(name) for name in old], key) % len(old): name for key, name in dims.items()}
        names = [renamed.get(place, name) for place, name in enumerate(old)]
    else:
        names = [dims] if isinstance(dims, str) else list(dims)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"dims must be strings that are not empty; got {listed(names)}.")
    if len(names) != len(old) or len(set(names)) < len(names):
        raise ValueError(f"dims must have a different name for each of the {len(old)} axes; got {listed(names)}.")
    return list(map(str, names))


def _by_axis(axes: Sequence[Axis], given: Any, option: str) -> dict[int, Any]:
    """Return a caller's dict with each axis name replaced by the number of the axis."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{option} must be a dict by axis name, such as {{{axes[0].name!r}: ...}}; got {given!r:.80}.")
    return {range(len(axes))[axis_number(axes, key)]: value for key, value in (given or {}).items()}


def _check_length(count: int, size: int, dim: str, what: str) -> None:
    if count != size:
        raise ValueError(f"The axis {dim!r} has {size:,} positions, but {count:,} {what}. Give one for each position.")


def check_same_labels(axis: Axis, dim: str, other: Axis, what: str, memory: int) -> None:
    """Raise ValueError if both axes have labels, and they differ in value or order. `what` names the owner of `other`.

    Also raise if a label is repeated, and the text annotations of the two axes differ at one of its positions.
    """
    if not (axis.labels and other.labels):
        return
    if other.labels.length != axis.labels.length:
        problem = f"has {other.labels.length:,} labels, but {dim!r} has {axis.labels.length:,}"
    elif (row := first_difference(axis.labels, other.labels, memory)) is not None:
        problem = f"has the label {other.labels.at(row)!r} at position {row}, but {dim!r} has {axis.labels.at(row)!r}"
    else:
        check_repeats(axis, other, memory)
        return
    raise ValueError(
        f"{what} {problem}. Select the same labels in the same order, with sel for a tensor or reindex for pandas."
    )


def column_along(axis: Axis, dim: str, values: Any, what: str, memory: int) -> Any:
    """Convert `values` to a NumPy array if it is a 1-D tensor, and return anything else as it is.

    Raise if the tensor's labels differ from those of `axis`. `what` names the values in error messages.
    """
    if not isinstance(own := getattr(values, "_axes", None), tuple):
        return values
    if len(own) != 1:
        raise ValueError(
            f"{what} must have one axis, and the tensor has the shape {values.shape}. Reduce it without keepdims."
        )
    check_same_labels(axis, dim, own[0], what, memory)
    check_fits_machine(values.size * values.dtype.itemsize, what, "Work on a part of the axis")
    cells = values.todense()
    return cells.astype(np.float32) if cells.dtype == np.float16 else cells


def _annotated(axis: Axis, values: Any, size: int, takes_index: bool, memory: int) -> Axis:
    """Return the axis with the annotation columns in `values`, a DataFrame or a dict, added or replaced.

    A column that is None in a dict is removed. With `takes_index`, an axis without labels takes the index of `values`
    as its labels.
    """
    dim, known = str(axis.name), axis.annotation_names
    removed = [name for name, each in values.items() if each is None] if isinstance(values, Mapping) else []
    if removed:
        axis.annotation(removed, dim)  # This raises if a name is unknown.
    if isinstance(values, Mapping):
        values = {
            name: column_along(axis, dim, each, f"The annotation {name!r}", memory)
            for name, each in values.items()
            if each is not None
        }
    frame = _to_frame(values, dim, size)
    _check_length(len(frame), size, dim, "rows of annotations")
    own = None if is_numbering(frame.index) else label_table(frame.index, dim)
    if own and axis.labels and (row := first_difference(axis.labels, own, memory)) is not None:
        raise ValueError(
            f"Row {row} of the annotations of {dim!r} is indexed {own.at(row)!r}, but the label there is "
            f"{axis.labels.at(row)!r}. Put the rows in the labels' order with reindex, or, if they are in it, "
            "drop their index with reset_index(drop=True)."
        )
    new, given = annotation_table(frame, dim), list(frame.columns)
    kept = [name for name in known if name not in removed and name not in given]
    table = beside([axis.annotation(kept, dim) if kept else None, new])
    # A column that is replaced keeps its place.
    order = [(kept + given).index(name) for name in dict.fromkeys(known + given) if name not in removed]
    table = PickedTable(table, order) if table and order != sorted(order) else table
    return replace(axis, labels=axis.labels or (own if takes_index else None), annotations=table)


def _with_new_labels(axis: Axis, values: Any, size: int) -> Axis:
    """Return the axis with the labels `values`, of which there must be `size`, or without labels if that is None.

    The axis keeps its name and annotations, but forgets any bins that the old labels stood for.
    """
    if values is None:
        return Axis(axis.name, None, axis.annotations)
    if isinstance(values, range):  # A range of the wrong length may not fit in memory, so it is checked first.
        _check_length(len(values), size, str(axis.name), "labels")
    table = label_table(values, str(axis.name))
    _check_length(table.length, size, str(axis.name), "labels")
    return replace(axis, labels=table, bins=None)


def relabelled(
    old: Sequence[Axis], shape: Sequence[int], labels: Any, dims: Any, annotations: Any, memory: int
) -> AxisList:
    """Return the axes with the labels, names and annotations that were given to `SparseTensor.with_labels`."""
    names = list(dims_of(old))
    if dims is not None:
        names = _checked_dims(dims, names)
    elif isinstance(labels, Mapping) and all(axis.name is None for axis in old) and len(labels) == len(old):
        names = list(labels) if all(isinstance(key, str) and key not in names for key in labels) else names
    elif labels is None and annotations is None:
        return tuple(old)
    axes = [replace(axis, name=name) for axis, name in zip(old, names, strict=True)]
    new_labels = _by_axis(axes, labels, "labels")
    for place, values in new_labels.items():
        axes[place] = _with_new_labels(axes[place], values, shape[place])
    for place, values in _by_axis(axes, annotations, "annotations").items():
        if values is None:
            axes[place] = replace(axes[place], annotations=None)
        else:
            axes[place] = _annotated(axes[place], values, shape[place], place not in new_labels, memory)
    return tuple(axes)
