"""The methods that compute a tensor, in order to read it, keep it or convert it."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from tensor_engine import labels as labelling
from tensor_engine.errors import import_extra
from tensor_engine.execute import fill_array
from tensor_engine.model import Array
from tensor_engine.plan import (
    Read,
    explanation,
)
from tensor_engine.runtime import Engine, Job
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.storage import Location, StorageOptions
from tensor_engine.store import TensorData
from tensor_engine.tensor import labelled, scipy_output
from tensor_engine.tensor.backgrounds.settling import persisted, streamed
from tensor_engine.tensor.build import Destination, destination
from tensor_engine.tensor.core import Axes, TensorCore
from tensor_engine.tensor.dense_output import write_out
from tensor_engine.tensor.ordering import orders_to_save
from tensor_engine.tensor.sparse_chunks import to_dask
from tensor_engine.tensor.spy import spy
from tensor_engine.tensor.stream import Stream
from tensor_engine.tensor.table_stream import TableStream


class OutputMethods(TensorCore):
    def blocks(self, *, engine: Engine | None = None) -> Stream:
        """A new stream of ``(coords, values)`` blocks, in row-major order."""
        return Stream(self._under(engine), self._node_under(engine), "read", dims=self.dims)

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

    def _keep(self, place: Destination) -> Self:
        node = self._node_under(place.engine)
        with Job(place.engine) as job:
            return self._kept(place.keep(job, node, self._axes), place.engine, self._axes)

    def save(
        self,
        store: Location,
        *,
        orders: Iterable[Axes] | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
        engine: Engine | None = None,
    ) -> Self:
        """Write the tensor to a path, a URL or a zarr store, and return the stored tensor.

        The place must be new or empty. With `overwrite` it may hold a stored tensor, which gets a new version,
        so that its open readers go on. If only the labels differ from its newest version, only those are written.

        A tensor that was computed from that store keeps the store's commit ids. It raises ConflictError if the store
        has been updated since, as saving would undo those updates.

        For each axis in `orders`, the store also keeps the entries sorted with that axis first, as `add_order` does.
        An item may be a tuple of axes. By default a copy of a stored tensor has its orders, and so has a tensor that
        is saved over the store that it was computed from.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3]]).with_labels(dims=["cell", "gene"])
        >>> t.save("cells.tensor", orders=["gene"]).orders
        ('gene',)
        """
        if store is None:
            raise TypeError("store is None. Give a path, a URL or a zarr store, or use persist().")
        place = destination(store, storage_options, self._under(engine), overwrite)
        place.orders = orders_to_save(self, orders)
        return self._keep(place)

    def persist(self, *, engine: Engine | None = None) -> Self:
        """Compute a lazy tensor once, into memory or scratch space. `te.persist` computes several together."""
        if self._lazy.is_deferred:
            return type(self)(persisted([self._lazy], self._under(engine))[0], self._under(engine), self._axes)
        if isinstance(node := self._node, Read):
            node = node if (data := node.data.persisted()) is node.data else Read(data)
            return self if engine is None and node is self._node else type(self)(node, self._under(engine), self._axes)
        return self._keep(Destination(self._under(engine)))

    def _computed(self, engine: Engine | None) -> TensorData:
        node = self._like(self._node_under(engine)).persist(engine=engine)._node
        assert isinstance(node, Read)
        return node.data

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
        node = streamed(self._lazy, self._under(engine))
        if out is not None:
            return write_out(node, self._axes, out, overwrite, storage_options, self._under(engine))
        dense = np.full(self.shape, node.fill) if any(node.fill.tobytes()) else np.zeros(self.shape, self.dtype)
        fill_array(node, range(self.ndim), dense, self._under(engine))
        return dense

    def to_scipy(self, *, engine: Engine | None = None) -> Any:
        """A ``scipy.sparse.coo_array``, in memory. The fill value must be zero."""
        return scipy_output.to_coo(self._zero_filled(engine), self._under(engine))

    def tocsr(self, *, engine: Engine | None = None) -> Any:
        """A matrix as a ``scipy.sparse.csr_array``, in memory. For scanpy, use `to_anndata`."""
        return scipy_output.to_compressed(self._zero_filled(engine), self._under(engine)).tocsr()

    def tocsc(self, *, engine: Engine | None = None) -> Any:
        """A matrix as a ``scipy.sparse.csc_array``, in memory."""
        return scipy_output.to_compressed(self._zero_filled(engine), self._under(engine)).tocsc()

    def to_pandas(self, *, engine: Engine | None = None) -> Any:
        """Return all the cells of a 1-D tensor as a pandas Series, or those of a matrix as a DataFrame, in memory.

        The labels become the index and the columns, so pandas puts each value in the row that has its label. An axis
        without labels is numbered from 0. For the stored entries of any tensor as rows, use `to_table`.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3]]).with_labels({"cell": ["a", "b"], "gene": ["CD4", "CD8A"]})
        >>> t.sum("gene").to_pandas().to_dict()
        {'a': 1, 'b': 5}
        """
        if self.ndim > 2:
            raise ValueError(
                f"pandas holds one or two axes, and the tensor has {self.ndim}. Select or reduce the others, or take "
                "the stored entries as rows with to_table().collect().to_pandas()."
            )
        nbytes = self.size * self.dtype.itemsize
        check_fits_machine(nbytes, f"All the cells of the shape {self.shape}", "Select a part, or use to_table()")
        indexes = map(labelled.pandas_index, self._axes, self.shape)
        kind = labelling.pd.Series if self.ndim == 1 else labelling.pd.DataFrame
        return kind(self.todense(engine=engine), *indexes, copy=False)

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
        data = self.todense() if dense else self._like(self._lazy, labelling.unnamed(self.ndim))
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
        print(explanation(self._planned(), self._engine))
