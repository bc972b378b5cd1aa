"""Reads and writes AnnData's obs and var, and other columns in a tree of arrays, a stretch of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensor_engine import labels
from tensor_engine.errors import FormatError
from tensor_engine.formats.groups import Tree
from tensor_engine.formats.vector_sinks import TreeSink, encoding
from tensor_engine.labels import Arrays, Axis, Column, LabelTable, pa, pc, pd
from tensor_engine.notes import warn
from tensor_engine.runtime import DriverShare, Engine

_STEP = 2**14
_ITEM_BYTES = 160  # A short string takes about this many bytes on its way from a file to Arrow.


class FileColumn(NamedTuple):
    """A column in a zarr or HDF5 file: its name and type, its length, and a function that reads a slice into Arrow."""

    column: Column
    length: int
    read: Callable[[slice], Any]


def _arrow(values: Any, mask: Any = None) -> Any:
    if isinstance(values, pa.Array):
        if mask is not None and mask.shape != (len(values),):
            raise ValueError("a mask has another length than its values")
        valid = None if mask is None else pa.py_buffer(np.packbits(~mask, bitorder="little"))
        return pc.cast(
            pa.Array.from_buffers(values.type, len(values), [valid, *values.buffers()[1:]]), pa.large_string()
        )
    if values.dtype.kind in "OSUT":
        texts = pa.array(values.tolist(), pa.large_binary(), mask=mask, memory_pool=labels.pool())
        return pc.cast(texts, pa.large_string())
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), mask=mask)


def plain_reader(tree: Tree, path: str, name: str | None, field: str | None = None) -> FileColumn:
    """Open a 1-D array of numbers or text, or one `field` of an array of records, as the column `name`."""

    def values(span: slice) -> Any:
        return tree.column(path, span) if field is None else tree.values(path, span)[field]

    def read(span: slice) -> Any:
        if isinstance(found := values(span), pa.Array) or (found.ndim == 1 and found.dtype.kind not in "cV"):
            with suppress(pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
                return _arrow(found)
        raise FormatError(
            f"{tree.label}/{path} is not a column of UTF-8 text or of real numbers of up to 64 bits. Convert it, or "
            "read the file without labels."
        )

    tree.require(path)
    return FileColumn(labels.column_of_type(name, read(slice(0)).type), tree.length(path), read)


def _categorical(codes: FileColumn, categories: FileColumn, is_ordered: Any, where: str) -> FileColumn:
    values = categories.read(slice(None))

    def read(span: slice) -> Any:
        numbers = codes.read(span).to_numpy()
        if numbers.max(initial=-1) >= len(values):
            raise FormatError(f"{where} has codes beyond its {len(values)} categories. Write the file again.")
        return pa.array(numbers.astype(np.int32), mask=numbers < 0)

    column = Column(codes.column.name, "category", pa.int32(), categories.column, values, bool(is_ordered))
    return FileColumn(column, codes.length, read)


def _reader(tree: Tree, path: str, name: str | None) -> FileColumn:
    """Open a column in any of the encodings that anndata has written since version 0.7."""
    tree.require(path)
    where, (frame, _, last) = f"{tree.label}/{path}", path.rpartition("/")
    if tree.is_array(path):
        if f"{frame}/__categories" in tree and (old := f"{frame}/__categories/{last}") in tree:
            is_ordered = tree.attributes(old).get("ordered")
            return _categorical(plain_reader(tree, path, name), plain_reader(tree, old, None), is_ordered, where)
        return plain_reader(tree, path, name)
    attributes = tree.attributes(path)
    if (kind := str(attributes.get("encoding-type"))) == "categorical":
        codes, categories = plain_reader(tree, f"{path}/codes", name), _reader(tree, f"{path}/categories", None)
        return _categorical(codes, categories, attributes.get("ordered"), where)
    if not kind.startswith("nullable-"):
        raise FormatError(f"{where} is encoded as {kind!r}, which is not a column. Read the file without labels.")
    column, length, _ = plain_reader(tree, f"{path}/values", name)
    if str(attributes.get("na-value")) != "NaN":
        empty = pd.array([], "string") if column.is_text else pd.array(tree.values(f"{path}/values", slice(0)))
        column = labels.from_pandas(name, pd.Series(empty))[0]
    return FileColumn(
        column, length, lambda span: _arrow(tree.column(f"{path}/values", span), tree.values(f"{path}/mask", span) != 0)
    )


def table_of(readers: Sequence[FileColumn], size: int, where: str, engine: Engine) -> LabelTable | None:
    """Read columns of `size` rows into a label table, or return None if there are no columns."""
    if odd := [each for each in readers if each.length != size]:
        raise FormatError(
            f"{where} has {odd[0].length:,} items in {odd[0].column.name or 'its index'}, but the matrix has {size:,} "
            "positions there. Correct the file, or read it without labels."
        )
    row_bytes = sum((_ITEM_BYTES if each.column.is_text else 16 for each in readers), 1)
    step = max(64, DriverShare.BATCH.of(engine.memory) // row_bytes)
    stretches = ([each.read(slice(start, start + step)) for each in readers] for start in range(0, size, step))
    return labels.spooled(engine, [each.column for each in readers], stretches) if readers else None


def _old_readers(tree: Tree, frame: str) -> list[FileColumn]:
    """Open the columns of a frame from before anndata 0.7, which is one array of records with its categories in uns."""
    readers = []
    for field in tree.values(frame, slice(0)).dtype.names or ():
        reader = plain_reader(tree, frame, field, field)
        if "uns" in tree and (path := f"uns/{field}_categories") in tree:
            reader = _categorical(reader, plain_reader(tree, path, None), False, f"{tree.label}/{frame}")
        readers.append(reader)
    return readers


def read_frame(tree: Tree, frame: str, dim: str, size: int | None, engine: Engine) -> Axis:
    """Read the AnnData table `frame`, such as obs, as an axis named `dim`, whose labels are the table's index.

    The other columns become annotations. The table must have `size` rows, if that is given. If the file lacks the
    table, the axis has only its name.
    """
    if frame not in tree:
        return Axis(dim)
    if tree.is_array(frame):
        index, *columns = _old_readers(tree, frame)
    else:
        attributes = tree.attributes(frame)
        order, name = attributes.get("column-order", ()), str(attributes.get("_index", "_index"))
        names = [each.decode() if isinstance(each, bytes) else str(each) for each in np.ravel(order).tolist()]
        index = _reader(tree, f"{frame}/{name}", None if name == "_index" else name)
        columns = [_reader(tree, f"{frame}/{each}", each) for each in names]
    where, size = f"{tree.label}/{frame}", index.length if size is None else size
    return Axis(dim, table_of([index], size, where, engine), table_of(columns, size, where, engine))


def indexed_by(axis: Axis, name: str | None, where: object) -> Axis:
    """Return an axis of genes relabelled by its annotation column `name`, with its old labels kept as an annotation.

    The axis is returned unchanged if `name` is None, if it has no labels, or if they are the wanted ones already.
    `where` names the file in the error for an unknown name.
    """
    other = {"gene_ids": "gene_symbols", "gene_symbols": "gene_ids"}.get(name or "")
    if name is None or not axis.labels:
        return axis
    known, old = axis.annotation_names, axis.labels.summary[0][0]
    if name not in known:
        if name == old or other in known:  # They are the labels already.
            return axis
        raise FormatError(f"{where} has no {name!r} in var. Pick var_names= from {labels.listed(known) or 'nothing'}.")
    kept = labels.PickedTable(
        axis.labels, [0], [next(each for each in (old, other, "var_names") if each not in (None, *known))]
    )
    rest = [each for each in known if each != name]
    new = labels.PickedTable(axis.annotation([name], "var"), [0], [None])
    return Axis(axis.name, new, labels.beside([kept, axis.annotation(rest, "var") if rest else None]))


#: A function that writes a column's values from a position on.
Writer = Callable[[int, Any], None]


def _is_native(column: Column) -> bool:
    """Return whether AnnData can hold a column's type without turning it into text."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return column.is_text or (any(test(column.type) for test in tests) and not column.dtype.startswith("period"))


def _texts(columns: Sequence[Column], arrays: Arrays) -> Any:
    """Return rows as Python strings. Several columns are joined with "_" as in scanpy, and a missing value is empty."""
    if len(columns) == 1 and columns[0].is_text:
        return pc.coalesce(arrays[0], pa.scalar("", columns[0].type)).to_numpy(zero_copy_only=False)
    levels = [labels.as_index([column], [array]) for column, array in zip(columns, arrays, strict=True)]
    texts = [np.where(level.isna(), "", level.astype(str)).tolist() for level in levels]
    return np.array(list(map("_".join, zip(*texts, strict=True))), object)


def _array(sink: TreeSink, path: str, size: int, dtype: Any) -> Writer:
    target = sink.create(path, [size], dtype)
    sink.describe(path, encoding("string-array" if dtype is str else "array", "0.2.0"))
    return lambda start, values: target.__setitem__(slice(start, start + len(values)), values)


def _writer(sink: TreeSink, path: str, column: Column, size: int, has_nulls: bool) -> Writer:
    if column.categories:
        sink.describe(path, {**encoding("categorical", "0.2.0"), "ordered": column.is_ordered})
        values = column.category_values
        _writer(sink, f"{path}/categories", column.categories, len(values), False)(0, values)
        dtype: Any = np.min_scalar_type(-len(values) - 1)
        codes = _array(sink, f"{path}/codes", size, dtype)
        return lambda start, array: codes(start, labels.numbers(array, -1).astype(dtype))
    is_text, is_float = column.is_text or not _is_native(column), pa.types.is_floating(column.type)
    is_nullable = not is_float and (has_nulls or column.dtype.startswith(("string", "Int", "UInt", "boolean")))
    if is_nullable:
        kind = "string-array" if is_text else "boolean" if column.type == pa.bool_() else "integer"
        sink.describe(path, encoding(f"nullable-{kind}"))
    mask = _array(sink, f"{path}/mask", size, bool) if is_nullable else None
    dtype = str if is_text else column.type.to_pandas_dtype()
    plain = _array(sink, f"{path}/values" if is_nullable else path, size, dtype)

    def write(start: int, array: Any) -> None:
        if mask and len(array):
            mask(start, labels.missing(array))
            array = array if is_text else pc.coalesce(array, pc.cast(pa.scalar(0), array.type))
        if len(array):
            plain(start, _texts([column], [array]) if is_text else array.to_numpy(zero_copy_only=False))

    return write


def row_names(table: LabelTable | None, size: int, memory: int) -> Iterator[tuple[int, Any]]:
    """Yield an axis's labels as arrays of strings, a batch at a time, each after the position at which it starts.

    If `table` is None, the numbers from 0 up to `size` serve as the labels.
    """
    if table:
        return ((start, _texts(table.columns, arrays)) for start, arrays in table.stretches(memory, _ITEM_BYTES))
    text = f"U{len(str(size))}"
    return ((at, np.arange(at, min(at + _STEP, size)).astype(text).astype(object)) for at in range(0, size, _STEP))


def _warn_of_text(axis: Axis, frame: str) -> None:
    changed = [
        f"{frame}[{column.name!r}]"
        for column in (axis.annotations.columns if axis.annotations else ())
        if not _is_native(column.categories or column) and column.type != pa.null()
    ]
    if axis.labels and not (len(columns := axis.labels.columns) == 1 and (columns[0].categories or columns[0]).is_text):
        changed.insert(0, f"the labels of {axis.name!r}")
    if changed:
        warn(f"AnnData cannot hold the types of {', '.join(changed)}, which are written as text.")


def index_name(axis: Axis) -> str | None:
    """Return the name of an axis's labels for use as the name of an AnnData index, or None if they have no usable one.

    The labels must be a single column, whose name is no annotation's, has no "/" and does not start with a dot.
    """
    name = axis.labels.columns[0].name if axis.labels and len(axis.labels.columns) == 1 else None
    return name if name and name not in axis.annotation_names and "/" not in name and name[0] != "." else None


def write_frame(sink: TreeSink, frame: str, axis: Axis, size: int, memory: int) -> None:
    """Write an axis's labels and annotations as the AnnData table `frame`, such as obs, which has `size` rows.

    An axis without labels gets its positions as text, as in anndata.
    """
    names, index = axis.annotation_names, index_name(axis) or "_index"
    if odd := [name for name in names if "/" in name or name in ("", ".", "..", "_index", ".zattrs", ".zgroup")]:
        raise FormatError(f"AnnData cannot have a column named {odd[0]!r} in {frame}. Rename it with with_labels.")
    _warn_of_text(axis, frame)
    sink.describe(frame, {**encoding("dataframe", "0.2.0"), "_index": index, "column-order": names})
    write = _array(sink, f"{frame}/{index}", size, str)
    for start, values in row_names(axis.labels, size, memory):
        write(start, values)
    if table := axis.annotations:
        has_nulls = np.zeros(len(names), bool)
        for _, arrays in table.stretches(memory):
            has_nulls |= [bool(array.null_count) for array in arrays]
        writers = [
            _writer(sink, f"{frame}/{column.name}", column, size, bool(flag))
            for column, flag in zip(table.columns, has_nulls, strict=True)
        ]
        for start, arrays in table.stretches(memory, _ITEM_BYTES):
            for writer, array in zip(writers, arrays, strict=True):
                writer(start, array)
