"""Lowering a whole logical plan, from its leaves up."""

from collections.abc import Sequence
from typing import Any

from tensor_engine.plan.actions import Attach, CodeLabels, Nothing, ReadData, RowsToEntries
from tensor_engine.plan.graph import walk
from tensor_engine.plan.lowering.background import lower_tiled
from tensor_engine.plan.lowering.choose import lower_top_k, restricted
from tensor_engine.plan.lowering.context import Lowering, rekeyed
from tensor_engine.plan.lowering.contract import lower_pair, lower_row_product, lower_sampled_product, lower_unfold
from tensor_engine.plan.lowering.elementwise import lower_elementwise
from tensor_engine.plan.lowering.fibres import lower_along_fibres
from tensor_engine.plan.lowering.points import lower_convert, lower_distinct, lower_input, lower_look_up
from tensor_engine.plan.lowering.reduce import lower_reduce
from tensor_engine.plan.lowering.regroup import lower_group_reduce, lower_relocate
from tensor_engine.plan.lowering.row_product import lower_by_rows
from tensor_engine.plan.lowering.shape import (
    lower_broadcast,
    lower_concatenate,
    lower_diagonal,
    lower_filter,
    lower_flip,
    lower_select,
)
from tensor_engine.plan.lowering.tables import lower_locate, lower_scan_table, lower_tally
from tensor_engine.plan.nodes.background import Tiled
from tensor_engine.plan.nodes.base import Node, Read
from tensor_engine.plan.nodes.choose import TopK, Within, Without
from tensor_engine.plan.nodes.contract import Pair, RowProduct, SampledProduct, Unfold
from tensor_engine.plan.nodes.elementwise import Elementwise
from tensor_engine.plan.nodes.fibres import AlongFibres
from tensor_engine.plan.nodes.points import Convert, Distinct, Input, LookUp
from tensor_engine.plan.nodes.reduce import Reduce
from tensor_engine.plan.nodes.regroup import GroupReduce, Relocate
from tensor_engine.plan.nodes.shape import Broadcast, Concatenate, Diagonal, Filter, Flip, Reshape, Select, Transpose
from tensor_engine.plan.nodes.tables import AttachColumns, EncodeLabels, Locate, PlaceRows, ScanTable, Tally
from tensor_engine.plan.operator import Operator


def _lower(context: Lowering, node: Node, inputs: Sequence[Operator]) -> Operator:
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries, "is_ordered": True}
    match node:
        case Read():  # It is opened even if it is empty, so that a version that is gone is reported.
            return Operator(ReadData(node.data), f"read {node.data.label}", need=node.data.need, **facts)
        case Input():
            return lower_input(node.intake, node.schema)
        case Distinct():
            return lower_distinct(node, inputs[0])
        case ScanTable():
            return lower_scan_table(context, node)
        case Locate():
            return lower_locate(context, node, inputs[0])
        case AttachColumns():
            return Operator(Attach(node.arrow_schema), "attach the values to the rows", inputs, **facts)
        case EncodeLabels():
            return Operator(CodeLabels(node.placer), "code and number the labels", inputs, **facts)
        case PlaceRows():
            action = RowsToEntries(node.placer, node.space)
            return Operator(action, "place the rows on the axes", inputs, schema=node.schema, is_ordered=False)
        case Tally():
            return lower_tally(context, node, inputs[0])
        case LookUp():
            return lower_look_up(context, node, inputs)
        case Convert():
            return lower_convert(node, inputs[0])
        case _ if not node.max_entries:
            return Operator(Nothing(), "no entries", **facts)
        case Reshape():
            return inputs[0]
        case Select():
            return lower_select(node, inputs[0])
        case Transpose():
            return rekeyed(inputs[0], node.input.space, node.axes)[0]
        case Flip():
            return lower_flip(node, inputs[0])
        case Filter():
            return lower_filter(node, inputs[0])
        case TopK():
            return lower_top_k(context, node, inputs[0])
        case AlongFibres():
            return lower_along_fibres(context, node, inputs)
        case Within() | Without():
            return restricted(context, *inputs, is_stored=isinstance(node, Within))
        case Diagonal():
            return lower_diagonal(node, inputs[0])
        case Broadcast():
            return lower_broadcast(context, node, inputs[0])
        case Tiled():
            return lower_tiled(context, node, inputs)
        case Concatenate():
            return lower_concatenate(context, node, inputs)
        case Elementwise():
            return lower_elementwise(context, node, inputs)
        case Reduce():
            return lower_reduce(context, node, inputs[0])
        case GroupReduce():
            return lower_group_reduce(context, node, inputs[0])
        case Relocate():
            return lower_relocate(context, node, inputs[0])
        case Pair():
            return lower_by_rows(context, node, inputs) or lower_pair(context, node, inputs)
        case RowProduct():
            return lower_row_product(context, node, inputs[0])
        case SampledProduct():
            return lower_sampled_product(context, node, inputs[0])
        case Unfold():
            return lower_unfold(node, inputs[0])
    raise NotImplementedError(f"{type(node).__name__} has no lowering.")


def lower(context: Lowering, roots: Sequence[Node]) -> list[Operator]:
    """Turn a logical plan into operators that can run, and return one for each of the nodes `roots`.

    Its entries come in whatever order costs least. Code that needs them sorted calls `Lowering.in_order`.
    """
    made: dict[Node, Operator] = {}
    for node in walk(roots):
        entries = _lower(context, node, [made[each] for each in node.inputs])
        entries.max_entries = min(entries.max_entries, node.max_entries)
        entries.is_exact |= node.nnz == entries.max_entries
        made[node] = context.shallow(entries)
    return [made[root] for root in roots]
