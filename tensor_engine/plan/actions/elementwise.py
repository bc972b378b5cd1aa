"""Actions that compute values entry by entry, and that bring the operands of each entry together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensor_engine.model import Array, Block, KeySpace, Projection
from tensor_engine.plan.actions.base import Action, Blockwise
from tensor_engine.plan.nodes.elementwise import Step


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
class Align(Action):
    """Lines up sorted inputs by key, as an outer join does.

    Each input gives two columns: its value, or its item of `fills` where it has none, and whether it stores the key.
    """

    fills: Sequence[np.generic]
    needs_long_batches = True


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
