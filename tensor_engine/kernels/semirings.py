"""The two operations of a semiring for kernels, and the products with dense operands that are made of them.

A kernel gets a semiring as `Semiring.code`, whose type says which operations it has. So the choice costs no time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload
from numba.np.numpy_support import as_dtype
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel, prefetch, summing_kernel

_AHEAD = 8  # Rows are prefetched this many entries ahead.


def _operation(code: Any, dtype: np.dtype[Any]) -> Callable[..., Any]:
    """Return a function that applies one of a semiring's operations to two values, and gives a result of `dtype`.

    The length of the tuple type `code`, from 1 to 7, picks the sum, the product, the minimum, the maximum, the first
    value, the second value or the constant 1. That is the order of `OPERATIONS`.
    """
    cast = dtype.type
    return [
        lambda semiring, totals, a, b: cast(cast(a) + cast(b)),
        lambda semiring, totals, a, b: cast(cast(a) * cast(b)),
        lambda semiring, totals, a, b: cast(b) if (cast(b) < cast(a)) | (cast(b) != cast(b)) else cast(a),
        lambda semiring, totals, a, b: cast(b) if (cast(b) > cast(a)) | (cast(b) != cast(b)) else cast(a),
        lambda semiring, totals, a, b: cast(a),
        lambda semiring, totals, a, b: cast(b),
        lambda semiring, totals, a, b: cast(1),
    ][len(code) - 1]


def plus(semiring: Any, totals: Array, a: Any, b: Any) -> Any:
    """Return the semiring's sum of two values, in the type of `totals`. Only kernels can call it."""


def times(semiring: Any, totals: Array, a: Any, b: Any) -> Any:
    """Return the semiring's product of two values, in the type of `totals`. Only kernels can call it."""


@overload(plus, jit_options={"forceinline": True}, strict=False)
def _plus(semiring: Any, totals: Any, a: Any, b: Any) -> Any:
    return _operation(semiring[0], as_dtype(totals.dtype))


@overload(times, jit_options={"forceinline": True}, strict=False)
def _times(semiring: Any, totals: Any, a: Any, b: Any) -> Any:
    dtype = as_dtype(totals.dtype)
    if len(semiring[1]) > 1 or dtype.kind not in "iu":
        return _operation(semiring[1], dtype)
    cast, limits = dtype.type, np.iinfo(dtype)
    zero, top, too_large, bottom = cast(0), cast(limits.max), cast(limits.max - 1), cast(limits.min)

    def add_lengths(semiring: Any, totals: Any, a: Any, b: Any) -> Any:
        """Add two integer path lengths, where the type's greatest value stands for infinity and stays infinite.

        A sum that is too large becomes the greatest value less one, and one that is too small becomes the least value.
        `checked_lengths` looks for those.
        """
        first, second = cast(a), cast(b)
        if (first == top) | (second == top):
            return top
        if second >= zero:
            return too_large if first >= cast(top - second) else cast(first + second)
        return bottom if first < cast(bottom - second) else cast(first + second)

    return add_lengths


@kernel
def combine_rows(
    semiring: Any, identity: Any, targets: Array, sources: Array, values: Array, matrix: Array, out: Array, seen: Array
) -> None:
    """Add ``values[i]`` times ``matrix[sources[i]]`` to ``out[targets[i]]``, with a semiring's sum and product.

    A row of `out` that is not yet marked in `seen` starts from the `identity`, and is then marked.
    """
    width, cells, totals = uint64(matrix.shape[1]), matrix.reshape(-1), out.reshape(-1)
    for i in range(len(values)):
        row = uint64(targets[i])
        target, source, value, is_old = row * width, uint64(sources[i]) * width, values[i], seen[row]
        seen[row] = True
        for j in range(width):
            product = times(semiring, totals, value, cells[source + j])
            totals[target + j] = plus(semiring, totals, totals[target + j] if is_old else identity, product)


@summing_kernel
def dot_rows(semiring: Any, left_rows: Array, left: Array, right_rows: Array, right: Array, out: Array) -> None:
    """Add the dot product of ``left[left_rows[i]]`` and ``right[right_rows[i]]`` to ``out[i]``, for each i.

    All sums and products are those of `semiring`.
    """
    width, lefts, rights = uint64(left.shape[1]), left.reshape(-1), right.reshape(-1)
    for i in range(len(out)):
        ahead = uint64(right_rows[min(i + _AHEAD, len(out) - 1)]) * width
        prefetch(rights, ahead)
        prefetch(rights, ahead + width // uint64(2))
        a, b, total = uint64(left_rows[i]) * width, uint64(right_rows[i]) * width, out[i]
        for j in range(width):
            total = plus(semiring, out, total, times(semiring, out, lefts[a + j], rights[b + j]))
        out[i] = total
