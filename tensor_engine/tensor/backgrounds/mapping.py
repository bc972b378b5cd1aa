"""Elementwise operations whose unstored cells may get different values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.ingest import check_value_type
from tensor_engine.model import broadcast_shapes, cast_values, differs, padded
from tensor_engine.plan import Deferred, Empty, Node, StepKind, concatenation, reshape, unbroadcast
from tensor_engine.runtime import Engine, Watch
from tensor_engine.sources import Source, guarded_operand, views
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.cells import Cells, LookedUp, at_entries, cells_at, pattern_of, union
from tensor_engine.tensor.backgrounds.filling import plain, simplified
from tensor_engine.tensor.backgrounds.formulas import call, result_type
from tensor_engine.tensor.backgrounds.operands import Operands
from tensor_engine.tensor.elementwise import Bound

#: With these, a cell that one operand leaves unstored at zero is left unstored too.
_INTERSECTING = np.multiply, np.logical_and, np.bitwise_and


def apply(function: Callable[..., Any], arguments: Sequence[Any], engine: Engine) -> Node:
    """Apply an elementwise function to nodes, dense sources and constants, and return the node of the result.

    If broadcasting may give the unstored cells different values, that is a `Deferred` node, which is planned later.
    """
    bound, arrays = elementwise.split(function, arguments)
    shape = broadcast_shapes(*(each.shape for each in arrays))
    nodes = [unbroadcast(each, len(shape)) for each in arrays if isinstance(each, Node)]
    # Tensors that only `broadcast_to` gave this shape have their entries and their fill value already.
    is_spread = all(node.shape != shape for node in nodes) and any(
        isinstance(each, Node) and each.shape == shape for each in arrays
    )
    is_broadcast = not is_spread and any(node.shape != shape for node in nodes)
    is_plain = not (is_broadcast or any(node.is_deferred for node in nodes))
    if is_plain and (fill := elementwise.common_fill(bound, arrays, engine)) is not None:
        return elementwise.apply(function, arguments, engine, fill)
    check_value_type(dtype := result_type(bound, arrays))
    if not math.prod(shape):
        return Empty(shape, dtype.type(0))
    fixed, watches = dict(bound.fixed), list[Watch]()
    for place, source in enumerate(arguments):
        if isinstance(source, Source):
            source, own = guarded_operand(source)
            fixed[place] = views.reshaped(source, padded(source.shape, len(shape)))
            watches += own
    deferred = Deferred(nodes, partial(_settle, function, fixed, shape, watches), shape, dtype)
    deferred.watches = watches
    return deferred


def cast(node: Node, dtype: np.dtype[Any], engine: Engine) -> Node:
    """Return a node of the values of `node` converted to `dtype`.

    Unlike `elementwise.cast`, this also takes a node whose unstored cells have differing values.
    """
    if dtype == node.dtype or not node.is_deferred:
        return elementwise.cast(node, dtype)
    return apply(partial(cast_values, dtype), [node], engine)


def _settle(
    function: Callable[..., Any],
    fixed: dict[int, Any],
    shape: tuple[int, ...],
    watches: Sequence[Watch],
    operands: Operands,
    *inputs: Cells,
) -> Cells:
    result = mapped(function, Bound(function, fixed).arguments(*inputs), shape, operands)
    result.entries.watches = [*result.entries.watches, *watches]
    return result


def _as_operand(argument: Any, shape: tuple[int, ...], operands: Operands) -> Any:
    """Return an argument of an elementwise function, wrapped in `LookedUp` if it adds no entries to the result.

    Such an argument is only read where the others have entries. It is a dense array, a tensor that is broadcast to the
    result's `shape`, or one that has a formula for its cells and no entries. Other tensors, and numbers, are returned
    as they are.
    """
    if not isinstance(argument, Cells):
        return LookedUp(argument) if isinstance(argument, Source) else argument
    if not argument.entries.max_entries and argument.background is not None:
        return LookedUp(operands.of_nodes(argument.background))
    return argument if argument.entries.shape == shape else LookedUp(plain(argument, operands))


def _intersects(function: Callable[..., Any], given: Sequence[Any]) -> bool:
    """Return whether `function` is a product or an "and" of two sparse operands whose fill values are both zero.

    The result then needs entries only where both of the `given` operands have one.
    """
    nodes = [
        each.formula if isinstance(each, LookedUp) else each.entries
        for each in given
        if isinstance(each, Cells | LookedUp)
    ]
    return function in _INTERSECTING and len(nodes) == 2 and all(isinstance(n, Node) and n.fill == 0 for n in nodes)


def mapped(function: Callable[..., Any], arguments: Sequence[Any], shape: tuple[int, ...], operands: Operands) -> Cells:
    """Apply an elementwise function to `Cells`, dense sources and numbers, and return the result's `Cells` of `shape`.

    The function is applied separately to the stored entries and to the formulas of the unstored cells.
    """
    given = [_as_operand(each, shape, operands) for each in arguments]
    whole = [each for each in given if isinstance(each, Cells)]
    if has_union := len({pattern_of(each.entries) for each in whole}) > 1:
        operands.prepare(each.background for each in whole if each.background is not None)
        given = [simplified(each, operands) if isinstance(each, Cells) else each for each in given]
        whole = [each for each in given if isinstance(each, Cells)]
    is_plain = all(each.background is None for each in whole)
    if is_plain and not any(isinstance(each, LookedUp) for each in given):
        nodes = [each.entries if isinstance(each, Cells) else each for each in given]
        return Cells(elementwise.apply(function, nodes, operands.engine))

    def unstored(each: Any) -> Any:
        if isinstance(each, Cells):
            return np.array(each.entries.fill) if each.background is None else each.background
        return each.formula if isinstance(each, LookedUp) else each

    background = call(function, *map(unstored, given))
    if not any(each.entries.max_entries for each in whole):
        return Cells(Empty(shape, background.dtype.type(0)), background)
    if is_plain and len(whole) == 1 and _intersects(function, given):
        nodes = [each.entries if isinstance(each, Cells) else each.formula for each in given]
        looked_up, zero = [isinstance(given[1], LookedUp)], background.dtype.type(0)
        return Cells(
            elementwise.step(StepKind.APPLY, Bound(function, {}), zero, nodes, looked_up=looked_up), background
        )
    visited = union([each.entries for each in whole], operands.engine) if has_union else None

    def stored(cells: Cells) -> Node:
        if visited is None:
            return cells.entries
        return cells_at(visited, Cells(cells.entries, cells.background and operands.of_nodes(cells.background)))

    return Cells(
        at_entries(function, [stored(each) if isinstance(each, Cells) else each for each in given]), background
    )


def _overlay(operands: Operands, entries: Cells, background: Cells) -> Cells:
    return Cells(plain(entries, operands), plain(background, operands))


def joined(nodes: Sequence[Node], axis: int) -> Node:
    """Concatenate nodes along an axis. If their fill values differ, each part keeps its own in its unstored cells."""
    first = nodes[0]
    if not any(node.is_deferred for node in nodes) and any(differs(node.fill, first.fill) for node in nodes):
        first = as_background(first)
    return concatenation([first, *nodes[1:]], axis)


def as_background(node: Node) -> Node:
    """Wrap a node in an equal `Deferred` node, so that later steps may give its unstored cells differing values."""
    return Deferred([node], _unchanged, node.shape, node.dtype)


def _unchanged(operands: Operands, cells: Cells) -> Cells:
    return cells


def with_background(entries: Node, background: Node) -> Node:
    """Return the node of a tensor that has the stored entries of `entries`, and `background` in all other cells.

    `background` broadcasts to the shape of `entries`, and has the same type. The result is deferred, which means that
    it has no single fill value yet. So give it to `_like`, and take `_node` of that tensor if a plain node is needed.
    """
    assert entries.dtype == background.dtype and broadcast_shapes(entries.shape, background.shape) == entries.shape
    if not entries.space.cells:
        return entries
    background = reshape(background, padded(background.shape, entries.ndim))
    return Deferred([entries, background], _overlay, entries.shape, entries.dtype)
