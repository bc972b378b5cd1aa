"""Actions that read a tensor's entries, or keep them: sorted, as they come, or whole in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.ingest import Intake, Lift
from tensor_engine.model import Combine
from tensor_engine.plan.actions.base import Action, Stage
from tensor_engine.sources import Source
from tensor_engine.store import TensorData


@dataclass(eq=False)
class ReadData(Action):
    data: TensorData


@dataclass(eq=False)
class Ingest(Action):
    intake: Intake
    lift: Lift | None = None


class Nothing(Action):
    """Produces no entries."""


@dataclass(eq=False)
class Sort(Stage):
    combine: Combine | None = None
    #: The input's keys already ascend within each aligned group of this many consecutive keys.
    ordered_within: int = 1
    #: The number of those groups.
    groups: int = 0
    sorts = 1
    needs_long_batches = True


@dataclass(eq=False)
class Spool(Stage):
    """Stores its input's entries in their order, so that they can be read again without being computed again.

    They stay in memory while there is room, and otherwise go to scratch space. With `is_result`, they outlive the job.
    """

    is_small: bool
    is_result: bool = False


@dataclass(eq=False)
class Load(Stage):
    """Holds a whole tensor in `nbytes` of memory: as an array of its `cells`, or as its entries if `cells` is None."""

    nbytes: int
    fill: np.generic
    cells: int | None


@dataclass(eq=False)
class LoadSource(Stage):
    """Holds a whole source in memory. That takes `nbytes` unless it is in memory already.

    With `matrix_type`, it becomes a matrix of that type with a row for each cell of the `row_axes`.
    """

    nbytes: int
    source: Source
    row_axes: Sequence[int] = ()
    matrix_type: np.dtype[Any] | None = None
