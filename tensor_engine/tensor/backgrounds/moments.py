"""Computes the sums and variances of a background over all cells, stored or not, from its terms alone."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.execute.background import CELL_BYTES, TILE_CELLS, tiles, within
from tensor_engine.model import Array, KeySpace, MakeAggregator, Sum, Variance, long_axes, widest
from tensor_engine.plan import GroupReduce, Node, reduction, reshape
from tensor_engine.runtime import Engine, Job, Task, TaskShare
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.bounds import magnitudes
from tensor_engine.tensor.backgrounds.cells import every_cell
from tensor_engine.tensor.backgrounds.formulas import Evaluator, Formula, call, chained, constant, leaves
from tensor_engine.tensor.backgrounds.operands import Operands
from tensor_engine.tensor.backgrounds.separating import Product, multiplied, separated
from tensor_engine.tensor.build import as_node

_FLOAT = np.dtype(np.float64)
_TASK_CELLS = 2**23


@dataclass(frozen=True)
class Grouping:
    """Says which cells a reduction combines: all along `axes`, or those on one axis with the same group in `codes`."""

    axes: tuple[int, ...]
    #: For each position of the one axis, its group or else -1. There are `count` groups, none of them empty.
    codes: Array | None = None
    count: int = 1

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.count if axis in self.axes else size for axis, size in enumerate(shape))

    def of_entries(self, node: Node, make: MakeAggregator, label: str) -> Node:
        """Reduce a node over these axes or groups with the aggregator that `make` builds, keeping all axes.

        `label` names the step in `explain`. With groups, the aggregator's result must not depend on the unstored cells.
        """
        if self.codes is not None:
            return GroupReduce(node, {self.axes[0]: self.codes}, self.shape(node.shape), make, 1, label)
        kept = [axis for axis in node.row_major if axis not in self.axes]
        return reshape(reduction(node, kept, make, label), self.shape(node.shape))

    def of_term(self, term: Node, make: MakeAggregator, engine: Engine) -> Node:
        return self.of_entries(term if self.codes is None else every_cell(term, engine), make, "background")

    def sizes(self, shape: Sequence[int], dtype: np.dtype[Any], engine: Engine) -> Node:
        """Return a node of the number of cells that go into each result. As an integer, it may wrap around."""
        if self.codes is not None:
            counts = np.bincount(self.codes[self.codes >= 0]).astype(dtype)
            return as_node(counts.reshape(self.shape([1] * len(shape))), engine)
        size = math.prod(shape[axis] for axis in self.axes)
        return constant(dtype.type((size + 2**63) % 2**64 - 2**63 if dtype.kind == "i" else size), len(shape))


class Moments(NamedTuple):
    """The sum and the variance of the formula for a tensor's unstored cells, in the shape of a reduction's result."""

    total: Formula
    #: The variance is None unless it was asked for.
    variance: Formula | None


class NotFiniteError(ArithmeticError):
    """The formula for the unstored cells is infinite or NaN somewhere, so it cannot be subtracted from a sum again."""


def _are_comparable(peak: float, typical: float, size: float, squares: bool) -> bool:
    """Return whether some of `size` values can be subtracted from their sum without losing the rest to rounding.

    That is so unless their greatest magnitude, `peak`, is far above the `typical` one. The limit is stricter if their
    `squares` are summed.
    """
    return bool(peak <= typical * (math.sqrt(1e7 * size) if squares else 1e6 * size))


def _along(
    products: Sequence[Product], shape: Sequence[int], grouping: Grouping, squares: bool, operands: Operands
) -> Moments | None:
    """Return the sum along one axis, and with `squares` the variance, of a sum of products of broadcast factors.

    Only the factors that vary along the axis are read. Return None if their magnitudes differ so much that subtracting
    from the sum would lose digits.
    """
    engine, [axis], dtype = operands.engine, grouping.axes, products[0].scale.dtype
    totals, varying = [], []
    for scale, factors in products:
        outer = chained(np.multiply, [constant(scale, len(shape)), *(f for f in factors if f.shape[axis] == 1)])
        if not (own := [factor for factor in factors if factor.shape[axis] > 1]):
            totals.append(call(np.multiply, outer, grouping.sizes(shape, dtype, engine)))
            continue
        summary = operands.summary(inner := multiplied(own, engine))
        size = shape[axis] / grouping.count
        if dtype.kind != "i" and not _are_comparable(summary.peak, summary.typical, size, squares):
            return None
        totals.append(call(np.multiply, outer, grouping.of_term(inner, partial(Sum, dtype), engine)))
        varying.append((outer, inner))
    if not squares:
        return Moments(chained(np.add, totals), None)

    def variance(term: Node) -> Node:
        return grouping.of_term(term, partial(Variance, False, 0, False, _FLOAT), engine)

    variances: list[Formula] = [constant(np.float64(0), len(shape))]
    variances += [call(np.multiply, call(np.square, outer), variance(inner)) for outer, inner in varying]
    for (left, first), (right, second) in itertools.combinations(varying, 2):
        # Twice a covariance is what the variance of a sum has beyond those of its parts, which get one scale here.
        ratio = (operands.summary(first).peak or 1) / (operands.summary(second).peak or 1)
        second = elementwise.apply(np.multiply, [second, ratio], engine)
        both = variance(elementwise.apply(np.add, [first, second], engine))
        twice = call(np.subtract, both, call(np.add, variance(first), variance(second)))
        variances.append(call(np.multiply, call(np.multiply, left, call(np.true_divide, right, ratio)), twice))
    return Moments(chained(np.add, totals), chained(np.add, variances))


def _by_factors(
    terms: Formula, shape: Sequence[int], grouping: Grouping, squares: bool, operands: Operands
) -> Moments | None:
    """Return the sum, and with `squares` the variance, of the formula `terms` over the axes of `grouping`.

    The formula is written as a sum of products, whose factors are reduced separately, one axis at a time. Return None
    if it has no such form, or if digits would be lost.
    """
    if not (products := separated(operands.terms(terms), operands)):
        return None
    first = grouping if grouping.codes is not None else Grouping(grouping.axes[-1:])
    if not (found := _along(products, shape, first, squares, operands)) or len(grouping.axes) == 1:
        return found
    rest, size, shape = Grouping(grouping.axes[:-1]), float(shape[grouping.axes[-1]]), first.shape(shape)
    between = _by_factors(found.total, shape, rest, squares, operands)
    if found.variance is None or between is None or between.variance is None:
        return between
    if not (inside := _by_factors(found.variance, shape, rest, False, operands)):
        return None
    mean_variance = call(np.true_divide, inside.total, rest.sizes(shape, _FLOAT, operands.engine))
    return Moments(between.total, call(np.add, mean_variance, call(np.true_divide, between.variance, size**2)))


class _Grid(NamedTuple):
    """The data that tasks share to sum an elementwise formula whose operands are broadcast vectors.

    `arrays` are the vectors with their repeats removed, and the formula is evaluated at each cell of the grid that they
    span. For each reduced axis, `weights` says how many of the tensor's positions each position of the grid stands for.
    """

    evaluate: Evaluator
    arrays: Sequence[Array]
    space: KeySpace
    weights: dict[int, Array]
    #: The values at the first position of the reduced axes. Deviations from those are added up, so no digit is lost.
    origin: Array
    squares: bool


def _tile_sums(get: Callable[[], _Grid], task: Task, keys: range) -> tuple[Array, Array, float]:
    """Evaluate a formula at the cells `keys` of the grid that `get` returns, and sum it over the reduced axes.

    Return the weighted sums of the deviations from the grid's `origin`, those of their squares, and the greatest
    magnitude of any value.
    """
    grid, peak = get(), 0.0
    sums, squares = np.zeros_like(grid.origin), np.zeros_like(grid.origin)

    def summed(tile: Array, box: Sequence[slice]) -> Array:
        for axis, weights in grid.weights.items():
            others = [each for each in range(tile.ndim) if each != axis]
            tile = np.expand_dims(np.einsum(tile, range(tile.ndim), weights[box[axis]], [axis], others), axis)
        return tile

    with np.errstate(all="ignore"):
        for _, box in tiles(grid.space, keys, min(TILE_CELLS, task.batch(CELL_BYTES))):
            task.checkpoint()
            tile = grid.evaluate(*(within(array, box) for array in grid.arrays)).astype(sums.dtype, copy=False)
            peak = np.max([peak, float(tile.max()), -float(tile.min())])
            tile = tile - within(grid.origin, box)
            within(sums, box)[...] += summed(tile, box)
            if grid.squares:
                within(squares, box)[...] += summed(np.square(tile, out=tile), box)
    return sums, squares, peak


def _distinct(arrays: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Find the distinct rows of the table whose columns are `arrays`.

    Return where each distinct row first occurs, the number of the distinct row at each position, and how often each
    occurs.
    """
    codes = np.zeros(arrays[0].size, np.int64)
    for array in arrays:
        values, own = np.unique(array.reshape(-1), return_inverse=True)
        _, firsts, codes, counts = np.unique(codes * len(values) + own, True, True, True)
    return firsts, codes, counts


def _by_tiles(
    terms: Formula, shape: Sequence[int], grouping: Grouping, squares: bool, operands: Operands
) -> Moments | None:
    """Return the sum, and with `squares` the variance, of a formula of broadcast vectors over the axes of `grouping`.

    The formula `terms` is evaluated once for each combination of the vectors' distinct values. Return None for groups,
    complex values, operands that are not vectors or do not fit in memory, and where digits would be lost.
    """
    nodes, engine, dtype = leaves(terms), operands.engine, widest(terms.dtype)
    result_bytes = 64 * math.prod(grouping.shape(terms.shape))
    has_vectors = all(len(long_axes(node.shape)) == 1 for node in nodes) and operands.fit(nodes * 4)
    if grouping.codes is not None or dtype.kind == "c" or not has_vectors:
        return None
    arrays, sizes, codes = list(map(operands.array, nodes)), [1] * len(shape), {}
    weights: dict[int, Array] = {}
    for axis in long_axes(terms.shape):
        firsts, codes[axis], counts = _distinct([array for array in arrays if array.shape[axis] > 1])
        arrays = [array.take(firsts, axis) if array.shape[axis] > 1 else array for array in arrays]
        sizes[axis] = len(firsts)
        weights |= {axis: counts.astype(dtype)} if axis in grouping.axes else {}
    evaluate, space = Evaluator.of(terms), KeySpace(sizes)
    with Job(engine) as job, np.errstate(all="ignore"):
        if result_bytes > TaskShare.COLLECTED.of(job.memory) or space.words > 1:
            return None
        corner = [slice(1 if axis in weights else None) for axis in range(len(shape))]
        origin = evaluate(*(within(array, corner) for array in arrays)).astype(dtype)
        work = partial(_tile_sums, job.share(_Grid(evaluate, arrays, space, weights, origin, squares)))
        ranges = (range(start, min(start + _TASK_CELLS, space.cells)) for start in range(0, space.cells, _TASK_CELLS))
        sums, deviations, peak = np.zeros_like(origin), np.zeros_like(origin), 0.0
        for own_sums, own_squares, own_peak in job.map("sum the background", work, ranges, paced=True):
            sums, deviations, peak = sums + own_sums, deviations + own_squares, np.maximum(peak, own_peak)
            if not np.isfinite(peak):
                raise NotFiniteError
    count = math.prod(shape[axis] for axis in weights)
    sampled = magnitudes(operands.sample(terms)) if dtype.kind == "f" else np.empty(0)
    if len(sampled) and not _are_comparable(peak, np.exp(np.log(sampled).mean()), count, squares):
        return None

    def term(array: Array) -> Node:
        for axis in codes.keys() - weights.keys():
            array = array.take(codes[axis], axis)
        return as_node(array, engine)

    copies = Grouping(tuple(axis for axis in grouping.axes if axis not in weights)).sizes(shape, dtype, engine)
    total = call(np.multiply, term(sums + origin * count), copies)
    return Moments(total, term(np.maximum(deviations / count - (sums / count) ** 2, 0)) if squares else None)


def moments(
    terms: Formula, shape: Sequence[int], grouping: Grouping, squares: bool, operands: Operands
) -> Moments | None:
    """Return the sum, and with `squares` the variance, of the formula `terms` over the axes or groups of `grouping`.

    The formula is broadcast to `shape`, and must be of the widest type of its kind. Return None if there is no cheap
    and exact way. Raises NotFiniteError if the formula is not finite in every cell.
    """
    if isinstance(terms, Node) and not operands.summary(terms).is_finite:
        raise NotFiniteError
    return _by_factors(terms, shape, grouping, squares, operands) or _by_tiles(
        terms, shape, grouping, squares, operands
    )
