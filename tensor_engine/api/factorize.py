"""The public functions that decompose matrices and tensors."""

import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.algorithms import cp
from tensor_engine.algorithms import mttkrp as products
from tensor_engine.algorithms import svd as matrices
from tensor_engine.algorithms import tucker as hooi
from tensor_engine.algorithms.als import AlsOptions
from tensor_engine.algorithms.backgrounds import computed
from tensor_engine.api.dense import open_dense
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.errors import import_extra
from tensor_engine.model import Array
from tensor_engine.runtime import Engine
from tensor_engine.tensor import BaseTensor, checked_tensor, matmul, require_finite_fill, require_zero_fill

_TOLERANCE = 1e-4


def _count(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1; got {value}.")
    return operator.index(value)


def _non_negative(value: Any, name: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number that is not negative; got {value!r}.")
    return float(value)


def _real(t: Any, engine: Engine | None, name: str) -> SparseTensor:
    if (t := checked_tensor(t, engine)).dtype.kind == "c":
        raise TypeError(f"{name} takes a real tensor; got {t.dtype}. Use t.real, or te.linear_operator with scipy.")
    return t


def _matrix(t: SparseTensor) -> SparseTensor:
    if t.ndim != 2:
        raise ValueError(f"Expected a matrix; got a tensor of shape {t.shape}. Reshape it, or sum over its other axes.")
    return t


def _svd_options(t: SparseTensor, k: int, tol: float | None) -> tuple[int, float]:
    """Check the options `k` and `tol` of a truncated SVD, and return them with the default filled in."""
    if _count(k, "k") > min(_matrix(t).shape):
        raise ValueError(f"k is {k}, but a matrix of shape {t.shape} has only {min(t.shape)} singular values.")
    return int(k), _TOLERANCE if tol is None else max(_non_negative(tol, "tol"), 1e-15)


def svd(
    t: SparseTensor,
    k: int,
    *,
    seed: Any = None,
    tol: float | None = None,
    out: Any = None,
    engine: Engine | None = None,
) -> tuple[Any, Array, Array]:
    """Return ``u, s, vt``: the `k` greatest singular values of a real matrix, and their vectors.

    The matrix may have any finite fill value, or a background. `s` descends, and the greatest magnitude in each row of
    `vt` is positive. The results are float32 for a matrix of that type, and float64 otherwise.

    Parameters
    ----------
    seed
        The seed of the random vectors that the iteration starts from.
    tol
        The iteration stops once ``norm(t.T @ t @ v - s**2 * v)`` is within this fraction of ``s[-1]**2`` for each
        vector. The default is 1e-4. The singular values are then at least as accurate, and usually far more so.
    out
        Where to write `u`, a slab at a time: a NumPy, zarr or h5py array of shape ``(len(t), k)``, or the path of a new
        zarr array.

    Notes
    -----
    The shorter side of the matrix is solved first, and one more pass gives the longer side. A matrix with more columns
    than rows is first transposed, with a sort, and its longer side is returned in memory. To write that side to `out`,
    pass ``t.T``.

    If the Gram matrix of the shorter side fits in about a quarter of the budget, and has at most 8,192 columns, it is
    computed in one pass and its eigenvectors are taken. Otherwise block Lanczos iteration is used. That typically takes
    15 to 40 passes, and more on a flat spectrum or under a tight budget. The engine's progress then has phases such as
    ``iterate: residual 2.1e-03``.

    The work is done in double precision, with one exception. Rows in which over about a sixth of the cells are stored
    go into the Gram matrix through BLAS, which uses single precision for a large float32 tensor. The same pass measures
    the error that this makes, and is repeated in double precision if the error exceeds `tol`. A `tol` below 1e-5 uses
    double precision from the start.

    Both methods square the matrix. Singular values below 1e-4 of the greatest are therefore sought in further rounds,
    and those below about 1e-10 of it may come out as zero. A repeated value is found as often as it occurs.

    Examples
    --------
    >>> u, s, vt = te.svd(te.asarray([[3.0, 0.0], [4.0, 0.0], [0.0, 2.0]]), 1)
    >>> u.round(6).tolist(), s.round(6).tolist()
    ([[0.6], [0.8], [0.0]], [5.0])
    """
    k, tol = _svd_options(t := _real(t, engine, "svd"), k, tol)
    require_finite_fill(t._lazy, "svd")
    return matrices.svd(t, k, seed, tol, out)


def pca(
    t: SparseTensor,
    k: int,
    *,
    scale: bool = False,
    seed: Any = None,
    tol: float | None = None,
    out: Any = None,
    engine: Engine | None = None,
) -> matrices.PCA:
    """Return the first `k` principal components of a real matrix whose rows are samples.

    Centring and scaling are applied to sums, so nothing becomes dense. The matrix may have any finite fill value, or a
    background. The means and variances are taken first, in the pass that computes a lazy tensor, and the rest is done
    as in `svd`.

    Parameters
    ----------
    scale
        Whether to divide each column by its standard deviation, as scikit-learn's ``StandardScaler`` does. A constant
        column is left undivided, and has no part in any component that explains variance.
    seed, tol, out
        These are as for `svd`. The scores are written to `out`.

    Returns
    -------
    An object with ``scores``, ``components``, ``explained_variance``, ``explained_variance_ratio``,
    ``singular_values``, ``mean``, ``scale`` and ``transform(other, out=None)``, which mean what they do in
    scikit-learn, and with ``dims``, ``labels`` and ``to_xarray()``.

    Examples
    --------
    >>> result = te.pca(te.asarray([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]]), 1)
    >>> result.scores.round(6).tolist(), result.explained_variance.round(6).tolist()
    ([[-2.0], [0.0], [2.0]], [4.0])
    """
    k, tol = _svd_options(t := _real(t, engine, "pca"), k, tol)
    return matrices.pca(t, k, bool(scale), seed, tol, out)


def linear_operator(t: SparseTensor, *, engine: Engine | None = None) -> Any:
    """Wrap a matrix as a ``scipy.sparse.linalg.LinearOperator``, for ``svds``, ``eigsh``, ``lsqr`` and the like.

    Each product is a pass over the entries. A lazy tensor is computed first, and integers count as float64.

    Examples
    --------
    >>> from scipy.sparse.linalg import lsqr
    >>> lsqr(te.linear_operator(te.asarray([[2, 0], [0, 4]])), [2, 2])[0].round(6)
    array([1. , 0.5])
    """
    linalg = import_extra("scipy.sparse.linalg", "scipy")
    require_finite_fill(_matrix(t := checked_tensor(t, engine))._lazy, "linear_operator")
    dtype = np.result_type(t.dtype, np.float32 if t.dtype.kind in "fc" else np.float64)
    forward = computed(t)
    backward = forward.T.conj()

    def product(matrix: BaseTensor, given: Any) -> Array:
        operand = np.asarray(given, np.result_type(dtype, given.dtype))
        result = matmul(matrix, operand)
        return result.todense() if isinstance(result, SparseTensor) else result

    times, adjoint_times = (lambda given: product(forward, given)), (lambda given: product(backward, given))
    return linalg.LinearOperator(t.shape, times, adjoint_times, times, dtype, adjoint_times)


def mttkrp(t: SparseTensor, factors: Sequence[Any], mode: int | str, *, engine: Engine | None = None) -> Array:
    """Multiply a tensor, unfolded along `mode`, by the Khatri-Rao product of the other axes' factors.

    This takes one pass and no sort, and is much faster than the same `einsum`. `factors` has a dense matrix of shape
    ``(t.shape[axis], rank)`` for each axis. The one for `mode` is not used, and may be None. The result has the shape
    ``(t.shape[mode], rank)``. If the factors and the result do not fit the budget, `BudgetError` is raised before any
    work.

    Examples
    --------
    >>> te.mttkrp(te.asarray([[1, 0], [2, 3]]), [None, np.array([[1], [10]])], 0)
    array([[ 1],
           [32]])
    """
    mode, t = checked_tensor(t)._axis(mode), t._zero_filled(engine)
    require_zero_fill(t._node, "mttkrp")
    sources = [None if axis == mode else open_dense(factor)._source for axis, factor in enumerate(factors)]
    return products.mttkrp(t._node, sources, mode, t._under(engine))


def cp_als(
    t: SparseTensor,
    rank: int,
    *,
    seed: Any = None,
    init: Any = None,
    max_iter: int = 50,
    tol: float = 1e-4,
    dtype: DTypeLike = "float64",
    nonnegative: bool = False,
    starts: int = 1,
    missing: str | None = None,
    l2: float = 0.0,
    out: Any = None,
    engine: Engine | None = None,
) -> cp.Decomposition:
    """Compute the CP decomposition of a real tensor by alternating least squares.

    Parameters
    ----------
    seed
        The seed of the random start.
    init
        An earlier result to start from, or a dense matrix of shape ``(size, rank)`` for each axis. A matrix may have
        fewer rows if its axis has grown since.
    max_iter, tol
        The iteration stops once the fit changes by less than `tol` twice in a row, or once with `init`. Reaching
        `max_iter` first gives a warning, unless `tol` is 0.
    dtype
        The type of the factors, float32 or float64. Sums are in double precision either way.
    nonnegative
        Whether to keep all factors at or above zero.
    starts
        The number of fits, of which the best is kept. Only the first starts from `init`.
    missing
        ``"unstored"`` fits only the stored entries, whatever the fill value, and ``fit`` is then measured on those. A
        position without entries gets the mean row of its factor. By default, unstored cells count as zeros.
    l2
        The weight of a penalty. This times the sum of squares of all factors is added to the squared error, with each
        component's weight spread evenly over its factors.
    out
        A new or empty folder for the factors, which then need not fit the budget. It appears when the fit is done, and
        holds ``weights.npy``, ``factor_0.npy`` and so on. Factors above about a third of the budget also stay on disk
        during the fit, which is much slower. On a cluster, the workers must see the folder.

    Returns
    -------
    An object with ``weights`` in descending order, ``factors`` with columns of unit length, ``fit`` (1 - the norm of
    the residual / the norm of `t`), ``converged``, ``iterations``, ``predict(coords)``, ``dims``, ``labels`` and
    ``to_xarray()``. The factors are DenseTensors, and without `out` they are NumPy arrays as well.

    Notes
    -----
    After a random start, the first five iterations keep the components orthogonal, so that they do not all converge on
    one pattern. Later steps grow longer while progress is slow. With `init`, plain alternating least squares is used.
    With `missing` and three or more axes, the start comes from each axis's leading singular vectors if a few copies of
    a factor fit the budget, and the first steps are damped.

    An iteration reads the tensor once for each axis. With `missing`, or if an axis is too long for each task to hold
    its factor, a copy of the tensor is first sorted by each other axis, into scratch space. The engine's progress has
    phases such as ``iterate: iteration 4, fit 0.9312``.

    Examples
    --------
    >>> result = te.cp_als(te.asarray([[3.0, 0.0], [4.0, 0.0]]), 1, seed=0)
    >>> result.weights.round(6), round(result.fit, 6)
    (array([5.]), 1.0)
    """
    t, rank, kind = checked_tensor(t, engine), _count(rank, "rank"), np.dtype(dtype)
    if t.dtype.kind == "c" or kind not in (np.float32, np.float64):
        raise TypeError(f"cp_als takes a real tensor and a dtype of float32 or float64; got {t.dtype} and {kind}.")
    if missing not in (None, "unstored"):
        raise ValueError(f'missing must be None, for unstored cells that are zeros, or "unstored"; got {missing!r}.')
    if not missing:
        require_zero_fill((t := t._zero_filled())._node, "cp_als")
    if not (out is None or isinstance(out, str | os.PathLike)):
        raise TypeError(f"out must be the path of a folder; got {type(out).__name__}.")
    given = None if init is None else [open_dense(each)._source for each in getattr(init, "factors", init)]
    if products.rank_of(t.shape, given or [None] * t.ndim, "init", may_be_short=True) != rank and given:
        raise ValueError(f"The matrices of init have {given[0].shape[1]} columns. Give {rank}, the rank.")
    options = AlsOptions(_count(max_iter, "max_iter"), tol, bool(nonnegative), _non_negative(l2, "l2"), bool(missing))
    return cp.cp_als(t, rank, given, seed, _count(starts, "starts"), options, kind, out)


def tucker(
    t: SparseTensor,
    ranks: Any,
    *,
    seed: Any = None,
    max_iter: int = 50,
    tol: float = 1e-4,
    engine: Engine | None = None,
) -> hooi.Tucker:
    """Compute the Tucker decomposition of a real tensor by higher-order orthogonal iteration.

    A few copies of the core and the factors must fit the budget. Nothing else has to.

    Parameters
    ----------
    ranks
        The shape of the core: a number for each axis, one number for all, or a dict by axis. Axes that a dict leaves
        out keep their full size.
    seed
        The seed of the random vectors from which the start is found.
    max_iter, tol
        The iteration stops once the fit changes by less than `tol`. Reaching `max_iter` first gives a warning, unless
        `tol` is 0.

    Returns
    -------
    An object with ``core``, ``factors`` with orthonormal columns, ``fit`` (1 - the norm of the residual / the norm of
    `t`), ``converged``, ``iterations``, ``dims``, ``labels`` and ``to_xarray()``.

    Notes
    -----
    The iteration starts near the leading singular vectors of each axis, and sorts a copy of the tensor by each axis but
    the first. The product of the tensor with all factors but one is dense, with a row for each position. If there is
    room, it is held, and an iteration takes one pass for each axis. Otherwise its rows are computed as they are needed.
    That takes two passes, or more if the other ranks multiply to over about a thousand.

    Examples
    --------
    >>> result = te.tucker(te.asarray(np.ones((2, 2, 4))), (1, 1, 1), seed=0)
    >>> result.core.round(6), round(result.fit, 6)
    (array([[[4.]]]), 1.0)
    """
    require_zero_fill((t := _real(t, engine, "tucker")._zero_filled())._node, "tucker")
    if isinstance(ranks, Mapping):
        given = {t._axis(axis): rank for axis, rank in ranks.items()}
        ranks = [given.get(axis, size) for axis, size in enumerate(t.shape)]
    sizes = [_count(rank, "Each of ranks") for rank in (ranks if np.iterable(ranks) else [ranks] * t.ndim)]
    if t.ndim < 2 or len(sizes) != t.ndim or any(map(operator.gt, sizes, t.shape)):
        raise ValueError(
            f"ranks is {tuple(sizes)} and the shape is {t.shape}. Give a tensor of two or more axes, and for each a "
            "rank of at most its size."
        )
    return hooi.tucker(t, sizes, seed, _count(max_iter, "max_iter"), _non_negative(tol, "tol"))
