"""The functions that build and open sparse tensors, and that check and clean stored ones."""

import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Unpack

from numpy.typing import DTypeLike

from tensor_engine.api.sources import open_array
from tensor_engine.api.sparse_tensor import SparseTensor, required
from tensor_engine.api.tables import coordinate_options
from tensor_engine.ingest import Intake, ReaderIntake, array_entries, is_location, open_blocks, open_entries
from tensor_engine.labels import Axis
from tensor_engine.model import KeySpace, checked_shape, differs
from tensor_engine.plan import Read
from tensor_engine.runtime import Engine, Job, resolve_engine
from tensor_engine.storage import Location, StorageOptions, open_storage
from tensor_engine.store import Snapshot, Store, upkeep
from tensor_engine.tables.options import TextKeywords
from tensor_engine.tensor import BuildOptions, Destination, Stream, destination, from_intake, from_stream, labelled
from tensor_engine.tensor.ordering import orders_to_save


def build(intake: Intake, building: BuildOptions, place: Destination, axes: Sequence[Axis] = ()) -> SparseTensor:
    return SparseTensor._kept(from_intake(intake, building, place, axes), place.engine, axes)


def from_coords(
    coords: Any,
    values: Any,
    shape: Sequence[int] | int,
    *,
    duplicates: str = "sum",
    dtype: DTypeLike | None = None,
    fill_value: Any = 0,
    store: Location | None = None,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    **text_options: Unpack[TextKeywords],
) -> SparseTensor:
    """Build a tensor from unsorted entries.

    Parameters
    ----------
    coords, shape, columns, storage_options, engine, **text_options
        The entries' positions, the tensor's shape, and how to read them; see `sorted_coords`.
    values
        The value of each point: a 1-D array, an iterable of such arrays, the name of a column of `coords`, or one
        number for all points. Values stay stored even where they equal `fill_value`, and NaN is stored as a value.
    duplicates
        How to combine the values of a cell that is given several times: ``"sum"``, ``"min"``, ``"max"``, ``"mean"``,
        ``"count"``, ``"first"``, ``"last"`` or ``"error"``. Sums are exact for integers and in double precision
        otherwise. An integer total that does not fit its type raises OverflowError; widen it with `dtype`. NaN wins a
        minimum or a maximum, ``"first"`` and ``"last"`` go by the order of the input, and ``"error"`` raises a
        DuplicateError that names the cell.
    dtype
        The type to store. The default is that of the values, but int64 for counts and float64 for means of integers.
    fill_value
        The value of all other cells.
    store
        A new or empty path, URL or zarr store to keep the tensor in. Without it, the tensor lives in memory or scratch
        space for as long as it is referenced.

    Examples
    --------
    >>> te.from_coords([[0, 1], [1, 0], [0, 1]], [1, 5, 2], (2, 2), duplicates="max").todense()
    array([[0, 2],
           [5, 0]])
    """
    space, building = KeySpace(checked_shape(shape)), BuildOptions(duplicates, dtype, fill_value)
    place = destination(store, storage_options, engine, duplicates=duplicates)
    options = coordinate_options(space.ndim, columns, storage_options, text_options)
    return build(open_entries(coords, required(values), space, options), building, place)


def from_blocks(
    blocks: Any,
    shape: Sequence[int] | int,
    *,
    duplicates: str = "sum",
    dtype: DTypeLike | None = None,
    fill_value: Any = 0,
    store: Location | None = None,
    columns: Sequence[str | int] | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
    **text_options: Unpack[TextKeywords],
) -> SparseTensor:
    """Build a tensor from an iterable of ``(coords, values)`` pairs, with the options of `from_coords`.

    Without `dtype`, the first values set the type, and a later value that it cannot hold is an error. If `blocks` is a
    `Stream`, its own tasks write the tensor, and its engine is the default.

    Examples
    --------
    >>> te.from_blocks([([[1]], [4]), ([[1], [2]], [5, 6])], (3,)).todense()
    array([0, 9, 6])
    """
    space, building = KeySpace(checked_shape(shape)), BuildOptions(duplicates, dtype, fill_value)
    if isinstance(blocks, Stream):
        place = destination(store, storage_options, engine or blocks._engine, duplicates=duplicates)
        return SparseTensor(from_stream(blocks, space, building, place), place.engine)
    place = destination(store, storage_options, engine, duplicates=duplicates)
    options = coordinate_options(space.ndim, columns, storage_options, text_options)
    return build(open_blocks(blocks, space, options), building, place)


def asarray(
    x: Any,
    *,
    dtype: DTypeLike | None = None,
    fill_value: Any = None,
    store: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> SparseTensor:
    """Convert a sparse or dense array to a tensor.

    Parameters
    ----------
    x
        A scipy.sparse or pydata/sparse array, a matrix that anndata leaves in its file, or anything that `open_dense`
        takes. An AnnData gives its ``X`` with ``obs`` and ``var``, and a DataArray keeps its dims and 1-D coordinates.
    fill_value
        A dense array is scanned chunk by chunk for the cells that differ from this value, which is 0 by default. A
        sparse array keeps its own fill value, and the zeros that fill up BSR and DIA are left out.
    dtype, store, storage_options, engine
        See `from_coords`.

    Notes
    -----
    A backed matrix, such as ``anndata.read_h5ad(path, backed="r").X``, is streamed from its file, both here and when it
    is an operand of an operation.

    Examples
    --------
    >>> te.asarray(np.eye(3)).nnz
    3
    """
    if isinstance(x, SparseTensor):
        if fill_value is not None and differs(x.fill_value, fill_value):
            raise ValueError(f"The tensor's fill value is {x.fill_value}, not {fill_value}. Leave fill_value out.")
        if store is None and engine in (None, x._engine) and (dtype is None or x.dtype == dtype):
            return x
        place, building = (
            destination(store, storage_options, engine or x._engine),
            BuildOptions("sum", dtype, x.fill_value),
        )
        place.orders = orders_to_save(x, x.orders or None)
        node = from_stream(x.blocks(engine=engine), x._node.space, building, place, x._axes)
        return SparseTensor._kept(node, place.engine, x._axes)
    place = destination(store, storage_options, engine)
    array, axes = (open_array(x, storage_options), ()) if is_location(x) else labelled.unwrapped(x)
    if isinstance(array, SparseTensor):
        options = {"dtype": dtype, "fill_value": fill_value, "store": store, "storage_options": storage_options}
        return asarray(array._like(array._lazy, axes), **options, engine=engine)
    reader, shape, fill = array_entries(array, fill_value)
    intake = ReaderIntake(reader, KeySpace(checked_shape(shape)))
    return build(intake, BuildOptions("sum", dtype, fill), place, axes)


def open(
    store: Location, *, version: int | None = None, storage_options: StorageOptions = None, engine: Engine | None = None
) -> SparseTensor:
    """Open the newest version of a stored tensor, or the given `version`. Only its manifest is read.

    With credentials that may not list a bucket, the newest version is taken to be the last of the consecutive versions
    that can be read. If `vacuum` has removed the first 128, you must then give `version`.

    Examples
    --------
    >>> _ = te.from_coords([[1, 2]], [7], (3, 3), store="counts.tensor")
    >>> te.open("counts.tensor").version
    1
    """
    opened = Store(open_storage(store, storage_options))
    manifest = opened.open(None if version is None else operator.index(version))
    return SparseTensor(Read(Snapshot(opened, manifest)), resolve_engine(engine))


def verify(store: Location, *, storage_options: StorageOptions = None, engine: Engine | None = None) -> None:
    """Check every file of every version of a stored tensor, and raise `CorruptionError` if one is damaged.

    The error names the file. This also checks that all the sort orders of a version hold the same entries.
    """
    with Job(resolve_engine(engine)) as job:
        upkeep.verify(job, Store(open_storage(store, storage_options)))


def vacuum(
    store: Location,
    *,
    older_than: timedelta = timedelta(days=1),
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> None:
    """Delete the versions that were replaced more than `older_than` ago, and equally old files of failed writes.

    The newest version stays, and so does every file that the engine did not write. A reader of a deleted version, and a
    writer whose files are deleted, get `ConflictError`.
    """
    if not isinstance(older_than, timedelta):
        raise TypeError(f"older_than must be a datetime.timedelta; got {older_than!r}.")
    if older_than < timedelta(0):
        raise ValueError(f"older_than must not be negative; got {older_than}.")
    resolve_engine(engine)._check_open()
    upkeep.vacuum(Store(open_storage(store, storage_options)), older_than.total_seconds())
