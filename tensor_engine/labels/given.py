"""From a caller's names, indexes and frames to axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.labels.axes import Axis, AxisList, axis_number, dims_of, first_difference, listed
from tensor_engine.labels.columns import from_pandas
from tensor_engine.labels.libraries import pa, pd
from tensor_engine.labels.tables import Held, LabelTable


def to_index(values: Any, what: str) -> Any:
    """A caller's 1-D values of any library as a pandas Index."""
    if isinstance(values, pd.Index):
        return values
    if not isinstance(values, pd.Series) and hasattr(values, "to_pandas"):  # Arrow, Polars and xarray
        values = values.to_index() if hasattr(values, "coords") and values.ndim == 1 else values.to_pandas()
    is_unordered = isinstance(values, set | frozenset | Mapping)
    if isinstance(values, str | bytes) or is_unordered or not np.iterable(values) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{what} must be a list or a 1-D array, with an item for each position; got {values!r:.80}.")
    if isinstance(values, np.ma.MaskedArray):
        values = pd.Series(values)
    elif isinstance(values, np.ndarray) and values.dtype.kind in "TS":
        values = values.astype(str) if values.dtype.kind == "S" else values.astype(object)
    elif isinstance(values, np.ndarray) and (values.dtype == np.float16 or not values.dtype.isnative):
        values = values.astype(np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("="))
    return pd.Index(list(values) if isinstance(values, tuple) or not hasattr(values, "__len__") else values)


def _held(named: Sequence[tuple[Any, Any]], what: str) -> LabelTable:
    columns, arrays = [], []
    for name, values in named:
        try:
            column, array = from_pandas(name if name is None else str(name), values)
        except TypeError as error:
            raise TypeError(f"{what.replace('{}', repr(name))}: {error}. Give it one type, as with astype.") from None
        columns.append(column)
        arrays.append(array)
    return Held(columns, arrays)


def label_table(values: Any, dim: str) -> LabelTable:
    index = to_index(values, f"The labels of {dim!r}")
    levels = [(name, index.get_level_values(i) if index.nlevels > 1 else index) for i, name in enumerate(index.names)]
    return _held(levels, f"The index of {dim!r} cannot be its labels")


def to_frame(values: Any, dim: str) -> Any:
    if isinstance(values, pd.Series) and values.name is not None:
        return values.to_frame()
    if isinstance(values, pd.DataFrame):
        return values
    if isinstance(values, Mapping):
        try:
            return pd.DataFrame(dict(values))
        except ValueError as error:
            raise ValueError(
                f"The annotations of {dim!r} make no table: {error}. Give columns of one length."
            ) from None
    if hasattr(values, "__arrow_c_stream__") and not isinstance(values, pd.Series):
        return pa.table(values).to_pandas()
    raise TypeError(
        f"The annotations of {dim!r} must be a DataFrame or a dict of columns; got {type(values).__name__}."
    )


def annotation_table(frame: Any, dim: str) -> LabelTable | None:
    """The columns of a DataFrame, without its index."""
    names = list(frame.columns)
    if odd := [name for name in names if not isinstance(name, str) or names.count(name) > 1]:
        raise ValueError(f"The annotations of {dim!r} have a column {odd[0]!r}. Name each with a string of its own.")
    return _held(list(frame.items()), f"The annotation {{}} of {dim!r} cannot be kept") if names else None


def is_numbering(index: Any) -> bool:
    """Whether it is the index that pandas gives to data that has none."""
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
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{option} must be a dict by axis name, such as {{{axes[0].name!r}: ...}}; got {given!r:.80}.")
    return {range(len(axes))[axis_number(axes, key)]: value for key, value in (given or {}).items()}


def _check_length(count: int, size: int, dim: str, what: str) -> None:
    if count != size:
        raise ValueError(f"The axis {dim!r} has {size:,} positions, but {count:,} {what}. Give one for each position.")


def relabelled(
    old: Sequence[Axis], shape: Sequence[int], labels: Any, dims: Any, annotations: Any, memory: int
) -> AxisList:
    """As `SparseTensor.with_labels` describes."""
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
        if table := None if values is None else label_table(values, names[place]):
            _check_length(table.length, shape[place], names[place], "labels")
        axes[place] = replace(axes[place], labels=table)
    for place, values in _by_axis(axes, annotations, "annotations").items():
        axis, dim = axes[place], names[place]
        if values is None:
            axes[place] = replace(axis, annotations=None)
            continue
        frame = to_frame(values, dim)
        _check_length(len(frame), shape[place], dim, "rows of annotations")
        own = None if is_numbering(frame.index) else label_table(frame.index, dim)
        if own and axis.labels and (row := first_difference(axis.labels, own, memory)) is not None:
            raise ValueError(
                f"Row {row} of the annotations of {dim!r} is indexed {own.at(row)!r}, but the label there is "
                f"{axis.labels.at(row)!r}. Put the rows in the labels' order with reindex, or, if they are in it, "
                "drop their index with reset_index(drop=True)."
            )
        axes[place] = Axis(dim, axis.labels or (None if place in new_labels else own), annotation_table(frame, dim))
    return tuple(axes)
