"""Actions on the rows of tables: reading them, sampling grids at them, and turning them into entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_engine.join.footprint import Footprint
from tensor_engine.model import KeySpace
from tensor_engine.plan.actions.base import Action, Stage
from tensor_engine.plan.nodes.tables import Sampled

if TYPE_CHECKING:
    from tensor_engine.ingest.placed_rows import RowPlacer
    from tensor_engine.tables.source import TableSource


@dataclass(eq=False)
class ReadTable(Action):
    table: "TableSource"
    unit = "rows"


class KeepTable(Stage):
    """Copies a table's rows to memory or scratch space, because tasks cannot read the table, or can only once."""

    unit = "rows"


@dataclass(eq=False)
class ReadChunks(Action):
    """A placeholder in a plan for the stored chunks of some gridded variables, which produces nothing by itself.

    It is an input of a `RouteRows` stage, which reads the chunks that the rows of its table fall in.
    """

    footprint: Footprint
    unit = "chunks"


@dataclass(eq=False)
class RouteRows(Stage):
    """Reads gridded `variables` at the coordinates in each row of a table, which is the first input.

    The rows are grouped by the chunk that they fall in, and the values are then put back in the table's order. Each
    other input stands for the chunks of some variables, whose numbers are in `groups`. `outside` says what happens to a
    row that is off a grid. A row takes about `row_bytes` once it has its values.
    """

    variables: Sequence[Sampled]
    groups: Sequence[Sequence[int]]
    outside: str
    row_bytes: int
    unit = "rows"


@dataclass(eq=False)
class Attach(Action):
    """Reads a table again, and adds as columns the values that a `RouteRows` stage read from a grid for its rows."""

    arrow_schema: Any
    unit = "rows"


@dataclass(eq=False)
class CodeLabels(Stage):
    """Stores a table's rows with integer codes in place of their axis labels, and then numbers the distinct labels."""

    placer: "RowPlacer"
    unit = "rows"
    needs_long_batches = True


@dataclass(eq=False)
class RowsToEntries(Action):
    """Turns the rows of a table into entries of `space`, on axes whose labels are known."""

    placer: "RowPlacer"
    space: KeySpace
