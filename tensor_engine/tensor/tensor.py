"""The tensor that operations, formats, algorithms and loaders work on."""

from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

from tensor_engine.runtime import Engine
from tensor_engine.tensor import selecting
from tensor_engine.tensor.fibre_methods import FibreMethods
from tensor_engine.tensor.grouping import Coarsened, GroupBy
from tensor_engine.tensor.output_methods import OutputMethods

_ITERATED = 2**16  # cells of a vector that a loop over it computes at a time


class BaseTensor(FibreMethods, OutputMethods):
    """All of `SparseTensor` but its updates, `to_anndata` and NumPy's dispatch, which are built on this class.

    It is abstract, so every tensor is a `SparseTensor`. Code below `api` makes a tensor from one that it was given,
    with `_like` or with the type of that tensor.
    """

    def __iter__(self) -> Iterator[Any]:
        # Without this method, pandas takes a tensor for a single value, and puts it in every row of a column.
        if self.ndim > 1:
            return map(self.__getitem__, range(len(self)))
        return (cell for at in range(0, len(self), _ITERATED) for cell in self[at : at + _ITERATED].todense())

    def sel(self, indexers: Mapping[Any, Any] | None = None, /, **named: Any) -> Any:
        """Select by labels, given by axis as keywords or in one dict. An unknown label raises KeyError.

        One label that is there once drops its axis. A list gives every match of each label, in the list's order. A
        slice includes both ends. It goes by value for numbers, dates, and text that `from_table` found, wherever those
        lie on the axis. A date as text, such as ``"2026-01"``, covers all of its month or day. Booleans, one for each
        position, are a mask. The name of an annotation selects the positions that have those values. On an axis with
        bins, a value selects the bin that holds it.

        Examples
        --------
        >>> t = te.asarray([[1, 0, 2], [3, 4, 0]]).with_labels({"cell": ["a", "b"], "year": [2026, 2024, 2025]})
        >>> t.sel(cell="a", year=slice(2025, None)).todense()
        array([1, 2])
        """
        return selecting.sel(self, selecting.indexers_of(self, indexers, named))

    def drop(
        self,
        indexers: Mapping[Any, Any] | None = None,
        /,
        *,
        errors: str = "raise",
        engine: Engine | None = None,
        **named: Any,
    ) -> Self:
        """Return a lazy tensor without the positions that `sel` would select, as in pandas and xarray.

        It never changes a store; `delete` does that. A label that the tensor lacks raises KeyError, unless `errors` is
        ``"ignore"``.

        Examples
        --------
        >>> t = te.asarray([4, 5, 6]).with_labels({"year": [2024, 2025, 2026]})
        >>> t.drop(year=2025).todense()
        array([4, 6])
        """
        t = type(self)(self._lazy, self._under(engine), self._axes)
        return selecting.drop(t, selecting.indexers_of(self, indexers, named), errors)

    def groupby(self, dim: int | str, by: Any) -> GroupBy[Self]:
        """Groups of an axis's positions, to reduce with ``sum``, ``mean``, ``var``, ``std``, ``min``, ``max`` or
        ``count_nonzero``. ``agg([...])`` gives a dict of several from one scan, and ``sizes`` counts the positions.
        Groups also have ``median`` and ``quantile``. ``nansum``, ``nanmean`` and so on leave NaN out.

        `by` is an annotation's name, a list of such names, or an array or a 1-D tensor with a group for each position.
        The axis's own name groups equal labels. The axis keeps its name, and its labels become the sorted groups.
        Positions whose group is missing are left out.

        Examples
        --------
        >>> t = te.asarray([[1, 0], [2, 3], [4, 0]]).with_labels(dims=["cell", "gene"])
        >>> totals = t.groupby("cell", ["T", "B", "T"]).sum()
        >>> totals.labels["cell"].tolist(), totals.todense().tolist()
        (['B', 'T'], [[2, 3], [5, 0]])
        """
        return GroupBy(self, dim, by)

    def coarsen(
        self, windows: Mapping[Any, int] | None = None, /, *, boundary: str = "exact", **named: int
    ) -> Coarsened[Self]:
        """Windows of neighbouring positions, given by axis as lengths, with the reductions of `groupby`.

        They have no median or quantiles; for those, use `groupby`.

        Where the windows do not divide an axis, ``boundary="trim"`` leaves the rest out, and ``"pad"`` makes it a
        shorter window. A window's label is the mean of numbers or times, the hull of intervals, and else the first.
        A window over bins that are not neighbours, as after one was deleted, raises ValueError.

        Examples
        --------
        >>> te.asarray([1, 0, 2, 5]).with_labels(dims=["day"]).coarsen({"day": 2}).sum().todense()
        array([1, 7])
        """
        return Coarsened(self, {**(windows or {}), **named} if named else windows, boundary)


#: For an operation whose result has the class of its argument.
TensorT = TypeVar("TensorT", bound=BaseTensor)
