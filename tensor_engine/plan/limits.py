"""The memory and the threads that a plan is made for."""

from dataclasses import dataclass
from typing import Self

from tensor_engine.model import Aggregator
from tensor_engine.runtime import BudgetShare, Lifetime, MinMemory, Scheduler, TaskShare, budget


def accumulator_bytes(cells: int, aggregator: Aggregator) -> int:
    """Return the memory of an array with a partial result of `aggregator`, and a flag, for each of `cells` keys."""
    return cells * (1 + sum(field.nbytes for field in aggregator.fields))


@dataclass(frozen=True)
class Limits:
    #: The memory that all the running tasks of one process share, and the number of threads that run them.
    pool: int
    threads: int
    #: How many tasks run at once in all processes.
    parallel: int
    #: The working memory of one task, without and with what the plan needs of each task.
    memory: int
    reserved: int
    #: The memory that all operands which are held whole may take together.
    loadable: int
    #: Whether tasks can use the caller's arrays where they lie.
    shares_memory: bool

    @classmethod
    def of(cls, scheduler: Scheduler, need: MinMemory) -> Self:
        shares, ledger = budget.divide(scheduler.budget, scheduler.threads, need), scheduler.ledger
        room = ledger.room(Lifetime.JOB, shares.holdable) if ledger else shares.holdable
        # If other jobs have taken all the room, an operand may still be as large as one of a task's batches.
        loadable = max(TaskShare.BATCH.of(shares.working), min(room, BudgetShare.OPERANDS.of(scheduler.budget)))
        threads = scheduler.threads, scheduler.parallel(shares.threads)
        return cls(
            BudgetShare.TASKS.of(scheduler.budget), *threads, shares.working, shares.reserved, loadable, bool(ledger)
        )

    @property
    def accumulable(self) -> int:
        """The most memory that one task's arrays of running totals may take. A task that takes this much runs alone."""
        return max(0, self.pool - self.reserved) + TaskShare.COLLECTED.of(self.memory)
