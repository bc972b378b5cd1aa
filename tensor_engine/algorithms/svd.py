"""Truncated SVD and PCA. Both solve the short side, and multiply the matrix by that to get the long one."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.algorithms.backgrounds import computed, gram_parts, without_offsets
from tensor_engine.algorithms.passes import REPLACE_NOT_FINITE, TOO_SMALL
from tensor_engine.algorithms.results import Result, Variables, new_output, outline
from tensor_engine.algorithms.singular import Centring, OutOfRange, check_budget, leading_pairs
from tensor_engine.model import Array
from tensor_engine.runtime import Engine
from tensor_engine.tensor import BaseTensor, as_node, checked_tensor, matmul, persist, require_finite_fill

_NOT_FINITE = f"The matrix holds NaN, an infinity or numbers too large to square. {REPLACE_NOT_FINITE}"


class _Adjusted:
    """Wraps the output array `out`, to subtract `shift` from what is written and add `head` to its first rows."""

    def __init__(self, out: Any, shift: Any = 0, head: Array | None = None) -> None:
        self._out, self._shift, self._head = out, shift, head
        self.shape, self.dtype = out.shape, np.dtype(np.float64)

    def __setitem__(self, box: tuple[slice, slice], cells: Array) -> None:
        cells = cells - np.broadcast_to(self._shift, self.shape)[box]
        if self._head is not None:
            head = self._head[box]
            cells[: len(head)] += head
        self._out[box] = cells.astype(self._out.dtype, copy=False)


def _result_type(t: BaseTensor) -> np.dtype[Any]:
    return np.dtype(np.float32 if t.dtype == np.float32 else np.float64)


def _signs(rows: Array) -> Array:
    """Return the sign for each row that makes its element of greatest magnitude positive."""
    return np.array([-1 if row[np.abs(row).argmax()] < 0 else 1 for row in rows], rows.dtype)


def _left_vectors(tall: BaseTensor, values: Array, vectors: Array, out: Any) -> None:
    """Write the left singular vectors, ``tall @ vectors.T / values``, to `out`.

    A value of zero leaves its vector undetermined. It gets one that is orthogonal to the others within the first rows.
    """
    rank, head = np.count_nonzero(values), None
    weights = np.ascontiguousarray(vectors.T / np.where(values > 0, values, np.inf))
    if rank < len(values):
        head = matmul(tall[: len(values)], weights, out=np.empty((len(values), len(values))))
        head[:, rank:] = np.linalg.qr(head, "complete")[0][:, rank:]
        head[:, :rank] = 0
    matmul(tall, weights, out=_Adjusted(out, head=head))


def _from_wide(tall: BaseTensor, values: Array, left: Array, right: Array, dtype: np.dtype[Any]) -> Array:
    """Return the right singular vectors of the wide matrix ``tall.T`` as rows: ``(tall @ right.T / values).T``.

    Each is given the sign that makes its element of greatest magnitude positive, and the rows of `left` are flipped in
    place to match.
    """
    long = np.empty((len(values), len(tall)), dtype)
    _left_vectors(tall, values, right, long.T)
    signs = _signs(long)[:, None]
    long *= signs
    left *= signs
    return long


def _leading_pairs(tall: BaseTensor, k: int, centring: Centring, tol: float, seed: Any) -> tuple[Array, Array]:
    node, background = gram_parts(tall)
    return leading_pairs(node, k, replace(centring, background=background), tol, seed, tall._engine)


def svd(t: BaseTensor, k: int, seed: Any, tol: float, out: Any) -> tuple[Any, Array, Array]:
    dtype, is_tall = _result_type(t), t.shape[0] >= t.shape[1]
    check_budget(t.shape, k, t._engine)
    with new_output(out, (len(t), k), dtype, t._engine) as u:
        tall, unit = computed(t if is_tall else t.T), 1.0
        try:
            squares, vectors = _leading_pairs(tall, k, Centring(is_checked=False), tol, seed)
        except OutOfRange:
            if not np.isfinite(unit := float(abs(tall.astype(np.float64)).max()) or 1):
                raise ValueError(_NOT_FINITE) from None
            tall = computed(tall.astype(np.float64) / unit)
            squares, vectors = _leading_pairs(tall, k, Centring(), tol, seed)
        values = np.sqrt(squares)
        if is_tall:
            vt = (vectors * _signs(vectors)[:, None]).astype(dtype)
            _left_vectors(tall, values, vectors * _signs(vectors)[:, None], u.array)
        else:
            vt = _from_wide(tall, values, vectors, vectors, dtype)
            u.array[:] = vectors.T.astype(u.array.dtype)
    return u.array, (values * unit).astype(dtype), vt


@dataclass(frozen=True)
class _Standardising:
    """The mean that PCA subtracts from each column of a matrix, and the scale that it then divides by, as float64."""

    mean: Array
    scale: Array
    #: The part of the mean that is subtracted at the entries. The rest is subtracted from sums, which would cancel
    #: if it were far larger than the spread. It can be that only in a column without unstored cells.
    shift: Array

    def scores(self, shifted: BaseTensor, components: Array, out: Any) -> None:
        weights = np.ascontiguousarray((components / self.scale).T)
        matmul(shifted, weights, out=_Adjusted(out, (self.mean - self.shift) @ weights))


def _with_zero_fill(t: BaseTensor) -> tuple[BaseTensor, Any]:
    """Subtract an offset from each column of a matrix to make its unstored cells zero. Return it and the offsets.

    A matrix whose unstored cells do not depend on the column alone is returned as it is, with 0.
    """
    if t._lazy.is_deferred:
        return without_offsets(t)
    require_finite_fill(t._lazy, "pca")
    return t.astype(np.float64) - float(t.fill_value) if t.fill_value else t, float(t.fill_value)


@dataclass(frozen=True, eq=False)
class PCA(Result):
    """Principal components, with the meanings that scikit-learn gives them."""

    #: The samples in the components' coordinates, of shape ``(samples, k)``.
    scores: Any
    #: The components as rows, of shape ``(k, features)``.
    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    mean: Array
    #: What each centred column was divided by, or None without ``scale=True``.
    scale: Array | None
    _exact: tuple[Array, Array] = field(repr=False)

    def transform(self, other: Any, *, out: Any = None, engine: Engine | None = None) -> Any:
        """Return the scores of other samples, which are given as a tensor or any array that `te.asarray` takes.

        `out` may be a path for a new zarr array, or an array to write to, as in `te.pca`.
        """
        if not isinstance(other, BaseTensor):
            under = self._outline._under(engine)
            other = type(self._outline)(as_node(other, under), under)
        other = checked_tensor(other, engine)
        if other.shape[1:] != self.mean.shape or other.dtype.kind == "c":
            raise ValueError(f"Give a real matrix with {len(self.mean):,} columns; got {other.dtype} {other.shape}.")
        labels.merged([self._outline._axes[1], other._axes[1]], other._engine.memory)
        (mean, scale), (shifted, offsets) = self._exact, _with_zero_fill(other)
        with new_output(out, (len(other), len(self.components)), _result_type(other), other._engine) as scores:
            shift = np.full(len(mean), offsets)
            _Standardising(mean, scale, shift).scores(shifted, self.components, scores.array)
        return scores.array

    def _variables(self) -> Variables:
        (sample, feature), component = self.dims, self._unused("component")
        found: Variables = {
            "scores": ((sample, component), self.scores),
            "components": ((component, feature), self.components),
            "mean": ((feature,), self.mean),
        }
        for name in "explained_variance", "explained_variance_ratio", "singular_values":
            found[name] = (component,), getattr(self, name)
        return found if self.scale is None else found | {"scale": ((feature,), self.scale)}


def pca(t: BaseTensor, k: int, scales: bool, seed: Any, tol: float, out: Any) -> PCA:
    dtype, rows, is_tall = _result_type(t), len(t), t.shape[0] >= t.shape[1]
    if rows < 2:
        raise ValueError("The matrix has one row, and so no variance. Give one with a row for each sample.")
    check_budget(t.shape, k, t._engine)
    matrix, offsets = _with_zero_fill(t)
    with new_output(out, (rows, k), dtype, t._engine) as scores:
        wide = matrix.astype(np.float64)
        matrix, *moments = persist(matrix, wide.mean(axis=0), wide.var(axis=0))
        mean, variance = (each.todense() for each in moments)
        if not np.isfinite(variance).all():
            raise ValueError(_NOT_FINITE)
        if not (variance + mean**2).any() and matrix.any():
            raise ValueError(TOO_SMALL)
        variance[variance <= (64 * np.finfo(float).eps * mean) ** 2] = 0  # A constant's mean is rounded.
        scale = np.sqrt(np.where(scales & (variance > 0), variance, 1))
        shift = np.where(mean**2 > 2 * rows * variance, mean, 0)
        has_background = matrix._lazy.is_deferred or matrix.fill_value != 0
        if shift.any():
            varies = variance > 0
            matrix = (matrix - shift) * varies if has_background else matrix.map_stored(_shifted, shift, varies)
        if is_tall:
            matrix, centring = computed(matrix), Centring(mean - shift, 1 / scale)
            squares, vectors = _leading_pairs(matrix, k, centring, tol, seed)
            components = vectors * _signs(vectors)[:, None]
            _Standardising(mean, scale, shift).scores(matrix, components, scores.array)
        else:
            if scales:
                matrix = matrix / scale if has_background else matrix.map_stored(np.divide, scale)
            tall = computed(matrix.T)
            centring = Centring(of_rows=True)
            squares, vectors = _leading_pairs(tall, min(k, rows - 1), centring, tol, seed)
            squares, vectors = np.pad(squares, (0, k - len(squares))), np.pad(vectors, [(0, k - len(vectors)), (0, 0)])
            components = _from_wide(tall, np.sqrt(squares), vectors, centring.inner(vectors), dtype)
            scores.array[:] = (vectors.T * np.sqrt(squares)).astype(scores.array.dtype)
    total, mean = rows * (variance / scale**2).sum(), mean + offsets
    arrays = components, squares / (rows - 1), squares / (total or 1), np.sqrt(squares), mean
    results: list[Any] = [array.astype(dtype, copy=False) for array in arrays]
    results.append(scale.astype(dtype) if scales else None)
    return PCA(scores.array, *results, _exact=(mean, scale), _outline=outline(t))  # type: ignore[misc]


def _shifted(values: Array, shift: Array, varies: Array) -> Array:
    return (values - shift) * varies
