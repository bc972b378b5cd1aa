"""The methods that work along whole fibres."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from numpy.typing import DTypeLike

from tensor_engine.tensor.mapped_rows import map_rows
from tensor_engine.tensor.reductions import ReductionMethods
from tensor_engine.tensor.rolling import Rolling, running_sums


class FibreMethods(ReductionMethods):
    def cumsum(self, axis: int | str | None = None, *, dtype: DTypeLike | None = None) -> Self:
        """Return the running sums along an axis, or along the flattened tensor, as ``np.cumsum`` does.

        The lazy result stores each cell from a fibre's first entry on, unless the sum there is zero again.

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

        Reduce them with ``sum``, ``mean``, ``min``, ``max`` or ``count_nonzero``. Unstored cells count as the fill
        value, and NaN counts as missing.

        Parameters
        ----------
        windows
            One axis with the number of positions in a window. An axis of times also takes a duration such as ``"7D"``,
            as in pandas. The window then has the positions that are less than so much earlier.
        min_periods
            The result is NaN where a window has fewer cells that are not missing. The default is the window's length,
            so the first results of each fibre are NaN. For a duration it is 1.
        center
            Whether each position is in the middle of its window, and not at its end.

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
        """Return a lazy matrix whose rows are what a function makes of this one's. The fill value must be zero.

        `function` gets some whole rows as a ``scipy.sparse.csr_array``, which it may change, and returns a sparse or
        dense matrix with as many rows. The rows come in no fixed groups, so each result must depend on its own row
        alone. The function is first tried on a few made-up rows. If it leaves an empty row empty, it gets no others.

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
