"""Checks the labels of operands against each other, and converts labels to and from other libraries' objects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.errors import import_extra
from tensor_engine.ingest import is_sparse
from tensor_engine.labels import Axis, AxisList
from tensor_engine.labels.tables import is_held, is_shuffled
from tensor_engine.model import Array
from tensor_engine.notes import warn
from tensor_engine.runtime import DriverShare
from tensor_engine.sources import is_instance


def operand_axes(operand: Any) -> AxisList | None:
    """Return the axes of a tensor or of a pandas object, or None for any other operand."""
    if isinstance(axes := getattr(operand, "_axes", None), tuple):
        return axes
    if not is_instance(operand, "pandas", "Series", "DataFrame"):
        return None
    found = []
    for index in operand.axes:
        try:
            found.append(Axis(None, None if labels.is_numbering(index) else labels.label_table(index, "")))
        except TypeError:  # No tensor has such labels, and the operand's values may serve all the same.
            found.append(Axis())
    return tuple(found)


def labelled_operands(operands: Sequence[Any]) -> list[AxisList | None]:
    """Return the names and labels of each operand's axes, with None for one that is no tensor or pandas object.

    If no tensor among the operands has named axes, return an empty list, as there is then nothing to check.
    """
    if not any(isinstance(axes := getattr(each, "_axes", None), tuple) and labels.has_names(axes) for each in operands):
        return []
    return list(map(operand_axes, operands))


def without_pandas_labels(axis: Axis, alike: Sequence[Axis]) -> Axis:
    """Return the `axis` of an operation's result, without labels unless a tensor among the operands had labels.

    `alike` are the operands' axes that were merged into it. The index of a pandas operand is thus checked against a
    tensor's labels, but never becomes the labels of the result.
    """
    return axis if any(each.labels and each.name is not None for each in alike) else replace(axis, labels=None)


def merged_axis(alike: Sequence[tuple[Axis, int]], memory: int) -> Axis:
    """Merge the axes of several operands that line up in an operation, and return the name and labels of the result's.

    `alike` has each axis with its length. Raise if their labels disagree. Labels that only pandas operands have are not
    kept.
    """
    return without_pandas_labels(labels.met(alike, memory), [axis for axis, _ in alike])


def elementwise_axes(operands: Sequence[Any], memory: int) -> AxisList:
    """Merge the names and labels of elementwise operands, and return them as the last axes of the result.

    There are as many axes as the labelled operands have. Raise if their labels disagree.
    """
    known = [(axes, each.shape) for axes, each in zip(labelled_operands(operands), operands, strict=False) if axes]
    return tuple(
        merged_axis([(axes[place], shape[place]) for axes, shape in known if len(shape) >= -place], memory)
        for place in range(-max((len(axes) for axes, _ in known), default=0), 0)
    )


def fitted(axes: Sequence[Axis], shape: Sequence[int]) -> AxisList:
    """Pad `axes` with unnamed leading axes to match `shape`, and drop the labels of any whose length was broadcast."""
    padded = (*labels.unnamed(len(shape) - len(axes)), *axes)
    return tuple(
        axis if (table := axis.labels or axis.annotations) is None or table.length == size else axis.bare
        for axis, size in zip(padded, shape, strict=True)
    )


def _of_data_array(array: Any, dim: Any) -> Axis:
    levels = array.indexes[dim].names if dim in array.indexes else ()
    tables: list[labels.LabelTable | None] = []
    for name in (dim, *(name for name in array.coords if array[name].dims == (dim,) and name not in (dim, *levels))):
        try:
            if name == dim:
                tables.append(labels.label_table(array.get_index(dim), str(dim)) if dim in array.indexes else None)
            else:
                values = array[name].variable.to_index_variable().to_index()
                tables.append(labels.annotation_table(labels.pd.DataFrame({str(name): values}), str(dim)))
        except TypeError as error:
            warn(f"The coordinate {name!r} is left out. {error}")
            tables.append(None)
    return Axis(str(dim), tables[0], labels.beside(tables[1:]))


def unwrapped(given: Any) -> tuple[Any, Sequence[Axis]]:
    """Return the cells and the axes of an AnnData or a DataArray. Anything else is returned as it is, with no axes."""
    if is_instance(given, "anndata", "AnnData"):
        if given.X is None:
            raise ValueError("The AnnData has no X. Set it to the layer that you mean.")
        frames = {"obs": given.obs, "var": given.var}.items()
        return given.X, [
            Axis(dim, labels.label_table(f.index, dim), labels.annotation_table(f, dim)) for dim, f in frames
        ]
    if not is_instance(given, "xarray", "DataArray"):
        return given, ()
    axes = labels.distinct([_of_data_array(given, dim) for dim in given.dims])
    is_plain = labels.dims_of(axes) == labels.dims_of(labels.unnamed(given.ndim)) and not given.coords
    # Asking a DataArray for its data would load one that is still in its file, and only `_data` tells which it is.
    data = given.variable._data
    return data if hasattr(data, "_axes") or is_sparse(data) else given, labels.unnamed(
        given.ndim
    ) if is_plain else axes


def to_xarray(data: Any, axes: Sequence[Axis]) -> Any:
    """Wrap `data` in a DataArray. Annotations become coordinates, prefixed with the axis's name if theirs is taken."""
    xarray, dims = import_extra("xarray", "xarray"), labels.dims_of(axes)
    array = xarray.DataArray(data, dims=dims)
    for dim, index in labels.Labels(axes).items():
        if index.nlevels > 1:
            names = [
                f"{dim}_{n}" if name in (None, *dims, *array.coords) else name for n, name in enumerate(index.names)
            ]
            array = array.assign_coords(xarray.Coordinates.from_pandas_multiindex(index.set_names(names), dim))
        else:
            array = array.assign_coords({dim: (dim, index)})
    for dim, frame in labels.Annotations(axes).items():
        for name, column in frame.items():
            while name in dims or name in array.coords:
                name = f"{dim}_{name}"
            has_zone = is_instance(column.dtype, "pandas", "DatetimeTZDtype")
            array = array.assign_coords({name: (dim, column.array if has_zone else column.to_numpy())})
    return array


def pandas_index(axis: Axis, size: int) -> Any:
    """Return an axis's labels as an Index, named after the axis if unnamed, or a RangeIndex if it has no labels."""
    if axis.labels is None:
        return labels.pd.RangeIndex(size)
    index = axis.labels.index.copy()
    return index.rename(axis.name) if index.names == [None] else index


class LabelledRows:
    """Converts coordinates and values to an Arrow record batch that has labels in place of the coordinates.

    Labels are kept in memory if they take only a small share of the budget `memory`.
    """

    def __init__(self, axes: Sequence[Axis], memory: int) -> None:
        self._dims, self._tables = labels.dims_of(axes), [axis.labels for axis in axes]
        self.row_bytes = sum(3 * table.row_bytes + 24 for table in self._tables if table)
        #: These are the labels, by axis, that are too many to hold and are not read in order. The caller joins them.
        self.joined: dict[int, labels.LabelTable] = {}
        room = DriverShare.ROW_LABELS.of(memory)
        # The last axes go first. The positions of the first ascend, so each batch reads few of its labels.
        for place, table in reversed(list(enumerate(self._tables))):
            if not table:
                continue
            is_in_order = not place and not is_shuffled(table)
            if (nbytes := table.length * table.row_bytes) <= (room // 8 if is_in_order else room):
                room -= nbytes
                self._tables[place] = labels.HeldTable(table.columns, table.whole())
            elif not (is_in_order or is_held(table)):
                self.joined[place] = table
        if "value" in self._dims:
            raise ValueError(
                "An axis is named 'value', as the column of the values is. Rename it with with_labels(dims=...)."
            )

    def __call__(self, arrays: Sequence[Array], found: Mapping[int, labels.Arrays] | None = None) -> Any:
        from tensor_engine.tables.output_columns import columns_of, record_batch

        columns: list[tuple[str, Any]] = []
        for place, (dim, table) in enumerate(zip(self._dims, self._tables, strict=True)):
            positions = np.ascontiguousarray(arrays[0][:, place])
            if table is None:
                columns += columns_of(dim, positions)
                continue
            own = found[place] if found and place in found else table.take(positions)
            for level, (column, array) in enumerate(zip(table.columns, own, strict=True)):
                is_taken = column.name in (None, "value", *self._dims, *dict(columns))
                name = dim if len(table.columns) == 1 else f"{dim}_{level}" if is_taken else str(column.name)
                columns.append((name, column.to_arrow(array)))
        return record_batch([*columns, *columns_of("value", arrays[1])])
