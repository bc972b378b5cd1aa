"""Actions that read dense sources at points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensor_engine.join.requests import RequestFormat
from tensor_engine.model import Block, KeySpace
from tensor_engine.plan.actions.base import Action, Stage
from tensor_engine.plan.join_costs import JoinCosts


class NumberRows(Action):
    """Numbers the input's entries from 0, giving entries with those numbers as keys and the old keys as values.

    The input's partitions must have exact counts.
    """


@dataclass(eq=False)
class Route(Stage):
    """Reads dense sources at points in any order, by grouping the points by chunk so that each chunk is read once.

    The values are then put back in the order of the points, whose keys are those of `space`. ``formats[i]`` encodes the
    requests for the sources whose numbers are ``groups[i]``, and all formats are of one class. With `is_numbered`, the
    result is keyed by each point's position in the input. `fills` has each source's value for cells outside it.
    """

    formats: Sequence[RequestFormat]
    groups: Sequence[Sequence[int]]
    space: KeySpace
    is_numbered: bool
    fills: Sequence[Any]


@dataclass(eq=False)
class SlabJoin(Action):
    """Reads the values of dense sources at sorted points, and gives them under the points' keys.

    It works through one *slab* at a time, which is a range of keys whose chunks of the sources no other keys touch.
    """

    costs: JoinCosts
    #: Whether few points that take much reading may be routed, so that all threads share the reading.
    may_spread: bool
    #: The exchange for slabs that turn out not to fit. It is None if no source has chunks.
    route: Route | None


@dataclass(eq=False)
class PickRows(Action):
    """Reads the values of dense sources at points in any order, and gives them in that same order.

    Each input entry has a point as its value and that point's position in the input as its key, which the result keeps.
    It works block by block if the sources are in memory, and otherwise takes all the points in one task.
    """

    costs: JoinCosts


@dataclass(eq=False)
class Regroup(Action):
    """Turns every `size` consecutive entries into one with `function`, as when a window's cells become one value.

    `function` gets blocks that hold only whole groups. The keys of each group lie in their own range of `span` keys.
    """

    function: Callable[[Block], Block]
    size: int
    span: int
