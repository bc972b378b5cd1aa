"""Reductions over groups of positions, which are formed by an annotation or by windows of neighbours."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine import labels
from tensor_engine.execute import materialize
from tensor_engine.labels import Axis, LabelTable
from tensor_engine.model import (
    Array,
    Extreme,
    MakeAggregator,
    Mean,
    Numbering,
    ReducedCells,
    Sum,
    Variance,
    differs,
    group_cells,
    group_sizes,
    result_of_fill,
)
from tensor_engine.plan import Empty, GroupReduce, Node, Read, concatenation, reshape
from tensor_engine.runtime import Engine, Job
from tensor_engine.sources import is_instance
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.moments import Grouping
from tensor_engine.tensor.backgrounds.reducing import reduced
from tensor_engine.tensor.backgrounds.settling import persisted
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.quantiles import QuantileRequest
from tensor_engine.tensor.reductions import ReductionMethods, without_nan

_T = TypeVar("_T", bound=ReductionMethods)
_NAMES = "sum", "mean", "var", "std", "min", "max", "count_nonzero"
_NAMES_WITHOUT_NAN = "nansum", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax"
_EXTREMES: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum, "nanmin": np.fmin, "nanmax": np.fmax}


def _result_type(name: str, given: np.dtype[Any], dtype: DTypeLike | None) -> np.dtype[Any]:
    """Return the type that NumPy's reduction of that name gives, or raise as it does."""
    reduce = getattr(np, name.removeprefix("nan"))
    return (reduce(np.ones(1, given)) if dtype is None else reduce(np.ones(1, dtype), dtype=dtype)).dtype


def _aggregator(name: str, given: np.dtype[Any], ddof: float = 0, dtype: DTypeLike | None = None) -> MakeAggregator:
    """Return a factory for the aggregator that computes the reduction `name`, such as ``"mean"`` or ``"nanmax"``.

    The values have the type `given`. `ddof` and `dtype` are as in NumPy.
    """
    result, skips_nan = _result_type(name, given, dtype), name.startswith("nan")
    if name in _EXTREMES:
        return partial(Extreme, _EXTREMES[name], result)
    if name.endswith(("var", "std")):
        return partial(Variance, name.endswith("std"), ddof, skips_nan, result)
    return partial(Sum, result) if name == "sum" else partial(Mean, skips_nan, result)


def _unstored_results(make: MakeAggregator, fill: np.generic, *sizes: Array) -> Array:
    distinct, places = np.unique(group_cells(sizes), return_inverse=True)
    results = [result_of_fill(make(ReducedCells(fill, size)), fill) for size in distinct.tolist()]
    return np.array(results, make(ReducedCells(fill, 1)).dtype)[places]


def _true(values: Array) -> Array:
    return np.ones(len(values), bool)


class Groups(ABC, Generic[_T]):
    """Groups of a tensor's cells. Each reduction is lazy, and counts unstored cells as the fill value."""

    #: These are the reductions that `agg` takes.
    _reductions: tuple[str, ...] = (*_NAMES, *_NAMES_WITHOUT_NAN)

    def __init__(self, t: _T, axes: Sequence[Axis], shape: Sequence[int]) -> None:
        self._t, self._axes, self._shape = t, axes, tuple(shape)

    @abstractmethod
    def _reduce(self, t: _T, name: str, **options: Any) -> Node: ...

    @abstractmethod
    def _size_node(self, axis: int, usual: int) -> Node:
        """Return a node with the size of each group on an axis, whose fill value is the `usual` size."""

    def _by_numbering(
        self, node: Node, name: str, make: MakeAggregator, numbering: Numbering, sizes: Mapping[int, Array]
    ) -> Node:
        """Return a node with one cell for each group of the cells of `node`, which holds the reduction of that group.

        `make` builds the aggregator that computes the reduction, and `name` is what `explain` calls it. For each
        grouped axis, `numbering` has the group number of each position, or the length of the windows that form the
        groups, and `sizes` has the sizes that its groups have, with the most frequent one first.
        """
        if not math.prod(self._shape):
            return Empty(self._shape, result_of_fill(make(ReducedCells(node.fill, 1)), node.fill))
        usual = math.prod(int(distinct[0]) for distinct in sizes.values())
        result = GroupReduce(node, numbering, self._shape, make, usual, name)
        unstored = partial(_unstored_results, make, node.fill)
        if not differs(unstored(*np.ix_(*sizes.values())), result.fill).any():
            return result
        # Where no entry is in a group, the result depends on its size. So groups of other sizes store all their cells.
        shapes = {axis: [size if place == axis else 1 for place, size in enumerate(self._shape)] for axis in sizes}
        engine = self._t._engine
        each = [reshape(self._size_node(axis, int(own[0])), shapes[axis]) for axis, own in sizes.items()]
        is_stored = elementwise.map_stored(elementwise.with_fill(result, 0), _true, [])
        others = elementwise.prune(elementwise.apply(unstored, each, engine))
        return elementwise.apply(np.where, [is_stored, result, others], engine)

    def _result(self, name: str, **options: Any) -> _T:
        t: Any = self._t
        if name == "count_nonzero":
            t, name = t.astype(bool), "sum"
        elif name == "nansum":
            t, name = without_nan(t, 0), "sum"
        elif t.dtype.kind not in "fc":
            name = name.removeprefix("nan")
        if name == "sum" and not np.can_cast(t.dtype, dtype := _result_type(name, t.dtype, options.get("dtype"))):
            t = t.astype(dtype)  # NumPy converts each value before it adds it.
        return t._like(self._reduce(t, name, **options), self._axes)

    def sum(self, *, dtype: DTypeLike | None = None) -> _T:
        """Return the sum of each group. In all the reductions, `dtype` is the type of the result, as in NumPy."""
        return self._result("sum", dtype=dtype)

    def mean(self, *, dtype: DTypeLike | None = None) -> _T:
        """Return the mean of each group."""
        return self._result("mean", dtype=dtype)

    def var(self, *, ddof: float = 0, dtype: DTypeLike | None = None) -> _T:
        """Return the variance of each group. Pass ``ddof=1`` to get what pandas and scanpy give."""
        return self._result("var", ddof=ddof, dtype=dtype)

    def std(self, *, ddof: float = 0, dtype: DTypeLike | None = None) -> _T:
        """Return the standard deviation of each group."""
        return self._result("std", ddof=ddof, dtype=dtype)

    def min(self) -> _T:
        """Return the least value of each group, or NaN if the group contains NaN."""
        return self._result("min")

    def max(self) -> _T:
        """Return the greatest value of each group, or NaN if the group contains NaN."""
        return self._result("max")

    def count_nonzero(self) -> _T:
        """Return the number of cells in each group that are not zero."""
        return self._result("count_nonzero")

    def nansum(self, *, dtype: DTypeLike | None = None) -> _T:
        """Return the sum of each group's cells that are not NaN."""
        return self._result("nansum", dtype=dtype)

    def nanmean(self, *, dtype: DTypeLike | None = None) -> _T:
        """Return the mean of each group's cells that are not NaN, or NaN if all of them are.

        Examples
        --------
        >>> ratings = te.asarray([4.0, 0, 2, 5]).with_fill_value(np.nan)
        >>> ratings.groupby(0, ["a", "a", "b", "b"]).nanmean().todense()
        array([4. , 3.5])
        """
        return self._result("nanmean", dtype=dtype)

    def nanvar(self, *, ddof: float = 0, dtype: DTypeLike | None = None) -> _T:
        """Return the variance of each group's cells that are not NaN."""
        return self._result("nanvar", ddof=ddof, dtype=dtype)

    def nanstd(self, *, ddof: float = 0, dtype: DTypeLike | None = None) -> _T:
        """Return the standard deviation of each group's cells that are not NaN."""
        return self._result("nanstd", ddof=ddof, dtype=dtype)

    def nanmin(self) -> _T:
        """Return the least of each group's cells that are not NaN."""
        return self._result("nanmin")

    def nanmax(self) -> _T:
        """Return the greatest of each group's cells that are not NaN."""
        return self._result("nanmax")

    def agg(
        self, names: Sequence[str], *, ddof: float = 0, dtype: DTypeLike | None = None, engine: Engine | None = None
    ) -> dict[str, _T]:
        """Compute several reductions at once from one scan, and return a dict of tensors by the reductions' names.

        `ddof` and `dtype` are passed to the reductions that take them.
        """
        names, known = [names] if isinstance(names, str) else list(names), self._reductions
        if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
            raise ValueError(f"The reductions are {', '.join(known)}; got {unknown[0]!r}.")
        nodes = {}
        for name in names:
            options: dict[str, Any] = {"ddof": ddof} if name.endswith(("var", "std")) else {}
            options |= {"dtype": dtype} if name.endswith(("sum", "mean", "var", "std")) else {}
            nodes[name] = getattr(self, name)(**options)._lazy
        if any(node.is_deferred for node in nodes.values()):
            under = self._t._under(engine)
            computed = zip(nodes, persisted(list(nodes.values()), under), strict=True)
            return {name: type(self._t)(node, under, self._axes) for name, node in computed}
        distinct = list(dict.fromkeys(nodes.values()))
        with Job(self._t._under(engine)) as job:
            made = dict(zip(distinct, materialize(job, distinct) if names else [], strict=True))
        return {name: type(self._t)(Read(made[node]), job.engine, self._axes) for name, node in nodes.items()}


def _as_labels(by: Any) -> Any:
    """Convert a frame or a list of arrays to a MultiIndex with a level for each, and return anything else unchanged."""
    if is_instance(by, "pandas", "DataFrame"):
        return labels.pd.MultiIndex.from_frame(by)
    if isinstance(by, list) and by and all(getattr(each, "ndim", 0) == 1 for each in by):
        return labels.pd.MultiIndex.from_arrays(by)
    return by


def _group_table(t: ReductionMethods, place: int, by: Any) -> LabelTable:
    """Return a table with the label of the group of each position on axis `place`, as the `by` of `groupby` gives them.

    `by` names annotations, the axis itself or a level of its labels, or else it has a group for each position.
    """
    axis, dim, size = t._axes[place], t.dims[place], t.shape[place]
    known, memory = axis.annotation_names, t._engine.memory
    if isinstance(by, str):
        if by not in known and axis.labels:
            levels = [name for name, _ in axis.labels.summary]
            if by == dim or by in levels:
                return axis.labels if by == dim else labels.PickedTable(axis.labels, [levels.index(by)])
        return axis.annotation([by], dim)
    if isinstance(by, Mapping) or callable(by):
        raise TypeError(
            f"by must be the name of an annotation, or have a group for each position. To group the labels by a dict "
            f"or a function, give t.labels[{dim!r}].map(by)."
        )
    if is_instance(by, "pandas", "Grouper"):
        raise TypeError(
            f"by cannot be a Grouper. Give a group for each position, such as t.labels[{dim!r}].to_period('M') for "
            "months, or the name of an annotation."
        )
    is_text = isinstance(by, list | tuple) and by and all(isinstance(name, str) for name in by)
    if is_text and (set(by) <= set(known) or (len(by) != size and by[0] in known)):
        return axis.annotation(by, dim)
    if isinstance(by, list) and by and getattr(by[0], "ndim", 0) > 0:
        by = [labels.column_along(axis, dim, each, "An array in by", memory) for each in by]
    table = labels.label_table(_as_labels(labels.column_along(axis, dim, by, "by", memory)), dim)
    if table.length != size:
        raise ValueError(
            f"by has {table.length:,} items, but the axis {dim!r} has {size:,} positions. Give a group for each "
            f"position, or names of its annotations: {labels.listed(known) or 'it has none'}."
        )
    is_indexed = is_instance(by, "pandas", "Series", "DataFrame") and not labels.is_numbering(by.index)
    if is_indexed and axis.labels and not labels.are_equal(axis.labels, labels.label_table(by.index, dim), memory):
        raise ValueError(
            f"The index of by differs from the labels of {dim!r}. Put it in their order with reindex, or, if it goes "
            "by position, give by.array."
        )
    return table


class GroupBy(Groups[_T]):
    """The groups of one axis's positions, as `SparseTensor.groupby` returns them. Each reduction is a lazy tensor."""

    _reductions = (*Groups._reductions, "median", "nanmedian")

    def __init__(self, t: _T, dim: int | str, by: Any) -> None:
        self._axis = place = t._axis(dim)
        work, table = f"Grouping {t.dims[place]!r}", _group_table(t, place, by)
        self._codes, self._groups = labels.factorized(table, t._engine.memory, work, keeps_missing=False)
        count, names = self._groups.length, [column.name for column in table.columns]
        self._sizes = group_sizes(self._codes, len(self._codes), count)(np.arange(count))
        axes = [replace(axis, name=name) for name, axis in zip(t.dims, t._axes, strict=True)]
        has_levels = len(names) > 1 and all(names) and len(set(names)) == len(names)
        axes[place] = Axis(t.dims[place], self._groups, self._groups if has_levels else None, axes[place].is_found)
        super().__init__(t, axes, [count if axis == place else size for axis, size in enumerate(t.shape)])

    @property
    def sizes(self) -> Any:
        """A pandas Series with the number of positions in each group."""
        return labels.pd.Series(self._sizes, self._groups.index.copy(), name="size", copy=True)

    def _reduce(self, t: _T, name: str, **options: Any) -> Node:
        make, (distinct, counts) = _aggregator(name, t.dtype, **options), np.unique(self._sizes, return_counts=True)
        distinct = distinct[np.argsort(-counts, kind="stable")]
        plain = partial(
            self._by_numbering, name=name, make=make, numbering={self._axis: self._codes}, sizes={self._axis: distinct}
        )
        return reduced(t._lazy, plain, make, Grouping((self._axis,), self._codes, len(self._sizes)) if t.size else None)

    def _size_node(self, axis: int, usual: int) -> Node:
        return elementwise.apply(np.add, [as_node(self._sizes - usual, self._t._engine), usual], self._t._engine)

    def _quantiles(self, request: QuantileRequest) -> _T:
        node = request.over_groups(self._t._lazy, self._axis, self._codes, self._sizes, self._t._engine)
        return self._t._like(node, request.axes(self._axes))

    def median(self) -> _T:
        """Return the median of each group, or NaN if the group contains NaN."""
        return self._quantiles(QuantileRequest.median(self._t, False))

    def nanmedian(self) -> _T:
        """Return the median of each group's cells that are not NaN."""
        return self._quantiles(QuantileRequest.median(self._t, True))

    def quantile(self, q: Any, *, method: str = "linear") -> _T:
        """Return the quantiles `q` of each group, as `te.quantile` does. Several `q` give a new first axis."""
        return self._quantiles(QuantileRequest.of(np.quantile, self._t, q, method))

    def nanquantile(self, q: Any, *, method: str = "linear") -> _T:
        """Return the quantiles of each group's cells that are not NaN."""
        return self._quantiles(QuantileRequest.of(np.nanquantile, self._t, q, method))

    def __repr__(self) -> str:
        return f"<GroupBy {self._t.dims[self._axis]}, {len(self._sizes):,} groups>"


class Coarsened(Groups[_T]):
    """Windows of neighbouring positions, as `SparseTensor.coarsen` returns them."""

    def __init__(self, t: _T, windows: Mapping[Any, int] | None, boundary: str) -> None:
        if boundary not in ("exact", "trim", "pad"):
            raise ValueError(f"boundary must be 'exact', 'trim' or 'pad'; got {boundary!r}.")
        if not (isinstance(windows, Mapping) and windows):
            raise TypeError(f"Give the length of the windows by axis, as in {{{t.dims[0]!r}: 4}}; got {windows!r:.80}.")
        self._windows = dict(zip(t._axis_tuple(list(windows)), map(operator.index, windows.values()), strict=True))
        for axis, length in self._windows.items():
            dim, size = t.dims[axis], t.shape[axis]
            if length < 1:
                raise ValueError(f"A window on {dim!r} must have at least 1 position; got {length}.")
            if size % length and boundary == "exact":
                raise ValueError(
                    f"Windows of {length} do not divide the {size:,} positions of {dim!r}. Give boundary='trim' to "
                    "leave the rest out, or boundary='pad' for a shorter last window."
                )
            t = t[(*[slice(None)] * axis, slice(size - size % length))] if boundary == "trim" else t
        lengths, memory = [self._windows.get(axis, 1) for axis in range(t.ndim)], t._engine.memory
        axes = [labels.coarsened(axis, length, memory) for axis, length in zip(t._axes, lengths, strict=True)]
        super().__init__(t, axes, [-(-size // length) for size, length in zip(t.shape, lengths, strict=True)])

    def _reduce(self, t: _T, name: str, **options: Any) -> Node:
        windows, rests = self._windows, {axis: t.shape[axis] % length for axis, length in self._windows.items()}
        if not any(rests.values()) and t.size and 2 * t.ndim <= 32:  # A reshape and a plain reduction suffice.
            split = [size for axis, count in enumerate(self._shape) for size in (count, windows.get(axis, 1))]
            return getattr(np, name)(t._like(reshape(t._lazy, split)), tuple(range(1, len(split), 2)), **options)._lazy
        sizes = {axis: np.array([length, rests[axis] or length]) for axis, length in windows.items()}
        make = _aggregator(name, t.dtype, **options)
        return reduced(
            t._lazy, partial(self._by_numbering, name=name, make=make, numbering=windows, sizes=sizes), make, None
        )

    def _size_node(self, axis: int, usual: int) -> Node:
        engine, last = self._t._engine, (self._t.shape[axis] - 1) % usual + 1
        operands = [Empty([self._shape[axis] - 1], np.int64(0)), as_node(np.array([last - usual]), engine)]
        return elementwise.apply(np.add, [concatenation(operands, 0), usual], engine)

    def __repr__(self) -> str:
        return f"<Coarsened {', '.join(f'{self._t.dims[axis]} by {n}' for axis, n in self._windows.items())}>"
