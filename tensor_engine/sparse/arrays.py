"""The base of SparseTensor, on which each family of its methods is written."""

import math
from typing import Any, Self

import numpy as np

from tensor_engine.dense import as_source, is_array
from tensor_engine.keys import checked_shape
from tensor_engine.runtime import Engine
from tensor_engine.sparse.from_arrays import as_node, is_backed, is_sparse
from tensor_engine.sparse.node import Node
from tensor_engine.sparse.ops.base import scalar
from tensor_engine.sparse.ops.stages import staged

_COPIED_BYTES = 2**20  # a NumPy operand up to this size is copied, so that later changes to it do no harm


class TensorBase:
    def __init__(self, node: Node, engine: Engine) -> None:
        if not isinstance(node, Node):
            raise TypeError("Make a SparseTensor with te.from_coords, te.from_blocks, te.asarray, te.read or te.open.")
        self._node, self._engine = node, engine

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

    def _like(self, node: Node) -> Self:
        checked_shape(node.shape)
        return type(self)(staged(node), self._engine)

    def _result(self, result: Any) -> Any:
        """A tensor for a node. Arrays and scalars stay as they are."""
        return self._like(result) if isinstance(result, Node) else result

    def _scalar(self) -> Any:
        return scalar(self._node, self._engine)

    def _operand(self, value: Any) -> Any:
        """A node, a source, or else a constant."""
        if isinstance(value, TensorBase):
            return value._node
        if is_backed(value) or (is_sparse(value) and value.ndim):
            return as_node(value, self._engine)
        if value is None or isinstance(value, int | float | complex | np.generic | str):
            return value
        value = value if is_array(value) else np.asarray(value)
        if not value.ndim:
            return np.array(value)
        return as_source(value.copy() if isinstance(value, np.ndarray) and value.nbytes <= _COPIED_BYTES else value)
