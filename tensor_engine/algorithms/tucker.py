"""The Tucker decomposition, by higher-order orthogonal iteration.

The *projection* along an axis is the tensor times the factors of all other axes, with a row for each position. Its
leading left singular vectors are that axis's next factor. If it does not fit, each use makes its rows anew.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.algorithms import eigen
from tensor_engine.algorithms.cp import unconverged
from tensor_engine.algorithms.factors import HeldFactors
from tensor_engine.algorithms.gram import Gram, approach_bytes, orthonormalise
from tensor_engine.algorithms.lanes import padded_width
from tensor_engine.algorithms.passes import REPLACE_NOT_FINITE, TOO_SMALL, reserve, scan_of
from tensor_engine.algorithms.results import Result, Variables, outline
from tensor_engine.algorithms.slice_sums import Slices, SliceSum, rotation, rotations
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, inverse
from tensor_engine.notes import warn
from tensor_engine.runtime import BudgetShare, DriverShare, Job, Lifetime, MinMemory, Reservation
from tensor_engine.tensor import BaseTensor

_kernels = LazyModule("tensor_engine.kernels.factors")

_POWER_STEPS = 3
_TOLERANCE = 1e-4  # This bounds a factor's residual. The fit's error is about its square.


@dataclass(frozen=True, eq=False)
class Tucker(Result):
    """A Tucker model: the `core`, multiplied along each axis by that axis's factor."""

    core: Array
    #: A matrix of shape ``(size, rank)`` for each axis, with orthonormal columns.
    factors: list[Array]
    #: One minus the norm of the residual divided by the norm of the tensor.
    fit: float
    #: Whether the fit changed by less than `tol` in the last iteration.
    converged: bool
    iterations: int

    def _variables(self) -> Variables:
        ranks = tuple(self._unused(f"{dim}_component") for dim in self.dims)
        factors = {
            f"{dim}_factor": ((dim, own), each) for dim, own, each in zip(self.dims, ranks, self.factors, strict=True)
        }
        return {"core": (ranks, self.core), **factors, "fit": ((), self.fit)}


def _add(ranks: Array, coords: Array, values: Array, *others: Any) -> None:
    _kernels.add_kronecker_products(coords, values, ranks, *others)


def _unpadded(rank: int, sums: Array) -> Array:
    return sums[:, :, :rank].reshape(len(sums), -1)


def _gram(block: Block) -> Array:
    return block.values.T @ block.values


def _gram_times(vectors: Array, block: Block) -> Array:
    return vectors @ block.values.T @ block.values


class _Projection:
    def __init__(self, job: Job, slices: Slices, factors: HeldFactors, ranks: Sequence[int], axis: int, phase: str):
        own = [ranks[each] for each in rotation(len(ranks), axis)]
        self.width, self._factors, self._slices, self._phase = math.prod(own[1:]), factors, slices, phase
        shape = math.prod(own[1:-1]), padded_width(own[-1])
        self._what = SliceSum(partial(_add, np.array(own)), shape, partial(_unpadded, own[-1]), self.width)
        self._held: list[Block] | None = None
        self._reservation: Reservation | None = job.hold(
            factors.shape[axis] * (self.width + 1) * 8 * 9 // 8, Lifetime.JOB
        )
        if self._reservation:
            self._held = list(self.rows())

    def rows(self) -> Iterator[Block]:
        return self._slices.rows(self._phase, self._what, self._factors) if self._held is None else iter(self._held)

    def total(self, function: Callable[[Block], Array], start: Array) -> Array:
        if self._held is None:
            return self._slices.total(self._phase, self._what, self._factors, function, start)
        for block in self._held:
            start += function(block)
        return start


def _update(projection: _Projection, factor: Array, gram_width: int, random: np.random.Generator) -> float:
    """Do one Tucker update: overwrite `factor` with the leading left singular vectors of `projection`.

    That is the tensor times the other axes' factors. Return the squared norm of the new core. Up to `gram_width`
    columns, the whole Gram matrix is formed, and beyond that Lanczos is used.
    """
    width = projection.width
    count = min(width, factor.shape[1])
    if width <= gram_width:
        found = eigen.dense_eigen(projection.total(_gram, np.zeros((width, width))), count, random)
    else:
        found = eigen.lanczos(
            lambda vectors, _: projection.total(partial(_gram_times, vectors), np.zeros(vectors.shape)),
            np.empty((0, width)),
            count,
            _TOLERANCE,
            eigen.basis_sizes(width, count)[0],
            random,
        )
    factor[:] = 0
    for block in projection.rows():
        factor[block.keys, :count] = block.values @ found.vectors.T
    orthonormalise(factor)
    return float(found.values.sum())


def _widest_gram(job: Job) -> int:
    return math.isqrt(DriverShare.CHUNK.of(job.budget) // np.dtype(np.float64).itemsize)


def _reserve(job: Job, shape: Sequence[int], ranks: Sequence[int]) -> tuple[list[int], MinMemory, Reservation | None]:
    """Reserve memory for a Tucker decomposition of a tensor of this `shape` with these `ranks`, or raise BudgetError.

    Return three things: the axes for which there is room to improve the random starting factor by power iterations; the
    memory that each task needs; and a reservation that the caller must keep alive, or None.
    """
    costs = {axis: approach_bytes(shape[axis], ranks[axis]) for axis in range(1, len(shape))}
    spectral = [axis for axis, cost in costs.items() if sum(cost) <= BudgetShare.OPERANDS.of(job.budget)]
    each, shared = (max((costs[axis][which] for axis in spectral), default=0) for which in (0, 1))
    for size, rank in zip(shape, ranks, strict=True):
        width = math.prod(ranks) // rank
        if width <= _widest_gram(job):
            sums, solver = 8 * width**2, eigen.dense_bytes(width, rank)
        else:
            sums = 8 * width * eigen.block_width(rank)
            solver = eigen.lanczos_bytes(width, rank, eigen.basis_sizes(width, rank)[0])
        each = max(each, 3 * sums + 64 * width)
        shared = max(shared, sums + solver, 8 * 3 * size * rank)  # The last is for making a factor orthonormal.
    shared += 8 * (sum(shape) * padded_width(max(ranks)) + 2 * math.prod(ranks))
    need = MinMemory(each, f"the core and factors of ranks {tuple(ranks)}", "use lower ranks")
    return spectral, *reserve(job, need, shared)


def tucker(t: BaseTensor, ranks: Sequence[int], seed: Any, max_iter: int, tol: float) -> Tucker:
    random, ndim, fits = np.random.default_rng(seed), t.ndim, list[float]()
    with Job(t._engine) as job:
        _reserve(job, t.shape, ranks)
    t = t.persist()
    if not math.isfinite(squares := float(np.square(t.astype(np.float64)).sum())):
        raise ValueError(f"The tensor holds NaN or an infinity. {REPLACE_NOT_FINITE}")
    if not squares and t.any():
        raise ValueError(TOO_SMALL)
    tensors = rotations(t)
    with Job(t._engine) as job:
        spectral, need, _reservation = _reserve(job, t.shape, ranks)
        scans = [scan_of(job, each._node, need) for each in tensors]
        slices = [Slices(job, scan, t.shape, axis) for axis, scan in enumerate(scans)]
        held = HeldFactors(t.shape, max(ranks), np.dtype(np.float64), job.budget)
        factors = [held.matrix(axis)[:, :rank] for axis, rank in enumerate(ranks)]
        for axis in range(1, ndim):
            for slab in held.slabs(axis):
                factors[axis][slab] = random.standard_normal((slab.stop - slab.start, ranks[axis]))
            orthonormalise(factors[axis])
            if axis in spectral:
                following = (axis + 1) % ndim  # That rotation ends with this axis.
                unfolding = Gram(job, scans[following], tensors[following]._node.space, keeps=False)
                unfolding.approach(factors[axis], _POWER_STEPS)
        converged, projection = False, None
        while len(fits) < max_iter and not converged:
            phase = f"iterate: iteration {len(fits) + 1}" + "".join(f", fit {fit:.4f}" for fit in fits[-1:])
            for axis in range(ndim):
                del projection  # Its room is free for the next.
                projection = _Projection(job, slices[axis], held, ranks, axis, phase)
                explained = _update(projection, factors[axis], _widest_gram(job), random)
            fits.append(_fit(squares, explained))
            converged = len(fits) > 1 and abs(fits[-1] - fits[-2]) < tol
        assert projection
        core = np.zeros((ranks[-1], projection.width))
        for block in projection.rows():
            core += factors[-1][block.keys].T @ block.values
    if tol > 0 and not converged:
        warn(unconverged("tucker", fits, tol))
    order = rotation(ndim, ndim - 1)
    core = np.ascontiguousarray(core.reshape([ranks[axis] for axis in order]).transpose(inverse(order)))
    for axis, factor in enumerate(factors):  # The greatest magnitude of each column is positive.
        signs = np.where(factor.max(axis=0) < -factor.min(axis=0), -1, 1)
        factors[axis] = factor * signs
        core *= signs.reshape(-1, *[1] * (ndim - 1 - axis))
    return Tucker(core, factors, _fit(squares, float(np.vdot(core, core))), converged, len(fits), _outline=outline(t))


def _fit(squares: float, explained: float) -> float:
    return 1 - math.sqrt(max(0, squares - explained) / squares) if squares else 1.0
