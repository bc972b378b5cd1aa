"""Actions that multiply tensors and matrices."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tensor_engine.model import PLUS_TIMES, Array, KeySpace, Projection, Semiring
from tensor_engine.plan.actions.base import Action, Blockwise, Stage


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
