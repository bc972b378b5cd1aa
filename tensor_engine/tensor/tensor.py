"""The tensor that operations, formats, algorithms and loaders work on."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tensor_engine.runtime import Engine
from tensor_engine.tensor import selecting
from tensor_engine.tensor.fibre_methods import FibreMethods
from tensor_engine.tensor.grouping import Coarsened, GroupBy
from tensor_engine.tensor.other_spellings import INSTEAD
from tensor_engine.tensor.output_methods import OutputMethods

_ITERATED = 2**16  # A loop over a vector computes this many cells at a time.


class BaseTensor(FibreMethods, OutputMethods):
    """A tensor with all the methods of `SparseTensor` except its updates, `to_anndata` and NumPy's dispatch.

    The class is abstract, so every tensor is a `SparseTensor`. Code below `api` makes a tensor from one that it was
    given, with `_like` or with the type of that tensor.
    """

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in INSTEAD:
                raise AttributeError(f"A SparseTensor has no attribute {name!r}. {INSTEAD[name]}")
            return object.__getattribute__(self, name)  # This raises Python's own error.

    def __iter__(self) -> Iterator[Any]:
        # Without this method, pandas takes a tensor for a single value, and puts it in every row of a column.
        if self.ndim > 1:
            return map(self.__getitem__, range(len(self)))
        return (cell for at in range(0, len(self), _ITERATED) for cell in self[at : at + _ITERATED].todense())

    def sel(self, indexers: Mapping[Any, Any] | None = None, /, **named: Any) -> Any:
        """Select positions by their labels, which you give by axis as keywords or in one dict.

        The name of an annotation selects by its values in the same ways, and keeps the axis. An axis without labels
        takes positions. An unknown label raises KeyError.

        Notes
        -----
        What is selected depends on what you give:

        - A label selects every match. If there is just one, the axis is removed. Only an equal value matches, so -1
          does not match 2**64 - 1, nor does 1.5 match 1.
        - A list selects every match of each label, in the order of the list.
        - Booleans, or a boolean tensor, select the positions where they are true.
        - A slice includes both ends. Numbers, times, and text that `from_table` found are selected by value, wherever
          they lie on the axis. Ordered categories are selected in their order, whether or not the ends have rows. Other
          text is selected from one label to the other as they lie on the axis; if that is sorted, the ends need not be
          labels.
        - A date as text, such as ``"2026-01"``, selects all of its month or day. In a list, it is one instant.
        - On an axis of intervals or bins, a value selects the one that holds it, such as the week of a Wednesday. The
          last edge belongs to the last bin. A slice of bins of a frequency selects those that start within it.
        - On bins with a ``period``, a slice wraps around, so ``slice(170, -170)`` crosses the date line.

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
        """Group the positions of an axis, and return an object that reduces each group.

        It has the lazy reductions ``sum``, ``mean``, ``var``, ``std``, ``min``, ``max``, ``count_nonzero``, ``median``
        and ``quantile``, and forms such as ``nanmean`` that leave NaN out. ``agg([...])`` computes several from one
        scan, and ``sizes`` counts the positions. The axis keeps its name, and its labels become the sorted groups.

        Parameters
        ----------
        by
            The name of an annotation, a list of such names, or an array or a 1-D tensor with a group for each position.
            A Series or a tensor with labels must have those of the axis, in the same order. The axis's own name groups
            equal labels, such as repeated gene symbols. Positions whose group is missing are left out.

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
        """Cut some axes into windows of the given lengths, and return an object that reduces each window.

        It has the reductions of `groupby`, except for medians and quantiles.

        If the windows do not divide an axis, ``boundary="trim"`` leaves the rest out, and ``"pad"`` makes it a shorter
        window. A window's label is the mean of numbers or times, the interval that covers its intervals, or else its
        first label. A window across a gap between bins, as after a day was deleted, raises ValueError.

        Examples
        --------
        >>> te.asarray([1, 0, 2, 5]).with_labels(dims=["day"]).coarsen({"day": 2}).sum().todense()
        array([1, 7])
        """
        return Coarsened(self, {**(windows or {}), **named} if named else windows, boundary)


#: This type is for an operation whose result has the class of its argument.
TensorT = TypeVar("TensorT", bound=BaseTensor)
