"""Settles deferred nodes: works out their entries and backgrounds, and then a plain node that can be planned."""

import copy
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from tensor_engine.plan import Deferred, Empty, Node, Read, walk
from tensor_engine.plan.nodes.shape import Concatenate, Select
from tensor_engine.runtime import Engine
from tensor_engine.tensor.backgrounds.cells import Cells, cells_at, formula_at, union
from tensor_engine.tensor.backgrounds.filling import Background, plain, simplified
from tensor_engine.tensor.backgrounds.formulas import Formula, leaves, with_leaves
from tensor_engine.tensor.backgrounds.moving import concatenated, moved
from tensor_engine.tensor.backgrounds.operands import Operands


def _known_cells(node: Node, operands: Operands) -> Cells | None:
    engine, cells = getattr(node, "known", None) or (None, None)
    return cells if engine is operands.engine else None


def _before_selection(node: Select, cells: Cells, operands: Operands) -> Cells:
    """Return a tensor equal to `cells`, which `node` selects from, perhaps with its broadcast operands computed.

    They are computed, and cached on the input of `node`, if the selection needs all of each. Taking one column after
    another of a tensor that is scaled by its row totals thus computes the totals only once.
    """
    whole, cut = node.input, [axis for axis in node.row_major if node.shape[axis] < node.input.shape[axis]]
    if not isinstance(whole, Deferred) or cells.background is None:
        return cells
    if known := _known_cells(whole, operands):
        return known
    if any(leaf.shape[axis] > 1 for leaf in leaves(cells.background) for axis in cut):
        return cells
    cells = simplified(cells, operands)
    whole.known = operands.engine, (cells := cells._replace(entries=finished(cells.entries, whole, operands)))
    return cells


def cells_of(roots: Sequence[Node], operands: Operands) -> list[Cells]:
    """Return `Cells` for each of the nodes `roots`: a node of its entries, and a formula for its unstored cells.

    A broadcast operand is computed only if its values decide the plan.
    """
    found: dict[Node, Cells] = {}
    known = cache(partial(_known_cells, operands=operands))  # Another thread may settle the same nodes meanwhile.
    for node in walk(roots, lambda node: node.inputs if node.is_deferred and not known(node) else ()):
        if not (node.is_deferred and node.space.cells):
            found[node] = Cells(Empty(node.shape, node.fill) if node.is_deferred else node)
            continue
        for watch in node.watches:
            watch.check()
        if cells := known(node):
            found[node] = cells
            continue
        inputs = [found[each] for each in node.inputs]
        if isinstance(node, Select):
            inputs = [_before_selection(node, inputs[0], operands)]
        if isinstance(node, Deferred):
            found[node] = node.operation(operands, *inputs)
        elif isinstance(node, Concatenate):
            found[node] = concatenated(node, inputs, operands)
        else:
            found[node] = moved(node, inputs[0], operands)
    return [found[root] for root in roots]


def finished(node: Node, original: Node, operands: Operands) -> Node:
    """Return a copy of the plan `node` that reads the results cached in `operands` instead of computing them again.

    The copy is marked as settled, and replaces `original`, a node whose unstored cells may differ. Unless the copy only
    reads data, it takes over the record of where `original` came from.
    """
    node = copy.copy(operands.replaced(node))
    node.is_settled = True
    if not isinstance(node, Read):
        node.history = original.history
    return node


def settled(node: Node, engine: Engine, fill: Any = None, *, is_checked: bool = True) -> Node:
    """Convert a deferred node, whose unstored cells may differ, to an equal node with a single fill value.

    That is `fill` or else the commonest unstored value, and cells that differ from it become entries. But if all the
    unstored cells of a large tensor turn out to have one other value than `fill`, that value may be kept.

    Raises BudgetError if the new entries would be far too many, unless `is_checked` is False. A node that is not
    deferred is returned as it is.
    """
    if not node.is_deferred:
        return node
    operands = Operands(engine)
    return finished(plain(cells_of([node], operands)[0], operands, fill, is_checked=is_checked), node, operands)


def refilled_with(node: Node, fill: Any, engine: Engine) -> Node:
    """Convert a node whose unstored cells may differ to an equal one that stores the cells which are not `fill`."""
    operands = Operands(engine)
    return finished(Background(cells_of([node], operands)[0], operands).filled(fill), node, operands)


def looked_up_at(entries: Node, node: Node, engine: Engine) -> Node:
    """Return a node with one fill value that equals `node` at least in the cells that `entries` stores.

    The unstored cells of `node` may have differing values.
    """
    operands = Operands(engine)
    cells = simplified(cells_of([node], operands)[0], operands)
    if cells.background is None:
        return finished(cells.entries, node, operands)
    if not cells.entries.max_entries:
        return finished(formula_at(entries, cells.background), node, operands)
    return finished(cells_at(union([entries, cells.entries], engine), cells), node, operands)


def streamed(node: Node, engine: Engine) -> Node:
    """Convert a deferred node, whose unstored cells may differ, to an equal node with a single fill value.

    The result may yield every cell as an entry, a tile at a time. It is therefore for callers that scan the entries
    without keeping them. A node that is not deferred is returned as it is.
    """
    if not node.is_deferred:
        return node
    operands = Operands(engine)
    return finished(Background(cells_of([node], operands)[0], operands).streamed(), node, operands)


def _known(background: Formula, operands: Operands, entries: Cells) -> Cells:
    return Cells(entries.entries, background)


def deferred_node(cells: Cells, original: Node) -> Node:
    """Return one plan node for the tensor `cells`: its entries, and perhaps a formula for the other cells.

    Without a formula, that is the node of the entries. With one, it is a `Deferred` node that holds both, and takes
    over the record of where the node `original` came from.
    """
    if cells.background is None:
        return cells.entries
    node = Deferred([cells.entries], partial(_known, cells.background), cells.entries.shape, cells.entries.dtype)
    node.history = original.history
    return node


def persisted(nodes: Sequence[Node], engine: Engine) -> list[Node]:
    """Compute nodes together into memory or scratch space, and return the nodes that read the results.

    Unstored cells that follow a formula are kept as that formula, unless nearly all of them are zero.
    """
    operands = Operands(engine)
    found = cells_of(nodes, operands)
    operands.prepare(cells.background for cells in found if cells.background is not None)
    for number, cells in enumerate(found):
        found[number] = cells = simplified(cells, operands)
        background = cells.background and Background(cells, operands)
        if background and background.is_nearly(0) and background.commonest == 0:
            found[number] = Cells(background.filled())
    found = [
        Cells(finished(cells.entries, node, operands) if node.is_deferred else node, cells.background)
        for cells, node in zip(found, nodes, strict=True)
    ]
    terms = [term for cells in found if cells.background is not None for term in leaves(cells.background)]
    wanted = [*(cells.entries for cells in found), *terms]
    made = dict(zip(wanted, operands.compute(wanted), strict=True))
    return [
        deferred_node(Cells(made[entries], background and with_leaves(background, made.__getitem__)), node)
        for (entries, background), node in zip(found, nodes, strict=True)
    ]
