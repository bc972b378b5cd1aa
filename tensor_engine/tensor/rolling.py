"""Running sums, and statistics of rolling windows."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine import labels
from tensor_engine.model import Array, FibreKernel, RollingStatistic, RunningSum, differs
from tensor_engine.plan import AlongFibres, Empty, Node, broadcast, concatenation, reshape
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.along import Operand, Operation, along, check_real
from tensor_engine.tensor.backgrounds.cells import Cells
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.reductions import ReductionMethods

_T = TypeVar("_T", bound=ReductionMethods)


def _of_empty_fibre(operand: Operand, kernel: FibreKernel, is_everywhere: bool) -> Node:
    """Return the results of a rolling statistic, `kernel`, for a fibre of `operand` that holds only the fill value.

    The node broadcasts against the operand. The statistic is computed only for windows that contain an entry, so the
    fill value is stored at both ends of the fibre, or in all its cells if `is_everywhere`.
    """
    fill, (*outer, length), engine = operand.node.fill, operand.node.shape, operand.engine
    one: Node = as_node(np.ones((1, 1), fill.dtype), engine)
    one = elementwise.with_fill(elementwise.apply(np.full_like, [one, fill], engine), fill)
    if is_everywhere or length < 3:
        cells = broadcast(one, (1, length))
    else:
        cells = concatenation([one, Empty((1, length - 2), fill), one], 1)
    return reshape(elementwise.prune(AlongFibres([cells], kernel)), (*[1] * len(outer), length))


def _running_sums(operand: Operand) -> Cells:
    kernel = RunningSum(operand.node.shape[-1:], operand.node.fill)
    return Cells(
        AlongFibres([operand.node], kernel), None if kernel.is_steady else _of_empty_fibre(operand, kernel, False)
    )


def running_sums(t: _T, axis: int | str | None, dtype: DTypeLike | None) -> _T:
    if axis is None:
        t, axis = t if t.ndim == 1 else t.reshape(-1), 0
    place, t = t._axis(axis), t.astype(np.cumsum(np.ones(1, t.dtype)).dtype if dtype is None else dtype)
    operation = Operation(_running_sums, [t.shape[place]], t.dtype)
    return t._like(along(t._lazy, place, operation, t._engine)) if t.size else t


def _rolling_statistic(kernel: RollingStatistic, operand: Operand) -> Cells:
    kernel = replace(kernel, fill=operand.node.fill)
    results, of_shortest = AlongFibres([operand.node], kernel), kernel.of_unstored(min(kernel.after + 1, *kernel.shape))
    if not differs(np.array(of_shortest), kernel.result_fill):
        return Cells(results)
    return Cells(results, _of_empty_fibre(operand, kernel, kernel.sizes is not None))


def _whole_number(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number; got {value!r:.60}.") from None
    if not 1 <= number < 2**63:
        raise ValueError(f"{what} must be from 1 to 2**63 - 1; got {number}.")
    return number


class Rolling(Generic[_T]):
    """The rolling windows along one axis, as `SparseTensor.rolling` returns them.

    Each statistic is a lazy tensor of floats with the same shape and labels. NaN counts as missing, except in
    `count_nonzero`. Where a window has fewer than `min_periods` cells that are not missing, the result is NaN.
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
        """Return the length of the longest window, where window ``i`` runs from ``starts[i]`` through ``i``.

        If windows of that one length would not do, as with unevenly spaced times, also record the size of each window
        and the first window that each position is no longer in.
        """
        positions = np.arange(len(starts))
        longest = int((sizes := positions - starts + 1).max(initial=1))
        if not np.array_equal(sizes, np.minimum(positions + 1, longest)):
            self._exits, self._sizes = starts.searchsorted(positions, "right"), sizes
        return longest

    def _statistic(self, t: _T, name: str) -> _T:
        check_real(t.dtype, f"A rolling {name}")
        shape, windows = (t.shape[self._axis],), (self._before, self._after, self._exits, self._sizes)
        kernel = RollingStatistic(shape, t.dtype.type(0), name, self._min_periods, *windows)
        if not t.size:
            return t._like(Empty(t.shape, kernel.result_fill))
        operation = Operation(partial(_rolling_statistic, kernel), shape, kernel.result_fill.dtype)
        return t._like(along(t._lazy, self._axis, operation, t._engine))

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

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"Rolling windows have no {name!r}. They have sum, mean, min, max and count_nonzero.")

    def __repr__(self) -> str:
        return f"<Rolling {self._t.dims[self._axis]} by {self._window}, min_periods={self._min_periods}>"
