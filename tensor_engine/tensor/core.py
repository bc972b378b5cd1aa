"""What a tensor is made of: a node, an engine and its axes. All of its methods are built on this class."""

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
    """The state of a tensor, its properties, and the steps that its operations share."""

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
        """A node whose unstored cells are all its fill value. With a background, finding it computes the operands."""
        return self._plain or self._node_under(None)

    def _node_under(self, engine: Engine | None) -> Node:
        """Return `_node`, with any work that it takes done under an engine."""
        if self._plain and (self._under(engine) is self._engine or not self._lazy.is_deferred):
            return self._plain
        # Another engine may round the operands differently, so the fill value is chosen only once.
        node = settled(self._lazy, self._under(engine), self._fill)
        self._plain, self._fill = node if self._under(engine) is self._engine else self._plain, node.fill
        return node

    def _planned(self) -> Node:
        """Return `_node`, even if it has too many entries to be computed."""
        try:
            return self._node
        except BudgetError:
            node = settled(self._lazy, self._engine, self._fill, is_checked=False)
        self._fill = node.fill
        return node

    def _zero_filled(self, engine: Engine | None = None) -> Self:
        """Return the same cells with a fill value of zero if they have a background, and else as they are."""
        if not self._lazy.is_deferred:
            return self
        return self._like(self._node_under(engine) if self._fill == 0 else settled(self._lazy, self._under(engine), 0))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._lazy.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells, stored or not."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._lazy.dtype

    @property
    def fill_value(self) -> Any:
        """The value of the unstored cells. If they follow a broadcast operand, it is the commonest of their values."""
        return self._planned().fill if self._fill is None else self._fill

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
        count = (self._plain or self._lazy).max_entries if self._nnz is None else self._nnz
        return count * (8 * self.ndim + self.dtype.itemsize)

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
            than pandas' own numbering must equal the axis's labels, and becomes those if there are none. A column may
            be a 1-D tensor, which is computed at once. If it has labels, they must equal those of the axis.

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
        """The number of a stored tensor's version, from 1. None for a tensor that is not stored."""
        return self._snapshot.manifest.version if self._snapshot else None

    @property
    def orders(self) -> tuple[str | tuple[str, ...], ...]:
        """Return the further orders that a stored tensor keeps, each as the axis or the tuple of axes that comes first.

        A tensor that is not stored has none.
        """
        data = getattr(self._lazy, "data", None)
        orders = data.manifest.orders if isinstance(data, Snapshot) else []
        return tuple(order_name(order.axes, self._axes) for order in orders)

    @property
    def _snapshot(self) -> Snapshot | None:
        """The stored version that this is, labels and all."""
        if not (isinstance(node := self._lazy, Read) and isinstance(node.data, Snapshot)):
            return None
        return node.data if [axis.token for axis in self._axes] == [axis.token for axis in node.data.axes] else None

    @classmethod
    def _kept(cls, node: Read, engine: Engine, axes: Sequence[Axis]) -> Self:
        """Return the tensor of a node that `Destination.keep` gave. A stored tensor reads its labels from its store."""
        return cls(node, engine, None if isinstance(node.data, Snapshot) else axes)

    def _under(self, engine: Engine | None) -> Engine:
        return self._engine if engine is None else resolve_engine(engine)

    def _like(self, node: Node, axes: Sequence[Axis] | None = None) -> Self:
        """Without `axes`, a node of this shape has this tensor's, and any other has none."""
        checked_shape(node.shape)
        if isinstance(node, Empty):  # It has no input through which to know where it comes from.
            node = Empty(node.shape, node.fill, self._lazy)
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
        """Return what `_operand` does, but leave the node of a tensor deferred."""
        return value._lazy if isinstance(value, TensorCore) else self._operand(value)

    def copy(self) -> Self:
        """An equal tensor. It shares the entries, which never change."""
        return self._like(self._lazy)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "A SparseTensor is never made dense by accident. Call todense() if it fits in memory. For a column of "
            "pandas, call to_pandas(), which keeps the labels. A scipy matrix on the left of @ or * tries to make it "
            "dense; convert that one instead, as in te.asarray(matrix) @ t."
        )

    def _facts(self) -> dict[str, object]:
        """Those that are known without work."""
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
        return f"<SparseTensor {', '.join(f'{name}={fact!s}' for name, fact in self._facts().items())}{lazy}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(str(fact))}</td></tr>" for name, fact in self._facts().items()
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
