"""Running sums, and statistics of rolling windows."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine import labels
from tensor_engine.model import Array, RollingStatistic, RunningSum, differs
from tensor_engine.plan import Empty, Node, broadcast, concatenation
from tensor_engine.runtime import Engine
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.along import along, check_real, on_axis, with_others
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.reductions import ReductionMethods

_T = TypeVar("_T", bound=ReductionMethods)


def _stored_fill(fill: np.generic, engine: Engine) -> Node:
    """Return one cell that stores its fill value. A kernel treats a fibre with such entries as one without any."""
    one = as_node(np.ones(1, fill.dtype), engine)
    return elementwise.with_fill(elementwise.apply(np.full_like, [one, fill], engine), fill)


def running_sums(t: _T, axis: int | str | None, dtype: DTypeLike | None) -> _T:
    if axis is None:
        t, axis = t if t.ndim == 1 else t.reshape(-1), 0
    t = t.astype(np.cumsum(np.ones(1, t.dtype)).dtype if dtype is None else dtype)
    place, fill = t._axis(axis), t.fill_value
    if not t.size:
        return t
    kernel = RunningSum((t.shape[place],), fill)
    sums = along(t._node, place, kernel)
    if kernel.is_steady:
        return t._like(sums)
    # Before a fibre's first entry, the sums are those of a fibre that has only the fill value.
    empty = concatenation([_stored_fill(fill, t._engine), Empty([t.shape[place] - 1], fill)], 0)
    return t._like(with_others(sums, on_axis(along(empty, 0, kernel), place, t.ndim), t._engine))


def _whole_number(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number; got {value!r:.60}.") from None
    if not 1 <= number < 2**63:
        raise ValueError(f"{what} must be from 1 to 2**63 - 1; got {number}.")
    return number


class Rolling(Generic[_T]):
    """What `SparseTensor.rolling` gives. Each statistic is a lazy tensor of floats with the same shape and labels.

    NaN counts as missing. Where a window has fewer than `min_periods` other cells, the result is NaN.
    """

    def __init__(self, t: _T, windows: Mapping[Any, Any] | None, min_periods: int | None, center: bool) -> None:
        if not (isinstance(windows, Mapping) and windows):
            raise TypeError(f"Give the length of the window by axis, as in {{{t.dims[0]!r}: 7}}; got {windows!r:.80}.")
        if len(windows) > 1:
            raise ValueError(f"rolling takes one axis; got {len(windows)}. Roll along one, and then along the next.")
        ((dim, self._window),) = windows.items()
        self._t, self._axis = t, t._axis(dim)
        axis, dim, memory = t._axes[self._axis], t.dims[self._axis], t._engine.memory
        self._exits: Array | None = None
        self._sizes: Array | None = None
        if labels.is_duration(self._window):
            if center:
                raise ValueError("A window that is a duration cannot be centred. Give a number of positions.")
            length, usual_minimum = self._use_starts(labels.window_starts(axis, dim, self._window, memory)), 1
        else:
            length = usual_minimum = _whole_number(self._window, f"A window on {dim!r}")
            if length > 1:
                labels.check_in_order(axis, memory)
                labels.check_no_gaps(axis, None, memory)
        self._after = (length - 1) // 2 * bool(center)
        self._before = length - 1 - self._after
        self._min_periods = usual_minimum if min_periods is None else _whole_number(min_periods, "min_periods")

    def _use_starts(self, starts: Array) -> int:
        """Return the length of the longest window. Tables are kept only if the times are not evenly spaced."""
        positions = np.arange(len(starts))
        longest = int((sizes := positions - starts + 1).max(initial=1))
        if not np.array_equal(sizes, np.minimum(positions + 1, longest)):
            self._exits, self._sizes = starts.searchsorted(positions, "right"), sizes
        return longest

    def _of_empty_fibre(self, kernel: RollingStatistic) -> Node:
        """Return the results of a fibre without entries. Those of all full windows are the fill value."""
        one, length = _stored_fill(kernel.fill, self._t._engine), kernel.shape[0]
        is_everywhere = kernel.sizes is not None or length < 3
        cells = (
            broadcast(one, [length])
            if is_everywhere
            else concatenation([one, Empty([length - 2], kernel.fill), one], 0)
        )
        return elementwise.prune(along(cells, 0, kernel))

    def _statistic(self, t: _T, name: str) -> _T:
        check_real(t.dtype, f"A rolling {name}")
        length, fill = t.shape[self._axis], t.fill_value
        kernel = RollingStatistic((length,), fill, name, self._min_periods, self._before, self._after)
        kernel = replace(kernel, exits=self._exits, sizes=self._sizes)
        if not t.size:
            return t._like(Empty(t.shape, kernel.result_fill))
        results = along(t._node, self._axis, kernel)
        of_shortest = kernel.of_unstored(min(self._after + 1, length))
        if not differs(np.array(of_shortest), kernel.result_fill):
            return t._like(results)
        return t._like(with_others(results, on_axis(self._of_empty_fibre(kernel), self._axis, t.ndim), t._engine))

    def sum(self) -> _T:
        """Return the sum of each window."""
        return self._statistic(self._t, "sum")

    def mean(self) -> _T:
        """Return the mean of each window."""
        return self._statistic(self._t, "mean")

    def min(self) -> _T:
        """Return the least value of each window."""
        return self._statistic(self._t, "min")

    def max(self) -> _T:
        """Return the greatest value of each window."""
        return self._statistic(self._t, "max")

    def count_nonzero(self) -> _T:
        """Return how many cells of each window are not zero. As in NumPy, NaN is such a cell."""
        return self._statistic(self._t.astype(bool), "sum")

    def __repr__(self) -> str:
        return f"<Rolling {self._t.dims[self._axis]} by {self._window}, min_periods={self._min_periods}>"
