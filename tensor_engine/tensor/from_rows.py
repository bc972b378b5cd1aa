"""Builds tensors from the rows of a table. That takes one plan, or two if the labels have to be found first."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.errors import DuplicateError
from tensor_engine.execute import materialize, materialize_rows
from tensor_engine.ingest.labelled_rows import CodedRows
from tensor_engine.ingest.placed_rows import Layout, PreparedTable, RowPlacer
from tensor_engine.labels import Axis, with_cell_labels
from tensor_engine.labels.table_axes import TableAxis
from tensor_engine.model import fill_of
from tensor_engine.plan import Input, Node, Read, SinkKind, make_plan
from tensor_engine.plan.nodes.tables import EncodeLabels, Measure, PlaceRows, ScanTable, Tally
from tensor_engine.runtime import Job, Lifetime
from tensor_engine.tables.source import Partitions, TableSource
from tensor_engine.tensor.build import BuildOptions, Destination


class OutputTensor(NamedTuple):
    """One tensor to build from a table. `value` is the number of its column of values, or None if it counts rows."""

    value: int | None
    options: BuildOptions
    place: Destination
    #: This is the caller's name for the tensor, or None for a lone one.
    name: Any = None


class Built(NamedTuple):
    """The tensors that were built from a table: a node for each, and the axes that they share."""

    nodes: list[Read]
    axes: Sequence[Axis]


def _fills(outputs: Sequence[OutputTensor], dtypes: Sequence[np.dtype[Any]]) -> list[np.generic]:
    """Return the fill value of each tensor in `outputs`, converted to its type in `dtypes`.

    If a type cannot hold its fill value, raise an error that names that tensor, if it has a name.
    """
    fills, errors = [], {}
    for output, dtype in zip(outputs, dtypes, strict=True):
        try:
            fills.append(fill_of(output.options.fill_value, dtype))
        except (TypeError, ValueError, OverflowError) as error:
            if output.name is None:
                raise
            errors[output.name] = error
    if not errors:
        return fills
    name, first = next(iter(errors.items()))
    valid = ", ".join(f"{each.name!r}: {0 if each.name in errors else each.options.fill_value}" for each in outputs)
    valid = re.sub(r"(: -?)(nan|inf)\b", r"\1np.\2", valid)
    problem = str(first).partition(". ")[0].rstrip(".")
    raise type(first)(
        f"In the output {name!r}, {problem}. Give each output its own, as in fill_value={{{valid}}}, or give all of "
        "them a type that holds it, with dtype=."
    )


def _tallies(
    entries: Node, layout: Layout, outputs: Sequence[OutputTensor], extremes: Sequence[int] = ()
) -> list[Tally]:
    """Return a node for each tensor in `outputs`, which combines the rows in `entries` that fall in the same cell.

    `layout` says which columns hold the values, and which mark them as present. If the rows have been read before,
    `extremes` has for each column the greatest magnitude of its integers, or whether any of its booleans is false.
    """
    inputs, aggregators = [], []
    for value, options, *_ in outputs:
        column, presence = layout.columns_of(value)
        if extremes and presence is not None and not extremes[presence]:
            presence = None
        dtype = np.dtype(np.int64) if column is None else layout.fields[column].dtype
        magnitude = 1 if column is None else max(1, extremes[column]) if extremes else None
        inputs.append((column, presence))
        aggregators.append(options.aggregator(entries.space, dtype, entries.max_entries, magnitude))
    fills = _fills(outputs, [aggregator.dtype for aggregator in aggregators])
    measures = [Measure(*at, aggregator, fill) for at, aggregator, fill in zip(inputs, aggregators, fills, strict=True)]
    return [Tally(entries, measures, number) for number in range(len(measures))]


def _computed(job: Job, nodes: Sequence[Node], outputs: Sequence[OutputTensor], axes: Sequence[Axis]) -> Built:
    """Compute `nodes` together, and return the nodes that read the results, along with `axes`.

    Each is kept where the matching item of `outputs` says: in a store, or else in memory or scratch space. An error
    that names a cell gets that cell's labels added.
    """
    places = [output.place for output in outputs]
    try:
        if len(nodes) == 1:
            kept = [places[0].keep(job, nodes[0], axes)]
        else:
            made = zip(places, materialize(job, nodes), strict=True)
            kept = [at.keep(job, Read(data), axes) if at.is_stored else at.holding(data) for at, data in made]
    except (ValueError, OverflowError) as error:
        if type(error) in (ValueError, DuplicateError, OverflowError):  # Only these name a cell of the tensor.
            error.args = (with_cell_labels(str(error), axes),)
        raise
    return Built(kept, axes)


def from_rows(
    table: TableSource,
    make_axes: Callable[[Partitions, int], Sequence[TableAxis]],
    layout: Layout,
    outputs: Sequence[OutputTensor],
) -> Built:
    """Read a table once, build a tensor for each of `outputs`, and return their nodes and axes.

    `make_axes` makes the axes from the table's partitions and the memory budget. `layout` describes the columns of
    values.
    """
    engine = outputs[0].place.engine
    with Job(engine, table.need) as job:
        # The table is prepared before any plan is made, as plans go by its length and some axes by its first rows.
        scan = ScanTable(prepared := PreparedTable(table, job))
        axes = make_axes(prepared.partitions, job.budget)
        reservation = job.hold(sum(axis.nbytes for axis in axes), Lifetime.JOB)
        placer = RowPlacer(job.share(axes), layout, job.share(table.where))
        if all(axis.labels for axis in axes):
            nodes = _tallies(PlaceRows(scan, placer), layout, outputs)
            # A sort is better planned after a first pass, which finds the largest integers and any missing values.
            if not make_plan(nodes, SinkKind.KEPT, job.scheduler).sort_count:
                return _computed(job, nodes, outputs, [axis.with_labels(axis.labels) for axis in axes])
            del nodes
        rows: CodedRows = materialize_rows(job, EncodeLabels(scan, placer))
        del scan, prepared, axes, reservation, placer  # The second plan has the memory that these hold.
    with closing(rows.area), Job(engine) as job:
        return _computed(job, _tallies(Input(rows), layout, outputs, rows.extremes), outputs, rows.axes)
