"""The leading eigenvectors of a positive semidefinite operator, by block Lanczos. Vectors are the rows of matrices."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_engine.algorithms.checkpoints import Checkpoints
from tensor_engine.model import Array

#: A function that multiplies some vectors by the operator. It is also given the latest relative residual, to show as
#: progress.
Product: TypeAlias = Callable[[Array, float], Array]

#: The least residual that can be asked for, relative to the greatest eigenvalue.
PRECISION = 1e-13
_DIRECT = 400  # Up to this size, or 8 times the number of vectors, LAPACK solves a whole matrix sooner.
_MAX_STEPS = 1000
_SLAB_CELLS = 2**15


class Eigen(NamedTuple):
    #: The eigenvalues, in descending order.
    values: Array
    vectors: Array
    #: The greatest residual, relative to the last value, if that is above the tolerance. Otherwise zero.
    shortfall: float = 0


@dataclass(frozen=True)
class Lanczos:
    """The state of a block Lanczos iteration: its basis and the eigenpairs so far. Each step reuses the arrays."""

    #: Orthonormal vectors: first `locked` that are left out of the problem, then `done` that have been multiplied, then
    #: `waiting` that are multiplied next.
    basis: Array
    locked: int
    done: int
    waiting: int
    #: The lower triangle of the operator on the vectors that are done, and its eigenpairs, which descend.
    projected: Array
    values: Array
    rotation: Array
    #: The norm of each pair's residual.
    residuals: Array
    random: np.random.Generator


def block_width(count: int) -> int:
    """Return how many vectors Lanczos should multiply at once in order to find `count` eigenvectors.

    Narrow blocks take fewer products in all.
    """
    return 8 * -(-count // 64)


def basis_sizes(size: int, count: int) -> tuple[int, int]:
    """Return the least and the greatest useful size of a Lanczos basis, for `count` eigenvectors of length `size`."""
    width = block_width(count)
    return min(size, count + 4 * width), min(size, 4 * count + 16 * width)


def lanczos_bytes(size: int, count: int, capacity: int) -> int:
    """Return the memory that Lanczos takes for `count` eigenvectors of length `size`, with a basis of `capacity`.

    That covers the basis, the result, copies of a block being orthogonalised, and LAPACK's small problem.
    """
    return 8 * (size * (capacity + count + 4 * block_width(count)) + 6 * capacity**2)


def dense_bytes(size: int, count: int) -> int:
    """Return the memory that `dense_eigen` takes beside its matrix."""
    return 32 * size**2 if _is_direct(size, count) else lanczos_bytes(size, count, basis_sizes(size, count)[1])


def _is_direct(size: int, count: int) -> bool:
    return size <= max(_DIRECT, 8 * count)


def _orthonormal(vectors: Array, basis: Array, scale: float, random: np.random.Generator) -> Array:
    """Return orthonormal vectors that span the given ones and are orthogonal to `basis`.

    The basis must already have been projected out once. If the vectors span too little, as when the operator's rank is
    used up, random ones make up the rest.
    """
    for _ in range(4):
        lengths, rotation = np.linalg.eigh(vectors @ vectors.T)
        if lengths[0] > max(1e-8 * lengths[-1], (1e-12 * scale) ** 2):
            vectors = (rotation / np.sqrt(lengths)).T @ vectors
            if scale == 1 and lengths[0] > 0.25:
                break
        else:
            noise = random.standard_normal(vectors.shape) * (1e-15 * scale / math.sqrt(vectors.shape[1]))
            vectors = np.linalg.qr((vectors + noise).T)[0].T
        vectors, scale = vectors - vectors @ basis.T @ basis, 1
    return vectors


def start(locked: Array, width: int, capacity: int, random: np.random.Generator) -> Lanczos:
    """Return the first state of a block Lanczos iteration, with `width` random vectors orthogonal to `locked`.

    `locked` are eigenvectors that are already known. The basis has room for `capacity` vectors, including those.
    """
    basis, nothing = np.empty((capacity, locked.shape[1])), np.empty(0)
    vectors = random.standard_normal((width := min(width, capacity - len(locked)), locked.shape[1]))
    basis[: len(locked)] = locked
    basis[len(locked) :][:width] = _orthonormal(vectors - vectors @ locked.T @ locked, locked, 2, random)
    projected = np.zeros((capacity, capacity))
    return Lanczos(basis, len(locked), 0, width, projected, nothing, nothing, nothing, random)


def step(state: Lanczos, product: Array, count: int, solves: bool = True) -> Lanczos:
    """Do one block Lanczos step, and return the new state. `product` is the operator times the newest basis vectors.

    A full basis is cut down to its best vectors, which include the `count` that are wanted. Until then, the eigenpairs
    are found only if `solves` is set, and are otherwise left empty.
    """
    basis, locked, projected, done = state.basis, state.locked, state.projected, state.done + state.waiting
    used = basis[: locked + done]
    overlaps = product @ used.T
    projected[state.done : done, :done] = overlaps[:, locked:]
    scale, rest = float(np.linalg.norm(product)) or 2, product - overlaps @ used
    waiting = min(state.waiting, basis.shape[1] - len(used))
    values: Array = np.empty(0)
    rotation = residuals = values
    if solves or not waiting or len(used) + waiting > len(basis):
        values, rotation = np.linalg.eigh(projected[:done, :done])
        values, rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1])
        latest = rotation[state.done :]
        residuals = np.sqrt(np.abs((rest @ rest.T @ latest * latest).sum(axis=0))) * bool(waiting)
    following = _orthonormal(rest[:waiting], used, scale, state.random) if waiting else rest[:0]
    if len(used) + waiting > len(basis):
        done = count + (len(basis) - locked - count - 2 * waiting) // 3
        for first in range(0, basis.shape[1], columns := max(1, _SLAB_CELLS // done)):
            slab = used[locked:, first : first + columns]
            slab[:done] = rotation[:, :done].T @ slab
        values, residuals, rotation = values[:done], residuals[:done], np.eye(done)
        projected[:done, :done] = np.diag(values)
    basis[locked + done :][:waiting] = following
    return replace(state, done=done, waiting=waiting, values=values, rotation=rotation, residuals=residuals)


def _checkpoint_values(state: Lanczos, steps: int, residual: float) -> Iterator[Any]:
    yield {**vars(state), "basis": None, "random": state.random.bit_generator.state}, steps, residual
    yield from state.basis[: state.locked + state.done + state.waiting]


def _restore_checkpoint(kept: Checkpoints, new: Lanczos) -> tuple[Lanczos, int, float]:
    """Return the state, the number of steps done and the residual of a Lanczos iteration, as last saved in `kept`.

    They are loaded into the basis and the random generator of `new`. If nothing was saved, return ``new, 0, inf``.
    """
    if (head := next(values := kept.read(), None)) is None:
        return new, 0, math.inf
    for row, vector in zip(new.basis, values, strict=False):
        row[:] = vector
    new.random.bit_generator.state = head[0]["random"]
    return Lanczos(**{**head[0], "basis": new.basis, "random": new.random}), head[1], head[2]


def lanczos(
    multiply: Product,
    locked: Array,
    count: int,
    tol: float,
    capacity: int,
    random: np.random.Generator,
    noise: float = 0,
    progress: Checkpoints | None = None,
    period: int = 1,
) -> Eigen:
    """Return the `count` leading eigenpairs of the symmetric operator `multiply`, by block Lanczos.

    They are orthogonal to the `locked` vectors. The basis holds up to `capacity` vectors, and is saved now and then in
    `progress`. Eigenvalues up to `noise` count as zero. The iteration ends when every residual is within `tol` times
    the least wanted eigenvalue, which is checked once in each `period` of steps. If it has not converged after 1,000
    steps, it gives up, and the result's `shortfall` is the relative residual.
    """
    width = block_width(len(locked) + count)
    state, kept = start(locked, width, capacity, random), (progress or Checkpoints()).of(locked, count, capacity)
    state, first, residual = _restore_checkpoint(kept, state)
    for number in range(first, _MAX_STEPS):
        product = multiply(state.basis[state.locked + state.done :][: state.waiting], residual)
        state = step(state, product, count, solves=(number + 1) % period == 0 or number + 1 == _MAX_STEPS)
        del product
        if len(state.values) >= count:
            floor = max(PRECISION * state.values[0], noise, np.finfo(float).tiny)
            residual = state.residuals[:count].max() / max(state.values[count - 1], floor / tol)
            if residual <= tol:
                break
        if kept.is_due(state.basis[: state.locked + state.done + state.waiting].nbytes):
            kept.write(_checkpoint_values(state, number + 1, residual))
    values = state.values[:count]
    found = Eigen(values, state.rotation[:, :count].T @ state.basis[state.locked :][: state.done], residual)
    is_whole = not state.waiting
    del state
    if residual > tol:
        return found
    # A block finds a repeated value as often as it has vectors. If one came that often, there may be more of it.
    margin = max(tol * values[-1], 10 * floor)
    repeats = (values[: 1 - width] - values[width - 1 :] <= margin) & (values[: 1 - width] > values[-1] + margin)
    if is_whole or count <= width or not repeats.any():
        return found._replace(shortfall=0)
    sure = int(np.flatnonzero(repeats)[0]) + width
    more = lanczos(
        multiply,
        np.vstack([locked, found.vectors[:sure]]),
        count - sure,
        tol,
        capacity,
        random,
        noise,
        progress,
        period,
    )
    values = np.concatenate([values[:sure], more.values])
    order = np.argsort(-values, kind="stable")
    return Eigen(values[order], np.vstack([found.vectors[:sure], more.vectors])[order], more.shortfall)


def dense_eigen(matrix: Array, count: int, random: np.random.Generator, tol: float = 1e-10) -> Eigen:
    """Return the `count` leading eigenpairs of a symmetric matrix in memory."""
    if _is_direct(size := len(matrix), count):
        values, vectors = np.linalg.eigh(matrix)
        return Eigen(values[::-1][:count], np.ascontiguousarray(vectors.T[::-1][:count]))
    capacity = basis_sizes(size, count)[1]
    # A product with a matrix in memory takes less time than finding the residuals.
    return lanczos(lambda vectors, _: vectors @ matrix, np.empty((0, size)), count, tol, capacity, random, period=10)
