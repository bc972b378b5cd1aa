"""The ways in which an aggregator may be run, against NumPy on each group."""

import numpy as np
import pytest

from tensor_engine.model import Block, Extreme, Mean, Product, ReducedCells, Sum, Variance, stretches

REAL, SIZE = np.dtype("f8"), 7
REDUCTIONS = {
    np.sum: lambda cells: Sum(REAL, cells),
    np.mean: lambda cells: Mean(False, REAL, cells),
    np.prod: lambda cells: Product(REAL, cells),
    np.max: lambda cells: Extreme(np.maximum, REAL, cells),
    np.var: lambda cells: Variance(False, 0, False, REAL, cells),
}


@pytest.mark.parametrize("function", REDUCTIONS)
@pytest.mark.parametrize("fill", [0, 2])
@pytest.mark.parametrize(
    "lengths",
    [[1], [5], [1, 1, 1], [1, 1, 7, 1, 1, 1, 1, 1, 2], [3, 7, 1]],
    ids=["one value", "one group", "single values", "few long groups", "many long groups"],
)
def test_stretches_and_accumulators_match_numpy(function, fill, lengths):
    aggregator = REDUCTIONS[function](ReducedCells(np.float64(fill), SIZE))
    cells = np.full((len(lengths), SIZE), fill, REAL)
    is_stored = np.arange(SIZE) < np.array(lengths)[:, None]
    cells[is_stored] = np.random.default_rng(0).integers(-3, 4, sum(lengths))
    block = Block(np.nonzero(is_stored)[0].astype("u4"), cells[is_stored])
    keys, edges = stretches(block.keys)
    totals, seen = aggregator.totals(len(lengths)), np.zeros(len(lengths), bool)
    for half in filter(len, [block[::2], block[1::2]]):
        aggregator.scatter_values(totals, seen, half.owned())
    for columns in aggregator.lift_stretches(block, keys, edges).columns, totals:
        found = aggregator.finish(Block(keys, *columns)).values
        np.testing.assert_allclose(found, function(cells, axis=1), atol=1e-12)
