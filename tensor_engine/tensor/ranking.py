"""Ranks along an axis, and the rank test of groups of positions."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.labels import Axis, pd, unnamed
from tensor_engine.model import Array, Ranks, RankSums, Sum
from tensor_engine.plan import Empty, Node, broadcast, reduction, reshape
from tensor_engine.runtime import Engine
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.along import Operand, Operation, along, along_last, by_value, check_real
from tensor_engine.tensor.backgrounds.cells import Cells, LookedUp, at_entries
from tensor_engine.tensor.choosing import checked_tensor
from tensor_engine.tensor.labelled import pandas_index
from tensor_engine.tensor.tensor import BaseTensor, TensorT


def _ranks(skips_nan: bool, operand: Operand) -> Cells:
    node, engine, fills = operand
    kernel = Ranks(node.shape[-1:], node.fill, skips_nan)
    ranks, of_empty = by_value(operand, kernel)
    if fills is None and node.fill != node.fill:
        return Cells(ranks)
    # The rank of the unstored cells follows from a sum over each fibre, which needs no sort.
    shifts = at_entries(partial(Ranks.shifts, kernel), [node, LookedUp(fills) if fills else np.array(node.fill)])
    shape = (*node.shape[:-1], 1)
    total = reshape(reduction(shifts, range(node.ndim - 1), partial(Sum, shifts.dtype), "sum"), shape)
    start = broadcast(of_empty, shape) if isinstance(of_empty, Node) else ranks.fill
    return Cells(ranks, elementwise.apply(np.add, [total, start], engine))


def _rank_sums(codes: Array, sizes: Array, operand: Operand) -> Cells:
    return by_value(operand, RankSums((len(codes),), operand.node.fill, codes, sizes))


def rank(t: TensorT, axis: int | str | None = None, *, nan_policy: str = "propagate") -> TensorT:
    """Return the rank of each cell within its fibre along `axis`, as ``scipy.stats.rankdata`` does.

    Ranks count from 1, and equal values share the mean of their ranks. The unstored cells of a fibre all have one rank,
    which takes no room in the lazy result. Without `axis`, the tensor is flattened first.

    Parameters
    ----------
    nan_policy
        With ``"propagate"``, a NaN makes all ranks of its fibre NaN. With ``"omit"``, it gets NaN and the other cells
        are ranked without it. To rank only the stored entries, omit NaN and make that the fill value.

    Examples
    --------
    >>> te.rank(te.asarray([[5, 0, 0, -1], [0, 2, 2, 0]]), axis=1).todense().tolist()
    [[4.0, 2.5, 2.5, 1.0], [1.5, 3.5, 3.5, 1.5]]
    """
    check_real(checked_tensor(t).dtype, "Ranking")
    if nan_policy not in ("propagate", "omit"):
        raise ValueError(f"nan_policy must be 'propagate' or 'omit'; got {nan_policy!r}.")
    if axis is None:
        t, axis = t if t.ndim == 1 else t.reshape(-1), 0
    place = t._axis(axis)
    if not t.size:
        return t._like(Empty(t.shape, np.float64(0)))
    operation = Operation(partial(_ranks, nan_policy == "omit"), [t.shape[place]], np.dtype(np.float64), True)
    return t._like(along(t._lazy, place, operation, t._engine))


@dataclass(frozen=True, eq=False)
class RankTest:
    """The result of `rank_test`. Each array has a row for each group, and then the tensor's other axes."""

    #: The z score, which is positive where the group's values tend to be greater than the others.
    statistic: Array
    #: The two-sided p-value, without a correction for multiple tests.
    pvalue: Array
    #: The chance that a cell of the group exceeds one of the rest, with ties counted as half.
    auc: Array
    #: The sorted groups, as a pandas Index.
    groups: Any
    _axes: dict[str, Axis] = field(repr=False)

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each test, indexed by ``group`` and by the labels of the other axes."""
        levels = [self.groups, *map(pandas_index, self._axes.values(), self.statistic.shape[1:])]
        index = pd.MultiIndex.from_product([level.to_flat_index() for level in levels], names=["group", *self._axes])
        return pd.DataFrame({name: getattr(self, name).ravel() for name in ("statistic", "pvalue", "auc")}, index)


def rank_test(t: BaseTensor, dim: int | str, by: Any, *, engine: Engine | None = None) -> RankTest:
    """Compare each group of positions on `dim` with all the others, by the Wilcoxon rank-sum (Mann-Whitney U) test.

    There is one test for each group and each fibre along `dim`, such as each cluster of cells and each gene. It is
    that of ``scipy.stats.mannwhitneyu`` with ``method="asymptotic"`` and ``use_continuity=False``, and so corrects for
    ties. Where all cells of a fibre are equal, the statistic and the p-value are NaN. A NaN makes all three NaN.

    Parameters
    ----------
    by
        The groups, as for `SparseTensor.groupby`. Positions whose group is missing take no part.

    Returns
    -------
    RankTest
        It has the NumPy arrays ``statistic``, ``pvalue`` and ``auc``, and the ``groups`` that their rows stand for.
        ``statistic`` is a z score, not scipy's U, and is positive where the group's values tend to be greater.
        ``pvalue`` is two-sided, and is not corrected for multiple tests.
        The result's ``to_pandas()`` gives the arrays as one table, with a row for each test.

    Examples
    --------
    >>> t = te.asarray([[4, 0], [3, 1], [0, 1], [1, 0]])
    >>> result = te.rank_test(t, 0, ["T", "T", "B", "B"])
    >>> result.groups.tolist(), result.auc.tolist()
    (['B', 'T'], [[0.0, 0.5], [1.0, 0.5]])
    """
    check_real((t := checked_tensor(t, engine)).dtype, "A rank test")
    place, grouped = t._axis(dim), t.groupby(dim, by)
    codes, sizes = grouped._codes, grouped._sizes
    if len(sizes) < 2:
        raise ValueError(f"A rank test needs at least two groups, and by has {len(sizes)}.")
    if (codes < 0).any():
        t, codes = t[(*[slice(None)] * place, codes >= 0)], codes[codes >= 0]
    tests = len(sizes) * (t.size // len(codes))
    check_fits_machine(48 * tests, f"The results of {tests:,} tests", "Test a part of the tensor at a time")
    operation = Operation(partial(_rank_sums, codes, sizes), [len(sizes) + 1], np.dtype(np.float64), True)
    sums = along_last(t._lazy, [place], operation, t._engine)
    found = np.moveaxis(t._like(sums, unnamed(t.ndim)).todense(), -1, 0)
    # A group's sum of ranks is that of a sample without replacement, which gives its variance with any ties.
    count = len(codes)
    pairs = (sizes * (count - sizes.astype(np.float64))).reshape(-1, *[1] * (t.ndim - 1))
    with np.errstate(invalid="ignore"):
        statistic = np.ascontiguousarray(found[:-1] / np.sqrt(pairs * found[-1] / (count * (count - 1.0))))
    pvalue = np.fromiter(map(math.erfc, (np.abs(statistic) / math.sqrt(2)).flat), np.float64, statistic.size)
    auc = np.ascontiguousarray(found[:-1] / pairs + 0.5)
    others = {name: axis for name, axis in zip(t.dims, t._axes, strict=True) if name != t.dims[place]}
    return RankTest(statistic, pvalue.reshape(statistic.shape), auc, grouped.sizes.index, others)
