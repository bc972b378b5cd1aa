"""Column readers for tables of pandas, Arrow and Polars, and for dask collections of unknown length."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.ingest.readers import ColumnReader, Columns
from tensor_engine.model import Array
from tensor_engine.notes import warn
from tensor_engine.runtime import Chunk, Collection, Job, Partition
from tensor_engine.sources import files_within, is_instance, require_visible
from tensor_engine.tables.names import check_width, choose_columns, folded, from_start, listed, match_dims
from tensor_engine.tables.pandas_index import PandasIndex, is_placeholder

if TYPE_CHECKING:
    from tensor_engine.tables.source import RowPartition, TableSource


def arrow_column(column: Any) -> Array:
    """Convert an Arrow array to NumPy. If it has nulls, the result is a masked array."""
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not column.null_count:
        return column.to_numpy(zero_copy_only=False)
    mask = column.is_null().to_numpy(zero_copy_only=False)
    present = column.drop_null().to_numpy(zero_copy_only=False)
    data = np.zeros(len(column), present.dtype)
    data[~mask] = present
    return np.ma.MaskedArray(data, mask)


def pandas_column(series: Any) -> Array:
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    import pyarrow as pa

    return arrow_column(pa.array(series))


def is_frame(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pyarrow", "Table", "RecordBatch")


def _rows(frame: Any, start: int, stop: int) -> Any:
    return frame.iloc[start:stop] if hasattr(frame, "iloc") else frame.slice(start, stop - start)


def _choose(
    frame: Any, columns: Sequence[Any] | None, value: Any, ndim: int, dims: Sequence[str] | None
) -> tuple[list[Any], list[int]]:
    """Choose the columns of a pandas or Arrow table that hold the coordinates, and the one that holds the values.

    Return the names of all columns and index levels, and the positions of the chosen ones among them, with that of
    `value` last. Unless `columns` names the coordinates, they are the named index levels and then the other columns.
    The levels are left out if there are `ndim` other columns and the axis names `dims` are not all found.
    """
    if hasattr(frame, "iloc"):
        stored = list(frame.columns)
        names = stored + [
            f"__index_level_{n}__" if name in (None, *stored) else name for n, name in enumerate(frame.index.names)
        ]
        levels = [i for i in range(len(stored), len(names)) if not is_placeholder(names[i])]
        names = names if levels else stored
    else:
        names = stored = frame.schema.names
        named = PandasIndex.of(frame.schema).levels
        levels = [names.index(level) for level in named if level in names and not is_placeholder(level)]
    value = from_start(value, stored)
    if columns is not None:
        return names, choose_columns(names, [from_start(column, stored) for column in columns], value, ndim)
    last = choose_columns(names, [], value, None)
    levels = [i for i in levels if i not in last]
    others = [i for i, name in enumerate(names) if i not in (*levels, *last) and not is_placeholder(name)]
    has_dims = dims and {folded(names[i]) for i in levels + others}.issuperset(map(folded, dims))
    if levels and len(others) == ndim and not has_dims:
        if len(levels) == ndim and len(others + last) > 1:  # A lone column has clearly been picked.
            warn(
                f"The columns {listed([names[i] for i in others])} are taken as the coordinates, and not the index "
                f"{listed([names[i] for i in levels])}. Say which are meant with columns=."
            )
        levels = []
    chosen = match_dims(names, levels + others, dims, "the table")
    check_width(names, len(chosen), ndim, "the table")
    return names, chosen + last


def _columns(frame: Any, positions: Sequence[int]) -> list[Array]:
    if hasattr(frame, "iloc"):
        width = frame.shape[1]
        return [
            pandas_column(frame.iloc[:, i] if i < width else frame.index.get_level_values(frame.index.names[i - width]))
            for i in positions
        ]
    return [arrow_column(frame.column(position)) for position in positions]


def _read_frame(positions: Sequence[int], frame: Any, batch: int) -> Iterator[list[Array]]:
    for start in range(0, len(frame), batch):
        yield _columns(_rows(frame, start, start + batch), positions)


def _read_arrays(arrays: Sequence[Array], batch: int) -> Iterator[list[Array]]:
    for start in range(0, len(arrays[0]), batch):
        yield [array[start : start + batch] for array in arrays]


def _with_range_index(table: Any) -> Any:
    if PandasIndex.of(table.schema).numbers is None:  # This holds for nearly every block of a stream.
        return table
    from tensor_engine.tables.frames import with_range_index

    return with_range_index(table)


class FrameReader(ColumnReader):
    count: int
    resident = True

    def __init__(
        self, frame: Any, columns: Sequence[Any] | None, value: Any, ndim: int, dims: Sequence[str] | None
    ) -> None:
        # A shallow copy keeps the columns that the frame has now, whichever the caller adds or replaces later.
        self._frame = frame = frame.copy(deep=False) if hasattr(frame, "iloc") else _with_range_index(frame)
        self._positions = _choose(frame, columns, value, ndim, dims)[1]
        self.count = len(frame)
        if value is not None:
            self.dtype = _columns(_rows(frame, 0, 1), self._positions[-1:])[0].dtype

    def borrowed(self) -> Sequence[Any]:
        frame = self._frame
        if hasattr(frame, "iloc"):
            return [frame.iloc[:, i] if i < frame.shape[1] else frame.index for i in self._positions]
        return list(map(frame.column, self._positions))  # Arrow may share the memory of a NumPy array.

    def partitions(self, length: int) -> Iterator[Columns]:
        for start in range(0, self.count, length):
            rows = _rows(self._frame, start, start + length)
            yield Partition(partial(_read_frame, self._positions, rows), len(rows), start)


def _read_source(names: Sequence[str], partition: "RowPartition", batch: int) -> Iterator[list[Array]]:
    import pyarrow as pa

    from tensor_engine.tables.source import BatchRequest

    # For numbers, only the limit on rows applies. The limit on bytes sets how often Arrow's freed pages are released.
    for rows in partition.read(BatchRequest(batch, 32 * batch * len(names), list(dict.fromkeys(names)))):
        yield [arrow_column(rows.column(name)) for name in names]
    pa.default_memory_pool().release_unused()


class TableReader(ColumnReader):
    """A reader that gives the columns `names` of a table as NumPy arrays, each with the coordinates on one axis.

    With `has_values`, the last column holds the entries' values instead. `resident` says that only the calling process
    can read the table, so that tasks in other processes have to be sent its rows.
    """

    def __init__(self, source: "TableSource", names: Sequence[str], has_values: bool, resident: bool = False) -> None:
        self._source, self._names, self.resident = source, names, resident
        self.count, self.need = source.count, replace(source.need, retained=0)
        if has_values:
            self.dtype = arrow_column(source.schema.empty_table().column(names[-1])).dtype

    def partitions(self, length: int) -> Iterator[Columns]:
        for partition in self._source.partitions(length):
            read = partial(_read_source, self._names, partition)
            yield Partition(read, partition.count, partition.start, partition.label)


def query_reader(
    query: Any, columns: Sequence[Any] | None, value: Any, ndim: int, dims: Sequence[str] | None
) -> ColumnReader:
    """Return a reader that runs a Polars LazyFrame and gives the coordinates and values in its result, in batches.

    `columns` names the coordinate columns and `value` the column of values, if there is one. The reader has a single
    partition, of unknown length.
    """
    from tensor_engine.tables.frames import frame_source

    source = frame_source(query)
    names, positions = _choose(source.schema.empty_table(), columns, value, ndim, dims)
    return TableReader(source, [names[i] for i in positions], value is not None, resident=True)


class LooseArrayReader(ColumnReader):
    """This reads NumPy arrays of any kind, including masked arrays and arrays of Python objects."""

    resident = True

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays, self.count = arrays, len(arrays[0])

    def borrowed(self) -> Sequence[Any]:
        return self._arrays

    def partitions(self, length: int) -> Iterator[Columns]:
        for number, arrays in enumerate(_read_arrays(self._arrays, length)):
            yield Partition(partial(_read_arrays, arrays), len(arrays[0]), number * length)


def _read_partition(chunks: Sequence[Chunk], positions: Sequence[int], batch: int) -> Iterator[list[Array]]:
    columns: list[Array] = []
    for chunk in map(Chunk.value, chunks):
        columns += _columns(chunk, positions) if is_frame(chunk) else [np.asanyarray(chunk)]
    if len(lengths := {len(column) for column in columns}) > 1:
        raise CoordinateError(
            f"Chunks of dask collections that should lie side by side have {min(lengths)} and {max(lengths)} rows. "
            "Call compute_chunk_sizes() on each array first."
        )
    return _read_arrays(columns, batch)


class DaskReader(ColumnReader):
    """A reader that gives the rows of dask arrays or frames as coordinates and values, a dask partition at a time.

    The columns of all `collections` are put side by side. Of a frame, only the columns at `positions` are taken.
    """

    is_in_dask = True

    def __init__(self, collections: Sequence[Any], positions: Sequence[int] = ()) -> None:
        self._collections, self._positions = collections, positions

    @classmethod
    def of_frame(
        cls, frame: Any, columns: Sequence[Any] | None, value: Any, ndim: int, dims: Sequence[str] | None
    ) -> "DaskReader":
        from dask.dataframe.dispatch import make_meta, meta_nonempty

        example = meta_nonempty(make_meta(frame))
        names, positions = _choose(example, columns, value, ndim, dims)
        # Each partition keeps its index, whose levels follow the columns that are kept.
        kept = list(dict.fromkeys(i for i in positions if i < example.shape[1]))
        order = kept + list(range(example.shape[1], len(names)))
        reader = cls([frame[[names[i] for i in kept]]], list(map(order.index, positions)))
        reader.dtype = None if value is None else _columns(example, positions[-1:])[0].dtype
        return reader

    def with_values(self, values: Any) -> "DaskReader | None":
        """Return a reader that also reads `values` as its last column, or None if they cannot be read alongside.

        They must be a dask array of unknown length with as many chunks as this reader has partitions.
        """
        first = self._collections[0]
        partitions = first.npartitions if self._positions else first.numblocks[0]
        if not (
            is_instance(values, "dask.array", "Array") and np.isnan(values.size) and values.npartitions == partitions
        ):
            return None
        reader = DaskReader([*self._collections, values], self._positions)
        reader.dtype = values.dtype
        return reader

    def for_workers(self, job: Job) -> ColumnReader:
        require_visible(
            job, (file for each in self._collections if hasattr(each, "numblocks") for file in files_within(each))
        )
        return self

    def partitions(self, length: int) -> Iterator[Columns]:
        collections = list(map(Collection, self._collections))
        across = [list(np.ndindex(getattr(each, "numblocks", ())[1:])) for each in self._collections]
        for number in range(collections[0].partitions()):
            chunks = [
                each.chunk((number, *rest)) for each, rests in zip(collections, across, strict=True) for rest in rests
            ]
            label = f"{'partition' if self._positions else 'chunk'} {number}"
            yield Partition(partial(_read_partition, chunks, self._positions), label=label, inputs=chunks)
