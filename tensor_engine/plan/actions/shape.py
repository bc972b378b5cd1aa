"""Actions that move, repeat or merge entries without changing their values."""

from collections.abc import Callable
from dataclasses import dataclass

from tensor_engine.model import Block, Box, KeySpace
from tensor_engine.plan.actions.base import Action, Blockwise


@dataclass(eq=False)
class Repeat(Blockwise):
    """Copies each entry to all the cells that it is broadcast to."""

    source: KeySpace
    target: KeySpace
    growth: int = 1
    keeps_keys = False


@dataclass(eq=False)
class Spread(Action):
    """Broadcasts an input that is held in memory from the shape `source` to `target`, giving sorted entries."""

    source: KeySpace
    target: KeySpace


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
    #: If `overlap` is 1, the keys of each input lie from its own start up to that of the next.
    starts: tuple[int, ...]


class AppendInputs(Action):
    """Produces all the entries of the first input, then all those of the second, and so on, without sorting them."""
