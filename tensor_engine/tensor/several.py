"""Several tensors from entries that have a value for each: from one scan if accumulators fit, else from one sort."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.execute import materialize, open_entries_of
from tensor_engine.ingest import Intake, Lift
from tensor_engine.labels import Axis
from tensor_engine.model import Aggregator, Array, Block, KeySpace
from tensor_engine.plan import Distinct, Input, Read, Sink, Tally, lasting_fingerprint
from tensor_engine.plan.limits import Limits, accumulator_bytes
from tensor_engine.runtime import Job, Task
from tensor_engine.store import Mapped, Scan, TensorData
from tensor_engine.tensor.build import Destination

_CELLS_PER_ENTRY = 8  # beyond which going through an accumulator takes longer than sorting the entries


class _SideBySide(Aggregator):
    """Each column of values has an aggregator of its own. The finished values are records."""

    def __init__(self, aggregators: Sequence[Aggregator]) -> None:
        self._aggregators = aggregators
        self.dtype = np.dtype([(str(number), each.dtype) for number, each in enumerate(aggregators)])
        self.fields = tuple(field for each in aggregators for field in each.fields)

    def _parts(self, block: Block) -> Iterator[tuple[Aggregator, Block]]:
        columns = iter(block.columns)
        return ((each, Block(block.keys, *[next(columns) for _ in each.fields])) for each in self._aggregators)

    def lift(self, block: Block) -> Block:
        pairs = zip(self._aggregators, block.columns, strict=True)
        return Block(block.keys, *(new for each, own in pairs for new in each.lift(Block(block.keys, own)).columns))

    def combine(self, block: Block, starts: Array) -> tuple[Array, ...]:
        return tuple(column for each, own in self._parts(block) for column in each.combine(own, starts))

    def finish(self, block: Block) -> Block:
        records = np.empty(len(block), self.dtype)
        for number, (each, own) in enumerate(self._parts(block)):
            records[str(number)] = each.finish(own).values
        return Block(block.keys, records)


def _field(name: str, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return (Block(block.keys, block.values[name].copy()) for block in blocks)


class _Field(TensorData):
    """One field of sorted records."""

    nnz = None

    def __init__(self, space: KeySpace, fill: np.generic, records: Scan, number: int, origin: Any) -> None:
        super().__init__(space, fill)
        self.origin = f"{origin}-{number}" if isinstance(origin, str) else origin
        self._scan = Mapped(records, partial(_field, str(number)), self.schema)
        self.max_entries, self.token = records.count, uuid.uuid4().hex

    def scan(self, job: Job) -> Scan:
        return self._scan


def from_one_sort(
    intake: Intake,
    aggregators: Sequence[Aggregator],
    fills: Sequence[np.generic],
    places: Sequence[Destination],
    axes: Sequence[Axis],
) -> list[Read]:
    with Job(places[0].engine) as job:
        if len(aggregators) == 1:
            return [places[0].keep(job, Distinct(Input(intake), aggregators[0], fills[0]), axes)]
        node = Distinct(Input(intake), _SideBySide(aggregators))
        records, origin = (
            open_entries_of(job, node, Sink.ORDERED),
            job.journal and lasting_fingerprint(job.fingerprints, [node]),
        )
        assert isinstance(records, Scan)
        return [
            place.keep(job, Read(_Field(intake.space, fill, records, number, origin)), axes)
            for number, (place, fill) in enumerate(zip(places, fills, strict=True))
        ]


def suits_accumulators(job: Job, intake: Intake, aggregators: Sequence[Aggregator]) -> bool:
    if not 0 < (cells := intake.space.cells) <= _CELLS_PER_ENTRY * (intake.count or 0):
        return False
    return (
        sum(accumulator_bytes(cells, each) for each in aggregators) <= Limits.of(job.scheduler, intake.need).accumulable
    )


def from_one_scan(
    job: Job,
    intake: Intake,
    picks: Sequence[Lift],
    aggregators: Sequence[Aggregator],
    fills: Sequence[np.generic],
    places: Sequence[Destination],
    axes: Sequence[Axis],
) -> list[Read]:
    """Each of `picks` takes the entries of one tensor from a block of the intake."""
    tallies = list(map(partial(Tally, Input(intake)), picks, aggregators, fills))
    made = zip(places, materialize(job, tallies), strict=True)
    return [place.keep(job, Read(each), axes) if place.is_stored else place.holding(each) for place, each in made]
