"""Lowering a background that is computed by tiles."""

from collections.abc import Sequence

from tensor_engine.plan.actions import FillTiles, Load
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.nodes.background import Tiled
from tensor_engine.plan.operator import Operator


def lower_tiled(context: Lowering, node: Tiled, inputs: Sequence[Operator]) -> Operator:
    terms = node.inputs[1:]
    held = [
        Operator(
            Load(term.space.cells * (term.dtype.itemsize + 1), term.fill, term.space.cells), "hold in memory", [each]
        )
        for term, each in zip(terms, inputs[1:], strict=True)
    ]
    action = FillTiles(node.space, node.evaluate, [term.shape for term in terms], node.fill if node.prunes else None)
    given = [context.in_order(inputs[0]), *held]
    return Operator(action, "fill in the background by tiles", given, schema=node.schema, max_entries=node.max_entries)
