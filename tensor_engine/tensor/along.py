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
    """The input of an operation, such as ranking, that works on each slice (*fibre*) along a tensor's last axes.

    `node` is the tensor's expression. It has a single fill value, and at least one axis before those of the fibres.
    """

    node: Node
    engine: Engine
    #: The fill value of each fibre, if those differ. Only an operation with `is_by_value` is given them.
    fills: Node | None = None


class Operation(NamedTuple):
    """An operation on each slice (*fibre*) along some axes of a tensor, with the `shape` and `dtype` of one result.

    `function` applies it to all fibres. It returns the result's entries and, if its unstored cells differ from each
    other, a node with as many axes that gives their values. `is_by_value` says that the operation orders each fibre by
    value, so that it can take a different fill value for each fibre.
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
    """Apply `kernel`, a computation such as a quantile, to each slice along the last axes of `operand`.

    Return the result's entries. If each slice has its own fill value, they come with a formula for the unstored cells,
    which are what `kernel` gives for a slice of only that value.
    """
    if (fills := operand.fills) is None:
        return Cells(AlongFibres([operand.node], kernel))
    entries = AlongFibres([operand.node, fills], replace(kernel, has_fills=True))
    shape = (*fills.shape[: len(entries.outer)], *[1] * len(kernel.result_shape))
    return Cells(entries, elementwise.apply(partial(_of_unstored, kernel), [reshape(fills, shape)], operand.engine))


def _settle(operation: Operation, depth: int, operands: Operands, cells: Cells) -> Cells:
    """Apply `operation` to each slice along the last `depth` axes of the tensor `cells`, and return the result.

    The input's unstored cells may follow a formula. If that is constant in each slice and the operation accepts a fill
    value for each slice, it is given those values. Otherwise the input is first rewritten with one fill value, and with
    every cell that differs from it as an entry.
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
    """Apply `operation` to each slice of `node` that extends along `axes`, and return the lazy result.

    The result has the other axes first, followed by those of one slice's result.
    """
    node, count = transpose(node, axes_last(node.ndim, axes)), node.ndim - len(axes)
    shape = (*node.shape[:count], *operation.shape)
    node = node if count else reshape(node, (1, *node.shape))
    if node.is_deferred:
        settle = partial(_settle, operation, len(axes))
        return reshape(Deferred([node], settle, shape if count else (1, *shape), operation.dtype), shape)
    entries, background = operation.function(Operand(node, engine))
    return reshape(with_background(entries, background) if isinstance(background, Node) else entries, shape)


def along(node: Node, axis: int, operation: Operation, engine: Engine) -> Node:
    """Apply `operation` to each vector of `node` along `axis`, and return the lazy result with that axis in place."""
    return transpose(along_last(node, [axis], operation, engine), inverse(axes_last(node.ndim, [axis])))
