"""The nodes of the main job and of building a tensor. `sorted_values` is ``LookUp(Distinct(Input))``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.ingest import Intake, Margins
from tensor_engine.model import Aggregator, Field, KeySpace, leading
from tensor_engine.plan.join_costs import ROWS
from tensor_engine.plan.nodes.base import UNBOUNDED, Node, Unary
from tensor_engine.plan.nodes.shape import transpose
from tensor_engine.sources import Source


class Input(Node):
    """A caller's points or entries in the order in which they come. A key may repeat."""

    def __init__(self, intake: Intake) -> None:
        super().__init__((), (intake,), intake.space, None, 0, intake.columns)
        self.intake, self.nnz = intake, intake.count
        self.max_entries = UNBOUNDED if intake.count is None else intake.count


class Distinct(Unary):
    """The distinct keys of an `Input`. If there are values, the aggregator combines those of each key.

    If `is_guessed`, the aggregator's type is only that of the first values, and later ones must not be rounded to it.
    """

    def __init__(self, node: Input, aggregator: Aggregator | None = None, fill: Any = None, is_guessed: bool = False):
        columns = [Field(aggregator.dtype)] if aggregator else []
        super().__init__([node], (aggregator, fill, is_guessed), node.space, fill, 0, columns)
        self.intake, self.aggregator, self.is_guessed = node.intake, aggregator, is_guessed
        self.order, self.max_entries = self.row_major, node.max_entries


class LookUp(Node):
    """The points of the first input, with a column of values from each source.

    Coordinate i of a point indexes axis ``axes[i]`` of a dense source. Where a source is None it is a tensor: the
    next of the other inputs, whose leading axes are those of the points. If `is_numbered`, the points keep their
    order and their repeats, and the keys are their row numbers. If the points' space has margins, they may stand for
    windows, and `fills` has each source's value for cells that are off it.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        sources: Sequence[Source | None],
        axes: tuple[int, ...],
        is_numbered: bool,
        fills: Sequence[Any] = (),
    ) -> None:
        self.sources, self.axes, self.is_numbered, self.fills = sources, axes, is_numbered, fills
        points, tensors = nodes[0], iter(nodes[1:])
        self.margins = points.space if isinstance(points.space, Margins) else None
        self.window = self.margins.window if self.margins else None
        columns = []
        for source in sources:
            data, indexed = (source, axes) if source else (next(tensors), range(len(axes)))
            others = (size for axis, size in enumerate(data.shape) if axis not in indexed)
            columns.append(Field(data.dtype, (*(self.window or ()), *others)))
        super().__init__(
            nodes, (sources, axes, is_numbered, fills), ROWS if is_numbered else points.space, None, 0, columns
        )
        self.order, self.max_entries, self.nnz = self.row_major, points.max_entries, points.nnz


def look_up(
    points: Node, sources: Sequence[Source | Node], axes: tuple[int, ...], is_numbered: bool, fills: Sequence[Any] = ()
) -> Node:
    tensors = [transpose(each, leading(axes, each.ndim)) for each in sources if isinstance(each, Node)]
    return LookUp(
        [points, *tensors], [each if isinstance(each, Source) else None for each in sources], axes, is_numbered, fills
    )


class Convert(Unary):
    """The input's sorted entries as a tensor of `space`, with the same coordinates and the fill value `fill`.

    Each value is converted to the aggregator's type, by aggregating it alone. Running the node raises an error if an
    entry lies outside the new shape.
    """

    keeps_values = True

    def __init__(self, node: Node, space: KeySpace, aggregator: Aggregator, fill: np.generic) -> None:
        super().__init__([node], (space, aggregator, fill), space, fill, 0)
        self.aggregator, self.order, self.max_entries = aggregator, self.row_major, node.max_entries
