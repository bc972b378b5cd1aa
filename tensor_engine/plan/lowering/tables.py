"""Lowering the nodes that read a table."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tensor_engine.join.footprint import joint_need
from tensor_engine.model import Array, Block, Field, Schema, ones
from tensor_engine.plan.actions import Apply, KeepTable, ReadChunks, ReadTable, RouteRows, Sort
from tensor_engine.plan.limits import accumulator_bytes
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.lowering.reduce import finished
from tensor_engine.plan.nodes.tables import Locate, Measure, ScanTable, Tally, variable_footprints
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import BudgetShare, MinMemory, TaskShare

_CELLS_PER_ENTRY = 8  # With more cells than this, going through an accumulator takes longer than sorting the entries.


def lower_scan_table(context: Lowering, node: ScanTable) -> Operator:
    """Return an operator that reads a table's rows, and stores them first if tasks could not read them repeatedly."""
    facts: Any = {"schema": node.schema, "max_entries": node.max_entries, "is_ordered": True}
    rows = Operator(ReadTable(node.table), "read the table", need=node.table.need, **facts)
    rows.is_exact = node.nnz is not None
    return Operator(KeepTable(), "keep the table", [rows]) if node.table.is_kept(context.limits.shares_memory) else rows


def with_coordinates(need: MinMemory, nbytes: int) -> MinMemory:
    """Return `need` plus `nbytes` for a grid's coordinates, of which all the tasks of a process share one copy."""
    if nbytes > need.nbytes:
        need = replace(need, what="the coordinates of the grid, with their index,", advice="sample a part of the grid")
    return replace(need, retained=need.retained + nbytes)


def _bytes(count: int) -> Schema:
    return Schema((Field(np.dtype(np.uint8), (count,)),))


def lower_locate(context: Lowering, node: Locate, rows: Operator) -> Operator:
    pool, table_need = context.limits.pool - BudgetShare.TASKS.of(node.coordinate_bytes), node.input.table.need
    footprints, groups = variable_footprints(node.variables, TaskShare.CHUNKS.of(pool // context.limits.threads))
    inputs = [rows]
    for footprint, group in zip(footprints, groups, strict=True):
        names = ", ".join(node.variables[number].name for number in group)
        ways = ", ".join(f"{each.name} {each.method}" for each in node.variables[group[0]].lookups) or "whole"
        schema, label = _bytes(sum(source.chunk_bytes for source in footprint.sources)), f"read {names} ({ways})"
        inputs.append(
            Operator(ReadChunks(footprint), label, schema=schema, max_entries=footprint.void, is_ordered=True)
        )
    need = max(joint_need(footprints), table_need, key=attrgetter("nbytes")) + MinMemory(retained=table_need.retained)
    return Operator(
        RouteRows(node.variables, groups, node.outside, node.input.schema.entry_bytes + node.schema.entry_bytes),
        "route the rows to their chunks, and put the values back",
        inputs,
        schema=_bytes(sum(footprint.scratch_bytes for footprint in footprints)),
        need=with_coordinates(need, node.coordinate_bytes),
    )


def _lift(measures: Sequence[Measure], block: Block) -> Block:
    """Turn a block of table rows into one with the columns that each measure's aggregator combines, side by side.

    Rows that have no value are dropped. All the measures must lack values in the same rows.
    """
    if (presence := measures[0].presence) is not None:
        block = block.where(block.columns[presence])
    columns: list[Array] = []
    for each in measures:
        values = ones(block) if each.column is None else block.columns[each.column]
        columns += each.aggregator.lift(Block(block.keys, values)).columns
    return Block(block.keys, *columns)


def _split(measures: Sequence[Measure], block: Block) -> Iterator[Block]:
    columns = iter(block.columns)
    return (Block(block.keys, *itertools.islice(columns, len(each.aggregator.fields))) for each in measures)


def _combine(measures: Sequence[Measure], block: Block, starts: Array) -> tuple[Array, ...]:
    pairs = zip(measures, _split(measures, block), strict=True)
    return tuple(column for each, own in pairs for column in each.aggregator.combine(own, starts))


def _finish(measures: Sequence[Measure], position: int, block: Block) -> Block:
    return measures[position].aggregator.finish(list(_split(measures, block))[position])


def _lifted(node: Tally, measures: Sequence[Measure], entries: Operator) -> Operator:
    schema = Schema.of(node.space, *(field for each in measures for field in each.aggregator.fields))
    action = Apply(partial(_lift, measures), entries.schema.entry_bytes + 2 * schema.entry_bytes)
    return Operator(action, "take the values", [entries], schema=schema)


def lower_tally(context: Lowering, node: Tally, entries: Operator) -> Operator:
    """Return an operator that makes one tensor from a table's entries, by combining the values that share a key.

    It uses an array of totals if the cells are few and the arrays of all the table's tensors fit. Otherwise it uses a
    sort, which those tensors share where they can.
    """
    own, cells = node.measures[node.number], node.space.cells
    nbytes = sum(accumulator_bytes(cells, each.aggregator) for each in node.measures)
    if 0 < cells <= _CELLS_PER_ENTRY * entries.max_entries and nbytes <= context.limits.accumulable:
        totals = context.combined(_lifted(node, [own], entries), cells, own.aggregator)
        return finished(totals, own.aggregator, node.schema)
    # Values that are missing from some rows have other cells than the rest, and so a sort of their own.
    numbers = [number for number, each in enumerate(node.measures) if each.presence == own.presence]
    measures = [node.measures[number] for number in numbers]
    if (key := (entries, *map(id, measures))) not in context.shared_sorts:
        sort, lifted = Sort(partial(_combine, measures)), _lifted(node, measures, entries)
        context.shared_sorts[key] = Operator(sort, "sort and settle duplicates", [lifted], is_ordered=True)
    totals = context.shared_sorts[key]
    finish = Apply(partial(_finish, measures, numbers.index(node.number)), 4 * totals.schema.entry_bytes, True)
    return Operator(finish, "finish", [totals], schema=node.schema)
