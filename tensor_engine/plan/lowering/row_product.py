"""Lowering a sum of products of two tensors to a product of matrices, which is computed row by row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensor_engine.model import KeySpace, Projection, inverse, kernel_type
from tensor_engine.plan.actions import LoadPanel, PanelProduct, RowByRow
from tensor_engine.plan.lowering.context import Lowering, rekeyed
from tensor_engine.plan.nodes.contract import Pair
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import MinMemory, TaskShare

_ROW_BYTES = 48  # A panel's row takes a key and a pointer, up to two more pointers, and the step from the key before.
_PAIR_COST = 20  # Sorting one product takes as long as reading this many left entries that find no partner.
_FEW_ROWS = 2**16  # A left side that is this many times shorter does better to look its rows up.


class _ProductPlan(NamedTuple):
    """One way to compute a sparse product row by row, with a given operand as its left side, and what that costs.

    The result has the shape of `space`, whose axes are those of the node in the order `axes`.
    """

    sorted_entries: int
    panels: int
    sides: Sequence[Operator]
    product: RowByRow
    panel: LoadPanel
    space: KeySpace
    axes: Sequence[int]


def _row_bytes(node: Pair, width: int) -> int:
    """Return the bytes that a task needs to add up one row, of `width` columns, of the sparse product `node`.

    That is a total and a flag for each column, or only a bitmap if the product never computes cells outside its mask.
    """
    if node.masking and node.masking.finite_in is None:
        return -(-width // 64) * (8 + 4)  # Each 64 columns take a word of bits and its rank.
    return width * (node.dtype.itemsize + 1)


def _panel(context: Lowering, node: Pair, side: int, entries: Operator, space: KeySpace) -> LoadPanel:
    """Return the action that loads a sparse product's right matrix in CSR form, or as large a piece of it as fits.

    That matrix is the node's input number `side`, and has these `entries` with the keys of `space`. A piece is also
    kept so small that a task has room for a running total for each of its columns.
    """
    shared, count = len(node.shared[side]), entries.max_entries
    rows, columns = Projection(space, range(shared)), Projection(space, range(shared, space.ndim))
    dtype = kernel_type(entries.schema.columns[0].dtype, node.dtype) if node.semiring.reads(side) else None
    widest = TaskShare.BATCH.of(context.limits.memory) * 64 // _row_bytes(node, 64)
    renumbers = columns.target.cells > min(widest, count)
    # Renumbering sorts a copy of the columns through a second one, and keeps the distinct ones as whole words.
    entry_bytes = columns.target.key_bytes + (2 * columns.target.key_bytes + 8) * renumbers
    entry_bytes += 0 if dtype is None else dtype.itemsize
    # Each panel has room for the same part of the entries and of the rows.
    max_rows = min(count, rows.target.cells)
    length = min(count, count * context.load_limit // max(1, count * entry_bytes + max_rows * _ROW_BYTES))
    length = min(length, widest) if renumbers else length
    max_rows = min(max_rows, length, (context.load_limit - length * entry_bytes) // _ROW_BYTES)
    return LoadPanel(length * entry_bytes + max_rows * _ROW_BYTES, length, max_rows, rows, columns, dtype, renumbers)


def _max_panels(panel: LoadPanel, count: int) -> int:
    """Return the most pieces in which a matrix of `count` entries is loaded, if `panel` gives the size of a piece.

    A piece ends when it has no room for another entry, or for another row. Only the former cuts a row in two.
    """
    by_entries, rows = -(-count // panel.length), min(count, panel.rows.target.cells)
    return by_entries + (panel.max_rows < min(rows, panel.length)) * (rows + by_entries) // panel.max_rows


def _plan_with_left(context: Lowering, node: Pair, inputs: Sequence[Operator], side: int) -> _ProductPlan | None:
    own, theirs = node.shared[side], node.shared[1 - side]
    # `front` has the result's axes that the left side has, and `back` those that only the right side has. Both are
    # keyed by their places in the result.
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
    panel = _panel(context, node, 1 - side, right, right_space)
    if not panel.max_rows or left.max_entries * _FEW_ROWS < right.max_entries:
        return None
    panels = _max_panels(panel, right.max_entries)
    if -(-right.max_entries // panel.length) > _PAIR_COST * max(1, right.max_entries // panel.rows.target.cells):
        return None
    picking = [order.index(own[i]) for i in shared]
    product = RowByRow(
        Projection(left_space, picking),
        Projection(left_space, range(len(front))),
        panel.columns.target.cells,
        rows_trail=picking == list(range(len(front), left_space.ndim)),
        semiring=node.semiring.swapped if side else node.semiring,
        finite_in=node.masking and node.masking.finite_in,
    )
    axes, sides = [*front, *back], [left, right]
    if node.masking:
        sides.append(rekeyed(inputs[2], node.inputs[2].space, [node.masking.axes[axis] for axis in axes])[0])
    space = KeySpace(node.shape[axis] for axis in axes)
    cost = sum(each.max_entries for each in sides if not each.is_ordered)
    cost += node.max_entries * ((panels > 1) + (not Projection(space, inverse(axes)).keeps_order))
    return _ProductPlan(cost, panels, sides, product, panel, space, axes)


def _looks_rows_up(node: Pair, inputs: Sequence[Operator], side: int) -> bool:
    """Return whether a product's input number `side` should look up just the rows that it needs in the other input.

    It should if it has far fewer entries, and the other is sorted by the shared axes and can be searched.
    """
    few, many, space = inputs[side], inputs[1 - side], node.inputs[1 - side].space
    has_rows = many.is_ordered and many.is_searchable and Projection(space, node.shared[1 - side]).keeps_order
    return has_rows and few.max_entries * _FEW_ROWS < many.max_entries


def lower_by_rows(context: Lowering, node: Pair, inputs: Sequence[Operator]) -> Operator | None:
    """Return an operator that multiplies two sparse tensors row by row, or None if their entries should be joined.

    They are joined if the products are not summed, if all axes are shared, or if keys have several words. So they are
    if one side has so few entries that it should look up its partners in the other, or if the right side would have to
    be loaded in very many pieces.
    """
    is_inner = all(len(own) == each.ndim for own, each in zip(node.shared, node.inputs[:2], strict=True))
    if not node.is_summed or is_inner or any(each.space.words > 1 for each in (node, *node.inputs)):
        return None
    ways = list(filter(None, (_plan_with_left(context, node, inputs, side) for side in (0, 1))))
    if not ways or any(_looks_rows_up(node, inputs, side) for side in (0, 1)):
        return None
    way = min(ways, key=lambda way: (way.sorted_entries, way.panel.nbytes))
    (left, right, *masks), panel = way.sides, way.panel
    width = panel.length if panel.renumbers else way.product.width
    need = MinMemory(_row_bytes(node, width), "a row of a product", "multiply by fewer columns at a time")
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries, "is_ordered": True, "need": need}
    label = f"multiply row by row{node.semiring.remark}" + ", within a mask" * len(masks)
    # The left side is read again for each panel, and a row of it for each stretch of a long row of the mask.
    left = context.searchable(left) if masks or way.panels > 1 else context.in_order(left)
    if way.panels == 1:
        held = Operator(panel, "hold in memory", [context.in_order(right)])
        product = Operator(way.product, label, context.narrowed([left, held, *map(context.in_order, masks)]), **facts)
    else:
        sides = [left, context.in_order(right), *map(context.searchable, masks)]
        action = PanelProduct(way.product, panel, way.panels)
        product = Operator(action, f"{label}, in up to {way.panels:,} panels", sides, **facts)
    return rekeyed(product, way.space, inverse(way.axes))[0]
