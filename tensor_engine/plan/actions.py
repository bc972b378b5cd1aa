"""What the operators of a physical plan can do. Each is plain data, which the executor knows how to run."""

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
    """It works on blocks as its user draws them."""

    #: Whether it is worth keeping its entries when they are needed twice.
    computes = False
    #: What `explain` calls the things that it gives.
    unit = "entries"


class Blockwise(Action):
    """It takes each block of its first input by itself. Any other inputs are looked up."""

    #: Whether each entry that it gives has the key of the entry that it came from.
    keeps_keys = True
    #: The most entries that it makes of one.
    growth = 1


class Stage(Action):
    """It works through all of its input before its result can be read."""

    sorts = 0


@dataclass(eq=False)
class ReadData(Action):
    data: TensorData


@dataclass(eq=False)
class Ingest(Action):
    intake: Intake
    lift: Lift | None = None


class Nothing(Action):
    """No entries."""


@dataclass(eq=False)
class Apply(Blockwise):
    """A function of a block, which takes `entry_bytes` for each entry with all its temporaries."""

    function: Callable[[Block], Block]
    entry_bytes: int
    keeps_keys: bool = False
    growth: int = 1
    #: Whether to try the function on tiles, as a step of the tile program that feeds it.
    takes_tiles: bool = False


@dataclass(eq=False)
class Repeat(Blockwise):
    """Each entry at all the cells that it is broadcast to."""

    source: KeySpace
    target: KeySpace
    growth: int = 1
    keeps_keys = False


@dataclass(eq=False)
class Evaluate(Blockwise):
    """Elementwise steps. The other inputs are operands in the order of the steps, each with a projection."""

    steps: Sequence[Step]
    projections: Sequence[Projection]
    computes = True


@dataclass(eq=False)
class Fetch(Blockwise):
    """Adds the columns that the second input has at the projected keys, and drops the entries that it lacks."""

    projection: Projection


@dataclass(eq=False)
class FetchRows(Blockwise):
    """Adds a column of dense rows from each other input, a tensor whose first `ndim` axes are those of the keys.

    `tensors` has the space and fill value of each, and None in the place of each column that the block has already.
    """

    tensors: Sequence[tuple[KeySpace, np.generic] | None]
    ndim: int


@dataclass(eq=False)
class Multiply(Blockwise):
    """For entries in the order of their `targets`: the sums of their values times the `rows` of a loaded matrix."""

    rows: Projection
    targets: Projection
    keeps_keys = False


@dataclass(eq=False)
class MultiplyInSemiring(Blockwise):
    """As Multiply, in another semiring than the ordinary one."""

    rows: Projection
    targets: Projection
    semiring: Semiring
    keeps_keys = False


@dataclass(eq=False)
class SampleProducts(Blockwise):
    """For each entry, the dot product of a row of each of two factors.

    A factor whose `rows` are None is the block's next column. Any other is the next input, a loaded matrix.
    """

    rows: Sequence[Projection | None]
    semiring: Semiring
    computes = True


@dataclass(eq=False)
class Segments(Action):
    """A segmented scan. Its input is a Blockwise operator that gives each `group` consecutive keys one key."""

    group: int
    combine: Combine
    computes = True


@dataclass(eq=False)
class KeepBest(Action):
    """The `count` best entries of each fibre along the last axis of a sorted input."""

    space: KeySpace
    count: int
    largest: bool
    computes = True


@dataclass(eq=False)
class MapFibres(Action):
    """What a kernel makes of each fibre of a sorted input. A task may hold `held` entries of one beside its batch."""

    kernel: FibreKernel
    space: KeySpace
    held: int
    computes = True


@dataclass(eq=False)
class MoveWithin(Action):
    """A sorted input through a function that keeps each entry in its row. Rows have the `widths` before and after."""

    move: Callable[[Block], Block]
    widths: tuple[int, int]


@dataclass(eq=False)
class MoveBox(Action):
    """The entries of a sorted input that lie in one box, moved to another. Only their key range is read."""

    source: Box
    target: Box


@dataclass(eq=False)
class Interleave(Action):
    """Sorted inputs without common keys as one. At most `overlap` of them span any key."""

    overlap: int


class AppendInputs(Action):
    """One input after another."""


@dataclass(eq=False)
class Align(Action):
    """The keys of any of the sorted inputs, with each one's value or fill value there and whether it is stored."""

    fills: Sequence[np.generic]


@dataclass(eq=False)
class Spread(Action):
    """A loaded input, broadcast in the order of the `target`."""

    source: KeySpace
    target: KeySpace


@dataclass(eq=False)
class FillTiles(Action):
    """A sorted input, and in each other cell of `space` a function of loaded inputs, which have the `shapes`.

    Cells that come out as `dropped` are left out, unless that is None.
    """

    space: KeySpace
    evaluate: Callable[..., Array]
    shapes: Sequence[tuple[int, ...]]
    dropped: np.generic | None


@dataclass(eq=False)
class MatchPairs(Action):
    """The pairs of an outer and a sorted inner input that agree on their first `width` axes.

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
    """The product of a sorted left input and a loaded panel, a row of the result at a time.

    An entry adds its multiple of the panel's row `rows` to the result's row `targets`, which has `width` cells. A third
    input is a sorted mask, which `finite_in` may turn into a hint, as in `Masking`.
    """

    rows: Projection
    targets: Projection
    width: int
    _: KW_ONLY
    semiring: Semiring = PLUS_TIMES
    finite_in: np.dtype[Any] | None = None
    computes = True


@dataclass(eq=False)
class BestByRow(RowByRow):
    """The `count` best entries of each row of that product, which is added up in `dtype`."""

    count: int
    largest: bool
    dtype: np.dtype[Any]


class NumberRows(Action):
    """Row numbers as keys, and the keys of the input as values. The input's partitions have exact counts."""


@dataclass(eq=False)
class SlabJoin(Action):
    """Sorted points with the values of sources, a slab of chunks at a time."""

    costs: JoinCosts
    #: Whether few points that take much reading may be routed, so that all threads share the reading.
    may_spread: bool
    #: The exchange for slabs that turn out not to fit. It is None if no source has chunks.
    route: "Route | None"


@dataclass(eq=False)
class PickRows(Action):
    """Numbered points with the values of sources: block by block if those are in memory, else all in one task."""

    costs: JoinCosts


@dataclass(eq=False)
class Route(Stage):
    """Points with the values of sources, in their own order: send them to their chunks, and put the answers back.

    The formats are all of one class, and `groups` has the numbers of each one's sources. The rest is as for the node
    LookUp.
    """

    formats: Sequence[RequestFormat]
    groups: Sequence[Sequence[int]]
    space: KeySpace
    is_numbered: bool
    fills: Sequence[Any]


@dataclass(eq=False)
class Regroup(Action):
    """A function of sorted entries, of which it takes `size` to make each one. Those lie in a range of `span` keys."""

    function: Callable[[Block], Block]
    size: int
    span: int


@dataclass(eq=False)
class Sort(Stage):
    combine: Combine | None = None
    #: As the input's operator has it.
    ordered_within: int = 1
    #: The number of groups of that many keys.
    groups: int = 0
    sorts = 1


@dataclass(eq=False)
class Accumulate(Stage):
    """Each task combines its entries in an array with a row for each of the `cells`, which takes `nbytes`.

    With `rows` and `targets` they mean what they do for Multiply, and the second input is the matrix.
    """

    aggregator: Aggregator
    cells: int
    nbytes: int
    rows: Projection | None = None
    targets: Projection | None = None
    #: Whether it is given values, and not accumulators.
    lifts: bool = False


@dataclass(eq=False)
class Spool(Stage):
    """Keeps entries in the order that they have, in memory while there is room. A result outlives the job."""

    is_small: bool
    is_result: bool = False


@dataclass(eq=False)
class Load(Stage):
    """Holds a tensor whole in `nbytes`: as all of its `cells`, or as its entries if that is None."""

    nbytes: int
    fill: np.generic
    cells: int | None


@dataclass(eq=False)
class LoadPanel(Stage):
    """Holds a sorted input of up to `length` entries in up to `max_rows` rows as compressed rows, in `nbytes`.

    Its values get the type `dtype`. If that is None, they are not needed.

    If it `renumbers`, columns are counted among those that have entries, which keeps a row's accumulator short.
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
    """As RowByRow, for a second input that takes up to `count` panels. Each gives a sorted run to merge."""

    product: RowByRow
    panel: LoadPanel
    count: int
    sorts = 1


@dataclass(eq=False)
class LoadSource(Stage):
    """Holds a source whole. It takes `nbytes` unless it is in memory already.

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
    """The chunks of some variables, of which a RouteRows stage reads those that it needs."""

    footprint: Footprint
    unit = "chunks"


@dataclass(eq=False)
class RouteRows(Stage):
    """As Route, for the rows of a table. `groups` has the numbers of the variables that each other input reads.

    A row takes about `row_bytes` once it has its values.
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
    """The rows of a table as entries of `space`, on axes whose labels are known."""

    placer: "RowPlacer"
    space: KeySpace


class Deliver(Stage):
    """The last stage, which the sink runs."""
