"""Each way of doing an operation gives NumPy's answer, and a sort is the last of them."""

import numpy as np
import pytest
from hypothesis import given, settings

import tensor_engine as te
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.plan import planner
from tensor_engine.plan.limits import Limits
from tensor_engine.plan.lowering.context import Lowering
from tests.plan.plans import counting, explained, run_as_explained
from tests.support import random_points
from tests.tensor import models
from tests.tensor.test_chains import run_chain, seeds

REDUCTIONS = ["sum", "mean", "var", "std", "min", "max", "count_nonzero", "argmax", "argmin", "prod", "any", "nanmean"]


@pytest.fixture(params=["as planned", "no accumulator", "nothing held", "neither", "no rules"])
def strategy(request, monkeypatch):
    if request.param in ("no accumulator", "neither"):
        monkeypatch.setattr(Limits, "accumulable", 0)
    if request.param in ("nothing held", "neither"):
        monkeypatch.setattr(planner, "Lowering", lambda limits, _: Lowering(limits, 0))
    if request.param == "no rules":
        monkeypatch.setattr(planner, "optimize", lambda roots, _: roots)
    return request.param


@given(seeds)
@settings(max_examples=settings().max_examples // 2)
def test_chains_match_numpy(engine, strategy, seed):
    operations = [models.shaping, models.arithmetic, models.reducing, models.reducing, models.indexing]
    run_chain(seed, engine, operations, 5, 4, inspect=lambda tensor, story: run_as_explained(tensor.blocks(), story))


@given(seeds)
@settings(max_examples=settings().max_examples // 4)
def test_products_match_numpy(engine, strategy, seed):
    random = np.random.default_rng(seed)
    rows, columns, width = map(int, random.integers(1, 9, 3))
    dtype = models.pick(random, ["int64", "float32", "float64", "complex128"])
    t, cells = models.random_tensor(random, engine, (rows, columns), dtype, fill=0, special=False)
    left, right = (models.random_values(random, (size, width), "float64", special=False) for size in (rows, columns))
    models.check(t.T @ left, cells.T @ left)
    models.check(t @ right, cells @ right)
    models.check(t.T @ left[:, 0], cells.T @ left[:, 0])
    models.check(t.T @ t, cells.T @ cells)
    models.check(t @ t.T, cells @ cells.T)


@pytest.fixture
def matrix(engine):
    points, shape = random_points(0, (300, 200), 20_000), (300, 200)
    t = te.from_coords(points, np.random.default_rng(0).integers(1, 3, len(points)) / 2, shape, engine=engine)
    return t, t.todense()


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("turn", [lambda x: x, np.transpose])
def test_a_reduction_whose_result_fits_does_not_sort(matrix, monkeypatch, name, turn):
    (t, cells), function, sorts = matrix, getattr(np, name), counting(monkeypatch, Sorter, "finish")
    for axis in 0, 1, None:
        models.check(function(turn(t), axis=axis), np.asarray(function(turn(cells), axis=axis)))
    assert not sorts


def test_argmax_sorts_entries_and_not_its_larger_accumulators(matrix, monkeypatch):
    monkeypatch.setattr(Limits, "accumulable", 0)
    (t, cells), columns, finish = matrix, [], Sorter.finish
    monkeypatch.setattr(Sorter, "finish", lambda own, *rest: columns.append(own._schema.columns) or finish(own, *rest))
    models.check(t.argmax(axis=0), cells.argmax(axis=0))
    assert set(map(len, columns)) == {1}


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.T.T,
        lambda x: (x.T * 2).T,
        lambda x: x.T @ np.ones((300, 5)),
        lambda x: np.ones((5, 300)) @ x,
        lambda x: x * x.sum(axis=0),
        lambda x: x * x.sum(axis=1, keepdims=True),
        lambda x: (x.T * x.T.sum(axis=0)).sum(axis=1),
        lambda x: (x * (x > x.mean(axis=0))).max(axis=0),
    ],
)
def test_other_operations_that_do_not_sort(matrix, monkeypatch, operation):
    (t, cells), sorts = matrix, counting(monkeypatch, Sorter, "finish")
    models.check(operation(t), operation(cells))
    assert not sorts


def test_the_order_and_the_size_decide_the_strategy(engine):
    t = te.from_coords([[1, 2, 3], [4, 2, 3]], [1, 2], (10**6, 10**6, 9), engine=engine)
    for reduced, step, sorts, entries in [
        (t.T.sum(axis=(0, 1)), "combine neighbours", 0, [1, 2]),
        (t.sum(axis=(0, 1)), "accumulate", 0, [3]),
        (t.sum(axis=0), "sort and combine", 1, [3]),
    ]:
        (_, values), made = run_as_explained(reduced.blocks())
        assert step in explained(reduced) and (made, values.tolist()) == (sorts, entries)


@pytest.mark.parametrize("fill", [0, 7])
def test_a_mask_may_have_any_fill_value(engine, fill):
    t, cells = models.random_tensor(np.random.default_rng(3), engine, (9, 4), "int64", fill)
    for pick in lambda x: x[x.sum(axis=1) < 5], lambda x: x[x != 1], lambda x: x[:, x.max(axis=0) <= 2]:
        models.check(pick(t), pick(cells))


def test_a_mask_that_picks_too_many_unstored_cells_is_refused(engine):
    t = te.from_coords([[1, 2]], [1], (2**30, 2**30), engine=engine)
    with pytest.raises(ValueError, match="fill value is True.*np.where"):
        t[t == 0]
