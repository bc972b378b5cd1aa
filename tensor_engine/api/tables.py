"""Finding the files of a table, and opening a path as coordinates."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from tensor_engine.api.sources import open_array
from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import Request
from tensor_engine.formats.registry import container_of, identify
from tensor_engine.formats.signatures import is_zarr, missing, suffix_of
from tensor_engine.ingest import InputOptions
from tensor_engine.runtime import Engine
from tensor_engine.storage import File, Location, StorageOptions, as_file
from tensor_engine.tables.options import Reading, TextKeywords, TextOptions
from tensor_engine.tensor import TableStream

if TYPE_CHECKING:
    from tensor_engine.tables.source import TableSource


def table_files(whole: File) -> list[File]:
    """Return the files of a table: the one at a path, or those that are in a folder or match a pattern.

    Raise FormatError if they have different suffixes, unless all are Parquet.
    """
    files = whole.expand()
    kinds = {suffix_of(file)[0] for file in files}
    if len(kinds) > 1 and any(container_of(file) != "parquet" for file in files):
        raise FormatError(
            f"{whole} has files of several kinds: {', '.join(sorted(kinds)[:10])}. "
            "Give the path of one file, or a pattern such as folder/*.csv."
        )
    return files


def _open_coords(storage_options: StorageOptions, text: TextOptions, location: Location, options: InputOptions) -> Any:
    """Open the coordinates at `location`, and return a reader of rows for Parquet or text, or else a dense array.

    `options` says which columns to read, and `text` how a text file is laid out.
    """
    is_path = isinstance(location, str | os.PathLike)
    whole = as_file(location, storage_options) if is_path else None
    if whole is None or is_zarr(whole) or not (files := table_files(whole)):
        return open_array(location, storage_options)
    if (kind := container_of(files[0])) == "parquet":
        from tensor_engine.formats import parquet
        from tensor_engine.tables.parquet import read_footers

        text.refuse("Parquet")
        return parquet.open_entries(read_footers(files), *options.choice)[0]
    if kind != "text":
        return open_array(location, storage_options)

    from tensor_engine.formats.delimited import TextReader
    from tensor_engine.tables.text.lines import Text

    texts = [Text.of(file, text.encoding) for file in files]
    if not (format := identify("text", texts[0], Request())).is_table:
        raise FormatError(f"{files[0]} is a tensor in {format.name} format, not a table of coordinates. Use te.read.")
    request = Request(
        options.shape,
        columns=options.columns,
        value_column=options.value,
        dims=options.dims,
        is_unbounded=options.is_unbounded,
        **asdict(text),
    )
    return TextReader(texts, request, format.name, options.ndim)


def column_list(columns: Any) -> list[Any] | None:
    return [columns] if isinstance(columns, str) else None if columns is None else list(columns)


def coordinate_options(
    ndim: int, columns: Any, storage_options: StorageOptions, text: TextKeywords, dims: tuple[str, ...] | None = None
) -> InputOptions:
    """Return the `InputOptions` for reading the coordinates of points on `ndim` axes from what a caller gave.

    `columns` picks the columns of a table, and `dims` has the names of the axes. If the coordinates are given as a
    path, it is opened with `storage_options`, and a text file is parsed with the options in `text`.
    """
    return InputOptions(
        ndim, partial(_open_coords, storage_options, TextOptions.of(text)), column_list(columns), dims=dims
    )


def _in_files(paths: Sequence[Any], options: StorageOptions, reading: Reading, engine: Engine) -> "TableSource":
    """Open the Parquet or text files at `paths` as one table."""
    from tensor_engine.tables.parquet import ParquetSource, read_footers

    files: list[File] = []
    for whole in (as_file(path, options) for path in paths):
        if not (found := table_files(whole)):
            raise missing(whole)
        files += found
    if (kind := container_of(files[0])) == "parquet":
        reading.text.refuse("Parquet")
        return ParquetSource(read_footers(files), reading)
    if kind != "text" and suffix_of(files[0])[0] != ".zip":
        raise FormatError(f"{files[0]} is not Parquet or delimited text. Save the table as one of those.")

    from tensor_engine.tables.text.lines import Text
    from tensor_engine.tables.text.source import TextSource

    return TextSource([Text.of(file, reading.text.encoding) for file in files], reading, engine)


def open_table(table: Any, options: StorageOptions, reading: Reading, engine: Engine) -> "TableSource":
    """Open a table with named columns, of any library, or in the files at a path or at a list of paths."""
    from tensor_engine.tables.conversion import as_asked
    from tensor_engine.tables.frames import frame_source, narrowed
    from tensor_engine.tables.source import FedSource

    paths = table if isinstance(table, list | tuple) and table else [table]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return as_asked(_in_files(paths, options, reading, engine), reading)
    reading.text.refuse("a table in memory")
    if isinstance(table, TableStream):
        return as_asked(FedSource(table._rows.schema, lambda size: table._with_index()), reading)
    return as_asked(frame_source(narrowed(table, reading)), reading)
