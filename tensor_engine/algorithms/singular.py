"""Finding the singular values of a tall matrix, and its singular vectors on the short side."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.algorithms import eigen
from tensor_engine.algorithms.backgrounds import LowRank
from tensor_engine.algorithms.checkpoints import Checkpoints, checkpoints
from tensor_engine.algorithms.gram import ENTRY_BYTES, Gram, matrix_bytes
from tensor_engine.algorithms.gram_matrix import PROBES
from tensor_engine.algorithms.passes import reserve, scan_of
from tensor_engine.errors import BudgetError
from tensor_engine.model import Array
from tensor_engine.notes import warn
from tensor_engine.plan import Node
from tensor_engine.runtime import BudgetShare, Engine, Job, Lifetime, MinMemory, Reservation

_LARGEST_GRAM = 8192  # Beyond this, multiplying all pairs in a row takes longer than the passes that it saves.
_SINGLE_TOLERANCE = 1e-5  # Single precision would seldom meet a smaller tolerance.
_SINGLE_WORK = 2**32  # If entries times columns is below this, double precision takes less than a second.
_CAUTION = 8  # An estimated residual is too small by this factor once in 2,000 times.
_RESOLVED = 1e-8  # Eigenvalues below this fraction of the greatest are drowned by its rounding errors.
_EXACT = 1e-4  # Above this fraction, a vector is exact enough to be left out while the smaller ones are sought.


class OutOfRange(ArithmeticError):
    """Raised when the Gram matrix A'A is not finite, or its square would overflow or vanish."""


def _check_range(product: Array) -> None:
    if not 1e-60 < max(product.max(), -product.min()) < 1e80:
        raise OutOfRange


@dataclass(frozen=True)
class Centring:
    """How a solver centres and scales a matrix A without changing its entries: as ``(A - mean) * scale``, by column.

    With `of_rows`, each row's own mean is subtracted instead.
    """

    mean: Array | None = None
    scale: Array | None = None
    of_rows: bool = False
    #: Whether the values are known to be in range. If not, the first product may raise `OutOfRange`.
    is_checked: bool = True
    #: What the matrix's background adds to A'A, if it has one.
    background: LowRank | None = None

    def inner(self, vectors: Array) -> Array:
        """Return the rows of `vectors` times the column scales, so that A as it is stored can be multiplied by them.

        With `of_rows`, return them with each one's own mean subtracted instead. The column means of A are left to the
        caller. This linear map is symmetric, so it also serves after a product with the transpose of A.
        """
        if self.of_rows:
            return vectors - vectors.mean(axis=1, keepdims=True)
        return vectors if self.scale is None else vectors * self.scale

    def apply_to(self, gram: Array, rows: int) -> None:
        if self.background is not None:
            for row, left in zip(gram, self.background.left, strict=True):
                row += self.background.right @ left
        means = gram.mean(axis=0)
        for index, row in enumerate(gram):
            if self.mean is not None:
                row -= rows * self.mean[index] * self.mean
            if self.scale is not None:
                row *= self.scale[index] * self.scale
            if self.of_rows:
                row -= means + (means[index] - means.mean())

    def noise(self, vector: Array, rows: int) -> float:
        """Estimate the rounding error in the squared norm of the centred matrix times a unit `vector`.

        The matrix has `rows` rows. The error arises because its column means, and any low-rank term for its unstored
        cells, are applied to sums and not to the entries. Callers take eigenvalues of A'A below it as zero.
        """
        sizes = np.abs(self.inner(vector))
        error = 0.0 if self.mean is None else rows * float((sizes * np.abs(self.mean)).sum()) ** 2
        if self.background is not None:
            error += float((sizes @ np.abs(self.background.left) * (sizes @ np.abs(self.background.right))).sum())
        return 1e-14 * error


def _reserve_krylov(job: Job, size: int, count: int) -> tuple[int, MinMemory, Reservation | None]:
    """Reserve memory for Lanczos to find `count` eigenvectors of length `size`.

    Return how many basis vectors fit, the memory that each task needs, and a reservation to keep alive or None.
    """
    nbytes = size * (16 * eigen.block_width(count) + ENTRY_BYTES)  # A task holds two sums and a whole row.
    each = MinMemory(nbytes, f"{count} vectors of {size:,} cells", "ask for fewer, or keep fewer columns")
    job.require(each)
    minimum, capacity = eigen.basis_sizes(size, count)
    room = max(job.room(Lifetime.JOB), BudgetShare.OPERANDS.of(job.budget))
    while capacity > minimum and eigen.lanczos_bytes(size, count, capacity) > room:
        capacity = max(minimum, capacity * 7 // 8)
    return capacity, *reserve(job, each, eigen.lanczos_bytes(size, count, capacity))


def check_budget(shape: tuple[int, ...], count: int, engine: Engine) -> None:
    with Job(engine) as job:
        if not _reserve_gram(job, min(shape), count):
            _reserve_krylov(job, min(shape), count)


def _reserve_gram(job: Job, size: int, count: int) -> tuple[MinMemory, Reservation | None] | None:
    if size > _LARGEST_GRAM:
        return None
    # The solver runs when the tasks are done, in their room.
    each = MinMemory(max(matrix_bytes(size), 8 * size**2 + eigen.dense_bytes(size, count)), "the Gram matrix")
    try:
        job.require(MinMemory(each.nbytes + BudgetShare.BESIDE_GRAM_MATRIX.of(job.budget)))
    except BudgetError:
        return None
    return reserve(job, MinMemory(matrix_bytes(size), each.what), each.nbytes - matrix_bytes(size))


def _tries_single_precision(node: Node, tol: float) -> bool:
    """Return whether to try computing the Gram matrix of `node` in single precision.

    That needs float32 values, a loose enough tolerance, and enough work for it to save a noticeable time.
    """
    work = node.max_entries * node.shape[1]
    return node.dtype == np.float32 and tol >= _SINGLE_TOLERANCE and work >= _SINGLE_WORK


def _by_rounded_gram(
    passes: Gram,
    shape: tuple[int, ...],
    count: int,
    centring: Centring,
    tol: float,
    random: np.random.Generator,
    kept: Checkpoints,
) -> eigen.Eigen | None:
    """Return the `count` leading eigenpairs of the centred A'A, computed in single precision, or None if too inexact.

    Single precision takes half the time. An error E in the matrix adds E v to the residual of a vector v. As E is
    symmetric, the length of that can be estimated from the products of v with E z, for a few random vectors z.
    """
    probes = np.random.default_rng(0).standard_normal((PROBES, shape[1]))
    with np.errstate(all="ignore"):
        gram, errors = passes.rounded_matrix(centring.inner(probes), kept)
        errors = centring.inner(errors)
        centring.apply_to(gram, shape[0])
    if not (np.isfinite(errors).all() and 1e-60 < gram.diagonal().max() < 1e80):
        return None
    found = eigen.dense_eigen(gram, count, random, min(tol / 100, 1e-7))
    residual = np.linalg.norm(errors @ found.vectors.T, axis=0).max() / PROBES**0.5
    return found if _CAUTION * residual <= tol * found.values[-1] else None


def _by_gram(
    node: Node,
    count: int,
    centring: Centring,
    tol: float,
    random: np.random.Generator,
    engine: Engine,
    kept: Checkpoints,
) -> eigen.Eigen | None:
    with Job(engine) as job:
        if not (room := _reserve_gram(job, node.shape[1], count)):
            return None
        if _tries_single_precision(node, tol):
            rounded = Gram(job, scan_of(job, node, room[0]), node.space, keeps=False)
            if found := _by_rounded_gram(rounded, node.shape, count, centring, tol, random, kept):
                return found
        gram = Gram(job, scan_of(job, node, room[0]), node.space, keeps=False).matrix(kept)
        with np.errstate(all="ignore"):
            centring.apply_to(gram, node.shape[0])
        if not centring.is_checked:
            _check_range(gram)
        return eigen.dense_eigen(gram, count, random, min(tol, 1e-10))


def leading_pairs(
    node: Node, count: int, centring: Centring, tol: float, seed: Any, engine: Engine
) -> tuple[Array, Array]:
    """Return the squares of the `count` greatest singular values of a matrix, and its right singular vectors as rows.

    The matrix is `node`, centred and scaled as `centring` says. The random start comes from `seed`. A warning is given
    if the relative residual stays above `tol`.
    """
    random = np.random.default_rng(seed)
    with checkpoints(engine, node, None if seed is None else random, count, centring, tol) as kept:
        if (found := next(kept.read(), None)) is None:
            found = _solve(node, count, centring, tol, random, engine, kept), random.bit_generator.state
            kept.write([found])
    (values, vectors, shortfall), random.bit_generator.state = found
    if shortfall > tol:
        warn(
            f"The singular vectors have not converged: the relative residual is {shortfall:.1e}, and tol is "
            f"{tol:.1e}. A larger budget holds more vectors at once, and converges sooner."
        )
    return values, vectors


def _solve(
    node: Node,
    count: int,
    centring: Centring,
    tol: float,
    random: np.random.Generator,
    engine: Engine,
    progress: Checkpoints,
) -> tuple[Array, Array, float]:
    """Return the `count` leading eigenvalues of A'A, their eigenvectors as rows, and the relative residual.

    A is the matrix `node`, centred and scaled as `centring` says. The residual is given as zero if it is within `tol`.
    A'A is formed whole if it is small enough, and otherwise Lanczos iteration is used. Rounding hides eigenvalues far
    below the greatest, so those are sought again with the vectors already found projected out.
    """
    rows, size = node.shape
    values, vectors, leak, shortfall = np.empty(0), np.empty((0, size)), 0.0, 0.0

    def take(found: eigen.Eigen, noise: float) -> None:
        nonlocal values, vectors, leak, shortfall
        first, kept = found.values[0], np.ones(len(found.values), bool)
        if first > noise and found.values[-1] < _RESOLVED * first:
            kept = found.values > _EXACT * first
            # A residual r lets r ** 2 / value of a vector that was found leak into those that are sought next.
            leak += max(10 * eigen.PRECISION, tol * _RESOLVED) ** 2 * first * (first / found.values[kept][-1])
        values = np.append(values, np.where(found.values > noise, found.values, 0)[kept])
        vectors = np.vstack([vectors, found.vectors[kept]])
        shortfall = max(shortfall, found.shortfall)

    if found := _by_gram(node, count, centring, tol, random, engine, progress):
        take(found, 0)
    if len(values) == count:
        return values, vectors, shortfall
    del found
    with Job(engine) as job:
        capacity, need, _reservation = _reserve_krylov(job, size, count)
        gram, steps = Gram(job, scan_of(job, node, need), node.space, keeps=True), 0

        def multiply(block: Array, residual: float) -> Array:
            nonlocal steps
            inner = centring.inner(block)
            phase = f"iterate: residual {residual:.1e}" if residual < np.inf else "iterate"
            product = np.ascontiguousarray(gram.times(inner.T, phase).T)
            if centring.background is not None:
                product += inner @ centring.background.left @ centring.background.right.T
            if not (centring.is_checked or len(values) or steps):
                _check_range(product)
            steps += 1
            if centring.mean is not None:
                product -= np.outer(rows * (inner @ centring.mean), centring.mean)
            return centring.inner(product)

        while len(values) < count:
            probe = random.standard_normal((1, size)) / size**0.5
            noise = leak + centring.noise(probe - probe @ vectors.T @ vectors, rows)
            take(eigen.lanczos(multiply, vectors, count - len(values), tol, capacity, random, noise, progress), noise)
    order = np.argsort(-values, kind="stable")
    return values[order], vectors[order], shortfall
