"""The three main jobs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.blocks import Block, Piece, Scan, Schema, Target, write_pieces
from tensor_engine.dense import ROWS, Join
from tensor_engine.runtime import Engine, Job, Stay, Task
from tensor_engine.runtime.budget import task_pool
from tensor_engine.runtime.schedulers import choose
from tensor_engine.sort import Sorter, piece_size, result_pieces
from tensor_engine.streams.intake import Intake
from tensor_engine.streams.plan import Plan, Work
from tensor_engine.streams.stream import Stream


def _sorted_points(job: Job, intake: Intake) -> Scan:
    schema = Schema.of(intake.space)
    sorter = Sorter(job, schema, None, intake.count, plain=intake.is_plain)
    return sorter.sort(intake.pieces(job, schema, sorter.run_length))


def sorted_coords_stream(engine: Engine, intake: Intake) -> Stream:
    def start(job: Job) -> Work:
        points = _sorted_points(job, intake)
        return Work("merge", result_pieces(job, points, points.schema), points.count)

    return Stream(engine, Plan(start, Schema.of(intake.space), intake.need, intake.space))


def sorted_values_stream(engine: Engine, intake: Intake, join: Join, names: Sequence[Any] | None) -> Stream:
    if choose(engine._scheduler) == "threads":
        join = join.with_slab_room(intake.count or 0, task_pool(engine.memory), engine._workers)

    def start(job: Job) -> Work:
        ready = join.for_job(job)
        if intake.count and ready.is_crowded(job, intake.count):
            joined = ready.detour(job, partial(intake.pieces, job, Schema.of(intake.space)), intake.count)
            return Work("join", result_pieces(job, joined, joined.schema), joined.count)
        points = _sorted_points(job, intake)
        return Work("join", ready.sorted_pieces(job, points), points.count)

    need = max(intake.need, join.need, key=lambda need: need.nbytes)
    return Stream(engine, Plan(start, Schema.of(join.space, *join.fields), need, join.space, names))


def _number(start: int, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        yield Block(np.arange(start, start + len(block), dtype=ROWS.dtype), block.keys)
        start += len(block)


def _numbered(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Pieces of row numbers and points, from pieces of points whose counts are exact."""
    start = 0
    for piece in pieces:
        yield piece.then(partial(_number, start))
        start += piece.count


def gather_stream(
    engine: Engine, intake: Intake, join: Join, names: Sequence[Any] | None, chunks: Sequence[float] | None
) -> Stream:
    """`chunks` are the row chunks of the coordinates, if they are in dask. NaN stands for an unknown one."""
    points, schema = Schema.of(intake.space), Schema.of(ROWS, *join.fields)

    def start(job: Job) -> Work:
        ready, count, lengths = join.for_job(job), intake.count, chunks
        most = min(job.result_bytes() // schema.entry_bytes, job.memory // 64)
        pieces: Iterable[Piece] = intake.pieces(job, points, piece_size(job, count or 2**62, most))
        if not intake.exact or (count is None and not ready.is_resident):
            lists = list(write_pieces(job, "count", pieces, points, Target(Stay.JOB)))
            pieces = [Piece(entries.read, entries.count) for entries in lists]
            count = sum(entries.count for entries in lists)
            lengths = [entries.count for entries in lists] if chunks and not intake.exact else chunks
        known = [int(length) for length in lengths] if lengths else None
        return Work("gather", ready.row_pieces(job, _numbered(pieces), count), count, known)

    return Stream(engine, Plan(start, schema, intake.need + join.need, None, names))
