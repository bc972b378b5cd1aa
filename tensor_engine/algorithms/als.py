"""One iteration of alternating least squares, with the warm-up, damping and step lengths that make a fit robust."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.algorithms import mttkrp
from tensor_engine.algorithms.factors import Factors
from tensor_engine.algorithms.gram import Gram
from tensor_engine.algorithms.passes import TOO_SMALL, Batch, Passes
from tensor_engine.algorithms.slice_sums import RowCursor, Slices, SliceSum, rotation
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Job
from tensor_engine.store import Scan

_kernels = LazyModule("tensor_engine.kernels.factors")

_WARM_UP = 5  # The warm-up takes this many iterations.
_MAX_RELAXATION = 1.7
_DAMPED = 12  # Damping lasts for this many iterations after the warm-up.


@dataclass(frozen=True)
class AlsOptions:
    max_iter: int
    tol: float
    nonnegative: bool
    l2: float
    #: Whether unstored cells are unknown, and not zero.
    is_partial: bool
    is_spectral: bool = False


@dataclass(frozen=True)
class State:
    """The state of a CP fit between iterations: factors, weights and fits so far. Factors are rewritten in place."""

    factors: Factors
    #: The Gram matrix of each factor. After an iteration its columns have unit length, or are zero.
    grams: tuple[Array, ...]
    weights: Array
    #: Whether the fit began with the caller's factors. It then takes plain steps, and ends at the first short one.
    is_plain: bool
    #: The fit after each iteration so far.
    fits: tuple[float, ...] = ()
    #: How far a factor moves. With 1 it goes to the best factor, given the others. Anything below 2 improves the fit.
    relaxation: float = 1
    converged: bool = False


def _moments(_: None, found: Iterator[Batch]) -> Array:
    totals = np.zeros(3)
    for _coords, values in found:
        totals += len(values), np.square(values, dtype=np.float64).sum(), float(values.any())
    return totals


def _columns(width: int, rows: Array) -> Array:
    return rows[:, :width]


class Data:
    """The tensor that a CP decomposition reads again in each iteration, with its entries' count and sum of squares.

    `scans` read the entries in sorted order. There is either one, for the tensor as it is, or one for each axis, which
    reads a copy with the axes rotated so that this axis comes first.
    """

    def __init__(self, job: Job, scans: Sequence[Scan], space: KeySpace) -> None:
        self.shape, self._job, self._scans = space.shape, job, scans
        self._passes = Passes(job, scans[0], partial(mttkrp.decoded, space), keeps=len(scans) == 1)
        self.slices = [Slices(job, scan, self.shape, axis) for axis, scan in enumerate(scans) if len(scans) > 1]
        self.count, self.squares, has_values = self._passes.total("measure", _moments).tolist()
        if has_values and not self.squares:
            raise ValueError(TOO_SMALL)

    def product(self, phase: str, factors: Factors, axis: int, limit: float) -> Array | RowCursor:
        """Return the MTTKRP for `axis`: the unfolded tensor times the Khatri-Rao product of the other axes' factors.

        Slices of the result's rows must be taken in ascending order. If sorted copies are read, their values are
        clipped to `limit`. `phase` names the work in progress reports.
        """
        if not self.slices:
            return self._passes.total(phase, partial(mttkrp.product_of, axis, self.shape[axis]), factors)[
                :, : factors.rank
            ]
        what = SliceSum(
            partial(mttkrp.add_to_slices, limit), (factors.width,), partial(_columns, factors.rank), factors.rank
        )
        return RowCursor(self.slices[axis].rows(phase, what, factors), factors.rank)

    def unfolding(self, axis: int) -> Gram:
        """Return a `Gram` that multiplies by A' A, where A is the tensor unfolded with `axis` as its columns.

        This needs the tensor's sorted copy for each axis.
        """
        order = rotation(len(self.shape), (axis + 1) % len(self.shape))
        return Gram(self._job, self._scans[order[0]], KeySpace(self.shape[each] for each in order), keeps=False)

    @property
    def typical(self) -> float:
        """The root mean square of the entries."""
        return math.sqrt(self.squares / max(1, self.count))


def warm_up_limit(data: Data) -> float:
    """Return the magnitude to which values are clipped in the first iterations of a CP fit with missing cells.

    It is half the root mean square of the entries. Those iterations take the missing cells as zeros, so a few large
    entries would otherwise dominate.
    """
    return data.typical / 2


def min_value(data: Data) -> float:
    """Return the tiny value that stands for zero in a non-negative factor, so that a component can still recover."""
    return 1e-30 * math.sqrt(data.squares)


def _add_normal_equations(*arguments: Any) -> None:
    _kernels.add_normal_equations(*arguments)


def _solve_slices(ridge: Array, floor: float | None, sums: Array) -> Array:
    """Solve a small least-squares problem for each row of a factor, and return those rows.

    `sums` has each problem's normal matrix, with the right-hand side as a last row. `ridge` is added to the diagonals,
    and `floor`, if given, bounds the solutions from below. An extra last column says how much each solution lowers the
    squared error.
    """
    rank = len(ridge)
    normals, products = np.ascontiguousarray(sums[:, :rank, :rank]), np.ascontiguousarray(sums[:, rank, :rank])
    diagonal = np.einsum("ijj->ij", normals)
    # A slice with fewer entries than unknowns gets the solution of least norm.
    extra = ridge + 1e-11 * diagonal.max(axis=1, keepdims=True) + 1e-290
    diagonal += extra
    rows = np.linalg.solve(normals, products[:, :, None])[:, :, 0]
    if floor is not None:
        _kernels.solve_nonnegative(normals, products, floor, rows)
    gains = (rows * (2 * products - np.einsum("ijk,ik->ij", normals, rows) + extra * rows)).sum(axis=1)
    return np.column_stack([rows, gains])


def _update_partial(
    data: Data, phase: str, state: State, axis: int, ridge: Array, floor: float | None
) -> tuple[Array, float]:
    """Refit the CP factor of `axis` in place, by least squares over the stored entries only.

    Return its Gram matrix, and the sum of squares that the model explains. `ridge` is each component's penalty, and
    `floor`, if given, is the least value allowed.
    """
    factors, rank, gain = state.factors, state.factors.rank, 0.0
    what = SliceSum(_add_normal_equations, (rank + 1, factors.width), partial(_solve_slices, ridge, floor), rank + 1)
    solved = RowCursor(data.slices[axis].rows(phase, what, factors), rank + 1)

    def update(slab: slice) -> Array:
        nonlocal gain
        rows = solved[slab]
        gain += rows[:, -1].sum()
        if state.relaxation == 1 or axis == len(data.shape) - 1:  # The last one's gain gives the fit.
            return rows[:, :-1]
        old = factors.read(axis, slab) * state.weights
        return (old + state.relaxation * (rows[:, :-1] - old)).clip(floor) * rows.any(axis=1, keepdims=True)

    return factors.rewrite(axis, update), gain


def _update_whole(
    data: Data, phase: str, state: State, axis: int, ridge: Array, floor: float | None, limit: float = math.inf
) -> tuple[Array, float]:
    """Refit the CP factor of `axis` in place, by least squares over all cells, with the unstored ones as zeros.

    Return its Gram matrix, and the sum of squares that the model explains. `ridge` is each component's penalty, and
    `floor`, if given, is the least value allowed. The change is multiplied by ``state.relaxation``. If `data` has a
    sorted copy for each axis, the tensor's values are clipped to the magnitude `limit`.
    """
    factors, product, inner = state.factors, data.product(phase, state.factors, axis, limit), 0.0
    others = np.prod(state.grams[:axis] + state.grams[axis + 1 :], axis=0)
    normal = others + np.diag(ridge)
    inverse = np.linalg.pinv(normal, hermitian=True) * state.relaxation

    def update(slab: slice) -> Array:
        nonlocal inner
        products = np.ascontiguousarray(product[slab])
        if floor is None:
            rows = products @ inverse
            if state.relaxation != 1:
                rows -= factors.read(axis, slab) * (state.weights * (state.relaxation - 1))
        else:
            rows = (old := factors.read(axis, slab) * state.weights).copy()
            _kernels.solve_nonnegative(normal[None], products, floor, rows)
            rows = np.maximum(floor, old + state.relaxation * (rows - old))
        inner += np.einsum("ij,ij->", products, rows)
        return rows

    gram = factors.rewrite(axis, update)
    return gram, 2 * inner - float(np.vdot(gram, others))


def normalised(state: State, axis: int, gram: Array) -> tuple[State, Array]:
    """Scale the columns of the factor of `axis` to unit length, in place, given that factor's Gram matrix.

    Return the new state, and the lengths that the columns had.
    """
    lengths = np.sqrt(gram.diagonal())
    state.factors.scale(axis, inverse := 1 / np.where(lengths > 0, lengths, 1))
    grams = (*state.grams[:axis], gram * inverse * inverse[:, None], *state.grams[axis + 1 :])
    return replace(state, grams=grams), lengths


def changed(state: State, axis: int, function: Callable[[Array], Array]) -> tuple[State, Array]:
    """Apply `function` to the factor of `axis`, some rows at a time, and scale its columns to unit length.

    Return the new state, and the lengths that the columns had before the scaling.
    """
    factors = state.factors
    gram = factors.rewrite(axis, lambda slab: function(factors.read(axis, slab).astype(np.float64)))
    return normalised(state, axis, gram)


def column_sums(factors: Factors, axis: int, function: Callable[[Array], Array] = np.asarray) -> Array:
    sums = (function(factors.read(axis, slab)).sum(axis=0, dtype=np.float64) for slab in factors.slabs(axis))
    return sum(sums, np.zeros(factors.rank))


def _orthogonalised(state: State) -> State:
    """Make the columns of a CP fit's factors nearly orthonormal, in place, and return the new state.

    The first factor is left alone, and so is any with fewer rows than columns. Without this step, components that start
    alike chase one pattern and miss others, or take hundreds of iterations to separate.
    """
    rank = state.factors.rank
    for axis, size in enumerate(state.factors.shape):
        if axis and size >= rank:  # The first factor is solved for next.
            lower = np.linalg.cholesky(state.grams[axis] + 1e-6 * np.eye(rank))
            state, _ = changed(state, axis, np.linalg.inv(lower).T.__rmatmul__)
    return state


def _relaxation(state: State, warm_up: int) -> float:
    """Return how far the next iteration of a CP fit should move each factor, where 1 is the least-squares step.

    It is 1 until just after the `warm_up` iterations, after a long step has made the fit worse, and throughout a fit
    that began with the caller's factors. Otherwise it grows while the fit's gains shrink slowly, as they do in a long,
    flat valley, and falls back toward 1 while they shrink fast.
    """
    if state.is_plain or len(state.fits) < warm_up + 3:
        return 1
    before, latest = np.diff(state.fits[-3:])
    if latest < 0 and state.relaxation > 1:
        return 1
    return min(_MAX_RELAXATION, state.relaxation + 0.2) if latest > 0.4 * before else max(1, state.relaxation - 0.1)


def _damping(data: Data, state: State, done: int, length: int) -> float:
    """Return an extra ridge penalty that keeps the early iterations of a CP fit with missing cells from diverging.

    It is in proportion to the square of the typical error over a component's expected weight, and the caller multiplies
    it by an axis's size. It fades to zero as the iterations `done` since the warm-up reach `length`. It is also zero
    during the warm-up, and in a fit that began with the caller's factors.
    """
    if state.is_plain or not 0 <= done < length or not data.squares:
        return 0
    error = data.typical * (3 * (1 - state.fits[-1]) if done else 1)
    return (1 - done / length) * (error / expected_weight(data, state.factors.rank)) ** 2


def iterate(data: Data, options: AlsOptions, state: State, phase: str) -> State:
    done, ndim = len(state.fits), len(data.shape)
    warm_up = 0 if state.is_plain else min(_WARM_UP, options.max_iter // 3)
    if done < warm_up:
        state = _orthogonalised(state)
    elif done == warm_up and options.nonnegative:
        for axis in range(ndim):
            state, _ = changed(state, axis, np.abs)
    state = replace(state, relaxation=_relaxation(state, warm_up))
    floor = min_value(data) if options.nonnegative and done >= warm_up else None
    update: Callable[..., tuple[Array, float]] = _update_whole
    damping = 0.0
    if options.is_partial:
        warming = partial(_update_whole, limit=warm_up_limit(data))
        update = warming if done < warm_up else _update_partial
        damping = _damping(data, state, done - warm_up, min(_DAMPED, options.max_iter // 3))
    if options.is_partial and done == warm_up:
        state = replace(state, weights=np.full(state.factors.rank, expected_weight(data, state.factors.rank)))
    for axis in range(ndim):
        # The penalty is least where each factor has the same root of a weight. The others' columns are held at unit
        # length, so this one stands for all of the weight.
        shares = np.maximum(state.weights ** (2 - 2 / ndim), 1e-200)
        ridge = options.l2 * (done >= warm_up) / shares + damping * data.shape[axis]
        gram, gain = update(data, phase, state, axis, ridge, floor)
        state, lengths = normalised(state, axis, gram)
        state = replace(state, weights=lengths)
    fit = 1 - math.sqrt(max(0, data.squares - gain) / data.squares) if data.squares else 1.0
    state = replace(state, fits=(*state.fits, fit))
    return replace(state, converged=_has_converged(state, options.tol, warm_up))


def _has_converged(state: State, tol: float, warm_up: int) -> bool:
    if state.is_plain:
        return len(state.fits) > 1 and abs(state.fits[-1] - state.fits[-2]) < tol
    # Near 1 the fit is the root of a difference of large sums, and moves with their rounding errors.
    errors = 1 - np.array(state.fits[-3:])
    is_noise = np.abs(np.diff(errors**2)) < 4 * np.finfo(state.factors.dtype).eps * (tol > 0) * (errors[-1] < 1e-3)
    return len(state.fits) > warm_up + 2 and bool(((np.abs(np.diff(errors)) < tol) | is_noise).all())


def expected_weight(data: Data, rank: int) -> float:
    """Estimate the weight of each of `rank` equal CP components, taking the entries as a fair sample of the cells."""
    return data.typical * math.prod(map(math.sqrt, data.shape)) / math.sqrt(rank)
