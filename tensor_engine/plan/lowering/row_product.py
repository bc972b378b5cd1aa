"""Lowering a sum of products of two tensors to a product of matrices, which is computed row by row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensor_engine.model import KeySpace, Projection, inverse, kernel_type
from tensor_engine.plan.actions import LoadPanel, PanelProduct, RowByRow
from tensor_engine.plan.lowering.context import Lowering, rekeyed
from tensor_engine.plan.nodes.contract import Pair
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory, TaskShare

_ROW_BYTES = 48  # a panel's key and pointer for a row, up to two more pointers, and the steps between the keys
_PAIR_COST = 20  # how many left entries can be read in vain in the time that it takes to sort one product
_FEW_ROWS = 2**16  # A left side that is this many times shorter does better to look its rows up.


class _Way(NamedTuple):
    """One choice of the left side. The result has the axes of `space`, which are its own in the order `axes`."""

    sorted_entries: int
    panels: int
    sides: Sequence[Operator]
    product: RowByRow
    panel: LoadPanel
    space: KeySpace
    axes: Sequence[int]


def _panel(context: Lowering, node: Pair, entries: Operator, space: KeySpace, shared: int) -> LoadPanel:
    """As long a panel as can be held, and whose columns fit an accumulator that is as large as a batch."""
    rows, columns = Projection(space, range(shared)), Projection(space, range(shared, space.ndim))
    dtype = kernel_type(entries.schema.columns[0].dtype, node.dtype)
    widest = TaskShare.BATCH.of(context.limits.memory) // (node.dtype.itemsize + 1)
    renumbers = columns.target.cells > min(widest, entries.max_entries)
    # Renumbering sorts a copy of the columns through a second one, and keeps the distinct ones as whole words.
    entry_bytes = dtype.itemsize + columns.target.key_bytes + (2 * columns.target.key_bytes + 8) * renumbers
    limit, cells = context.load_limit, rows.target.cells
    length = max(limit // (entry_bytes + _ROW_BYTES), (limit - cells * _ROW_BYTES) // entry_bytes)
    length = min(length, entries.max_entries, widest if renumbers else length)
    return LoadPanel(length * entry_bytes + min(length, cells) * _ROW_BYTES, length, rows, columns, dtype, renumbers)


def _way(context: Lowering, node: Pair, inputs: Sequence[Operator], side: int) -> _Way | None:
    own, theirs = node.shared[side], node.shared[1 - side]
    # The axes of the result that the left side has, by their places in the result; then those of the right side alone.
    front = {
        place: axis if owner == side else own[theirs.index(axis)]
        for place, (owner, axis) in enumerate(node.axes)
        if owner == side or axis in theirs
    }
    back = {place: axis for place, (_, axis) in enumerate(node.axes) if place not in front}
    order = [*front.values(), *sorted(axis for axis in own if axis not in front.values())]
    shared = sorted(range(len(own)), key=theirs.__getitem__)
    left, left_space = rekeyed(inputs[side], node.inputs[side].space, order)
    right, right_space = rekeyed(inputs[1 - side], node.inputs[1 - side].space, [*sorted(theirs), *back.values()])
    panel = _panel(context, node, right, right_space, len(own))
    if not panel.length or left.max_entries * _FEW_ROWS < right.max_entries:
        return None
    panels = -(-right.max_entries // panel.length)
    if panels > _PAIR_COST * max(1, right.max_entries // panel.rows.target.cells):
        return None
    rows = Projection(left_space, [order.index(own[i]) for i in shared])
    product = RowByRow(rows, Projection(left_space, range(len(front))), panel.columns.target.cells)
    axes = [*front, *back]
    space = KeySpace(node.shape[axis] for axis in axes)
    cost = sum(each.max_entries for each in (left, right) if not each.is_ordered)
    cost += node.max_entries * ((panels > 1) + (not Projection(space, inverse(axes)).keeps_order))
    return _Way(cost, panels, (left, right), product, panel, space, axes)


def lower_by_rows(context: Lowering, node: Pair, inputs: Sequence[Operator]) -> Operator | None:
    """None if pairing the entries does better: for an inner product, keys of several words, or very many panels."""
    is_inner = all(len(own) == each.ndim for own, each in zip(node.shared, node.inputs, strict=True))
    if not node.is_summed or is_inner or any(each.space.words > 1 for each in (node, *node.inputs)):
        return None
    ways = list(filter(None, (_way(context, node, inputs, side) for side in (0, 1))))
    if not ways:
        return None
    way = min(ways, key=lambda way: (way.sorted_entries, way.panel.nbytes))
    (left, right), panel = way.sides, way.panel
    width = panel.length if panel.renumbers else way.product.width
    need = MinMemory(width * (node.dtype.itemsize + 1), "a row of a product")
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries, "is_ordered": True, "need": need}
    if way.panels == 1:
        held = Operator(panel, "hold in memory", [context.in_order(right)])
        product = Operator(way.product, "multiply row by row", [context.in_order(left), held], **facts)
    else:
        label, sides = (
            f"multiply row by row, in up to {way.panels:,} panels",
            [context.searchable(left), context.in_order(right)],
        )
        product = Operator(PanelProduct(way.product, panel, way.panels), label, sides, **facts)
    return rekeyed(product, way.space, inverse(way.axes))[0]
