"""Reading a computed tensor again and again, as an iteration does."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias
from uuid import uuid4

import numpy as np

from tensor_engine.algorithms.checkpoints import Checkpoints
from tensor_engine.errors import BudgetError
from tensor_engine.execute import open_entries_of
from tensor_engine.model import Array, Block
from tensor_engine.plan import Node, Sink
from tensor_engine.runtime import LEAST_PARTITION, Job, Lease, Lifetime, MinMemory, Task
from tensor_engine.store import Blocks, Scan, cut

#: Some entries as a kernel takes them.
Batch: TypeAlias = tuple[Array, ...]
Decoder: TypeAlias = Callable[[Task, Iterator[Block]], Iterator[Batch]]

TOO_SMALL = "The values are so small that their squares vanish. Multiply the tensor by a large number first."
Summand: TypeAlias = Callable[[Any, Iterator[Batch]], Array]

_LONGEST_PIECE = 2**22
_LONGEST_TASK = 2**26
_PIECES = 16  # for each task, if the tensor is short
_BATCH_OVERHEAD = 600  # bytes of Python objects


def reserve(job: Job, each: MinMemory, shared: int) -> tuple[MinMemory, Lease | None]:
    """Make room for `each` in every task, and for `shared` bytes that a process holds once, or raise BudgetError.

    Gives what plans must leave to each task, and a lease to keep. What finds no room as held data is taken from the
    tasks' shares.
    """
    with suppress(BudgetError):  # The error below names all that is needed.
        job.require(each)
        if lease := job.hold(shared, Lifetime.JOB):
            return each, lease
    for threads in range(job.shares.threads, 0, -1):
        with suppress(BudgetError) if threads > 1 else nullcontext():
            job.require(need := replace(each, nbytes=each.nbytes + shared // threads))
            if job.shares.threads >= threads:
                break
    return need, None


def scan_of(job: Job, node: Node, need: MinMemory) -> Scan:
    scan = open_entries_of(job, node, Sink.ORDERED, need)
    assert isinstance(scan, Scan)
    return scan


def grouped_partitions(scan: Scan, length: int, group: int) -> list[Blocks]:
    """Partitions that keep each `group` consecutive keys together."""
    return list(cut(scan, length, lambda key: key - key % group))


def exact_floats(values: Array) -> Array:
    """As float32 if that loses nothing, and else as float64."""
    return np.require(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, ["C", "A", "W"])


@dataclass
class _Piece:
    partition: Blocks
    batches: list[tuple[Batch, Lease]] | None = None


def _run(
    function: Callable[[Any, Iterator[Batch]], Array],
    get: Callable[[], Any],
    decode: Decoder,
    keeps: bool,
    task: Task,
    pieces: Sequence[_Piece],
) -> list[Array]:
    def batches() -> Iterator[Batch]:
        for piece in pieces:
            if piece.batches is not None:
                task.checkpoint()
                yield from (batch for batch, _ in piece.batches)
                continue
            kept: list[tuple[Batch, Lease]] | None = [] if keeps else None
            for batch in decode(task, piece.partition.read(task)):
                nbytes = _BATCH_OVERHEAD + sum(array.nbytes for array in batch)
                # Nothing else is in transit between such passes, and that is the larger allowance.
                if kept is not None and (lease := task.hold(nbytes, Lifetime.TRANSIT)):
                    batch = tuple(array if array.base is None else array.copy() for array in batch)
                    kept.append((batch, lease))
                else:
                    kept = None
                yield batch
            piece.batches = kept  # Leases are given only in the driver's own process, which then sees this.

    with np.errstate(all="ignore"):
        return [function(get(), batches())]


class Passes:
    """Sums over the entries of a scan. If it `keeps`, what the first pass decodes stays in memory while there is room.

    A task takes every so many of the pieces, so each has as many that were kept. Sums do not depend on which were.
    """

    def __init__(self, job: Job, scan: Scan, decode: Decoder, group: int = 1, *, keeps: bool = True) -> None:
        self._job, self._decode, self._keeps = job, decode, keeps
        length = max(LEAST_PARTITION, min(_LONGEST_PIECE, scan.count // (_PIECES * job.parallel)))
        pieces = list(map(_Piece, grouped_partitions(scan, length, group)))
        tasks = min(len(pieces), job.parallel * -(-scan.count // (job.parallel * _LONGEST_TASK)))
        self._tasks = [pieces[first::tasks] for first in range(tasks)] or [[]]

    def _sums(
        self, phase: str, function: Summand, operand: Any, tasks: Sequence[Sequence[_Piece]], total: Array | None = None
    ) -> Iterator[Array]:
        """The total after each task."""
        job, keeps, self._keeps = self._job, self._keeps, False

        def weigh(pieces: Iterable[_Piece]) -> int:
            return sum(map(attrgetter("partition.count"), pieces))

        with closing(job.new_scratch()) as scratch:
            run = partial(_run, function, job.share(operand, scratch), self._decode, keeps)
            for part in job.map(phase, run, tasks, total=sum(map(weigh, tasks)), weigh=weigh, paced=True):
                with np.errstate(all="ignore"):
                    total = part.pop() if total is None else np.add(total, part.pop(), out=total)
                yield total

    def total(self, phase: str, function: Summand, operand: Any = None) -> Array:
        """The sum over tasks of ``function(operand, batches)``. Each process gets the operand once."""
        return deque(self._sums(phase, function, operand, self._tasks), 1)[0]

    def kept_total(self, phase: str, function: Summand, operand: Any, cells: int, kept: Checkpoints) -> Array:
        """As `total`, for one long pass whose sum has so many cells. Tasks are shorter, so that a kill loses less."""
        job, pieces = self._job, [piece for own in self._tasks for piece in own]
        rounds = min(_PIECES, sum(piece.partition.count for piece in pieces) // (job.parallel * cells))
        count = max(len(self._tasks), min(len(pieces), rounds * job.parallel))
        tasks = [pieces[first::count] for first in range(count)]
        origin = job.origin_of([[piece.partition for piece in own] for own in tasks])
        kept = kept.of(phase, origin.fingerprint or uuid4().hex)
        done, total = next(kept.read(), (0, None))
        for number, total in enumerate(self._sums(phase, function, operand, tasks[done:], total), done + 1):  # noqa: B020
            if kept.is_due(total.nbytes):
                kept.write([(number, total)])
        assert total is not None
        return total
