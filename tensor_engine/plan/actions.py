"""The actions of the operators of a physical plan. Each is plain data, which the executor knows how to run."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor_engine.ingest import Intake, Lift
from tensor_engine.join.footprint import Footprint
from tensor_engine.join.requests import RequestFormat
from tensor_engine.model import (
    PLUS_TIMES,
    Aggregator,
    Array,
    Block,
    Box,
    Combine,
    FibreKernel,
    KeySpace,
    Projection,
    Semiring,
)
from tensor_engine.plan.join_costs import JoinCosts
from tensor_engine.plan.nodes.elementwise import Step
from tensor_engine.plan.nodes.tables import Sampled
from tensor_engine.sources import Source
from tensor_engine.store import TensorData

if TYPE_CHECKING:
    from tensor_engine.ingest.placed_rows import RowPlacer
    from tensor_engine.tables.source import TableSource


class Action:
    """What an operator does. Unless it is a `Stage`, it works on blocks only as the next operator asks for them."""

    #: Whether the result is worth keeping when it is needed twice.
    computes = False
    #: The word that `explain` uses for the items of the result.
    unit = "entries"


class Blockwise(Action):
    """An action that handles each block of its first input separately. Any other inputs are looked up."""

    #: Whether each output entry has the key of the input entry that it came from.
    keeps_keys = True
    #: The most output entries for one input entry.
    growth = 1


class Stage(Action):
    """An action that works through all of its input before its result can be read."""

    sorts = 0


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
class Apply(Blockwise):
    """Applies a function to each block. The function takes `entry_bytes` for each entry, including temporaries."""

    function: Callable[[Block], Block]
    entry_bytes: int
    keeps_keys: bool = False
    growth: int = 1
    #: Whether to try the function on tiles, as a step of the tile program that feeds it.
    takes_tiles: bool = False


@dataclass(eq=False)
class Repeat(Blockwise):
    """Copies each entry to all the cells that it is broadcast to."""

    source: KeySpace
    target: KeySpace
    growth: int = 1
    keeps_keys = False


@dataclass(eq=False)
class Evaluate(Blockwise):
    """Runs elementwise steps. The other inputs are the operands, in the order of the steps, each with a projection."""

    steps: Sequence[Step]
    projections: Sequence[Projection]
    computes = True


@dataclass(eq=False)
class Fetch(Blockwise):
    """Adds the columns that the second input has at the projected keys, and drops entries whose key is not there."""

    projection: Projection


@dataclass(eq=False)
class FetchCells(Blockwise):
    """Adds a column with the second input's cells at the projected keys, which are `fill` where it stores none."""

    projection: Projection
    fill: np.generic


@dataclass(eq=False)
class FetchRows(Blockwise):
    """Adds a column of dense rows from each other input, a tensor whose first `ndim` axes are those of the keys.

    `tensors` has the space and fill value of each such tensor, and None for each column that the block already has.
    """

    tensors: Sequence[tuple[KeySpace, np.generic] | None]
    ndim: int


@dataclass(eq=False)
class Multiply(Blockwise):
    """Multiplies each entry by the row of a loaded matrix that `rows` picks, and adds the products up by `targets`.

    The entries must be in the order of their `targets`.
    """

    rows: Projection
    targets: Projection
    keeps_keys = False


@dataclass(eq=False)
class MultiplyInSemiring(Blockwise):
    """Multiplies entries by rows of a loaded matrix and combines the products, as `Multiply` does, in any semiring."""

    rows: Projection
    targets: Projection
    semiring: Semiring
    keeps_keys = False


@dataclass(eq=False)
class SampleProducts(Blockwise):
    """Computes for each entry the dot product of a row of each of two factors.

    A factor whose `rows` are None is the block's next column. Any other is the next input, a loaded matrix.
    """

    rows: Sequence[Projection | None]
    semiring: Semiring
    computes = True


@dataclass(eq=False)
class Segments(Action):
    """Combines neighbouring entries with equal keys, also across blocks. This is a segmented scan.

    The input is a `Blockwise` operator that maps each `group` consecutive keys to one key.
    """

    group: int
    combine: Combine
    computes = True


@dataclass(eq=False)
class KeepBest(Action):
    """Keeps the `count` best entries of each fibre along the last axis of a sorted input."""

    space: KeySpace
    count: int
    largest: bool
    computes = True


@dataclass(eq=False)
class MapFibres(Action):
    """Runs a kernel on each fibre of a sorted input. A task may hold `held` entries of one fibre beside its batch."""

    kernel: FibreKernel
    space: KeySpace
    held: int
    computes = True


@dataclass(eq=False)
class MoveWithin(Action):
    """Moves the entries of a sorted input within their rows. `widths` has the width of a row before and after."""

    move: Callable[[Block], Block]
    widths: tuple[int, int]


@dataclass(eq=False)
class MoveBox(Action):
    """Moves the entries of a sorted input from one box to another. Only the key range of the first box is read."""

    source: Box
    target: Box


@dataclass(eq=False)
class Interleave(Action):
    """Merges sorted inputs that have no keys in common. The key ranges of at most `overlap` of them include any key."""

    overlap: int


class AppendInputs(Action):
    """Produces the entries of one input after another."""


@dataclass(eq=False)
class Align(Action):
    """Produces the union of the keys of sorted inputs, with each input's value or fill value and whether it
    is stored.
    """

    fills: Sequence[np.generic]


@dataclass(eq=False)
class Spread(Action):
    """Broadcasts a loaded input, and produces the entries in the order of `target`."""

    source: KeySpace
    target: KeySpace


@dataclass(eq=False)
class FillTiles(Action):
    """Fills the cells of `space` that a sorted input lacks with a function of loaded inputs, which have the `shapes`.

    Cells that come out as `dropped` are left out, unless that is None.
    """

    space: KeySpace
    evaluate: Callable[..., Array]
    shapes: Sequence[tuple[int, ...]]
    dropped: np.generic | None


@dataclass(eq=False)
class MatchPairs(Action):
    """Makes an entry of each pair of entries, from an outer and a sorted inner input, that agree on their first `width`
    axes.

    `axes` gives the input and the axis that each axis of the `target` comes from.
    """

    spaces: tuple[KeySpace, KeySpace]
    width: int
    axes: Sequence[tuple[int, int]]
    target: KeySpace
    function: Callable[[Array, Array], Array]
    #: Whether the function takes the inner value first.
    is_swapped: bool
    computes = True


@dataclass(eq=False)
class RowByRow(Action):
    """Multiplies a sorted left input by a loaded panel, one row of the result at a time.

    An entry adds its multiple of the panel's row `rows` to the result's row `targets`, which has `width` cells. A third
    input is a sorted mask, which `finite_in` may turn into a hint, as in `Masking`.
    """

    rows: Projection
    targets: Projection
    width: int
    _: KW_ONLY
    #: Whether the place of a left entry within its own row is the number of the panel's row that it picks.
    rows_trail: bool = False
    semiring: Semiring = PLUS_TIMES
    finite_in: np.dtype[Any] | None = None
    computes = True


@dataclass(eq=False)
class BestByRow(RowByRow):
    """Multiplies row by row in `dtype`, and keeps only the `count` best entries of each row of the product."""

    count: int
    largest: bool
    dtype: np.dtype[Any]


class NumberRows(Action):
    """Makes the row numbers the keys, and the input's keys the values. The input's partitions must have exact
    counts.
    """


@dataclass(eq=False)
class SlabJoin(Action):
    """Reads the values of sources at sorted points, one slab of chunks at a time."""

    costs: JoinCosts
    #: Whether few points that take much reading may be routed, so that all threads share the reading.
    may_spread: bool
    #: The exchange for slabs that turn out not to fit. It is None if no source has chunks.
    route: "Route | None"


@dataclass(eq=False)
class PickRows(Action):
    """Reads sources at numbered points: block by block if the sources are in memory, and otherwise all in one task."""

    costs: JoinCosts


@dataclass(eq=False)
class Route(Stage):
    """Reads sources at points in any order, by sending requests to the chunks and putting the answers back in order.

    The `formats` are all of one class, and `groups` has the numbers of each format's sources. The other fields are
    those of the `LookUp` node.
    """

    formats: Sequence[RequestFormat]
    groups: Sequence[Sequence[int]]
    space: KeySpace
    is_numbered: bool
    fills: Sequence[Any]


@dataclass(eq=False)
class Regroup(Action):
    """Makes one entry of each `size` sorted entries with `function`. Those entries lie in a range of `span` keys."""

    function: Callable[[Block], Block]
    size: int
    span: int


@dataclass(eq=False)
class Sort(Stage):
    combine: Combine | None = None
    #: The input's keys already ascend within each aligned group of this many consecutive keys.
    ordered_within: int = 1
    #: The number of those groups.
    groups: int = 0
    sorts = 1


@dataclass(eq=False)
class Accumulate(Stage):
    """Combines entries in one array per task, which has a row for each of the `cells` and takes `nbytes`.

    If `rows` and `targets` are given, entries are first multiplied by the second input, a matrix, as in `Multiply`.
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
class Spool(Stage):
    """Keeps entries in their order, in memory while there is room. With `is_result`, they outlive the job."""

    is_small: bool
    is_result: bool = False


@dataclass(eq=False)
class Load(Stage):
    """Holds a whole tensor in `nbytes` of memory: as an array of its `cells`, or as its entries if `cells` is None."""

    nbytes: int
    fill: np.generic
    cells: int | None


@dataclass(eq=False)
class LoadPanel(Stage):
    """Holds a sorted input as compressed rows, in `nbytes`. It has up to `length` entries in up to `max_rows` rows.

    The values are converted to `dtype`, or dropped if that is None. With `renumbers`, only the columns that have
    entries are numbered, which keeps a row's accumulator short.
    """

    nbytes: int
    length: int
    max_rows: int
    rows: Projection
    columns: Projection
    dtype: np.dtype[Any] | None
    renumbers: bool


@dataclass(eq=False)
class PanelProduct(Stage):
    """Multiplies row by row where the second input takes up to `count` panels. Each panel gives a sorted run
    to merge.
    """

    product: RowByRow
    panel: LoadPanel
    count: int
    sorts = 1


@dataclass(eq=False)
class LoadSource(Stage):
    """Holds a whole source in memory. That takes `nbytes` unless it is in memory already.

    With `matrix_type`, it becomes a matrix of that type with a row for each cell of the `row_axes`.
    """

    nbytes: int
    source: Source
    row_axes: Sequence[int] = ()
    matrix_type: np.dtype[Any] | None = None


@dataclass(eq=False)
class ReadTable(Action):
    table: "TableSource"
    unit = "rows"


class KeepTable(Stage):
    """Keeps the rows of a table that tasks cannot read for themselves, or can read only once."""

    unit = "rows"


@dataclass(eq=False)
class ReadChunks(Action):
    """Stands for the chunks of some variables. A `RouteRows` stage reads the ones that it needs."""

    footprint: Footprint
    unit = "chunks"


@dataclass(eq=False)
class RouteRows(Stage):
    """Reads variables at the rows of a table, by sending requests to the chunks and putting the answers back in order.

    `groups` has the numbers of the variables that each of the other inputs reads. A row takes about `row_bytes` once it
    has its values.
    """

    variables: Sequence[Sampled]
    groups: Sequence[Sequence[int]]
    outside: str
    row_bytes: int
    unit = "rows"


@dataclass(eq=False)
class Attach(Action):
    """Reads a table again, and sets the values from a RouteRows stage beside its rows."""

    arrow_schema: Any
    unit = "rows"


@dataclass(eq=False)
class CodeLabels(Stage):
    """Keeps the rows of a table with codes in the place of their labels, and then numbers the distinct labels."""

    placer: "RowPlacer"
    unit = "rows"


@dataclass(eq=False)
class RowsToEntries(Action):
    """Turns the rows of a table into entries of `space`, on axes whose labels are known."""

    placer: "RowPlacer"
    space: KeySpace


class Deliver(Stage):
    """The last stage, which the sink runs."""
