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
    """A description of what one operator of a physical plan does, which the executor knows how to run.

    Unless it is a `Stage`, it works on blocks only as the next operator asks for them.
    """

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
    """Computes an elementwise expression, given as `steps`, at each entry of the first input.

    The other inputs are the operands that the steps look up, in order. `projections` maps an entry's key to its key in
    each of them.
    """

    steps: Sequence[Step]
    projections: Sequence[Projection]
    computes = True


@dataclass(eq=False)
class Fetch(Blockwise):
    """Looks up each entry in the second input, and appends the columns found there. Entries not found are dropped.

    `projection` maps an entry's key to the key that is looked up.
    """

    projection: Projection


@dataclass(eq=False)
class FetchCells(Blockwise):
    """Looks up each entry in the second input, and appends a column with the value found there, or else `fill`.

    `projection` maps an entry's key to the key that is looked up.
    """

    projection: Projection
    fill: np.generic


@dataclass(eq=False)
class FetchRows(Blockwise):
    """Looks up each entry in sparse tensors, and adds a column for each tensor with the dense row found there.

    The tensors are the other inputs. An entry's key indexes their first `ndim` axes, and the rest make up the row.
    `tensors` has an item for each column of the result: that tensor's key space and fill value, or None for a column
    that the block already has.
    """

    tensors: Sequence[tuple[KeySpace, np.generic] | None]
    ndim: int


@dataclass(eq=False)
class Multiply(Blockwise):
    """Multiplies a sparse tensor by the second input, a dense matrix in memory.

    `rows` maps an entry's key to the row of the matrix that it scales, and `targets` to the row of the result that the
    product is added to. The entries must be in the order of their `targets`.
    """

    rows: Projection
    targets: Projection
    keeps_keys = False


@dataclass(eq=False)
class MultiplyInSemiring(Blockwise):
    """Multiplies a sparse tensor by a dense matrix in memory, with a semiring's operations for sum and product.

    `rows` maps an entry's key to its row of the matrix, and `targets` to its row of the result, as in `Multiply`.
    """

    rows: Projection
    targets: Projection
    semiring: Semiring
    keeps_keys = False


@dataclass(eq=False)
class SampleProducts(Blockwise):
    """Computes the product of two dense matrices only at the input's keys, as a dot product of a row of each.

    `rows` has for each matrix the projection from a key to its row, and the matrix is then the next input, in memory.
    Where it has None, the rows have already been fetched, and are the block's next column.
    """

    rows: Sequence[Projection | None]
    semiring: Semiring
    computes = True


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
    computes = True


@dataclass(eq=False)
class MoveWithin(Action):
    """Moves a sorted input's entries to other columns of their rows with `move`, and sorts each row again.

    `widths` has the number of cells in a row before and after.
    """

    move: Callable[[Block], Block]
    widths: tuple[int, int]


@dataclass(eq=False)
class MoveBox(Action):
    """Takes the entries of a sorted input that lie in the box of cells `source`, and moves them to the box `target`.

    This serves slices and concatenations. Only the key range of `source` is read.
    """

    source: Box
    target: Box


@dataclass(eq=False)
class Interleave(Action):
    """Merges sorted inputs that have no keys in common. The key ranges of at most `overlap` of them include any key."""

    overlap: int


class AppendInputs(Action):
    """Produces all the entries of the first input, then all those of the second, and so on, without sorting them."""


@dataclass(eq=False)
class Align(Action):
    """Lines up sorted inputs by key, as an outer join does.

    Each input gives two columns: its value, or its item of `fills` where it has none, and whether it stores the key.
    """

    fills: Sequence[np.generic]


@dataclass(eq=False)
class Spread(Action):
    """Broadcasts an input that is held in memory from the shape `source` to `target`, giving sorted entries."""

    source: KeySpace
    target: KeySpace


@dataclass(eq=False)
class FillTiles(Action):
    """Gives the entries of a sorted input, and computes a value for each other cell of `space`.

    That value is `evaluate` of the other inputs, which are held in memory and are broadcast from their `shapes`. Cells
    that come out as `dropped` are left out, unless that is None.
    """

    space: KeySpace
    evaluate: Callable[..., Array]
    shapes: Sequence[tuple[int, ...]]
    dropped: np.generic | None


@dataclass(eq=False)
class MatchPairs(Action):
    """Joins two inputs on their first `width` axes, and gives ``function`` of the values of each matching pair.

    The second (inner) input must be sorted. `axes` gives the input and the axis that each axis of the `target` comes
    from.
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
    """Multiplies a sorted sparse matrix by a second one that is held in CSR form, one row of the result at a time.

    `rows` maps a left entry's key to the right row that it scales, and `targets` to the row of the result that this is
    added to, which has `width` cells. A third input is a sorted mask of the cells to compute. If `finite_in` is set, a
    cell outside the mask is skipped only if it is sure to be finite in that type.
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
    """Multiplies two sparse matrices in `dtype`, and keeps the `count` largest or smallest entries of each row."""

    count: int
    largest: bool
    dtype: np.dtype[Any]


class NumberRows(Action):
    """Numbers the input's entries from 0, giving entries with those numbers as keys and the old keys as values.

    The input's partitions must have exact counts.
    """


@dataclass(eq=False)
class SlabJoin(Action):
    """Reads the values of dense sources at sorted points, and gives them under the points' keys.

    It works through one *slab* at a time, which is a range of keys whose chunks of the sources no other keys touch.
    """

    costs: JoinCosts
    #: Whether few points that take much reading may be routed, so that all threads share the reading.
    may_spread: bool
    #: The exchange for slabs that turn out not to fit. It is None if no source has chunks.
    route: "Route | None"


@dataclass(eq=False)
class PickRows(Action):
    """Reads the values of dense sources at points in any order, and gives them in that same order.

    Each input entry has a point as its value and that point's position in the input as its key, which the result keeps.
    It works block by block if the sources are in memory, and otherwise takes all the points in one task.
    """

    costs: JoinCosts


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
class Regroup(Action):
    """Turns every `size` consecutive entries into one with `function`, as when a window's cells become one value.

    `function` gets blocks that hold only whole groups. The keys of each group lie in their own range of `span` keys.
    """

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
class LoadPanel(Stage):
    """Loads a sorted matrix into `nbytes` of memory in CSR form, as the right side of a sparse product.

    There is room for `length` entries in `max_rows` rows. The values are converted to `dtype`, or dropped if that is
    None. With `renumbers`, only the columns that have entries are numbered, which keeps a row's accumulator short.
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
    """Multiplies two sparse matrices when the right one may not fit in memory, by loading it in up to `count` pieces.

    `panel` loads a piece and `product` multiplies by it. The sorted partial products are then merged.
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


@dataclass(eq=False)
class RowsToEntries(Action):
    """Turns the rows of a table into entries of `space`, on axes whose labels are known."""

    placer: "RowPlacer"
    space: KeySpace


class Deliver(Stage):
    """The last stage of a plan, which hands its input to the caller's code to be read, and does no work itself."""
