"""The SparseTensor class. Its methods check their arguments and make nodes; those that do work call a sink."""

import html
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from tensor_engine import labels as labelling
from tensor_engine.errors import import_extra
from tensor_engine.execute import count_of, fill_array, scalar
from tensor_engine.ingest import is_backed, is_sparse, open_entries
from tensor_engine.labels import Axis, AxisList
from tensor_engine.model import Array, broadcast_shapes, checked_shape
from tensor_engine.plan import (
    Empty,
    Node,
    Read,
    broadcast,
    diagonal,
    explanation,
    flip,
    reshape,
    tile,
    transpose,
    walk,
)
from tensor_engine.runtime import Engine, Job, resolve_engine
from tensor_engine.sources import as_source, is_array, resolved_shape
from tensor_engine.storage import Location, StorageOptions
from tensor_engine.store import Snapshot, TensorData, commit
from tensor_engine.tables.options import TextKeywords
from tensor_engine.tensor import appending, elementwise, labelled, reductions, selecting
from tensor_engine.tensor.build import Destination, as_node, destination
from tensor_engine.tensor.deleting import Deletion
from tensor_engine.tensor.dense_output import write_out
from tensor_engine.tensor.grouping import Coarsened, GroupBy
from tensor_engine.tensor.indexing import index
from tensor_engine.tensor.reductions import Axes, integers
from tensor_engine.tensor.sparse_chunks import to_dask
from tensor_engine.tensor.spy import spy
from tensor_engine.tensor.stream import Stream
from tensor_engine.tensor.table_stream import TableStream


class SparseTensor(NDArrayOperatorsMixin):
    """An immutable N-d array of which only some cells are stored. All others have the `fill_value`.

    Make one with `from_coords`, `from_blocks`, `asarray`, `read` or `open`. Methods that do work run under the
    engine that the tensor was made with, unless they are given another. Operators, NumPy's ufuncs and many of its
    functions work on tensors, lazily.

    Indexing, changes of shape, elementwise methods and reductions are lazy too, and mean what they do in NumPy:
    unstored cells count as the fill value. Reductions accumulate floats in double precision. A result with no axes
    is computed at once and is a NumPy scalar.

    Examples
    --------
    >>> t = te.from_coords([[0, 1], [1, 0], [0, 1]], [1, 5, 2], (2, 2))
    >>> t.nnz, t.todense().tolist()
    (2, [[0, 3], [5, 0]])
    """

    def __init__(self, node: Node, engine: Engine, axes: Sequence[Axis] | None = None) -> None:
        if not isinstance(node, Node):
            raise TypeError("Make a SparseTensor with te.from_coords, te.from_blocks, te.asarray, te.read or te.open.")
        self._node, self._engine = node, engine
        self._nnz = node.nnz
        if not axes:
            axes = data.axes if isinstance(data := getattr(node, "data", None), Snapshot) else [Axis()] * node.ndim
        self._axes: AxisList = labelling.distinct(axes)
        assert len(self._axes) == node.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells, stored or not."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype

    @property
    def fill_value(self) -> Any:
        return self._node.fill

    @property
    def nnz(self) -> int:
        """The number of stored entries. After appends or operations, the first use may have to count them."""
        if self._nnz is None:
            self._nnz = count_of(self._node, self._engine)
        return self._nnz

    @property
    def density(self) -> float:
        """The share of the cells that are stored, or NaN if there are none."""
        return self.nnz / self.size if self.size else math.nan

    @property
    def nbytes(self) -> int:
        """What the coordinates and values take as NumPy arrays. Until `nnz` is known it is a bound, and no work."""
        return (self._node.max_entries if self._nnz is None else self._nnz) * (8 * self.ndim + self.dtype.itemsize)

    @property
    def dims(self) -> tuple[str, ...]:
        """A name for each axis: ``dim_0``, ``dim_1``, ... if none were given. It goes wherever an axis number does."""
        return labelling.dims_of(self._axes)

    @property
    def labels(self) -> Mapping[str, Any]:
        """A pandas Index for each axis that has labels, by the axis's name. It is read when it is first used."""
        return labelling.Labels(self._axes)

    @property
    def annotations(self) -> Mapping[str, Any]:
        """A new pandas DataFrame with a row for each position, for each axis that has annotations, by its name."""
        return labelling.Annotations(self._axes)

    def with_labels(
        self,
        labels: Mapping[Any, Any] | None = None,
        *,
        dims: Sequence[str] | Mapping[Any, str] | None = None,
        annotations: Mapping[Any, Any] | None = None,
    ) -> Self:
        """The same cells with other names, labels or annotations. What is not given stays, and None removes.

        Parameters
        ----------
        labels
            By axis: a list, array or pandas Index with a label for each position. If the tensor has no names yet,
            and there is a key for each axis, the keys become the names.
        dims
            A name for each axis, or a dict from old names to new ones. The other options use the new names.
        annotations
            By axis: a DataFrame, or a dict of columns, with a row for each position. The columns are added to those
            that the axis has, or replace those of the same name, and None for a column removes it. An index other
            than pandas' own numbering must equal the axis's labels, and becomes those if there are none.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3]]).with_labels({"cell": ["a", "b"], "gene": ["CD4", "CD8A"]})
        >>> t.dims, t.sum("cell").labels["gene"].tolist()
        (('cell', 'gene'), ['CD4', 'CD8A'])
        """
        axes = labelling.relabelled(self._axes, self.shape, labels, dims, annotations, self._engine.memory)
        return self._like(self._node, axes)

    @property
    def version(self) -> int | None:
        """The number of a stored tensor's version, from 1. None for a tensor that is not stored."""
        return self._snapshot.manifest.version if self._snapshot else None

    @property
    def _snapshot(self) -> Snapshot | None:
        """The stored version that this is, labels and all."""
        if not (isinstance(node := self._node, Read) and isinstance(node.data, Snapshot)):
            return None
        return node.data if [axis.token for axis in self._axes] == [axis.token for axis in node.data.axes] else None

    def _under(self, engine: Engine | None) -> Engine:
        return self._engine if engine is None else resolve_engine(engine)

    def _like(self, node: Node, axes: Sequence[Axis] | None = None) -> Self:
        """Without `axes`, a node of this shape has this tensor's, and any other has none."""
        checked_shape(node.shape)
        if isinstance(node, Empty):  # It has no input through which to know where it comes from.
            node = Empty(node.shape, node.fill, self._node)
        own = self._axes if node.shape == self.shape else labelling.unnamed(node.ndim)
        return type(self)(node, self._engine, own if axes is None else axes)

    def _axis(self, axis: int | str) -> int:
        """The number, from 0, of an axis that is given by its name or number."""
        return normalize_axis_index(labelling.axis_number(self._axes, axis), self.ndim)

    def _axis_tuple(self, axes: Any, option: str | None = None) -> tuple[int, ...]:
        """The same for one axis or several, none of which may come twice."""
        given = axes if np.iterable(axes) and not isinstance(axes, str) else (axes,)
        return normalize_axis_tuple([labelling.axis_number(self._axes, axis) for axis in given], self.ndim, option)

    def _result(self, result: Any, axes: Sequence[Axis] | None = None) -> Any:
        """A tensor for a node. Arrays and scalars stay as they are."""
        return self._like(result, axes) if isinstance(result, Node) else result

    def _scalar(self) -> Any:
        return scalar(self._node, self._engine)

    def _operand(self, value: Any) -> Any:
        """A node, a source, or else a constant."""
        if isinstance(value, SparseTensor):
            return value._node
        if (is_sparse(value) and value.ndim) or is_backed(value):
            return as_node(value, self._engine)
        if value is None or isinstance(value, int | float | complex | np.generic | str):
            return value
        value = value if is_array(value) else np.asarray(value)
        if not value.ndim:
            return np.array(value)
        return as_source(value)

    # Computing, keeping and converting.

    def blocks(self, *, engine: Engine | None = None) -> Stream:
        """A new stream of ``(coords, values)`` blocks, in row-major order."""
        return Stream(self._under(engine), self._node, "read", dims=self.dims)

    def to_table(self, *, engine: Engine | None = None) -> TableStream:
        """The stored entries as a table stream: a column for each axis, and `value`.

        An axis's column holds its labels, or its positions if it has none. Labels of several levels give a column each.

        Examples
        --------
        >>> te.asarray([0, 5]).with_labels({"gene": ["CD4", "CD8A"]}).to_table().collect().to_pydict()
        {'gene': ['CD8A'], 'value': [5]}
        """
        rows = labelled.LabelledRows(self._axes, self._under(engine).memory)
        return self.blocks(engine=engine)._table(rows, rows.row_bytes, rows.joined)

    def _keep(self, place: Destination) -> "SparseTensor":
        with Job(place.engine) as job:
            return kept_tensor(place.keep(job, self._node, self._axes), place.engine, self._axes)

    def save(
        self,
        store: Location,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
        engine: Engine | None = None,
    ) -> "SparseTensor":
        """Write the tensor to a path, a URL or a zarr store, and return the stored tensor.

        The place must be new or empty. With `overwrite` it may hold a stored tensor, which gets a new version,
        so that its open readers go on. If only the labels differ from its newest version, only those are written.

        A tensor that was computed from that store keeps the store's commit ids. It raises ConflictError if the store
        has been updated since, as saving would undo those updates.
        """
        if store is None:
            raise TypeError("store is None. Give a path, a URL or a zarr store, or use persist().")
        return self._keep(destination(store, storage_options, self._under(engine), overwrite))

    def persist(self, *, engine: Engine | None = None) -> "SparseTensor":
        """Compute a lazy tensor once, into memory or scratch space. `te.persist` computes several together."""
        if isinstance(self._node, Read):
            return self if engine is None else SparseTensor(self._node, resolve_engine(engine), self._axes)
        return self._keep(Destination(self._under(engine)))

    def _computed(self, engine: Engine | None) -> TensorData:
        node = self.persist(engine=engine)._node
        assert isinstance(node, Read)
        return node.data

    def _stored(self, call: str, commit_id: Any) -> Snapshot:
        """Return the stored version that this is, for a call that commits the next one."""
        if self._snapshot is None:
            raise ValueError(
                f"{call} makes a new version of a stored tensor, and this tensor is not one. Store this one first, "
                "with save(). If it came from drop, which is lazy, call delete on the stored tensor instead."
            )
        if not (commit_id is None or isinstance(commit_id, str)):
            raise TypeError(f"commit_id must be a string; got {commit_id!r}.")
        return self._snapshot

    def append(
        self,
        coords: Any,
        values: Any = None,
        *,
        axis: int | str | None = None,
        join: str | None = None,
        key: Any = None,
        replace: Mapping[Any, Any] | None = None,
        duplicates: str | None = None,
        existing: str | None = None,
        shape: Sequence[int] | None = None,
        commit_id: str | None = None,
        columns: Sequence[str | int] | None = None,
        storage_options: StorageOptions = None,
        engine: Engine | None = None,
        **text_options: Unpack[TextKeywords],
    ) -> "SparseTensor":
        """Add entries to a stored tensor as a new version, and return that version.

        The entries are coordinates and values, or another tensor by itself. Its axes are matched by name and its
        positions by label. New times go to their place in the order, and so do new numbers on an axis of up to 1,000
        labels. Other new labels go to the end of their axis.

        Parameters
        ----------
        coords, values, columns, storage_options, **text_options
            As for `from_coords`. The values must fit the tensor's `dtype`. For a tensor with labels, make a tensor of
            a table's rows with `from_table`, and append that.
        axis, join, key
            For a tensor: the axis along which all of its positions are new, so that it is concatenated. `join` matches
            the other axes, and `key` becomes the annotation `source`, both as in `concatenate`. An append removes no
            stored label, so ``"inner"`` raises if the tensor lacks one. An axis with bins or shared labels is matched
            by label even so, and takes no `key`.
        replace
            A selection as for `sel`, such as ``{"time": day}``. Its stored entries are removed first, in the same
            version. All of the new entries must lie within it. If it selects on `axis` alone, those positions go too.
        duplicates
            How the values for one cell of `coords` settle. By default they settle as when the tensor was built.
        existing
            How a value settles against a stored one: ``"sum"``, ``"min"``, ``"max"``, ``"replace"``, ``"keep"`` or
            ``"error"``. By default it follows the `duplicates` of the build. If the stored values are means, the
            default is an error, and so it is for a labelled batch if they were read or computed. It must be given for
            a tensor that was built with other `duplicates` than the stored one.
        shape
            A new shape, which may be larger on any axis.
        commit_id
            If the store has this id for the same data, the call only returns the newest version. If it has it for
            other data, that is an error, unless this is the first `replace` under that id.

        Raises
        ------
        ConflictError
            If another writer has committed first, and the result could depend on the order of the two.

        Examples
        --------
        >>> log = te.from_table({"user": ["ann", "bob"], "n": [1, 2]}, "user", "n", store="log.tensor")
        >>> log = log.append(te.from_table({"user": ["bob", "cy"], "n": [10, 20]}, "user", "n"))
        >>> log.labels["user"].tolist(), log.todense().tolist()
        (['ann', 'bob', 'cy'], [1, 12, 20])
        """
        # Only the api package knows the file formats that `coords` may name, and it imports this module.
        from tensor_engine.api.tables import coordinate_options

        base = self._stored("append", commit_id)
        if replace is not None and not (isinstance(replace, Mapping) and replace):
            raise TypeError(
                f"Say what to replace, as in replace={{{self.dims[0]!r}: labels}}; got {replace!r:.80}. To overwrite "
                "only the cells that the batch has, give existing='replace'."
            )
        replace = replace and selecting.indexers_of(self, replace, {})
        options = appending.AppendOptions(existing, replace, shape, self._under(engine))
        update: appending.Append
        if isinstance(coords, SparseTensor):
            if not (values is None and columns is None):
                raise TypeError(
                    "A tensor is appended by itself, without values or columns=. Give axis= by its name, or give other "
                    "values with the coordinates from its blocks()."
                )
            if duplicates is not None:
                raise TypeError(
                    "duplicates= is for coordinates, as a tensor has each cell once. To say how its values settle "
                    "against stored ones, give existing=."
                )
            update = appending.TensorAppend(self, coords, axis, join, key, options)
        elif not (axis is None and join is None and key is None):
            raise TypeError("axis=, join= and key= are for appending a tensor. Coordinates say where they go.")
        else:
            appending.check_are_positions(self, coords, values)
            reading = coordinate_options(self.ndim, columns, storage_options, text_options)
            open_input = partial(open_entries, coords, required(values), options=reading)
            update = appending.CoordinateAppend(self, open_input, duplicates, options)
        return SparseTensor(Read(update.commit(base, commit_id)), options.engine)

    def delete(
        self,
        indexers: Mapping[Any, Any] | None = None,
        /,
        *,
        keep_labels: bool = False,
        errors: str = "raise",
        commit_id: str | None = None,
        engine: Engine | None = None,
        **named: Any,
    ) -> "SparseTensor":
        """Remove what `sel` would select from a stored tensor, as a new version, and return that version.

        The positions go with their entries, labels and annotations, also from any axis that shares those labels.
        Earlier versions still have them until `vacuum` removes those.

        Parameters
        ----------
        keep_labels
            Whether to remove only the entries, and leave the shape and the labels. The selection may then be on
            several axes. Removing the first positions of the first axis in this way rewrites nothing.
        errors
            A label that the tensor lacks raises KeyError. With ``"ignore"`` it is passed over.
        commit_id
            If the store has this id for the same selection, the call only returns the newest version.

        Raises
        ------
        ConflictError
            If this is not the newest version.

        Examples
        --------
        >>> t = te.asarray([4, 5, 6]).with_labels({"user": ["ann", "bob", "cy"]}).save("users.tensor")
        >>> t = t.delete(user="bob")
        >>> t.version, t.labels["user"].tolist(), t.todense().tolist()
        (2, ['ann', 'cy'], [4, 6])
        """
        base, engine = self._stored("delete", commit_id), self._under(engine)
        if not (wanted := selecting.indexers_of(self, indexers, named)):
            raise TypeError(f"Say what to delete, as in delete({self.dims[0]}=labels).")
        deletion = Deletion(wanted, bool(keep_labels), errors)
        return SparseTensor(Read(commit(engine, base, deletion, commit_id)), engine)

    def drop(
        self,
        indexers: Mapping[Any, Any] | None = None,
        /,
        *,
        errors: str = "raise",
        engine: Engine | None = None,
        **named: Any,
    ) -> "SparseTensor":
        """Return a lazy tensor without the positions that `sel` would select, as in pandas and xarray.

        It never changes a store; `delete` does that. A label that the tensor lacks raises KeyError, unless `errors` is
        ``"ignore"``.

        Examples
        --------
        >>> t = te.asarray([4, 5, 6]).with_labels({"year": [2024, 2025, 2026]})
        >>> t.drop(year=2025).todense()
        array([4, 6])
        """
        t = SparseTensor(self._node, self._under(engine), self._axes)
        return selecting.drop(t, selecting.indexers_of(self, indexers, named), errors)

    def todense(
        self,
        *,
        engine: Engine | None = None,
        out: Any = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """All the cells as a NumPy array, in memory, or else written to `out` within the budget.

        `out` is a NumPy, zarr or h5py array, which is returned. A path or URL becomes a zarr group that xarray opens,
        with the labels as coordinates and the cells as the array ``value``, which is returned. With `overwrite` it
        may replace such a group.
        """
        if out is not None:
            return write_out(self._node, self._axes, out, overwrite, storage_options, self._under(engine))
        dense = (
            np.full(self.shape, self.fill_value) if any(self.fill_value.tobytes()) else np.zeros(self.shape, self.dtype)
        )
        fill_array(self._node, range(self.ndim), dense, self._under(engine))
        return dense

    def to_scipy(self, *, engine: Engine | None = None) -> Any:
        """A ``scipy.sparse.coo_array``, in memory. The fill value must be zero."""
        scipy = import_extra("scipy.sparse", "scipy")
        if self.fill_value != 0:
            raise ValueError(f"scipy has no fill value but zero, and this one is {self.fill_value}. Use to_sparse().")
        coords, values = self.blocks(engine=engine).collect()
        axes = np.ascontiguousarray(coords.T, scipy.get_index_dtype(maxval=max(self.shape)))
        array = scipy.coo_array((values, tuple(axes)), shape=self.shape)
        array.has_canonical_format = True
        return array

    def tocsr(self, *, engine: Engine | None = None) -> Any:
        """A matrix as a ``scipy.sparse.csr_array``, in memory."""
        return self.to_scipy(engine=engine).tocsr()

    def tocsc(self, *, engine: Engine | None = None) -> Any:
        """A matrix as a ``scipy.sparse.csc_array``, in memory."""
        return self.to_scipy(engine=engine).tocsc()

    def copy(self) -> Self:
        """An equal tensor. It shares the entries, which never change."""
        return self._like(self._node)

    def nonzero(self) -> tuple[Array, ...]:
        """As `te.nonzero`."""
        return np.nonzero(self)

    def to_sparse(self, *, engine: Engine | None = None) -> Any:
        """A pydata/sparse ``COO``, in memory."""
        sparse = import_extra("sparse", "sparse")
        coords, values = self.blocks(engine=engine).collect()
        axes = np.ascontiguousarray(coords.T)
        return sparse.COO(axes, values, self.shape, has_duplicates=False, sorted=True, fill_value=self.fill_value)

    def to_dask(self, *, engine: Engine | None = None) -> Any:
        """A dask array of pydata/sparse chunks with about equally many entries. A lazy tensor is computed first."""
        return to_dask(self._computed(engine), self._under(engine))

    def to_xarray(self, *, dense: bool = False) -> Any:
        """An ``xarray.DataArray`` with these dims, whose coordinates are the labels and annotations.

        Its data is the lazy tensor, or with `dense` all the cells as a NumPy array, as plotting and pandas need.
        """
        data = self.todense() if dense else self._like(self._node, labelling.unnamed(self.ndim))
        return labelled.to_xarray(data, self._axes)

    def spy(
        self, *, axes: Sequence[int | str] | None = None, bins: int = 256, ax: Any = None, engine: Engine | None = None
    ) -> Any:
        """Draw where the entries lie over two `axes`, by default the first two, from one pass. Needs matplotlib.

        Each axis is cut into at most `bins`. Returns the matplotlib Axes, which is `ax` if that is given.
        """
        return spy(self, axes=None if axes is None else self._axis_tuple(axes, "axes"), bins=bins, ax=ax, engine=engine)

    def explain(self) -> None:
        """Print the plan by which this tensor's entries are read in order, with its passes, sorts and scratch space."""
        print(explanation(self._node, self._engine))

    # Indexing and shapes.

    def __getitem__(self, key: Any) -> Any:
        return self._result(*index(self._node, self._axes, key, self._engine))

    def sel(self, indexers: Mapping[Any, Any] | None = None, /, **named: Any) -> Any:
        """Select by labels, given by axis as keywords or in one dict. An unknown label raises KeyError.

        One label that is there once drops its axis. A list gives every match of each label, in the list's order. A
        slice includes both ends. It goes by value for numbers, dates, and text that `from_table` found, wherever those
        lie on the axis. A date as text, such as ``"2026-01"``, covers all of its month or day. Booleans, one for each
        position, are a mask. The name of an annotation selects the positions that have those values. On an axis with
        bins, a value selects the bin that holds it.

        Examples
        --------
        >>> t = te.asarray([[1, 0, 2], [3, 4, 0]]).with_labels({"cell": ["a", "b"], "year": [2026, 2024, 2025]})
        >>> t.sel(cell="a", year=slice(2025, None)).todense()
        array([1, 2])
        """
        return selecting.sel(self, selecting.indexers_of(self, indexers, named))

    def groupby(self, dim: int | str, by: Any) -> GroupBy:
        """Groups of an axis's positions, to reduce with ``sum``, ``mean``, ``var``, ``std``, ``min``, ``max`` or
        ``count_nonzero``. ``agg([...])`` gives a dict of several from one scan, and ``sizes`` counts the positions.

        `by` is an annotation's name, a list of such names, or an array with a group for each position. The axis's own
        name groups equal labels. The axis keeps its name, and its labels become the sorted groups. Positions whose
        group is missing are left out.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3], [4, 0]]).with_labels(dims=["cell", "gene"])
        >>> totals = t.groupby("cell", ["T", "B", "T"]).sum()
        >>> totals.labels["cell"].tolist(), totals.todense().tolist()
        (['B', 'T'], [[2, 3], [5, 0]])
        """
        return GroupBy(self, dim, by)

    def coarsen(
        self, windows: Mapping[Any, int] | None = None, /, *, boundary: str = "exact", **named: int
    ) -> Coarsened:
        """Windows of neighbouring positions, given by axis as lengths, with the reductions of `groupby`.

        Where the windows do not divide an axis, ``boundary="trim"`` leaves the rest out, and ``"pad"`` makes it a
        shorter window. A window's label is the mean of numbers or times, the hull of intervals, and else the first.
        A window over bins that are not neighbours, as after one was deleted, raises ValueError.

        Examples
        --------
        >>> te.asarray([1, 0, 2, 5]).with_labels(dims=["day"]).coarsen({"day": 2}).sum().todense()
        array([1, 7])
        """
        return Coarsened(self, {**(windows or {}), **named} if named else windows, boundary)

    def __len__(self) -> int:
        return self.shape[0]

    def transpose(self, *axes: Any) -> Self:
        """With the axes in the given order, or else reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else self._axis_tuple(given, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"Give each of the tensor's {self.ndim} axes once; got {given}.")
        return self._like(transpose(self._node, order), [self._axes[axis] for axis in order])

    @property
    def T(self) -> Self:
        """With the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """With the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError("mT needs two or more axes, and the tensor has one.")
        return self.swapaxes(-1, -2)

    def flatten(self, order: str = "C") -> Self:
        """With all cells on one axis."""
        return self.reshape(-1, order=order)

    def take(self, indices: Any, axis: int | str | None = None, *, mode: str = "raise") -> Any:
        """As `te.take`."""
        return np.take(self, indices, axis, mode=mode)  # type: ignore[call-overload]

    def repeat(self, repeats: Any, axis: int | str | None = None) -> Self:
        """As `te.repeat`."""
        return np.repeat(self, repeats, axis)  # type: ignore[arg-type,return-value,call-overload]

    def moveaxis(self, source: Axes, destination: Axes) -> Self:
        """With some axes in new places, and the others in their order."""
        moved, places = self._axis_tuple(source), self._axis_tuple(destination)
        if len(moved) != len(places):
            raise ValueError(f"Give one destination for each source axis; got {source} and {destination}.")
        order = [axis for axis in range(self.ndim) if axis not in moved]
        for place, axis in sorted(zip(places, moved, strict=True)):
            order.insert(place, axis)
        return self.transpose(order)

    def swapaxes(self, axis1: int | str, axis2: int | str) -> Self:
        """With two axes exchanged."""
        first, second = self._axis(axis1), self._axis(axis2)
        return self.transpose([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """The same cells in another shape, of which one size may be -1. In C order no entry is touched."""
        sizes = resolved_shape(self.shape, integers(shape[0] if len(shape) == 1 else shape))
        if order not in ("C", "F"):
            raise ValueError(f'order must be "C" or "F"; got {order!r}.')
        if not sizes:
            return self._scalar()
        sizes = checked_shape(sizes)
        if order == "F":
            return self.T.reshape(sizes[::-1]).T
        return self._like(reshape(self._node, sizes), labelling.reshaped(self._axes, self.shape, sizes))

    def _with_axes(self, kept: Sequence[int | None]) -> Any:
        """Without some axes of one cell, and with new ones where `kept` has None."""
        if not kept:
            return self._scalar()
        shape = checked_shape([1 if axis is None else self.shape[axis] for axis in kept])
        return self._like(reshape(self._node, shape), [Axis() if axis is None else self._axes[axis] for axis in kept])

    def expand_dims(self, axis: Axes) -> Self:
        """With new axes of one cell. A name makes a new first axis of that name."""
        if isinstance(axis, str):
            return self[None].with_labels(dims=[axis, *self.dims])
        ndim, old = self.ndim + len(integers(axis)), iter(range(self.ndim))
        new = normalize_axis_tuple(integers(axis), ndim)
        return self._with_axes([None if place in new else next(old) for place in range(ndim)])

    def squeeze(self, axis: Axes | None = None) -> Any:
        """Without the given axes of one cell, or else all of those."""
        short = [place for place, size in enumerate(self.shape) if size == 1]
        dropped = short if axis is None else self._axis_tuple(axis)
        if not set(dropped) <= set(short):
            raise ValueError(f"Only axes of one cell can be squeezed out, and the shape is {self.shape}.")
        return self._with_axes([place for place in range(self.ndim) if place not in dropped])

    def flip(self, axis: Axes | None = None) -> Self:
        """With the cells of the given axes, or else of all, in reverse."""
        axes = range(self.ndim) if axis is None else self._axis_tuple(axis)
        spans = (range(size)[:: -1 if place in axes else 1] for place, size in enumerate(self.shape))
        return self._like(flip(self._node, axes), list(map(Axis.taken, self._axes, spans)))

    def broadcast_to(self, shape: Axes) -> Self:
        """Repeated along new axes and those of one cell."""
        sizes = checked_shape(shape)
        if broadcast_shapes(self.shape, sizes) != sizes:
            raise ValueError(f"Cannot broadcast a tensor of shape {self.shape} to {sizes}.")
        return self._like(broadcast(self._node, sizes), labelled.fitted(self._axes, sizes))

    def tile(self, reps: Axes) -> Self:
        """Repeated whole along each axis."""
        if min(integers(reps), default=0) < 0:
            raise ValueError(f"reps must not be negative; got {reps}.")
        node = tile(self._node, integers(reps))
        return self._like(node, labelled.fitted(self._axes, node.shape))

    def diagonal(self, offset: int = 0, axis1: int | str = 0, axis2: int | str = 1) -> Self:
        """The cells whose index on `axis2` is that on `axis1` plus `offset`, as the last axis.

        That has the name and the labels of `axis1`.
        """
        first, second = self._axis_tuple((axis1, axis2))
        labelling.check_diagonal(self._axes[first], self._axes[second], self._engine.memory)
        node = diagonal(self._node, operator.index(offset), first, second)
        along = self._axes[first].taken(range(self.shape[first])[max(0, -offset) :][: node.shape[-1]])
        return self._like(node, [*(each for i, each in enumerate(self._axes) if i not in (first, second)), along])

    # Elementwise operations. They map the fill value too, unless they say otherwise.

    def _apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Self:
        axes = labelled.elementwise_axes(arguments, self._engine.memory)
        node = elementwise.apply(function, list(map(self._operand, arguments)), self._engine)
        return self._like(node, labelled.fitted(axes, node.shape))

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> Self:
        """Converted as NumPy converts. `copy` changes nothing, as a tensor is immutable."""
        wanted = np.dtype(dtype).newbyteorder("=")
        if not np.can_cast(self.dtype, wanted, casting):
            raise TypeError(f"Cannot cast {self.dtype} to {wanted} by the rule {casting!r}.")
        return self._like(elementwise.cast(self._node, wanted))

    def clip(self, min: Any = None, max: Any = None) -> Self:
        """Limited to bounds that are numbers, tensors or dense arrays."""
        return self._apply(np.clip, [self, min, max])

    def round(self, decimals: int = 0) -> Self:
        """Rounded to even."""
        return self._apply(partial(np.round, decimals=decimals), [self])

    def conj(self) -> Self:
        """The complex conjugate."""
        return self._apply(np.conj, [self]) if self.dtype.kind == "c" else self

    @property
    def real(self) -> Self:
        return self._apply(np.real, [self]) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Self:
        return self._apply(np.imag, [self])

    def map_stored(self, func: Callable[..., Any], *operands: Any) -> Self:
        """Apply ``func(values, *operand_values)`` to the stored entries only. The fill value stays.

        `func` gets 1-D arrays of a few entries at a time, so it must be pure and elementwise. It is tried on a few
        small numbers first, and again on a few of the entries. If those show that it is not, ValueError is raised.
        Operands are numbers, tensors or dense arrays that broadcast to this shape, and are read only at the entries.

        Examples
        --------
        >>> t = te.asarray([[1.0, 3.0], [0.0, 0.0]])
        >>> t.map_stored(np.divide, t.sum(axis=1, keepdims=True)).todense()
        array([[0.25, 0.75],
               [0.  , 0.  ]])
        """
        axes = labelled.elementwise_axes([self, *operands], self._engine.memory)
        node = elementwise.map_stored(self._node, func, list(map(self._operand, operands)))
        return self._like(node, labelled.fitted(axes, node.shape))

    def prune(self) -> Self:
        """Without the entries that equal the fill value."""
        return self._like(elementwise.prune(self._node))

    def with_fill_value(self, fill_value: Any) -> Self:
        """The same stored entries, with another value for all other cells."""
        return self._like(elementwise.with_fill(self._node, fill_value))

    def dot(self, other: Any) -> Any:
        """As `te.dot`."""
        return np.dot(self, other)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"A tensor of {self.size} cells has no single truth value. Use any() or all().")
        return bool(self._scalar())

    def __pow__(self, other: Any) -> Any:
        # For some exponents, NumPy's operator calls another ufunc than `power`, which gives another type.
        is_number = isinstance(other, int | float | np.number)
        return self._apply(operator.pow, [self, other]) if is_number else super().__pow__(other)

    def _rebind(self, other: Any) -> Any:
        """A tensor is immutable, so this has Python turn ``t += 1`` into ``t = t + 1``."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _rebind
    __ilshift__ = __irshift__ = __iand__ = __ixor__ = __ior__ = _rebind

    # Reductions.

    def sum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The sum. Integers wrap around as in NumPy.

        Examples
        --------
        >>> te.asarray([[1, 0], [2, 3]]).sum(axis=0).todense()
        array([3, 3])
        """
        return reductions.accumulate(self, np.sum, axis, dtype, keepdims)

    def prod(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The product."""
        return reductions.accumulate(self, np.prod, axis, dtype, keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The least value, or NaN if there is one."""
        return reductions.extreme(self, np.minimum, axis, keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The greatest value, or NaN if there is one."""
        return reductions.extreme(self, np.maximum, axis, keepdims)

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Whether any cell is true."""
        return reductions.extreme(self.astype(bool), np.logical_or, axis, keepdims)

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Whether every cell is true."""
        return reductions.extreme(self.astype(bool), np.logical_and, axis, keepdims)

    def count_nonzero(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The number of cells that are not zero."""
        return reductions.count_nonzero(self, axis, keepdims)

    def mean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The mean."""
        return reductions.mean(self, False, axis, dtype, keepdims)

    def var(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        """The variance, computed in a numerically stable way."""
        return reductions.spread(self, False, False, axis, dtype, ddof, keepdims)

    def std(
        self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        """The standard deviation."""
        return reductions.spread(self, True, False, axis, dtype, ddof, keepdims)

    def argmin(self, axis: int | str | None = None, *, keepdims: bool = False) -> Any:
        """The index of the first least value. Over 2**63 cells or more it is a Python int."""
        return reductions.position(self, np.minimum, axis, keepdims)

    def argmax(self, axis: int | str | None = None, *, keepdims: bool = False) -> Any:
        """The index of the first greatest value. Over 2**63 cells or more it is a Python int."""
        return reductions.position(self, np.maximum, axis, keepdims)

    def norm(self, ord: float | str | None = None, *, axis: Axes | None = None, keepdims: bool = False) -> Any:
        """As ``np.linalg.norm``, without the matrix norms that need singular values.

        The default, the root of the sum of squares, may be over any axes.
        """
        return reductions.norm(self, ord, axis, keepdims)

    def nansum(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The sum of the cells that are not NaN."""
        return reductions.without_nan(self, 0).sum(axis, dtype=dtype, keepdims=keepdims)

    def nanmean(self, axis: Axes | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
        """The mean of the cells that are not NaN."""
        return reductions.mean(self, self.dtype.kind in "fc", axis, dtype, keepdims)

    def nanmin(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The least of the cells that are not NaN."""
        return reductions.extreme(self, np.fmin, axis, keepdims)

    def nanmax(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """The greatest of the cells that are not NaN."""
        return reductions.extreme(self, np.fmax, axis, keepdims)

    # Protocols.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        from tensor_engine.tensor import numpy_api  # It imports this module.

        return numpy_api.array_ufunc(ufunc, method, arguments, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        from tensor_engine.tensor import numpy_api  # It imports this module.

        return numpy_api.array_function(function, types, arguments, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "A SparseTensor is never made dense by accident. Call todense() if it fits in memory. A scipy matrix on "
            "the left of @ or * tries to; convert that one instead, as in te.asarray(matrix) @ t."
        )

    def _facts(self) -> dict[str, object]:
        """Those that are known without work."""
        facts: dict[str, object] = {"shape": self.shape, "dtype": self.dtype}
        if labelling.has_names(self._axes):
            details = (f" [{text}]" if (text := labelling.describe(axis)) else "" for axis in self._axes)
            facts["dims"] = f"({', '.join(map(operator.add, self.dims, details))})"
        if self._nnz is not None:
            facts["nnz"] = self._nnz
        facts["fill_value"] = self.fill_value
        if self._snapshot:
            facts |= {"version": self.version, "store": self._snapshot.store}
        return facts

    def __repr__(self) -> str:
        lazy = "" if isinstance(self._node, Read) else ", lazy"
        return f"<SparseTensor {', '.join(f'{name}={fact!s}' for name, fact in self._facts().items())}{lazy}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(str(fact))}</td></tr>" for name, fact in self._facts().items()
        )
        return f'<table><tr><th colspan="2">SparseTensor</th></tr>{rows}</table>'

    def __reduce__(self) -> tuple[Any, ...]:
        # With each node after its inputs, pickle does not recurse along a chain.
        return _restored, (walk([self._node]), self._engine, self._axes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseTensor":
        return self

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return "SparseTensor", self._node.fingerprint, [axis.token for axis in self._axes]


def kept_tensor(node: Read, engine: Engine, axes: Sequence[Axis]) -> SparseTensor:
    """For what `Destination.keep` gave. A stored tensor reads its labels from its store."""
    return SparseTensor(node, engine, None if isinstance(node.data, Snapshot) else axes)


def _restored(nodes: Sequence[Node], engine: Engine, axes: AxisList | None = None) -> SparseTensor:
    return SparseTensor(nodes[-1], engine, axes)


def required(values: Any) -> Any:
    if values is None:
        raise TypeError("values is None. Give an array with a value per point, a number, or a column's name.")
    return values
