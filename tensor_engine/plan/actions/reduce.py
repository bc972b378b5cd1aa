"""Actions that work on groups of entries, such as those with one key or those of one fibre."""

from dataclasses import dataclass

from tensor_engine.model import Aggregator, Combine, FibreKernel, KeySpace, Projection
from tensor_engine.plan.actions.base import Action, Stage


@dataclass(eq=False)
class Segments(Action):
    """Combines each series of neighbouring entries with equal keys into one with `combine`, even across blocks.

    The input must be a `Blockwise` operator that has made those keys from sorted ones, by giving each range of `group`
    consecutive keys the same new key.
    """

    group: int
    combine: Combine
    computes = True


@dataclass(eq=False)
class Accumulate(Stage):
    """Combines the values of equal keys with `aggregator`, in an array that has a row for each of the `cells` keys.

    This needs no sort. Each task has an array of its own, which takes `nbytes`. If `rows` and `targets` are given, each
    entry is first multiplied by a row of the second input, a dense matrix. `rows` maps the entry's key to that row, and
    `targets` to the row of the array that the product is added to.
    """

    aggregator: Aggregator
    cells: int
    nbytes: int
    rows: Projection | None = None
    targets: Projection | None = None
    #: Whether the input has values that must still be lifted to accumulators.
    lifts: bool = False
    #: Whether the sink can take the accumulators of the tasks as they are, without a merge.
    may_stay_apart: bool = False


@dataclass(eq=False)
class KeepBest(Action):
    """Keeps the `count` largest or smallest entries of each fibre along the last axis of a sorted input."""

    space: KeySpace
    count: int
    largest: bool
    computes = True


@dataclass(eq=False)
class MapFibres(Action):
    """Applies `kernel`, such as a running sum or a quantile, to each fibre along the last axes of a sorted input.

    Entries are read a batch at a time. Beside the current batch, a task may keep up to `held` entries of one fibre.
    """

    kernel: FibreKernel
    space: KeySpace
    held: int
    needs_long_batches = True
    computes = True
