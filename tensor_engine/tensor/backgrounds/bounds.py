"""Finds bounds on a formula's values, which show where it is constant without evaluating each cell."""

import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_engine.execute import node_blocks
from tensor_engine.model import Array, batches, cast_values, differs
from tensor_engine.plan import Node, SinkKind
from tensor_engine.runtime import Engine, Job
from tensor_engine.tensor.backgrounds.formulas import Call, Formula, fold

#: Each of these takes its least and its greatest value at the ends of its arguments' intervals.
_MONOTONIC = (
    *(np.add, np.subtract, np.multiply, np.negative, np.positive, np.maximum, np.minimum, np.clip, np.sign),
    *(np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.log2, np.log10, np.tanh, np.arcsinh, np.isnan, np.isfinite),
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.nan_to_num),
)
#: These are monotonic if the interval of their last argument that varies lies on one side of zero.
_MONOTONIC_BESIDE_ZERO = np.true_divide, np.absolute, np.square, np.reciprocal, np.logical_and, np.logical_or


class Interval(NamedTuple):
    """The range of values from `low` to `high`. Unless it is a single value, both ends are finite."""

    low: Any
    high: Any

    @property
    def is_single(self) -> bool:
        return not differs(np.asarray(self.low), self.high)

    def is_only(self, value: Any) -> bool:
        return self.is_single and not differs(np.asarray(self.low), value)

    def excludes(self, value: Any) -> bool:
        return not self.is_only(value) if self.is_single else not self.low <= value <= self.high


#: The bounds of a formula, where they are known, by the class of each of its terms.
Regions: TypeAlias = dict[tuple[int, ...], Interval | None]


def classes(fill: np.generic, values: Array) -> Array:
    """Return a number for the class of each value.

    The classes are the fill value (0), zero (1), NaN (2), positive and negative numbers (3, 4), and the infinities
    (5, 6). Complex numbers have no order, so all but the fill value and zero are of class 7.
    """
    if values.dtype.kind == "c":
        found = np.where(values == 0, 1, 7)
    else:
        found = np.select([values == 0, values != values], [1, 2], 3 + (values < 0) + 2 * np.isinf(values))
    return (found * differs(values, fill)).astype(np.int8)


@dataclass
class Summary:
    """Statistics of a node's cells: their magnitudes, and the count and range of each kind, such as zero or NaN."""

    #: For each class that occurs, how many cells it has, and their bounds if they have an order.
    counts: dict[int, int]
    intervals: dict[int, Interval | None]
    is_finite: bool
    #: The greatest and the geometric mean of the magnitudes that are finite and not zero, or zero if there are none.
    peak: float
    typical: float


def magnitudes(values: Array) -> Array:
    """Return the absolute values of `values` as a flat array of floats, leaving out zeros, infinities and NaNs."""
    found = np.abs(values.astype(np.result_type(values.dtype, np.float64)))
    return found[(found > 0) & (found < np.inf)]


def summarise(node: Node, engine: Engine) -> Summary:
    found, logarithms, weight = Summary({}, {}, True, 0, 0), 0.0, 0

    def add(values: Array, copies: int) -> None:
        nonlocal logarithms, weight
        numbers, sizes = classes(node.fill, values), magnitudes(values)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            own = values[numbers == number]
            found.counts[number] = found.counts.get(number, 0) + len(own) * copies
            own = np.append(own, np.array(found.intervals.get(number) or (), own.dtype))
            found.intervals[number] = None if number == 7 else Interval(own.min(), own.max())
        found.is_finite &= bool(np.isfinite(values).all())
        found.peak = max(found.peak, sizes.max(initial=0))
        logarithms, weight = logarithms + np.log(sizes).sum() * copies, weight + len(sizes) * copies

    with np.errstate(all="ignore"):
        if node.max_entries:
            with Job(engine) as job:
                for block in batches(node_blocks(job, node, SinkKind.UNORDERED), job.local_task().batch(96)):
                    add(block.values, 1)
        if unstored := node.space.cells - sum(found.counts.values()):
            add(np.array([node.fill]), unstored)
    found.typical = math.exp(logarithms / weight) if weight else 0
    return found


def _is_monotonic(part: Call, inputs: list[Interval]) -> bool:
    function, fixed, last = part.function.function, part.function.fixed, inputs[-1]
    if all(each.is_single for each in inputs) or function in _MONOTONIC:
        return True
    beside_zero = [each.is_single or each.low > 0 or each.high < 0 for each in inputs]
    if function is np.true_divide:
        return 1 in fixed or last.is_single or beside_zero[-1]
    if getattr(function, "func", None) is cast_values:
        return part.dtype.kind == "f" or (part.dtype.kind == "b" and all(beside_zero))
    is_power = function in (np.power, operator.pow) and 1 in fixed
    return (is_power or function in _MONOTONIC_BESIDE_ZERO) and all(beside_zero)


def _chosen(part: Call, inputs: list[Interval | None]) -> Interval | None:
    """Return the range of values of the ``np.where`` call `part`, given the ranges of its `inputs`.

    Return None if the condition may be both true and false, or if a range that is needed is not known.
    """
    rest, fixed = iter(inputs), part.function.fixed
    condition, *choices = (Interval(fixed[at], fixed[at]) if at in fixed else next(rest) for at in range(3))
    if condition is None or not (condition.is_single or condition.low > 0 or condition.high < 0):
        return None
    chosen = choices[0 if condition.low else 1]
    return chosen and Interval(*np.array(chosen).astype(part.dtype))


def _interval_of_call(part: Call, given: list[Interval | None]) -> Interval | None:
    if part.function.function is np.where:
        return _chosen(part, given)
    inputs = [each for each in given if each]
    if len(inputs) < len(given) or not _is_monotonic(part, inputs):
        return None
    corners = [np.array(column) for column in zip(*itertools.product(*inputs), strict=True)]
    values = np.asarray(part.function(*corners))
    if all(each.is_single for each in inputs):
        return Interval(values[0], values[0])
    if any(column.dtype.kind == "c" for column in (values, *corners)) or (
        part.dtype.kind in "iu" and part.function.function not in _MONOTONIC
    ):
        return None
    if part.dtype.kind != "f" and (part.function(*(column.astype(float) for column in corners)) != values).any():
        return None  # Integers have wrapped around.
    if np.isfinite(values).all() or not differs(values, values[0]).any():
        return Interval(values.min(), values.max())
    return None


def regions(formula: Formula, summaries: Mapping[Node, Summary], limit: int) -> Regions | None:
    """Return the range of a formula's values for each combination of the classes of its leaves' values.

    The leaves are the operands of the elementwise formula. A class is a kind of value, such as zero, positive or NaN,
    and `summaries` lists those of each leaf. Return None if there are more than `limit` combinations.
    """
    if math.prod(len(summary.intervals) for summary in summaries.values()) > limit:
        return None
    return {
        numbers: _bounds(
            formula, {term: own.intervals[at] for (term, own), at in zip(summaries.items(), numbers, strict=True)}
        )
        for numbers in itertools.product(*(sorted(summary.intervals) for summary in summaries.values()))
    }


def only_value(found: Regions | None) -> Any:
    """Return the one value that all the ranges in `found` consist of, or None if they allow several or are unknown."""
    bounds = list(found.values()) if found else [None]
    if not (first := bounds[0]) or not all(each and each.is_only(first.low) for each in bounds):
        return None
    return type(first.low)(0) if first.low == 0 else first.low


def _bounds(formula: Formula, intervals: Mapping[Node, Interval | None]) -> Interval | None:
    """Return the least and greatest value of an elementwise formula whose operands lie in `intervals`, or None.

    None means that they are not known.
    """
    with np.errstate(all="ignore"):
        return fold(formula, intervals.__getitem__, _interval_of_call)
