"""Running a kernel along some axes of a node."""

from collections.abc import Sequence

import numpy as np

from tensor_engine.model import Array, FibreKernel, inverse
from tensor_engine.plan import AlongFibres, Node, broadcast, reshape, transpose
from tensor_engine.runtime import Engine
from tensor_engine.tensor import elementwise


def check_real(dtype: np.dtype, work: str) -> None:  # type: ignore[type-arg]
    if dtype.kind == "c":
        raise TypeError(f"{work} needs real numbers, and these are complex. Use abs(t), t.real or t.imag.")


def axes_last(ndim: int, axes: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(ndim) if axis not in axes), *axes]


def along_last(node: Node, axes: Sequence[int], kernel: FibreKernel) -> Node:
    """Return what a kernel makes of the fibres on some axes. The result has the other axes first."""
    node = transpose(node, axes_last(node.ndim, axes))
    if len(axes) < node.ndim:
        return AlongFibres(node, kernel)
    return reshape(AlongFibres(reshape(node, (1, *node.shape)), kernel), kernel.result_shape)


def along(node: Node, axis: int, kernel: FibreKernel) -> Node:
    """Return what a kernel makes of the fibres on one axis. The result has its axes where the node has them."""
    return transpose(along_last(node, [axis], kernel), inverse(axes_last(node.ndim, [axis])))


def on_axis(vector: Node, axis: int, ndim: int) -> Node:
    """Return a node of one axis in the shape in which it is broadcast along all other axes."""
    return reshape(vector, [vector.shape[0] if each == axis else 1 for each in range(ndim)])


def _true(values: Array) -> Array:
    return np.ones(len(values), bool)


def with_others(entries: Node, others: Node, engine: Engine) -> Node:
    is_stored = elementwise.map_stored(elementwise.with_fill(entries, 0), _true, [])
    return elementwise.apply(np.where, [is_stored, entries, broadcast(others, entries.shape)], engine)
