"""Summing over the entries of a tensor: each task returns an array, and the driver adds those up."""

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
from tensor_engine.plan import Node, SinkKind
from tensor_engine.runtime import MIN_PARTITION, Job, Lifetime, MinMemory, Reservation, Task
from tensor_engine.store import Blocks, Scan, cut

#: Some entries as a kernel takes them.
Batch: TypeAlias = tuple[Array, ...]
Decoder: TypeAlias = Callable[[Task, Iterator[Block]], Iterator[Batch]]

TOO_SMALL = "The values are so small that their squares vanish. Multiply the tensor by a large number first."
REPLACE_NOT_FINITE = "Replace those first, as with np.nan_to_num(t, posinf=0, neginf=0)."
#: A function that takes the operand, a task and its partition, and returns that task's term of a sum.
Term: TypeAlias = Callable[[Any, Task, Any], Array]
#: A function that takes the operand and a partition's decoded batches, and returns their term of a sum.
BatchTerm: TypeAlias = Callable[[Any, Iterator[Batch]], Array]

_LONGEST_PARTITION = 2**22
_LONGEST_TASK = 2**26
_PARTITIONS = 16  # A short tensor is cut into this many partitions for each task.
_BATCH_OVERHEAD = 600  # The Python objects of a batch take this many bytes.


def reserve(job: Job, each: MinMemory, shared: int) -> tuple[MinMemory, Reservation | None]:
    """Reserve the memory `each` in every task, and `shared` bytes that a process holds once, or raise BudgetError.

    Return the memory that a plan must leave free in each task, and a reservation that the caller must keep alive. If
    there is no room to reserve `shared`, it is divided among the tasks' needs, and the reservation is None.
    """
    with suppress(BudgetError):  # The error below names all that is needed.
        job.require(each)
        if reservation := job.hold(shared, Lifetime.JOB):
            return each, reservation
    for threads in range(job.shares.threads, 0, -1):
        with suppress(BudgetError) if threads > 1 else nullcontext():
            job.require(need := replace(each, nbytes=each.nbytes + shared // threads))
            if job.shares.threads >= threads:
                break
    return need, None


def scan_of(job: Job, node: Node, need: MinMemory) -> Scan:
    scan = open_entries_of(job, node, SinkKind.ORDERED, need)
    assert isinstance(scan, Scan)
    return scan


def grouped_partitions(scan: Scan, length: int, group: int) -> list[Blocks]:
    """Cut the sorted entries of `scan` into partitions of about `length` entries, for tasks to read.

    Entries that have the same ``key // group``, such as those of one row of a matrix, stay in one partition.
    """
    return list(cut(scan, length, lambda key: key - key % group))


def exact_floats(values: Array) -> Array:
    """Return `values` as a contiguous array of float32 if their type casts safely to that, and otherwise of float64."""
    return np.require(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, ["C", "A", "W"])


def _run_term(term: Term, get: Callable[[], Any], task: Task, partition: Any) -> list[Array]:
    """Compute one task's part of a sum of arrays, and return it in a list, as ``[term(get(), task, partition)]``.

    The caller takes the array out of the list, so that nothing else holds it while the next task runs.
    """
    with np.errstate(all="ignore"):
        return [term(get(), task, partition)]


def fold(
    job: Job,
    phase: str,
    term: Term,
    operand: Any,
    partitions: Iterable[Any],
    count: int | None,
    start: Array | None = None,
    after_each: Callable[[int, Array], None] | None = None,
) -> Any:
    """Run ``term(operand, task, partition)`` as a task for each partition, and return the sum of the results.

    They are added in their order and in place, to `start` if it is given, or else to the first result. Without
    partitions, `start` is returned. Each process gets the operand once. After each result, `after_each` is called with
    the number of results so far and their sum.

    Progress is reported under the name `phase`. For that, each partition has the `count` of its entries, and the
    argument `count` is their total, if it is known.
    """
    total = start
    with closing(job.new_scratch()) as scratch:
        run = partial(_run_term, term, job.share(operand, scratch))
        terms = job.map(phase, run, partitions, total=count, weigh=attrgetter("count"), paced=True)
        for number, result in enumerate(terms, 1):
            with np.errstate(all="ignore"):
                total = result.pop() if total is None else np.add(total, result.pop(), out=total)
            if after_each:
                after_each(number, total)
    return total


@dataclass
class _CachedPartition:
    blocks: Blocks
    #: All decoded batches of the partition, if there was room for them.
    batches: list[tuple[Batch, Reservation]] | None = None

    def decoded(self, decode: Decoder, keeps: bool, task: Task) -> Iterator[Batch]:
        if self.batches is not None:
            task.checkpoint()
            yield from (batch for batch, _ in self.batches)
            return
        kept: list[tuple[Batch, Reservation]] | None = [] if keeps else None
        for batch in decode(task, self.blocks.read(task)):
            nbytes = _BATCH_OVERHEAD + sum(array.nbytes for array in batch)
            # Nothing else is in transit between such passes, and that is the larger allowance.
            if kept is not None and (reservation := task.hold(nbytes, Lifetime.TRANSIT)):
                batch = tuple(array if array.base is None else array.copy() for array in batch)
                kept.append((batch, reservation))
            else:
                kept = None
            yield batch
        self.batches = kept  # Reservations are given only in the driver's own process, which then sees this.


@dataclass(frozen=True)
class _TaskInput:
    partitions: Sequence[_CachedPartition]

    @property
    def count(self) -> int:
        return sum(each.blocks.count for each in self.partitions)


def _batch_term(term: BatchTerm, decode: Decoder, keeps: bool, operand: Any, task: Task, given: _TaskInput) -> Array:
    return term(operand, (batch for each in given.partitions for batch in each.decoded(decode, keeps, task)))


class Passes:
    """Reads a tensor's sorted entries again and again, each time to sum a function of them over parallel tasks.

    `decode` turns the blocks of `scan` into the batches of arrays that such a function takes. Entries with the same
    ``key // group`` go to one task. With `keeps`, the first pass keeps its batches in memory while there is room, so
    that later passes need not read them. The sums do not depend on which were kept.
    """

    def __init__(self, job: Job, scan: Scan, decode: Decoder, group: int = 1, *, keeps: bool = True) -> None:
        self._job, self._decode, self._keeps = job, decode, keeps
        length = max(MIN_PARTITION, min(_LONGEST_PARTITION, scan.count // (_PARTITIONS * job.parallel)))
        partitions = list(map(_CachedPartition, grouped_partitions(scan, length, group)))
        tasks = min(len(partitions), job.parallel * -(-scan.count // (job.parallel * _LONGEST_TASK)))
        self._tasks = [_TaskInput(partitions[first::tasks]) for first in range(tasks)] or [_TaskInput([])]

    @property
    def tasks(self) -> int:
        """The number of tasks among which `total` divides one reading of the tensor's entries."""
        return len(self._tasks)

    def _fold(self, phase: str, term: BatchTerm, operand: Any, tasks: Sequence[_TaskInput], **options: Any) -> Array:
        keeps, self._keeps = self._keeps, False
        count = sum(each.count for each in tasks)
        return fold(self._job, phase, partial(_batch_term, term, self._decode, keeps), operand, tasks, count, **options)

    def total(self, phase: str, term: BatchTerm, operand: Any = None) -> Array:
        """Make one pass over the scan, and return the sum of ``term(operand, batches)`` over the tasks.

        `batches` are a task's decoded entries. `phase` names the pass in progress reports.
        """
        return self._fold(phase, term, operand, self._tasks)

    def kept_total(self, phase: str, term: BatchTerm, operand: Any, cells: int, kept: Checkpoints) -> Array:
        """Make one resumable pass over the scan, and return the sum of ``term(operand, batches)`` over the tasks.

        The sum has `cells` cells, and is saved in the checkpoints `kept` on the way. Tasks are shorter than in `total`,
        so that a kill loses less.
        """
        job, partitions = self._job, [each for own in self._tasks for each in own.partitions]
        rounds = min(_PARTITIONS, sum(own.count for own in self._tasks) // (job.parallel * cells))
        count = max(len(self._tasks), min(len(partitions), rounds * job.parallel))
        tasks = [_TaskInput(partitions[first::count]) for first in range(count)]
        blocks = [[each.blocks for each in own.partitions] for own in tasks]
        kept = kept.of(phase, job.origin_of(blocks).fingerprint or uuid4().hex)
        done, start = next(kept.read(), (0, None))

        def keep(number: int, total: Array) -> None:
            if kept.is_due(total.nbytes):
                kept.write([(done + number, total)])

        return self._fold(phase, term, operand, tasks[done:], start=start, after_each=keep)
