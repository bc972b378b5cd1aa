"""The public SparseTensor class, which adds updates, `to_anndata` and NumPy's dispatch to `BaseTensor`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from tensor_engine.api.tables import coordinate_options
from tensor_engine.execute import commit_update
from tensor_engine.formats import anndata
from tensor_engine.ingest import open_entries
from tensor_engine.plan import (
    Read,
)
from tensor_engine.runtime import Engine
from tensor_engine.storage import StorageOptions
from tensor_engine.store import Snapshot, orders_of
from tensor_engine.tables.options import TextKeywords
from tensor_engine.tensor import BaseTensor, appending, numpy_api, selecting
from tensor_engine.tensor.core import Axes
from tensor_engine.tensor.deleting import Deletion
from tensor_engine.tensor.ordering import OrderChange, order_axes


class SparseTensor(BaseTensor):
    """An immutable N-d array in which only some cells are stored. All the other cells have the `fill_value`.

    Make one with `from_coords`, `from_blocks`, `from_table`, `asarray`, `read` or `open`. Its values are booleans,
    integers, floats or complex numbers. Methods that do work run under the engine that the tensor was made with, unless
    you give them another.

    Operations are lazy and mean what they do in NumPy, with unstored cells counting as the fill value. A result without
    axes is computed at once, and is a NumPy scalar. An axis may be given by its number or its name.

    Notes
    -----
    **Indexing** takes integers, slices, ``None``, ``...``, integer and boolean arrays (also from zarr, dask or HDF5),
    ``np.ix_`` and boolean tensors. A mask whose fill value is True costs time for each of its cells, and may have up to
    2**36 of them. `gather` and `sorted_values` take a tensor as their source, too.

    **NumPy's functions** raise TypeError for a tensor, except for all ufuncs, their ``outer``, and these:

    - Shapes: ``transpose``, ``matrix_transpose``, ``moveaxis``, ``swapaxes``, ``reshape``, ``ravel``, ``expand_dims``,
      ``squeeze``, ``flip``, ``broadcast_to``, ``tile``, ``repeat``, ``take``, ``diagonal``, ``concatenate``, ``stack``,
      ``unstack``, ``roll``, ``pad``, ``tril`` and ``triu``.
    - Elementwise: ``astype``, ``copy``, ``clip``, ``round``, ``real``, ``imag``, ``where``, ``diff``, ``isclose``,
      ``nan_to_num``, ``zeros_like``, ``ones_like`` and ``full_like``.
    - Reductions: ``any``, ``all``, ``count_nonzero`` and ``linalg.norm``; and, also with the prefix ``nan``, ``sum``,
      ``prod``, ``min``, ``max``, ``mean``, ``var``, ``std``, ``argmin``, ``argmax``, ``cumsum``, ``median``,
      ``quantile`` and ``percentile``.
    - Products: ``dot``, ``matmul``, ``tensordot``, ``einsum``, ``vecdot``, ``outer`` and ``kron``.
    - Searching: ``nonzero``, ``argwhere``, ``unique_values`` and ``unique_counts``.

    **Stored entries.** An operation on one tensor keeps its entries, even those that become equal to the fill value. An
    operation on several keeps the cells that all of them store, and any other cell that differs from the new fill
    value. So ``t * u`` stores only the cells that both store.

    **Names and labels** follow their axis through indexing, transposing, elementwise operations and contractions. If
    the operands name an axis differently, the first name wins. An axis that is changed by broadcasting, `tile` or a
    reduction with ``keepdims`` keeps only its name. An axis that is changed by `reshape`, or made by index arrays that
    pick single points, has neither name nor labels. If a result has one name twice, as ``t @ t.T`` does, the second
    gets a number, as in ``cell_1``.

    **Results differ from NumPy's** in these ways:

    - Floats are summed in double precision and rounded once, so a result can be more accurate.
    - An unstored cell has exactly the fill value, so a stored -3 times an unstored 0 loses the sign of its zero.
    - In a contraction, an unstored zero adds nothing, even against an infinity or NaN, as in scipy.sparse.
    - Complex numbers are combined in another order. That decides which part of an infinite product is NaN, and which of
      several NaN a minimum or maximum returns.
    - There are no floating-point warnings.
    - ``t += 1`` binds a new tensor, and elementwise ufuncs take no ``out=``.

    Integer arithmetic wraps around, as in NumPy. Only building and appending raise OverflowError for it.

    **A stored tensor** is a snapshot of one version, which later commits do not change. It pickles as a small
    descriptor, which includes its ``storage_options``.

    Examples
    --------
    >>> t = te.from_coords([[0, 1], [1, 0], [0, 1]], [1, 5, 2], (2, 2))
    >>> t.nnz, t.todense().tolist()
    (2, [[0, 3], [5, 0]])
    """

    def _stored(self, call: str, commit_id: Any) -> Snapshot:
        """Return the version of a stored tensor that this tensor reads, so that the method named `call` can update it.

        Raise ValueError if this is not a stored tensor, and TypeError if `commit_id` is neither a string nor None.
        """
        if self._snapshot is None:
            raise ValueError(
                f"{call} makes a new version of a stored tensor, and this tensor is not one. Store this one first, "
                "with save()."
                + " If it came from drop, which is lazy, call delete on the stored tensor instead."
                * ("order" not in call)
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

        Give either coordinates and values, or another tensor by itself. The axes of a tensor are matched by name, and
        its positions by label. Its annotations are added where the store has none.

        Parameters
        ----------
        coords, values, columns, storage_options, **text_options
            The entries, as for `from_coords`. The values must fit the stored `dtype`. If the store has labels, make a
            tensor of the rows with `from_table`, using the options of the first build, and append that.
        axis
            The axis on which all the positions of an appended tensor are new, so that it is concatenated. This axis
            needs no labels, and its labels may repeat. An axis with bins or shared labels is still matched by label,
            because its labels must stay in order or equal, and it takes no `key`.
        join, key
            As in `concatenate`, `join` says how the other axes are matched, and `key` becomes the annotation
            ``source``. An append never removes stored labels, so ``"inner"`` raises if the new tensor lacks one.
        replace
            A selection as for `sel`, such as ``{"time": day}``, whose stored entries are removed in the same version.
            It may name labels that are not stored yet, and all the new entries must lie within it. If it selects only
            on `axis`, the positions are removed too. A time on an axis with a frequency must be the start of its bin.
        duplicates
            How several values for one cell of `coords` are combined. The default is the rule of the first build.
        existing
            How a new value is combined with a stored one: ``"sum"``, ``"min"``, ``"max"``, ``"replace"``, ``"keep"`` or
            ``"error"``. You must give it for a tensor that was built with other `duplicates` than the store.
        shape
            A new shape, which may be larger on any axis. Nothing is rewritten for it.
        commit_id
            A name for the batch. If the store already has this id for the same data, the call only returns the newest
            version. If it has it for other data, the call raises ValueError, unless it is the first `replace` under
            that id. Ids survive `vacuum`, and a save of a tensor that was computed from the store. Saving any other
            tensor there clears them.

        Raises
        ------
        ConflictError
            If another writer committed first, and the result could depend on the order of the two. It cannot if both
            use ``"sum"``, ``"min"``, ``"max"`` or ``"error"`` for `existing`. But an append always conflicts if it has
            `axis`, `replace` or annotations, if its batch was computed from the store, or if its coordinates have come
            to mean other cells.

        Notes
        -----
        **The default of `existing`** makes appends give what one build of all the rows would. A tensor remembers the
        `duplicates` of its build for as long as its entries are only selected, moved or converted to another type.

        - After ``"sum"`` or ``"count"``, and in a store of format 1 or 2, values are added.
        - After ``"min"``, ``"max"``, ``"first"`` or ``"last"``, a cell gets the least, the greatest, the stored or the
          new value.
        - After ``"mean"`` or ``"error"``, a cell that is already stored raises DuplicateError.
        - If the stored values were read from a file or an array, or computed, such a cell raises DuplicateError when
          the batch has labels. Otherwise the values are added.

        **New labels** that are times, bins or ordered categories go to their place in the order, and the empty bins
        before them are added. A batch with other bins than the store is refused. Categories that the store knows may be
        given as plain text. Numbers go to their place while the axis has up to 1,000 labels, as years do; on a longer
        axis they count as ids, and go to the end. Text goes to the end, and so does any label on an axis that is not in
        order.

        **Cost.** The batch is written as a new layer, and merged with the layers that are no larger than all those
        above them. A tensor of n entries thus has at most log2(n) + 1 layers, and an entry is rewritten at most that
        often. The stored labels are read to match the new ones. If a new label goes before stored ones, the layers that
        were written since those came are rewritten. Stored blocks that hold the batch's cells are read only if
        `existing` is ``"error"``, if an integer sum could come near the limits of its type, or if layers with different
        `existing` merge.

        Sums of floats are rounded to the stored type whenever layers merge, so their last digits depend on that
        grouping. Use float64 if large appended values cancel.

        Examples
        --------
        >>> log = te.from_table({"user": ["ann", "bob"], "n": [1, 2]}, "user", "n", store="log.tensor")
        >>> log = log.append(te.from_table({"user": ["bob", "cy"], "n": [10, 20]}, "user", "n"))
        >>> log.labels["user"].tolist(), log.todense().tolist()
        (['ann', 'bob', 'cy'], [1, 12, 20])
        """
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

        The positions are removed with their entries, labels and annotations, also from any axis that shares those
        labels. The remaining entries are rewritten. Earlier versions keep the data until `vacuum` removes them. On an
        axis with a frequency, whole bins are removed, so a time must be the start of its bin.

        Parameters
        ----------
        keep_labels
            Whether to remove only the entries, and leave the shape and the labels. The selection may then be on several
            axes. Removing the first positions of the first axis in this way rewrites nothing, except in further
            `orders`.
        errors
            A label that the tensor lacks raises KeyError. With ``"ignore"`` it is skipped.
        commit_id
            If the store already has this id for the same selection, the call only returns the newest version.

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
        return SparseTensor(Read(commit_update(engine, base, deletion, commit_id)), engine)

    def add_order(self, order: Axes, *, engine: Engine | None = None) -> "SparseTensor":
        """Have the store keep a copy of the entries that is sorted with another axis first, and return the new version.

        `order` is an axis or a tuple of axes, such as ``("item", "time")``. The other axes follow in their usual order.
        If the store already keeps this order, nothing is committed.

        Slices, reductions, products and transposes then read the copy wherever that is cheaper, also below elementwise
        steps. Each order takes about as much space as the tensor. Every update changes all the orders in one version,
        and sorts the entries that it writes once for each. A deletion that would otherwise rewrite nothing has to sort
        the rest of its layer.

        The first column that you select from a result such as ``t / t.sum(axis=1, keepdims=True)`` still takes a scan
        to find the totals. That tensor then keeps them for further columns.

        Raises
        ------
        ConflictError
            If the entries have been updated since this version.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3]]).with_labels(dims=["cell", "gene"]).save("genes.tensor")
        >>> t = t.add_order("gene")
        >>> t.version, t.orders, t[:, 1].todense().tolist()
        (2, ('gene',), [0, 3])
        """
        base, engine = self._stored("add_order", None), self._under(engine)
        change = OrderChange(order_axes(self, order), adds=True)
        is_new = change.applied_to(base) != orders_of(base.manifest)
        return SparseTensor(Read(commit_update(engine, base, change, None) if is_new else base), engine)

    def remove_order(self, order: Axes, *, engine: Engine | None = None) -> "SparseTensor":
        """Stop keeping one of a stored tensor's `orders`, as a new version, and return that version.

        Earlier versions still have the order, so its space is free only after `vacuum`.

        Examples
        --------
        >>> te.asarray([[1, 0], [2, 3]]).save("plain.tensor", orders=[1]).remove_order(1).orders
        ()
        """
        base, engine = self._stored("remove_order", None), self._under(engine)
        change = OrderChange(order_axes(self, order), adds=False)
        return SparseTensor(Read(commit_update(engine, base, change, None)), engine)

    def to_anndata(self, *, lazy: bool = False, engine: Engine | None = None) -> Any:
        """Return a matrix as an ``anndata.AnnData`` that scanpy can work on. The fill value must be zero.

        `X` is a ``scipy.sparse.csr_matrix`` in memory. With `lazy`, it is a dask array of such chunks, which are read
        when dask needs them; unless the tensor is stored, compute them before the engine closes. The labels and
        annotations of the two axes become `obs` and `var`, with the labels as text.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3]]).with_labels({"obs": ["a", "b"], "var": ["CD4", "CD8A"]})
        >>> t.to_anndata()["b", "CD8A"].X.toarray().tolist()
        [[3]]
        """
        return anndata.to_anndata(self, lazy, self._under(engine))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        return numpy_api.array_ufunc(ufunc, method, arguments, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return numpy_api.array_function(function, types, arguments, options)


def required(values: Any) -> Any:
    if values is None:
        raise TypeError("values is None. Give an array with a value per point, a number, or a column's name.")
    return values
