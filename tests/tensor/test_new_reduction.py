"""The reduction that docs/architecture.md adds works with every strategy, with no more code than stands there."""

from pathlib import Path

import numpy as np
import pytest

import tensor_engine as te
from tests.tensor.models import check, quietly, random_tensor
from tests.test_docs import examples

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture(scope="module")
def value_range():
    (code,), names = [code for code, _ in examples(PAGE) if "def value_range" in code], {"__name__": "__main__"}
    exec(code, names)
    return names["value_range"]


@pytest.mark.parametrize("seed", range(12))
def test_it_matches_numpy(value_range, engine, seed):
    random = np.random.default_rng(seed)
    t, cells = random_tensor(random, engine, (4, 3, 5), ["int8", "float32", "bool"][seed % 3])
    for axis in None, 0, 2, (0, 2):
        with quietly():
            expected = np.ptp(cells.astype(np.float64), axis, keepdims=seed % 2 == 0)
        check(value_range(t, axis, keepdims=seed % 2 == 0), expected)


@pytest.mark.parametrize("under", ["tiny", "on_cluster"])
@pytest.mark.parametrize(
    ("axis", "strategy"), [(2, "combine neighbours"), ((0, 1), "accumulate"), (0, "sort and combine")]
)
def test_it_runs_with_each_strategy(value_range, request, capsys, under, axis, strategy):
    random = np.random.default_rng(0)
    cells = np.where(random.random((3, 900, 8)) < 0.7, random.integers(1, 99, (3, 900, 8)), 0).astype(np.float64)
    result = value_range(te.asarray(cells, engine=request.getfixturevalue(under)), axis)
    result.explain()
    assert under == "on_cluster" or strategy in capsys.readouterr().out
    check(result, np.ptp(cells, axis))


def test_it_keeps_labels_and_takes_an_empty_axis(value_range):
    t = te.asarray([[1, 0], [3, 7]]).with_labels({"cell": ["a", "b"], "gene": ["x", "y"]})
    assert value_range(t, "cell").labels["gene"].tolist() == ["x", "y"]
    check(value_range(t[:0], "cell"), np.full(2, np.nan))
