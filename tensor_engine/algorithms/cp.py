"""The CP decomposition: its use of memory, its starting points, and its result."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.algorithms import als
from tensor_engine.algorithms.als import AlsOptions, Data, State
from tensor_engine.algorithms.checkpoints import Checkpoints, checkpoints
from tensor_engine.algorithms.factors import WINDOW_BYTES, Factor, Factors, FileFactors, HeldFactors, mapped
from tensor_engine.algorithms.gram import approach_bytes
from tensor_engine.algorithms.lanes import padded_width
from tensor_engine.algorithms.passes import REPLACE_NOT_FINITE, reserve, scan_of
from tensor_engine.algorithms.results import Result, Variables, new_folder, outline
from tensor_engine.algorithms.slice_sums import rotations
from tensor_engine.errors import BudgetError, CoordinateError
from tensor_engine.model import Array
from tensor_engine.notes import warn
from tensor_engine.runtime import BudgetShare, Job, Lifetime, MinMemory
from tensor_engine.sources import DenseTensor, Source
from tensor_engine.storage import LocalStorage, local_path
from tensor_engine.tensor import BaseTensor

_PREDICTED_CELLS = 2**19  # `predict` reads this many cells of one factor at a time.
_POWER_STEPS = 6


@dataclass(frozen=True, eq=False)
class Decomposition(Result):
    """A CP model: the sum over r of ``weights[r]`` times the outer product of column r of each factor."""

    #: The weight of each component, in descending order.
    weights: Array
    #: A matrix of shape ``(size, rank)`` for each axis, with columns of unit length.
    factors: list[DenseTensor]
    #: One minus the norm of the residual divided by the norm of the tensor, over the cells that were fitted.
    fit: float
    #: Whether the fit had stopped changing by more than `tol`.
    converged: bool
    iterations: int

    def predict(self, coords: Any) -> Array:
        """Return the model's values at some points.

        `coords` is an integer array of shape ``(n, ndim)``, or a tuple with an array for each axis. It may also be a
        tensor, which stands for its stored cells in row-major order.
        """
        if isinstance(coords, BaseTensor):
            for own, other in zip(self._outline._axes, coords._axes, strict=False):
                labels.merged([own, other], coords._engine.memory)  # This raises if the labels differ.
            return np.concatenate([self.weights[:0], *(self.predict(points) for points, _ in coords.blocks())])
        points, shape = (
            np.column_stack(coords) if isinstance(coords, tuple) else np.asarray(coords),
            list(map(len, self.factors)),
        )
        if points.shape == (0,):
            points = points.reshape(0, len(shape))
        if points.shape[1:] != (len(shape),) or (points.size and points.dtype.kind not in "iu"):
            raise CoordinateError(
                f"coords must be integers of shape (n, {len(shape)}); got {points.dtype} {points.shape}."
            )
        out, step = np.empty(len(points), self.weights.dtype), max(1, _PREDICTED_CELLS // len(self.weights))
        for first in range(0, len(points), step):
            some, products = points[first : first + step], self.weights.astype(np.float64)
            for axis, (factor, size) in enumerate(zip(self.factors, shape, strict=True)):
                if len(outside := np.flatnonzero((some[:, axis] < 0) | (some[:, axis] >= size))):
                    raise CoordinateError(
                        f"Point {first + outside[0]} has the index {some[outside[0], axis]} on axis {axis}, whose "
                        f"factor has {size} rows. If the axis has grown, fit again with init=."
                    )
                products = products * factor[some[:, axis].astype(np.intp)]
            out[first : first + step] = products.sum(axis=1)
        return out

    def _variables(self) -> Variables:
        component = self._unused("component")
        factors = {f"{dim}_factor": ((dim, component), each) for dim, each in zip(self.dims, self.factors, strict=True)}
        return {"weights": ((component,), self.weights), **factors, "fit": ((), self.fit)}


@dataclass(frozen=True)
class _Layout:
    """The memory plan of a CP fit: what it must reserve, how it reads the tensor, and where it keeps the factors."""

    #: The memory that each task needs, and the bytes that a process holds once, as `reserve` takes them.
    each: MinMemory
    shared: int
    #: Whether the fit reads a sorted copy for each axis, in place of adding into an array in each task.
    is_sorted: bool
    is_in_files: bool = False
    #: Whether random starts are first turned toward each axis's leading singular vectors.
    is_spectral: bool = False


def _layout(job: Job, shape: Sequence[int], rank: int, copies: int, is_partial: bool, has_folder: bool) -> _Layout:
    """Decide how a CP fit of this `shape` and `rank` reads its tensor and keeps its factors within the budget.

    Return those choices with the memory that they need, or raise BudgetError. `copies` is the bytes of one number,
    times the sets of factors that are held at once. `is_partial` says that only stored entries are fitted, and
    `has_folder` that factors may be kept in files.
    """
    width, threads = padded_width(rank), job.shares.threads
    advice = "use a lower rank" if has_folder else "give out= a folder for the factors"
    # This is for the Gram matrices.
    minimum = MinMemory(8 * rank * width * (len(shape) + 12), f"the factors of rank {rank}", advice)
    held, product = sum(shape) * width * copies, max(shape) * width * 8
    adding = _Layout(replace(minimum, nbytes=minimum.nbytes + 2 * product), held + product, False)
    with suppress(BudgetError):
        reserve(job, adding.each, adding.shared)
        enough = BudgetShare.BESIDE_FACTOR_SUMS.of(job.budget) // threads
        if not is_partial and 2 * job.shares.threads > threads and job.memory >= enough:
            return adding
    if is_partial and len(shape) > 2:  # From few of the cells, random starts seldom find a pattern of three axes.
        each, shared = approach_bytes(max(shape[1:]), rank)
        spectral = _Layout(replace(minimum, nbytes=minimum.nbytes + each), held + shared, True, is_spectral=True)
        with suppress(BudgetError):
            reserve(job, spectral.each, spectral.shared)
            enough = BudgetShare.BESIDE_SPECTRAL_START.of(job.budget) // threads
            if job.shares.threads == threads and job.memory >= enough:
                return spectral
    job.require(MinMemory())
    if has_folder and held > max(job.room(Lifetime.JOB), BudgetShare.OPERANDS.of(job.budget)):
        return _Layout(replace(minimum, nbytes=minimum.nbytes + min(held, 2 * WINDOW_BYTES)), 0, True, True)
    reserve(job, minimum, held)
    return _Layout(minimum, held, True)


def _given_rows(init: Source, rank: int, slab: slice) -> Array:
    """Return the rows `slab` of `init`, a starting factor that the caller gave.

    Rows past its end, for positions that the axis has gained, get small values, so that the first steps follow the old
    fit.
    """
    known, rows = DenseTensor(init), np.empty((slab.stop - slab.start, rank))
    rows[: len(known[slab])] = known[slab].materialize()
    if slab.stop > len(known):
        rows[len(known[slab]) :] = 1e-3 * np.abs(known[:1024].materialize()).mean(axis=0)
    return rows


def _start(
    factors: Factors, init: Sequence[Source] | None, random: np.random.Generator, data: Data, options: AlsOptions
) -> State:
    def rows(axis: int, slab: slice) -> Array:
        if init:
            return _given_rows(init[axis], factors.rank, slab).astype(factors.dtype).astype(np.float64)
        return random.standard_normal((slab.stop - slab.start, factors.rank))

    with np.errstate(all="ignore"):
        grams = tuple(factors.rewrite(axis, partial(rows, axis)) for axis in range(len(factors.shape)))
    if not (math.isfinite(data.squares) and np.isfinite(grams).all()):
        dropping = "Drop those entries, as with np.where(np.isfinite(t), t, np.nan).with_fill_value(np.nan).prune()."
        advice = dropping if options.is_partial else REPLACE_NOT_FINITE
        raise ValueError(f"The tensor or init holds NaN or an infinity. {advice}")
    state = State(factors, grams, np.full(factors.rank, math.sqrt(data.squares / factors.rank)), bool(init))
    for axis in range(len(grams) * (not init or options.l2 > 0)):
        gram = grams[axis]
        if axis and not init and options.is_spectral and data.squares and factors.shape[axis] > factors.rank:
            assert isinstance(factors, HeldFactors)
            data.unfolding(axis).approach(factors.matrix(axis), _POWER_STEPS, als.warm_up_limit(data))
            gram = np.eye(factors.rank)
        state, _ = als.normalised(state, axis, gram)
    return state


def _finished(state: State, data: Data, options: AlsOptions) -> State:
    """Return the state of a finished CP fit, tidied for the user, with its components in descending order of weight.

    Unless the fit began with the caller's factors, signs are flipped so that only the last factor has columns with a
    negative sum. In a fit to the stored entries, a position that has none gets the mean row of its factor. In a
    non-negative fit, tiny numbers become zero.
    """
    factors, weights = state.factors, state.weights
    if options.nonnegative:
        weights = np.where(weights > 1e10 * als.min_value(data), weights, 0)
    for axis in range(len(factors.shape) * (options.nonnegative or options.is_partial)):
        mean: Any = 0
        if options.is_partial:
            known = als.column_sums(factors, axis, lambda rows: np.asarray(rows.any(axis=1)))
            mean = als.column_sums(factors, axis) / np.maximum(1, known)

        def completed(rows: Array, mean: Any = mean) -> Array:
            rows[~rows.any(axis=1)] = mean  # Nothing is known of a position without entries.
            return np.where(rows > 1e-20, rows, 0) if options.nonnegative else rows

        state, lengths = als.changed(state, axis, completed)
        weights = weights * lengths
    signs = [np.ones(factors.rank)] * len(factors.shape)
    if not state.is_plain:
        signs = [np.where(als.column_sums(factors, axis) < 0, -1.0, 1.0) for axis in range(len(signs) - 1)]
        signs.append(np.prod(signs, axis=0))
    order = np.argsort(-weights, kind="stable")
    for axis, own in enumerate(signs):
        for slab in factors.slabs(axis):
            factors.write(axis, slab.start, (factors.read(axis, slab) * own)[:, order])
    return replace(state, weights=weights[order])


def _checkpoint_values(number: int, random: np.random.Generator, *states: State | None) -> Iterator[Any]:
    """Yield what a checkpoint of a CP fit saves: the `number` of the random restart, the generator and the `states`.

    Those are the fit in progress and the best earlier one. Factors come some rows at a time, as they may be in files.
    """
    yield number, random.bit_generator.state, [state and {**vars(state), "factors": None} for state in states]
    for place, state in enumerate(states):
        for axis in range(len(state.factors.shape) if state else 0):
            assert state
            yield from ((place, axis, slab.start, state.factors.read(axis, slab)) for slab in state.factors.slabs(axis))


def _restore_checkpoint(kept: Checkpoints, new: Callable[[], Factors], random: np.random.Generator) -> list[Any]:
    """Load a CP fit's last checkpoint, and return the restart's number, its state, and the best earlier state.

    Without a checkpoint, that is ``[0, None, None]``. `new` makes empty factors to load into. The state of `random` is
    restored too.
    """
    if (head := next(values := kept.read(), None)) is None:
        return [0, None, None]
    number, random.bit_generator.state, described = head
    states = [each and State(**{**each, "factors": new()}) for each in described]
    for place, axis, start, rows in values:
        states[place].factors.write(axis, start, rows)
    return [number, *states]


def _best_fit(
    data: Data,
    options: AlsOptions,
    new: Callable[[], Factors],
    init: Sequence[Source] | None,
    random: np.random.Generator,
    starts: int,
    kept: Checkpoints,
) -> State:
    first, state, best = _restore_checkpoint(kept, new, random)
    for number in range(first, starts):
        state = state or _start(new(), None if number else init, random, data, options)
        nbytes = sum(data.shape) * state.factors.rank * state.factors.dtype.itemsize * min(2, number + 1)
        while len(state.fits) < options.max_iter and not state.converged:
            phase = "iterate: " + f"start {number + 1}, " * (starts > 1) + f"iteration {len(state.fits) + 1}"
            state = als.iterate(data, options, state, phase + "".join(f", fit {fit:.4f}" for fit in state.fits[-1:]))
            is_last = number + 1 == starts and (state.converged or len(state.fits) == options.max_iter)
            if is_last or kept.is_due(nbytes):
                kept.write(_checkpoint_values(number, random, state, best))
        if best is None or state.fits[-1] > best.fits[-1]:
            best, state = state, best
        if state:
            state.factors.discard()
        state = None
    assert best
    if options.tol > 0 and not best.converged:
        warn(unconverged("cp_als", best.fits, options.tol) + " To go on from here, pass this result as init=.")
    return _finished(best, data, options)


def unconverged(name: str, fits: Sequence[float], tol: float) -> str:
    change = f", and changed by {abs(fits[-1] - fits[-2]):.1e} in the last one" if len(fits) > 1 else ""
    state = f"The fit is {fits[-1]:.4f}{change}."
    return f"{name} has not converged to tol={tol:g} in {len(fits)} iterations. {state} Raise max_iter."


def _save(factors: Factors, weights: Array, folder: str) -> None:
    np.save(os.path.join(folder, "weights.npy"), weights)
    for axis in range(len(factors.shape)):
        path = os.path.join(folder, f"factor_{axis}.npy")
        if isinstance(factors, FileFactors):
            os.rename(factors.paths[axis], path)
        elif isinstance(factors, HeldFactors):
            np.save(path, factors.matrix(axis))


def cp_als(
    t: BaseTensor,
    rank: int,
    init: Sequence[Source] | None,
    seed: Any,
    starts: int,
    options: AlsOptions,
    dtype: np.dtype[Any],
    out: Any,
) -> Decomposition:
    with nullcontext("") if out is None else new_folder(out, t._engine) as folder:
        with Job(t._engine) as job:
            layout = _layout(job, t.shape, rank, dtype.itemsize * min(2, starts), options.is_partial, bool(folder))
            if layout.is_in_files:
                job.scheduler.require_shared(partial(LocalStorage, folder), "folder of the factors")
        tensors = rotations(t) if layout.is_sorted and t.size else [t.persist()]
        random = np.random.default_rng(seed)
        keeping = checkpoints(t._engine, t._node, None if seed is None else random, rank, init, starts, options, dtype)
        with Job(t._engine) as job, keeping as kept:
            need, _reservation = reserve(job, layout.each, layout.shared)
            data = Data(job, [scan_of(job, each._node, need) for each in tensors], t._node.space)
            kind = partial(FileFactors, folder=folder) if layout.is_in_files else HeldFactors
            options = replace(options, is_partial=options.is_partial and bool(t.size), is_spectral=layout.is_spectral)
            state = _best_fit(
                data, options, partial(kind, t.shape, rank, dtype, job.budget), init, random, starts, kept
            )
            del data
        held, weights = state.factors, state.weights.astype(dtype)
        if folder:
            _save(held, weights, folder)
    factors: list[DenseTensor]
    if folder:
        factors = [DenseTensor(mapped(f"{local_path(out)}/factor_{axis}.npy")) for axis in range(t.ndim)]
    else:
        assert isinstance(held, HeldFactors)
        factors = [each.view(Factor) for each in held.packed()]
    return Decomposition(weights, factors, state.fits[-1], state.converged, len(state.fits), _outline=outline(t))
