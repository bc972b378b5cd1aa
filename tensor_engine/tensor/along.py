"""Runs an operation along some axes of a node, which may have a background."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.model import ValueKernel, inverse, long_axes
from tensor_engine.plan import AlongFibres, Deferred, Empty, Node, reshape, transpose
from tensor_engine.runtime import Engine
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.cells import Cells
from tensor_engine.tensor.backgrounds.filling import Background, simplified
from tensor_engine.tensor.backgrounds.mapping import with_background
from tensor_engine.tensor.backgrounds.operands import Operands


class Operand(NamedTuple):
    """The input of an operation on fibres, such as ranking: a node with a single fill value and the fibres' axes last.

    The node has at least one other axis.
    """

    node: Node
    engine: Engine
    #: The fill value of each fibre, if those differ. Only an operation with `is_by_value` is given them.
    fills: Node | None = None


class Operation(NamedTuple):
    """An operation on each fibre of a tensor, with the `shape` of one fibre's result and that result's `dtype`.

    If the unstored cells of the result differ, `function` gives them as a node with as many axes as the entries.
    `is_by_value` says that the operation orders each fibre by value, so that it can take a fill value for each fibre.
    """

    function: Callable[[Operand], Cells]
    shape: Sequence[int]
    dtype: np.dtype[Any]
    is_by_value: bool = False


def check_real(dtype: np.dtype[Any], work: str) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{work} needs real numbers, and these are complex. Use abs(t), t.real or t.imag.")


def _of_unstored(kernel: ValueKernel, fills: Any) -> Any:
    return kernel.of_unstored(fills)


def by_value(operand: Operand, kernel: ValueKernel) -> Cells:
    """Apply a computation that orders each fibre by value, such as a quantile, and return the result's `Cells`.

    If each fibre has its own fill value, the result's unstored cells are what `kernel` gives for that value.
    """
    if (fills := operand.fills) is None:
        return Cells(AlongFibres([operand.node], kernel))
    entries = AlongFibres([operand.node, fills], replace(kernel, has_fills=True))
    shape = (*fills.shape[: len(entries.outer)], *[1] * len(kernel.result_shape))
    return Cells(entries, elementwise.apply(partial(_of_unstored, kernel), [reshape(fills, shape)], operand.engine))


def _settle(operation: Operation, depth: int, operands: Operands, cells: Cells) -> Cells:
    """Apply an operation to the fibres on the last `depth` axes of `cells`, whose unstored cells may follow a formula.

    If the formula is constant in each fibre and the operation takes a fill value per fibre, it is given those.
    Otherwise the cells that differ from one fill value are computed as entries.
    """
    node, formula = cells = simplified(cells, operands)
    if formula is None:
        return operation.function(Operand(node, operands.engine))
    count = max(long_axes(formula.shape), default=-1) + 1
    if not operation.is_by_value or count > node.ndim - depth:
        return operation.function(Operand(Background(cells, operands).streamed(), operands.engine))
    fibres = Empty((*node.shape[:count], *formula.shape[count:]), node.fill)
    return operation.function(Operand(node, operands.engine, Background(Cells(fibres, formula), operands).filled()))


def axes_last(ndim: int, axes: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(ndim) if axis not in axes), *axes]


def along_last(node: Node, axes: Sequence[int], operation: Operation, engine: Engine) -> Node:
    """Apply an operation to the fibres on some axes. The result has the other axes first."""
    node, count = transpose(node, axes_last(node.ndim, axes)), node.ndim - len(axes)
    shape = (*node.shape[:count], *operation.shape)
    node = node if count else reshape(node, (1, *node.shape))
    if node.is_deferred:
        settle = partial(_settle, operation, len(axes))
        return reshape(Deferred([node], settle, shape if count else (1, *shape), operation.dtype), shape)
    entries, background = operation.function(Operand(node, engine))
    return reshape(with_background(entries, background) if isinstance(background, Node) else entries, shape)


def along(node: Node, axis: int, operation: Operation, engine: Engine) -> Node:
    """Apply an operation to the fibres on one axis, and keep the axes in their order."""
    return transpose(along_last(node, [axis], operation, engine), inverse(axes_last(node.ndim, [axis])))
