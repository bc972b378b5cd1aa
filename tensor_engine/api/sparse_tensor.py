"""The public SparseTensor class. It adds to `BaseTensor` what needs file formats, and NumPy's dispatch."""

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

    def _stored(self, call: str, commit_id: Any) -> Snapshot:
        """Return the stored version that this is, for a call that commits the next one."""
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
        return SparseTensor(Read(commit_update(engine, base, deletion, commit_id)), engine)

    def add_order(self, order: Axes, *, engine: Engine | None = None) -> "SparseTensor":
        """Keep a stored tensor's entries also sorted with another axis first, as a new version, and return that.

        `order` is an axis or a tuple of axes. Slices and reductions along it, products and transposes then read that
        copy where it is cheaper. Each order takes about as much space as the tensor, and every update keeps it whole.
        If the entries are kept in this order already, nothing is committed.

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
