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
        """Return a new stream of the stored entries as ``(coords, values)`` blocks, in row-major order."""
        return Stream(self._under(engine), self._node_under(engine), "read", dims=self.dims)

    def to_table(self, *, engine: Engine | None = None) -> TableStream:
        """Return the stored entries as a table stream, with a column for each axis and the column ``value``.

        An axis's column holds its labels, or its positions if it has none. Labels with several levels give a column for
        each. If the labels of the axes after the first take over a sixth of the budget, they are joined with the
        entries in scratch space.

        After an operation such as centring, the commonest value of the unstored cells becomes the fill value, and every
        cell that differs from it counts as stored. ``t - t.mean(axis=0)`` therefore has a row for most of its cells.
        The cells without a row have the tensor's `fill_value`, which need not be zero.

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
        """Write the tensor as a stored tensor, and return that. For a file in another format, use `te.write`.

        Parameters
        ----------
        store
            A path, a URL or a zarr store, which must be new or empty.
        orders
            Axes, or tuples of axes, by which the store also keeps the entries sorted, as `add_order` describes. By
            default, a copy of a stored tensor has the same orders, and so has a tensor that is saved over the store
            that it was computed from. Pass ``[]`` to drop them.
        overwrite
            Whether `store` may hold a stored tensor. That gets a new version, so its open readers can go on. If only
            the labels differ from its newest version, only those are written. A tensor that was computed from the store
            keeps the store's commit ids.

        Raises
        ------
        ConflictError
            If the tensor was computed from a version of `store` that is no longer the newest, because saving would undo
            the later updates. To go back on purpose, save the old version to a new place, and save that copy over the
            store.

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
        """Return all the cells as a NumPy array in memory, or write them to `out` within the budget.

        `out` may be a NumPy, zarr or h5py array, which is returned. A path or URL becomes a zarr group that xarray
        opens, with the labels as coordinates and the cells as the array ``value``, which is returned. With `overwrite`,
        it may replace such a group.
        """
        node = streamed(self._lazy, self._under(engine))
        if out is not None:
            return write_out(node, self._axes, out, overwrite, storage_options, self._under(engine))
        dense = np.full(self.shape, node.fill) if any(node.fill.tobytes()) else np.zeros(self.shape, self.dtype)
        fill_array(node, range(self.ndim), dense, self._under(engine))
        return dense

    def to_scipy(self, *, engine: Engine | None = None) -> Any:
        """Load the tensor into memory as a ``scipy.sparse.coo_array``. The fill value must be zero.

        scipy cannot hold float16, so that becomes float32, here and in `tocsr` and `tocsc`.
        """
        return scipy_output.to_coo(self._zero_filled(engine), self._under(engine))

    def tocsr(self, *, engine: Engine | None = None) -> Any:
        """Load a matrix into memory as a ``scipy.sparse.csr_array``. For scanpy, use `to_anndata`."""
        return scipy_output.to_compressed(self._zero_filled(engine), self._under(engine)).tocsr()

    def tocsc(self, *, engine: Engine | None = None) -> Any:
        """Load a matrix into memory as a ``scipy.sparse.csc_array``."""
        return scipy_output.to_compressed(self._zero_filled(engine), self._under(engine)).tocsc()

    def to_pandas(self, *, engine: Engine | None = None) -> Any:
        """Return all the cells of a 1-D tensor as a pandas Series, or those of a matrix as a DataFrame, in memory.

        The labels become the index and the columns, and an axis without labels is numbered from 0. Use this to fill a
        column, as in ``obs["n"] = t.sum("var").to_pandas()``, so that pandas matches the rows by label. Assigning the
        tensor itself raises TypeError. For the stored entries of any tensor as rows, use `to_table`.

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
        """Return the coordinates of the cells that are not zero, with an array for each axis, as `te.nonzero` does."""
        return np.nonzero(self)

    def to_sparse(self, *, engine: Engine | None = None) -> Any:
        """Load the tensor into memory as a pydata/sparse ``COO``."""
        sparse = import_extra("sparse", "sparse")
        coords, values = self.blocks(engine=engine).collect()
        axes = np.ascontiguousarray(coords.T)
        return sparse.COO(axes, values, self.shape, has_duplicates=False, sorted=True, fill_value=self.fill_value)

    def to_dask(self, *, engine: Engine | None = None) -> Any:
        """Return a dask array of pydata/sparse chunks that have about equally many entries.

        The chunks are cut along the first axis that has several positions, and a single row is never cut. A lazy tensor
        is computed first. Unless the tensor is stored, compute the array before the engine closes.
        """
        return to_dask(self._computed(engine), self._under(engine))

    def to_xarray(self, *, dense: bool = False) -> Any:
        """Return an ``xarray.DataArray`` whose coordinates are the labels and annotations.

        Its data is the lazy tensor, which xarray can index, transpose and reduce. With `dense`, it is a NumPy array of
        all the cells, as the DataArray's ``plot()`` and ``to_pandas()`` need.
        """
        data = self.todense() if dense else self._like(self._lazy, labelling.unnamed(self.ndim))
        return labelled.to_xarray(data, self._axes)

    def spy(
        self, *, axes: Sequence[int | str] | None = None, bins: int = 256, ax: Any = None, engine: Engine | None = None
    ) -> Any:
        """Draw where the entries lie over two `axes`, by default the first two, and return the matplotlib Axes.

        This takes one pass. Each axis is cut into at most `bins` ranges. Without `ax`, a new figure is made.
        """
        return spy(self, axes=None if axes is None else self._axis_tuple(axes, "axes"), bins=bins, ax=ax, engine=engine)

    def explain(self) -> None:
        """Print the plan that reads this tensor's entries in order, with its passes, sorts and scratch space.

        The scratch space is counted before compression. Reading a result that fits in memory does not count as a pass.

        Notes
        -----
        The plan depends on the order of the entries, and on what fits the budget. An accumulator may take about a third
        of the budget, and the operands that are held whole may take a quarter together.

        These never need a sort: `reshape`, `drop`, `te.split`, `tril`, `triu`, `te.mttkrp`, slices with positive steps,
        and masks and ascending indices that fit. `unique_values` and `unique_counts` always sort each block's distinct
        values. For the other operations, it depends:

        - `transpose` needs one sort for a whole chain of them. It needs none if it is undone, if the store keeps that
          order, or if a reduction, a contraction, `nnz` or `todense` follows.
        - `flip`, `diagonal` and other index arrays need one sort if an order is needed afterwards.
        - `broadcast_to`, `tile` and `repeat` need one sort unless the tensor fits.
        - Elementwise steps need a sort for each operand that is in another order. A broadcast operand, such as row or
          column totals, needs two sorts unless it fits or spans the leading axes.
        - A reduction needs one sort unless the kept axes lead in the entries' order or the result fits. `argmin` and
          `argmax` also need the entries to be in order by some axes. `groupby` and `coarsen` need one sort unless the
          result fits.
        - `align`, and `sel` in another order, need one sort unless the labels keep their order or move only within rows
          that fit.
        - `concatenate` needs one sort only for more than eight tensors on another axis than the first.
        - `roll`, `pad` and `diff` need one sort unless the entries are in order.
        - A product with a dense operand needs one or two sorts, unless that operand fits and the result fits or its
          rows lead.
        - A product of two tensors is computed a row at a time, so what follows it needs nothing on disk. It sorts the
          left side unless its rows lead, and the right side unless its shared axes lead. A right side that does not fit
          is taken in panels, each of which reads the left side again, and the panels are merged. With very many panels,
          or keys of over 64 bits, the entries are paired and the products sorted, which is much slower.
        - A masked product also sorts the mask, unless that has the result's order or both factors are dense and fit.
          Otherwise, a dense second factor costs two sorts of the mask's cells.
        - Operations on fibres need no sort along the last axis of entries that are in order. Otherwise `cumsum`,
          `rolling` and `map_rows` need one, and another if the result is needed in order. `te.topk` needs up to two,
          the second of the best entries only. Quantiles and `te.rank_test` need one, and `te.rank` up to three; see
          also `te.median`.

        Slices are passed down through other operations. A tensor that appears several times in a plan is computed once.
        A chain that reads more than eight tensors side by side, or has more than 40 steps, is computed in stages, each
        of which is freed once the next has read it.
        """
        print(explanation(self._planned(), self._engine))
