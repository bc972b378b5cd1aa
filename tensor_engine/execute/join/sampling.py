"""Sampling variables at a table's rows through an exchange.

The table is read twice: first for its points, and then to set the values beside its rows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_engine.errors import CoordinateError
from tensor_engine.execute.flow import Flow
from tensor_engine.execute.join.exchange import Exchange, RequestBatch, ReturnedRun, batch_length
from tensor_engine.grids.lookups import first_cells
from tensor_engine.join.footprint import Footprint
from tensor_engine.model import Array
from tensor_engine.plan.actions import RouteRows
from tensor_engine.plan.nodes.tables import LookupAxes
from tensor_engine.runtime import Job, Partition, ScratchDir, Task, TaskShare
from tensor_engine.sources import in_step
from tensor_engine.tables import arrow
from tensor_engine.tables.output_columns import columns_of
from tensor_engine.tables.source import BatchRequest, RowPartition, TableSource

_LONGEST_BATCH = 2**16


@dataclass(frozen=True)
class _Sampler:
    """Turns a table's rows into requests to the chunks of gridded variables, and the answers into new columns."""

    #: The numbers of each footprint's variables, and each footprint's lookups.
    groups: Sequence[Sequence[int]]
    lookups: Sequence[LookupAxes]
    names: Sequence[str]
    outside: str
    where: Callable[[int], str]

    def ask(self, footprints: Sequence[Footprint], batch: Any, start: int) -> RequestBatch:
        count, distinct = len(batch), dict.fromkeys(lookup for each in self.lookups for lookup in each)
        found = {lookup: lookup.find(batch) for lookup in distinct}
        cells = {lookup: first_cells(places[0]) for lookup, places in found.items()}
        is_off = {lookup: own < 0 for lookup, own in cells.items() if own.min() < 0}
        if is_off and self.outside == "raise":
            lookup, row = min(((each, int(own.argmax())) for each, own in is_off.items()), key=itemgetter(1))
            raise CoordinateError(f"{self.where(start + row)}: {lookup.complaint(batch, row)}.")
        requests, notes = [], []
        for footprint, lookups in zip(footprints, self.lookups, strict=True):
            pairs = (pair for lookup, axes in lookups.items() for pair in zip(axes, found[lookup], strict=False))
            places = {axis: place for axis, place in pairs if axis is not None}
            asked, owners = footprint.ask(places or dict.fromkeys(footprint.axes, np.zeros(count, np.int64)), count)
            off = np.flatnonzero(np.logical_or.reduce([is_off[each] for each in lookups if each in is_off]))
            requests.append(asked)
            notes.append((owners, off.astype(np.int32)))
        return count, requests, (count, notes)

    def columns(self, footprints: Sequence[Footprint], answers: Sequence[Array], note: Any) -> list[Any]:
        """Return the new columns for a batch of table rows, given the grid's cells for them in `answers`.

        The list starts with a mask of the rows that are inside the grid, and then has the Arrow columns of the sampled
        variables. `footprints` turn cells into values, and `note` is what `ask` returned with the batch's requests.
        """
        (count, notes), columns = note, {}
        is_inside = np.ones(count, bool)
        for footprint, group, own, (owners, off) in zip(footprints, self.groups, answers, notes, strict=True):
            is_null = np.zeros(count, bool)
            is_inside[off], is_null[off] = False, self.outside == "fill"
            found = footprint.values(own, owners, count, off)
            for number, source, values in zip(group, footprint.sources, found, strict=True):
                if source.null is not None and not footprint.linear:
                    values = np.ma.masked_array(values, values == source.null)
                columns[number] = [column for _, column in columns_of(self.names[number], values, is_null)]
        return [is_inside, *(column for number in sorted(columns) for column in columns[number])]


def _batch_request(task: Task, footprints: Sequence[Footprint], columns: Sequence[str] | None = None) -> BatchRequest:
    return BatchRequest(
        min(batch_length(task.memory, footprints), _LONGEST_BATCH), TaskShare.BLOCK.of(task.memory), columns
    )


def _request_batches(
    shared: Sequence[Callable[[], Any]], rows: RowPartition, start: int, task: Task
) -> Iterator[RequestBatch]:
    sampler, footprints = (each() for each in shared)
    columns = dict.fromkeys(name for each in sampler.lookups for lookup in each for name in lookup.columns)
    for batch in rows.read(_batch_request(task, footprints, list(columns))):
        yield sampler.ask(footprints, batch, start)
        start += len(batch)
        task.counts["entries_in"] += len(batch)


def _sampled(
    shared: Sequence[Callable[[], Any]], schema: Any, rows: RowPartition, runs: Sequence[ReturnedRun], task: Task
) -> Iterator[Any]:
    sampler, footprints = (each() for each in shared)
    values = (sampler.columns(footprints, *batch) for run in runs for batch in run.batches(task, footprints))
    for (batch,), (is_inside, *columns) in in_step(
        [([each] for each in rows.read(_batch_request(task, footprints))), values]
    ):
        batch = pa.RecordBatch.from_arrays([*batch.columns, *columns], schema=schema)
        yield (
            arrow.compute.filter(batch, arrow.array(is_inside))
            if sampler.outside == "drop" and not is_inside.all()
            else batch
        )


class RoutedRows:
    """The values of gridded variables at each row of a table, which are the result of a `RouteRows` stage.

    The constructor reads the variables, and keeps the values in `scratch`.
    """

    def __init__(
        self, job: Job, action: RouteRows, table: TableSource, footprints: Sequence[Footprint], scratch: ScratchDir
    ) -> None:
        cut, self._count = table.prepare(job)
        exchange = Exchange(job, footprints, self._count, scratch)
        self._tables = list(cut(max(1, min(exchange.run_length, job.result_bytes() // action.row_bytes))))
        lookups = [action.variables[group[0]].lookups for group in action.groups]
        sampler = _Sampler(
            action.groups, lookups, [each.name for each in action.variables], action.outside, table.where
        )
        self._shared = job.share(sampler), exchange.shared
        starts = itertools.accumulate((rows.count for rows in self._tables), initial=0)
        self._lengths, self._returned = exchange.run(
            Partition(partial(_request_batches, self._shared, rows, start), rows.count)
            for rows, start in zip(self._tables, starts, strict=False)
        )

    def attached(self, schema: Any) -> Flow:
        """Return a flow that reads the table again, and gives its rows with the sampled values as further columns.

        The rows come as Arrow record batches of `schema`, in the partitions in which the table was first read. Those
        outside the grid are left out if the caller asked to drop them.
        """

        def partitions(length: int) -> Iterator[Partition[Task, Any]]:
            runs = self._returned()
            for rows, lengths in zip(self._tables, self._lengths, strict=True):
                own = list(itertools.islice(runs, len(lengths)))
                yield Partition(partial(_sampled, self._shared, schema, rows, own), rows.count)

        return Flow(partitions, self._count)
