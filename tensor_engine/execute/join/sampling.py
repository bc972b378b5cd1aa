"""Sampling through an exchange. The table is read twice: for its points, and to set their values beside its rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tensor_engine.dense import Source, in_step, is_in_memory, stream_watches
from tensor_engine.dense.footprint import MOST_KEY_BITS, Footprint, footprints_of, joint_need
from tensor_engine.dense.views import reshaped
from tensor_engine.errors import CoordinateError
from tensor_engine.execute.join.exchange import Asked, Exchange, Returned, batch_length
from tensor_engine.model import Array
from tensor_engine.plan import lasting_fingerprint, verdict
from tensor_engine.runtime import Fingerprints, Job, MinMemory, Partition, Scheduler, Task, format_size
from tensor_engine.runtime.budget import divide, task_pool
from tensor_engine.tables import arrow
from tensor_engine.tables.columns import columns_of
from tensor_engine.tables.lookups import Lookup, first_cells
from tensor_engine.tables.source import RowPartition, TableSource, Wanted

_LONGEST_BATCH = 2**16
_CELL_BYTES = 16  # a guess at a cell of the table, for the length of partitions


#: Some lookups, each with the axis of a variable for each of its dimensions, or None if the variable lacks that one.
LookupAxes: TypeAlias = Mapping[Lookup, tuple[int | None, ...]]


@dataclass(frozen=True)
class Sampled:
    """A variable, and the lookups that find points on it."""

    name: str
    source: Source
    lookups: LookupAxes

    def axes(self, method: str | None = None) -> tuple[int, ...]:
        """Return the axes that points index, or those that they index by one method."""
        own = (axes for lookup, axes in self.lookups.items() if method in (None, lookup.method))
        return tuple(sorted(axis for axes in own for axis in axes if axis is not None))


def with_coordinates(need: MinMemory, nbytes: int) -> MinMemory:
    """Add the memory of a grid's coordinates, of which all the tasks of a process share one copy."""
    if nbytes > need.nbytes:
        need = replace(need, what="the coordinates of the grid, with their index,", advice="sample a part of the grid")
    return replace(need, retained=need.retained + nbytes)


@dataclass(frozen=True)
class _Sampler:
    """What the tasks need, beside the footprints."""

    #: For each footprint: the numbers of its variables, and its lookups.
    groups: Sequence[Sequence[int]]
    lookups: Sequence[LookupAxes]
    names: Sequence[str]
    outside: str
    schema: Any

    def ask(self, footprints: Sequence[Footprint], batch: Any, start: int) -> Asked:
        count, distinct = len(batch), dict.fromkeys(lookup for each in self.lookups for lookup in each)
        found = {lookup: lookup.find(batch) for lookup in distinct}
        cells = {lookup: first_cells(places[0]) for lookup, places in found.items()}
        is_off = {lookup: own < 0 for lookup, own in cells.items() if own.min() < 0}
        if is_off and self.outside == "raise":
            lookup, row = min(((each, int(own.argmax())) for each, own in is_off.items()), key=itemgetter(1))
            raise CoordinateError(f"Row {start + row}: {lookup.complaint(batch, row)}.")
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
        """Whether each row is inside, then the columns of the variables."""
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


def _wanted(task: Task, footprints: Sequence[Footprint], columns: Sequence[str] | None = None) -> Wanted:
    return Wanted(min(batch_length(task.memory, footprints), _LONGEST_BATCH), task.memory // 16, columns)


def _asked(shared: Sequence[Callable[[], Any]], rows: RowPartition, start: int, task: Task) -> Iterator[Asked]:
    sampler, footprints = (each() for each in shared)
    columns = dict.fromkeys(name for each in sampler.lookups for lookup in each for name in lookup.columns)
    for batch in rows.read(_wanted(task, footprints, list(columns))):
        yield sampler.ask(footprints, batch, start)
        start += len(batch)
        task.counts["entries_in"] += len(batch)


def _sampled(
    shared: Sequence[Callable[[], Any]], rows: RowPartition, runs: Sequence[Returned], task: Task
) -> Iterator[Any]:
    sampler, footprints = (each() for each in shared)
    values = (sampler.columns(footprints, *batch) for run in runs for batch in run.batches(task, footprints))
    for (batch,), (is_inside, *columns) in in_step([([each] for each in rows.read(_wanted(task, footprints))), values]):
        batch = pa.RecordBatch.from_arrays([*batch.columns, *columns], schema=sampler.schema)
        yield (
            arrow.compute.filter(batch, arrow.array(is_inside))
            if sampler.outside == "drop" and not is_inside.all()
            else batch
        )


class Sampling:
    """The rows of a table, each with the values of `variables` at its point. The lookups take `coordinate_bytes`."""

    def __init__(self, table: TableSource, variables: Sequence[Sampled], coordinate_bytes: int, outside: str) -> None:
        self._coordinate_bytes = coordinate_bytes
        self._table, self._variables, self._outside = table, variables, outside
        fields, empty = list[Any](), dict[int, Array]()
        for footprint, group in zip(*self._footprints(0), strict=True):
            if footprint.key_bits > MOST_KEY_BITS:
                raise ValueError(f"The variable {variables[group[0]].name!r} has too many cells. Sample a part of it.")
            empty |= {
                i: np.empty((0, *footprint.row_shape), dtype) for i, dtype in zip(group, footprint.dtypes, strict=True)
            }
        for number, variable in enumerate(variables):
            fields += (pa.field(name, column.type) for name, column in columns_of(variable.name, empty[number]))
        if taken := [field.name for field in fields if field.name in table.schema.names]:
            raise ValueError(
                f"The table has a column {taken[0]!r}, and so has the result for a variable. Rename one of them, or "
                "choose other variables with variables=."
            )
        self.schema = pa.schema([*table.schema, *fields], table.schema.metadata)
        self._watches = stream_watches(table.borrowed, "The table of points")
        for variable in (each for each in variables if is_in_memory(each.source)):
            self._watches += stream_watches([variable.source], f"The variable {variable.name!r}")
        self._row_bytes = _CELL_BYTES * len(table.schema) + sum(
            each.itemsize * int(np.prod(each.shape[1:])) for each in empty.values()
        )

    def _footprints(self, room: int) -> tuple[list[Footprint], list[list[int]]]:
        """A variable of no dimensions is read as the one cell of a vector."""
        sources = [each.source if each.source.ndim else reshaped(each.source, (1,)) for each in self._variables]
        uses = [(each.axes() if each.source.ndim else (0,), None, each.axes("linear")) for each in self._variables]
        return footprints_of(sources, uses, room, [tuple(each.lookups.items()) for each in self._variables])

    def _plan(self, scheduler: Scheduler) -> tuple[list[Footprint], list[list[int]], MinMemory]:
        pool = task_pool(scheduler.budget - self._coordinate_bytes)
        footprints, groups = self._footprints(pool // scheduler.threads // 4)
        need = max(joint_need(footprints), self._table.need, key=lambda need: need.nbytes)
        need += MinMemory(retained=self._table.need.retained)
        return footprints, groups, with_coordinates(need, self._coordinate_bytes)

    def explanation(self, scheduler: Scheduler, resumes: bool = False) -> str:
        footprints, groups, need = self._plan(scheduler)
        divide(scheduler.budget, scheduler.threads, need)
        count, is_kept = self._table.count, self._table.is_kept(scheduler.ledger is not None)
        steps = ["keep the table"] * is_kept + [
            "route the points to their chunks",
            "read chunks",
            "set the values beside the table's rows",
        ]
        steps[0] += "  [any number of rows]" if count is None else f"  [{count:,} rows]"
        for footprint, group in zip(footprints, groups, strict=True):
            names, lookups = (
                ", ".join(self._variables[i].name for i in group),
                self._variables[group[0]].lookups,
            )
            ways = ", ".join(f"{each.name} {each.method}" for each in lookups) or "whole"
            steps[-2] += f"\n    {names}: {ways}  [up to {footprint.void:,} chunks of each]"
        nbytes = (count or 0) * (sum(each.scratch_bytes for each in footprints) + is_kept * self._row_bytes)
        scratch = "unknown" if count is None else f"about {format_size(nbytes)}"
        lines = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
        if resumes:
            lines.append(f"resume: all stages {verdict(lasting_fingerprint(Fingerprints(), [], self))}")
        return "\n".join([*lines, f"passes: {len(steps)}, sorts: 0, scratch: {scratch}"])

    def partitions(self, job: Job) -> tuple[Iterator[Partition[Task, Any]], int]:
        """Route the points and read the chunks. Gives the partitions of the result, and the number of input rows."""
        footprints, groups, need = self._plan(job.scheduler)
        job.watch(self._watches)
        job.require(need)
        cut, count = self._table.prepare(job)
        exchange = Exchange(job, footprints, count, job.new_scratch())
        tables = list(cut(max(1, min(exchange.run_length, job.result_bytes() // self._row_bytes))))
        lookups, names = (
            [self._variables[group[0]].lookups for group in groups],
            [each.name for each in self._variables],
        )
        shared = job.share(_Sampler(groups, lookups, names, self._outside, self.schema)), exchange.shared
        starts = itertools.accumulate((rows.count for rows in tables), initial=0)
        asking = (
            Partition(partial(_asked, shared, rows, start), rows.count)
            for rows, start in zip(tables, starts, strict=False)
        )
        lengths, returned = exchange.run(asking)
        job.counts["passes"] += 3 + self._table.is_kept(job.shares_memory)
        runs = returned()
        return (
            Partition(partial(_sampled, shared, rows, list(itertools.islice(runs, len(own)))), rows.count)
            for rows, own in zip(tables, lengths, strict=True)
        ), count
