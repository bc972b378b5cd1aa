"""Formulas, which give the value of an unstored cell as a function of the operands that were broadcast."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensor_engine.model import Array, broadcast_shapes
from tensor_engine.plan import Empty, Node, walk
from tensor_engine.sources import Source
from tensor_engine.tensor.elementwise import Bound

_T = TypeVar("_T")


class Call:
    """An inner node of a formula: an elementwise function applied to `inputs`, which have the same number of axes."""

    def __init__(self, function: Bound, inputs: Sequence["Formula"]) -> None:
        self.function, self.inputs = function, tuple(inputs)
        self.shape: tuple[int, ...] = broadcast_shapes(*(each.shape for each in inputs))
        self.dtype: np.dtype[Any] = result_type(function, inputs)


#: The nodes and sources in a formula are its *leaves*.
Formula: TypeAlias = Call | Node | Source


def result_type(function: Bound, operands: Sequence[Any]) -> np.dtype[Any]:
    with np.errstate(all="ignore"):
        return np.asarray(function(*(np.ones(1, each.dtype) for each in operands))).dtype


def call(function: Callable[..., Any], *arguments: Any) -> Call:
    """Return a formula that stands for ``function(*arguments)``, without computing it.

    The arguments are formulas and numbers, and at least one is a formula.
    """
    fixed = {place: each for place, each in enumerate(arguments) if not isinstance(each, Formula)}
    return Call(Bound(function, fixed), [each for each in arguments if isinstance(each, Formula)])


def chained(function: Callable[..., Any], formulas: Sequence[Formula]) -> Formula:
    """Return the lazy expression that combines `formulas` from left to right with a function of two arguments."""
    return reduce(lambda left, right: call(function, left, right), formulas)


def constant(value: np.generic, ndim: int) -> Node:
    return Empty((1,) * ndim, value)


def _parts(formula: Formula) -> list[Formula]:
    return walk([formula], lambda part: part.inputs if isinstance(part, Call) else ())


def leaves(formula: Formula) -> list[Any]:
    return [part for part in _parts(formula) if not isinstance(part, Call)]


def fold(formula: Formula, of_leaf: Callable[[Any], _T], of_call: Callable[[Call, list[_T]], _T]) -> _T:
    """Compute a result for each part of the expression tree `formula`, from the leaves up, and return the root's.

    `of_leaf` gets an operand. `of_call` gets a function call and the results for its inputs.
    """
    found: dict[Formula, _T] = {}
    for part in _parts(formula):
        found[part] = of_call(part, [found[each] for each in part.inputs]) if isinstance(part, Call) else of_leaf(part)
    return found[formula]


def with_leaves(formula: Formula, change: Callable[[Any], Formula]) -> Formula:
    return fold(formula, change, lambda part, inputs: Call(part.function, inputs))


@dataclass(frozen=True)
class Evaluator:
    """An elementwise formula as a function of NumPy arrays, one for each operand, which broadcast together."""

    #: Each function with the positions of its arguments among the arrays and the earlier results.
    steps: tuple[tuple[Bound, tuple[int, ...]], ...]

    @classmethod
    def of(cls, formula: Formula) -> "Evaluator":
        calls = [part for part in _parts(formula) if isinstance(part, Call)]
        places = {part: place for place, part in enumerate([*leaves(formula), *calls])}
        return cls(tuple((part.function, tuple(places[each] for each in part.inputs)) for part in calls))

    def __call__(self, *arrays: Array) -> Array:
        found: list[Any] = list(arrays)
        last_use = {place: number for number, (_, places) in enumerate(self.steps) for place in places}
        with np.errstate(all="ignore"):
            for number, (function, places) in enumerate(self.steps):
                found.append(_broadcasting(function, [found[place] for place in places]))
                for place in places:
                    found[place] = None if last_use[place] == number else found[place]
        return found[-1]


def _broadcasting(function: Bound, arrays: Sequence[Array]) -> Array:
    if isinstance(function.function, np.ufunc) or function.function in (np.clip, np.where):
        return function(*arrays)
    spread = np.broadcast_arrays(*arrays)  # Other elementwise functions are written for arrays with one axis.
    return np.reshape(function(*(each.reshape(-1) for each in spread)), spread[0].shape)
