"""The methods that work along whole fibres."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from numpy.typing import DTypeLike

from tensor_engine.tensor import quantiles
from tensor_engine.tensor.core import Axes
from tensor_engine.tensor.mapped_rows import map_rows
from tensor_engine.tensor.other_spellings import explains_xarray_options
from tensor_engine.tensor.reductions import ReductionMethods
from tensor_engine.tensor.rolling import Rolling, running_sums


@explains_xarray_options
class FibreMethods(ReductionMethods):
    def median(self, axis: Axes | None = None, *, keepdims: bool = False) -> Any:
        """Return the median over some axes, or over all, as `te.median` does.

        Examples
        --------
        >>> te.asarray([[1, 0, 3], [0, 0, 9]]).median(axis=1).todense()
        array([1., 0.])
        """
        return quantiles.median(self, axis, keepdims=keepdims)

    def quantile(self, q: Any, axis: Axes | None = None, *, method: str = "linear", keepdims: bool = False) -> Any:
        """Return the quantiles `q`, from 0 to 1, over some axes or over all, as `te.quantile` does.

        Examples
        --------
        >>> te.asarray([[1, 0, 3], [0, 0, 8]]).quantile(0.75, axis=1).todense()
        array([2., 4.])
        """
        return quantiles.quantile(self, q, axis, method=method, keepdims=keepdims)

    def cumsum(self, axis: int | str | None = None, *, dtype: DTypeLike | None = None) -> Self:
        """Return the running sums along an axis, or along the flattened tensor, as ``np.cumsum`` does.

        The lazy result stores each cell from a fibre's first entry on, unless the sum there is zero again. A fibre that
        is larger than the budget is read in batches, by one task.

        Examples
        --------
        >>> te.asarray([[0, 2, 0, 1], [1, -1, 0, 0]]).cumsum(axis=1).todense().tolist()
        [[0, 2, 2, 3], [1, 0, 0, 0]]
        """
        return running_sums(self, axis, dtype)

    def rolling(
        self,
        windows: Mapping[Any, Any] | None = None,
        /,
        *,
        min_periods: int | None = None,
        center: bool = False,
        **named: Any,
    ) -> Rolling[Self]:
        """Return the windows that end at each position of an axis, as xarray's ``rolling`` does.

        Reduce them with ``sum``, ``mean``, ``min``, ``max`` or ``count_nonzero``, which give floats. Unstored cells
        count as the fill value, and NaN counts as missing. The entries of one window must fit the budget, but a fibre
        need not.

        Parameters
        ----------
        windows
            One axis, with the number of positions in a window. An axis of times also takes a duration such as ``"7D"``,
            as in pandas. The times must then ascend, but may have gaps. If the axis has a time zone and at most one
            label a day, a window of days follows the calendar, so a week has seven days even when the clocks change.
        min_periods
            The result is NaN where a window has fewer cells than this that are not missing. The default is the window's
            length, so the first results of each fibre are NaN. For a duration, the default is 1.
        center
            Whether each position is in the middle of its window, instead of at its end.

        Examples
        --------
        >>> t = te.asarray([1, 0, 2, 0, 0]).with_labels(dims=["day"])
        >>> t.rolling({"day": 2}).sum().todense()
        array([nan,  1.,  2.,  2.,  0.])
        >>> t.rolling(day=3, min_periods=1).max().todense()
        array([1., 1., 2., 2., 2.])
        """
        return Rolling(self, {**(windows or {}), **named} if named else windows, min_periods, center)

    def map_rows(
        self, function: Callable[[Any], Any], *, columns: int | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """Apply a function to the whole rows of a matrix, and return a lazy matrix. The fill value must be zero.

        `function` gets some rows as a ``scipy.sparse.csr_array``, which it may change, and returns a sparse or dense
        matrix with as many rows. The rows come in arbitrary groups, so each result must depend on its own row alone.

        The function is first tried on a few made-up rows. If it leaves an empty row empty, rows without entries are
        skipped. It may draw random numbers, but the result then differs each time it is computed, so call `persist` or
        `save` on it.

        Parameters
        ----------
        columns
            The number of columns that the function returns, if they are not the same columns. They get no labels.
        dtype
            The type of the result. By default it is the type that the function returns for the made-up rows.

        Examples
        --------
        >>> t = te.asarray([[1, 0, 3], [0, 2, 0]])
        >>> t.map_rows(lambda rows: rows[:, ::2] * 10, columns=2).todense().tolist()
        [[10, 30], [0, 0]]
        """
        return map_rows(self, function, columns, dtype)
