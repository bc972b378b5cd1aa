"""Building labelled tensors from a table."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.api.axis_options import AxisOptions
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.api.tables import open_table
from tensor_engine.labels import listed, pa
from tensor_engine.labels.table_axes import plain_values
from tensor_engine.model import MAX_AXES
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.storage import Location, StorageOptions, as_file
from tensor_engine.tables.options import Reading, Role, TextKeywords, TextOptions
from tensor_engine.tensor import BuildOptions, Destination, destination

if TYPE_CHECKING:
    from tensor_engine.ingest.placed_rows import Value


def _wanted_values(values: Any, duplicates: str) -> dict[Any, tuple[Any, str]]:
    """Parse the option `values` of `from_table` into a dict of (column, rule for duplicates) by each tensor's name.

    `duplicates` is the default rule. If a single column is given, its name in the dict is None.
    """
    if isinstance(values, list | tuple) and all(isinstance(name, str) for name in values):
        values = {name: name for name in values}
    if not isinstance(values, Mapping):
        values = {None: values} if isinstance(values, str | int | None) else {}
    wanted = {name: each if isinstance(each, list | tuple) else (each, duplicates) for name, each in values.items()}
    if not wanted or not all(len(each) == 2 and isinstance(each[0], str | int | None) for each in wanted.values()):
        raise TypeError(
            "values must be a column's name, None to count rows, or a dict of (column, duplicates) by name."
        )
    return {name: (column, rule) for name, (column, rule) in wanted.items()}


def _fill_values(fill_value: Any, names: Sequence[Any]) -> dict[Any, Any]:
    """Return a dict with the fill value of each tensor that `from_table` builds, by the tensors' `names`.

    `fill_value` is one value for all, or a dict by name in which a tensor that is left out gets 0.
    """
    if not isinstance(fill_value, Mapping):
        return dict.fromkeys(names, fill_value)
    if names == [None]:
        raise TypeError("A dict of fill values needs a dict or a list as values=. For one tensor, give one number.")
    if unknown := [name for name in fill_value if name not in names]:
        raise ValueError(f"fill_value names {unknown[0]!r}, which is not an output. The outputs are {listed(names)}.")
    return {name: fill_value.get(name, 0) for name in names}


def _places(rules: Mapping[Any, str], store: Any, options: StorageOptions, engine: Engine) -> list[Destination]:
    """Return a `Destination`, in a store or in memory, for each tensor that `from_table` builds.

    `rules` has each tensor's rule for duplicates, by its name. `store` is a path, a dict of stores by name, or None.
    """
    if store is None or (names := list(rules)) == [None]:
        return [destination(store, options, engine, duplicates=rule) for rule in rules.values()]
    if not isinstance(store, Mapping):
        if not isinstance(store, str | os.PathLike) or not all(re.fullmatch(r"\w[\w .-]*", str(n)) for n in names):
            raise ValueError(
                "Several tensors go into folders of their names below store=, which needs a path and names that suit "
                "a folder. Give a dict of stores by name instead."
            )
        store = {name: as_file(store).child(str(name)).location for name in names}
    if store.keys() != set(names) or len(set(map(str, store.values()))) < len(names):
        raise ValueError(f"store must have a place of its own for each of {listed(names)}; got {store!r:.200}.")
    return [destination(store[name], options, engine, duplicates=rule) for name, rule in rules.items()]


def _value(field: Any, is_counted: bool) -> "Value":
    """Return the name and NumPy type of a table's column of values, given its Arrow `field`.

    Raise TypeError unless it holds numbers or booleans. `is_counted` says that its values are only to be counted. It
    may then hold anything, and the type is None.
    """
    from tensor_engine.ingest.placed_rows import Value

    if is_counted:
        return Value(field.name, None)
    if field.type == pa.null():  # An empty frame may have columns without a type.
        return Value(field.name, np.dtype(np.int64))
    kind = plain_values(pa.nulls(0, field.type)).type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
        raise TypeError(f"The column {field.name!r} holds {field.type}, not numbers. Give another as values=, or None.")
    return Value(field.name, np.dtype(kind.to_pandas_dtype()))


def from_table(
    table: Any,
    dims: Sequence[str] | str,
    values: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    labels: Mapping[str, Any] | None = None,
    bins: Mapping[str, Any] | None = None,
    period: Mapping[str, float] | None = None,
    shared: Sequence[str] | Sequence[Sequence[str]] | None = None,
    timezone: Any = None,
    types: Mapping[str, Any] | None = None,
    duplicates: str = "sum",
    skipna: bool = False,
    unknown: str = "raise",
    dtype: DTypeLike | None = None,
    fill_value: Any = 0,
    store: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    **text_options: Unpack[TextKeywords],
) -> Any:
    """Build a labelled tensor from a table that has a row for each entry.

    Neither the table nor its labels need to fit in memory.

    Parameters
    ----------
    table
        A pandas, Polars, Arrow or dask table, a dict of columns, a table stream, or the path of Parquet or CSV, which
        may be a folder, a pattern or a list of paths.
    dims
        The columns that become the axes. By default each axis is labelled by its column's sorted distinct values.
    values
        The column of values, or None to count rows. A dict ``{name: (column, duplicates)}``, or a list of columns,
        gives a dict of tensors from one reading. With `store`, each goes into a folder of its name below that.
    labels
        The labels that an axis is to have, as a dict by column.
    bins
        The edges of an axis's bins, as in ``np.histogram``, as a dict by column. The labels are then intervals. For
        times you may give a frequency such as ``"1D"``, and the labels are then the starts of the bins.
    unknown
        What to do with a row that is not among the `labels`, or is beyond the edges of the `bins`: ``"raise"`` an
        error, or ``"drop"`` the row.
    period
        The length after which the values of a column with edges repeat, as in ``{"lon": 360}``.
    shared
        A tuple of columns that get one set of labels, such as the two ends of an edge list, or a list of such tuples.
        Their labels stay equal through appends.
    timezone
        The zone by whose clock times are binned and labelled, such as ``"Asia/Tokyo"``. Times that have no zone are
        taken to be in this one. It is needed if the times in a text file have different UTC offsets.
    types
        The type to read a column as, such as ``str`` or ``"float32"``, or the format of its times, such as
        ``"%d/%m/%Y"``, as a dict by column. It works on tables of any kind.
    skipna
        Whether to leave out the rows that lack a key or their value. Otherwise such a row is an error. NaN counts as
        missing in every kind of table.
    fill_value
        The value of the cells that have no rows. For several tensors, it may be a dict by their names, such as
        ``{"mean": np.nan}``. Those that it leaves out get 0.
    duplicates, dtype, store, storage_options, engine
        See `from_coords`. Booleans are summed as integers.
    **text_options
        `delimiter`, `decimal`, `header`, `skip_rows` and `encoding`; see `read`, which also describes the layouts of
        text that are accepted.

    Notes
    -----
    **Types in text.** A text file is read through once at the call, so a column's type depends on all of its cells. A
    column of keys, or one that `sample` passes through, becomes numbers only if every cell prints back as it was typed.
    So a column with ``007``, ``1.10`` or ``12E59`` stays text, and so does one with both ``7`` and ``7.0``. ``true``
    and ``false`` become booleans, ISO dates and times become times, and spaces around a cell are removed.

    Values, binned columns and the coordinates of a grid must be numbers or times, written in any usual way, such as
    ``1,5``, ``13/02/2026 9:30`` or ``13 Feb 2026``. Any other cell raises an error with its line. So does a column of
    dates in which either the day or the month could come first. An empty cell is missing, and so are words such as
    ``NA``, ``NaN`` and ``null`` unless the column is text.

    **Indexes.** The named levels of a pandas or dask index are columns too, in memory and in Parquet. Unnamed levels
    are left out, and so is a level that only repeats a column.

    **Several files.** Files are read in the order of their names, with ``part.2`` before ``part.10``, and their columns
    are matched by name. Parquet files may differ in the width of a number, in time zone, in whether a column is
    categorical, and in columns that are not read. A column that a file lacks is missing in its rows. In folders such as
    ``day=1/`` below the given path, the key is a column, and gets its type as a column of text does.

    **Memory.** Each thread holds a page of up to 3 MiB for each Parquet column that it reads. Here and in `sample`, up
    to 28 MiB more count for the pages that Arrow's allocator keeps, so five long columns need a budget of 50 MiB. A
    Parquet file's footer stays in memory too. It takes about 1.2 KB for each column of each row group in each thread
    that reads it, and 1.4 KB when it is written. Reading one that does not fit raises `BudgetError`. A Polars LazyFrame
    runs once, in the client, on Polars' streaming engine, and what Polars holds is outside the budget.

    **Labels.** Ordered categories keep their order and type. Other categories are sorted as plain values, and dates
    become a DatetimeIndex. When several tensors are built, one whose column has missing values needs a sort of its own.

    **Bins.** The last bin includes its right edge, as in ``np.histogram``. Intervals may be given in place of the
    edges.

    Bins of a frequency run from the first that has a row to the last, by the clock of the column's zone. So a bin in
    which the clock changes is longer or shorter, and a day that the zone skipped has no bin. Frequencies of a fixed
    length, such as ``"7D"``, count from 1970, so that separate tables get the same bins. ``"W"`` starts on Monday, and
    ``"MS"``, ``"QS"`` and ``"YS"`` are calendar periods. As in pandas, ``"W-MON"``, ``"ME"`` and ``"QE-NOV"`` name the
    end of a period, so the weeks of ``"W-MON"`` run from Tuesday to Monday. Their labels are still their starts,
    whereas pandas' ``resample`` gives their ends.

    Examples
    --------
    >>> sales = {"shop": ["Oslo", "Bergen", "Oslo"], "year": [2026, 2025, 2026], "units": [2, 7, 3]}
    >>> t = te.from_table(sales, ["shop", "year"], "units")
    >>> t.labels["shop"].tolist(), t.todense().tolist()
    (['Bergen', 'Oslo'], [[7, 0], [0, 5]])
    """
    from tensor_engine.ingest.placed_rows import Layout
    from tensor_engine.tensor.from_rows import OutputTensor, from_rows

    dims, engine = [dims] if isinstance(dims, str) else list(map(str, dims)), resolve_engine(engine)
    if not 1 <= len(set(dims)) == len(dims) <= MAX_AXES:
        raise ValueError(f"dims must be 1 to {MAX_AXES} different columns; got {listed(dims) or 'none'}.")
    axis_options = AxisOptions(dims, labels, bins, period, shared, unknown)
    wanted = _wanted_values(values, duplicates)
    fills = _fill_values(fill_value, list(wanted))
    for _, rule in wanted.values():
        BuildOptions(rule, dtype)
    places = _places({name: rule for name, (_, rule) in wanted.items()}, store, storage_options, engine)
    roles: dict[str, Role] = {str(column): "key" for column, _ in wanted.values() if column is not None}
    roles |= {str(column): "number" for column, rule in wanted.values() if column is not None and rule != "count"}
    roles |= {dim: role for dim, role in axis_options.roles().items() if roles.get(dim) != "number"}
    reading = Reading(roles, TextOptions.of(text_options), types, timezone, alike=axis_options.groups)
    given = open_table(table, storage_options, reading, engine)
    fields, columns, outputs = list(map(given.schema.field, dims)), dict["Value", int](), []
    for (name, (column, rule)), place in zip(wanted.items(), places, strict=True):
        value = None if column is None else _value(given.schema.field(str(column)), rule == "count")
        is_counting = value is not None and rule == "sum" and value.dtype == np.bool_ and dtype is None
        options = BuildOptions(rule, np.int64 if is_counting else dtype, fills[name])
        number = None if value is None else columns.setdefault(value, len(columns))
        outputs.append(OutputTensor(number, options, place, name))
    built = from_rows(given, partial(axis_options.axes, fields), Layout(list(columns), bool(skipna)), outputs)
    made = [SparseTensor._kept(node, engine, built.axes) for node in built.nodes]
    return dict(zip(wanted, made, strict=True)) if isinstance(values, Mapping | list | tuple) else made[0]
