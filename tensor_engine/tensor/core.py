"""The base class of tensors, which holds a node, an engine and the axes."""

import html
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensor_engine import labels as labelling
from tensor_engine.errors import BudgetError
from tensor_engine.execute import count_of, scalar
from tensor_engine.ingest import is_backed, is_sparse
from tensor_engine.labels import Axis, AxisList
from tensor_engine.model import checked_shape
from tensor_engine.plan import (
    Empty,
    Node,
    Read,
    walk,
)
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.sources import as_source, is_array
from tensor_engine.store import Snapshot, order_name
from tensor_engine.tensor.backgrounds.settling import settled
from tensor_engine.tensor.build import as_node

Axes: TypeAlias = int | str | Sequence[int | str]


def integers(given: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, given if np.iterable(given) else (given,)))


class TensorCore:
    """The base class of tensors, which holds the lazy plan of the values, the engine that runs it, and the axes.

    It has the basic properties, such as `shape` and `labels`, and helpers that convert operands and wrap results.
    """

    def __init__(self, node: Node, engine: Engine, axes: Sequence[Axis] | None = None) -> None:
        if not isinstance(node, Node):
            raise TypeError("Make a SparseTensor with te.from_coords, te.from_blocks, te.asarray, te.read or te.open.")
        #: The node as it was made. It may be deferred, so only code that knows about backgrounds may use it.
        self._lazy, self._engine = node, engine
        self._plain: Node | None = None if node.is_deferred else node
        self._fill: Any = None if node.is_deferred else node.fill
        self._nnz = node.nnz
        if not axes:
            axes = data.axes if isinstance(data := getattr(node, "data", None), Snapshot) else [Axis()] * node.ndim
        self._axes: AxisList = labelling.distinct(axes)
        assert len(self._axes) == node.ndim

    @property
    def _node(self) -> Node:
        """The tensor's plan, as a node in which all unstored cells have one fill value.

        After an operation such as ``t - t.mean(axis=0)``, the unstored cells differ by column. The first use then
        computes the means, takes the commonest unstored value as the fill value, and plans the other cells as entries.
        """
        return self._plain or self._node_under(None)

    def _node_under(self, engine: Engine | None) -> Node:
        """Return the tensor's plan as a node in which all unstored cells have one fill value.

        If they differ, as in ``t - t.mean(axis=0)``, operands such as those means are first computed with `engine`.
        """
        if self._plain and (self._under(engine) is self._engine or not self._lazy.is_deferred):
            return self._plain
        # Another engine may round the operands differently, so the fill value is chosen only once.
        node = settled(self._lazy, self._under(engine), self._fill)
        self._plain, self._fill = node if self._under(engine) is self._engine else self._plain, node.fill
        return node

    def _planned(self) -> Node:
        """Return the tensor's plan as a node with a single fill value, even if that has too many entries to compute."""
        try:
            return self._node
        except BudgetError:
            node = settled(self._lazy, self._engine, self._fill, is_checked=False)
        self._fill = node.fill
        return node

    def _zero_filled(self, engine: Engine | None = None) -> Self:
        """Return an equal tensor with a fill value of zero if the unstored cells may differ, or else this one.

        They may differ after an operation such as ``t - t.mean(axis=0)``, and those that are not zero then become
        entries. But if they all turn out to have one other value, a large tensor may keep that as its fill value.
        """
        if not self._lazy.is_deferred:
            return self
        return self._like(self._node_under(engine) if self._fill == 0 else settled(self._lazy, self._under(engine), 0))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of positions on each axis."""
        return self._lazy.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells, stored or not."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the values."""
        return self._lazy.dtype

    @property
    def fill_value(self) -> Any:
        """The value of the unstored cells. If the tensor has a background, this is the commonest of their values.

        Notes
        -----
        A lazy tensor has a background if its unstored cells follow a broadcast operand, as in ``t - t.mean(axis=0)``. A
        dense operand is read at the call, until it is clear whether those cells come out alike.

        To find the fill value, the operands are computed, and the tensor keeps them. `explain` does the same, and so
        does any operation that needs a single fill value. If the operands together span over about 130,000 cells, the
        commonest value is judged by a sample. Where the fill value has to be zero, as in `to_scipy` and most file
        formats, zero is used instead.

        Sums, means, variances, contractions, `svd`, `pca` and `linear_operator` cost only as much as the entries and
        the operands if the background varies along one axis, or is a sum or product of such terms. So do minima,
        maxima, their positions, `any` and `all` if it varies along one axis, which with `groupby` must not be the
        grouped one. In other cases, and for `prod` along a background, every cell is computed, a tile at a time. A
        background that has one value in nearly all cells costs little in any operation.
        """
        return self._planned().fill if self._fill is None else self._fill

    @property
    def nnz(self) -> int:
        """The number of stored entries. After appends or operations, the first use may have to count them."""
        if self._nnz is None:
            self._nnz = count_of(self._node, self._engine)
        return self._nnz

    @property
    def density(self) -> float:
        """The fraction of the cells that are stored, or NaN if the tensor has no cells."""
        return self.nnz / self.size if self.size else math.nan

    @property
    def nbytes(self) -> int:
        """The size of the entries as int64 coordinates and values.

        It takes no work, so it is an upper bound until `nnz` is known.
        """
        count = (self._plain or self._lazy).max_entries if self._nnz is None else self._nnz
        return count * (8 * self.ndim + self.dtype.itemsize)

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes, which are ``dim_0``, ``dim_1`` and so on if none were given."""
        return labelling.dims_of(self._axes)

    @property
    def labels(self) -> Mapping[str, Any]:
        """A mapping from the name of each labelled axis to its pandas Index, which is read when it is first used."""
        return labelling.Labels(self._axes)

    @property
    def annotations(self) -> Mapping[str, Any]:
        """A mapping from the name of each annotated axis to a pandas DataFrame with a row for each position.

        The frame is indexed by the labels. It is a new copy, so changing it does not change the tensor.
        """
        return labelling.Annotations(self._axes)

    def with_labels(
        self,
        labels: Mapping[Any, Any] | None = None,
        *,
        dims: Sequence[str] | Mapping[Any, str] | None = None,
        annotations: Mapping[Any, Any] | None = None,
    ) -> Self:
        """Return the same cells with other names, labels or annotations. What you leave out stays, and None removes.

        Parameters
        ----------
        labels
            For each axis, a list, array or pandas Index with a label for each position. If the tensor has no names yet
            and there is a key for each axis, the keys become the names.
        dims
            A name for each axis, or a dict from old names to new ones. The other options use the new names.
        annotations
            For each axis, a DataFrame or a dict of columns with a row for each position. The columns are added, or
            replace those of the same name, and None removes a column. An index other than pandas' default numbering
            must equal the labels of the axis, and becomes the labels if there are none. A column may be a 1-D tensor,
            which is computed at once. If it has labels, they must equal those of the axis.

        Notes
        -----
        Labels and annotations may be strings, integers, floats, booleans, times with or without a zone, durations,
        periods, intervals, UUIDs or categories, and may be missing. Labels may repeat, and may be a MultiIndex. A
        column of Python objects must be of one type. A store returns the same types, but not the ``freq`` of a
        DatetimeIndex.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3]]).with_labels({"cell": ["a", "b"], "gene": ["CD4", "CD8A"]})
        >>> t.dims, t.sum("cell").labels["gene"].tolist()
        (('cell', 'gene'), ['CD4', 'CD8A'])
        """
        axes = labelling.relabelled(self._axes, self.shape, labels, dims, annotations, self._engine.memory)
        return self._like(self._lazy, axes)

    @property
    def version(self) -> int | None:
        """The number, counted from 1, of the stored version that this tensor reads.

        It is None if the tensor is not stored, or has been changed by an operation or given other labels.
        """
        return self._snapshot.manifest.version if self._snapshot else None

    @property
    def orders(self) -> tuple[str | tuple[str, ...], ...]:
        """The extra sorted copies of the entries that a stored tensor keeps, as `add_order` makes them.

        Each is given as the axis, or the tuple of axes, that it is sorted by first. A tensor that is not stored has
        none.
        """
        data = getattr(self._lazy, "data", None)
        orders = data.manifest.orders if isinstance(data, Snapshot) else []
        return tuple(order_name(order.axes, self._axes) for order in orders)

    @property
    def _snapshot(self) -> Snapshot | None:
        """The stored version that this tensor equals, including its labels, or None if there is none."""
        if not (isinstance(node := self._lazy, Read) and isinstance(node.data, Snapshot)):
            return None
        return node.data if [axis.token for axis in self._axes] == [axis.token for axis in node.data.axes] else None

    @classmethod
    def _kept(cls, node: Read, engine: Engine, axes: Sequence[Axis]) -> Self:
        """Return a tensor of `node`, which reads a result that was just computed into a store, memory or scratch space.

        A stored tensor reads its names and labels from its store, and any other gets `axes`.
        """
        return cls(node, engine, None if isinstance(node.data, Snapshot) else axes)

    def _under(self, engine: Engine | None) -> Engine:
        return self._engine if engine is None else resolve_engine(engine)

    def _like(self, node: Node, axes: Sequence[Axis] | None = None) -> Self:
        """Return a tensor of `node` with this one's class and engine.

        Without `axes`, it has this tensor's axes if the shape is the same, and unnamed ones otherwise.
        """
        checked_shape(node.shape)
        if isinstance(node, Empty):  # An empty node has no input, so it is told where it comes from.
            node = Empty(node.shape, node.fill, self._lazy)
        own = self._axes if node.shape == self.shape else labelling.unnamed(node.ndim)
        return type(self)(node, self._engine, own if axes is None else axes)

    def _axis(self, axis: int | str) -> int:
        """Return the number, from 0, of an axis that is given by its name or number."""
        return normalize_axis_index(labelling.axis_number(self._axes, axis), self.ndim)

    def _axis_tuple(self, axes: Any, option: str | None = None) -> tuple[int, ...]:
        """Return the numbers of one or several axes that are given by name or number, and raise if an axis is repeated.

        `option` names the argument in the error message.
        """
        given = axes if np.iterable(axes) and not isinstance(axes, str) else (axes,)
        return normalize_axis_tuple([labelling.axis_number(self._axes, axis) for axis in given], self.ndim, option)

    def _result(self, result: Any, axes: Sequence[Axis] | None = None) -> Any:
        """Wrap a result in a tensor if it is a node, and return an array or a scalar unchanged."""
        return self._like(result, axes) if isinstance(result, Node) else result

    def _scalar(self) -> Any:
        return scalar(self._node, self._engine)

    def _operand(self, value: Any) -> Any:
        """Convert an operand to a node if it is sparse, to a source if it is dense, or else to a constant."""
        if isinstance(value, TensorCore):
            return value._node
        if (is_sparse(value) and value.ndim) or is_backed(value):
            return as_node(value, self._engine)
        if value is None or isinstance(value, int | float | complex | np.generic | str):
            return value
        value = value if is_array(value) else np.asarray(value)
        if not value.ndim:
            return np.array(value)
        return as_source(value)

    def _lazy_operand(self, value: Any) -> Any:
        """Convert an operand to a plan node, a dense source or a constant.

        Unlike `_operand`, this does not give a tensor such as ``t - t.mean(axis=0)`` a single fill value first.
        """
        return value._lazy if isinstance(value, TensorCore) else self._operand(value)

    def copy(self) -> Self:
        """Return an equal tensor. It shares the entries, which never change."""
        return self._like(self._lazy)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "A SparseTensor is never made dense by accident. Call todense() if it fits in memory. For a column of "
            "pandas, call to_pandas(), which keeps the labels. A scipy matrix on the left of @ or * tries to make it "
            "dense; convert that one instead, as in te.asarray(matrix) @ t."
        )

    def _known_properties(self) -> dict[str, object]:
        """Return the properties that the repr shows, which are those that are known without work."""
        facts: dict[str, object] = {"shape": self.shape, "dtype": self.dtype}
        if labelling.has_names(self._axes):
            details = (f" [{text}]" if (text := labelling.describe(axis)) else "" for axis in self._axes)
            facts["dims"] = f"({', '.join(map(operator.add, self.dims, details))})"
        if self._nnz is not None:
            facts["nnz"] = self._nnz
        facts["fill_value"] = "not known yet" if self._fill is None else self._fill
        if self._snapshot:
            facts |= {"version": self.version, "store": self._snapshot.store}
        if orders := self.orders:
            facts["orders"] = orders
        return facts

    def __repr__(self) -> str:
        lazy = "" if isinstance(self._lazy, Read) else ", lazy"
        return (
            f"<SparseTensor {', '.join(f'{name}={fact!s}' for name, fact in self._known_properties().items())}{lazy}>"
        )

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(str(fact))}</td></tr>"
            for name, fact in self._known_properties().items()
        )
        return f'<table><tr><th colspan="2">SparseTensor</th></tr>{rows}</table>'

    def __reduce__(self) -> tuple[Any, ...]:
        # With each node after its inputs, pickle does not recurse along a chain.
        return _restored, (type(self), walk([self._lazy]), self._engine, self._axes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return "SparseTensor", self._lazy.fingerprint, [axis.token for axis in self._axes]


def _restored(kind: type[TensorCore], nodes: Sequence[Node], engine: Engine, axes: AxisList) -> TensorCore:
    return kind(nodes[-1], engine, axes)
