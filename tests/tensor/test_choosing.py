import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.support import entries_of, random_points
from tests.tensor import models


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1))
def test_a_split_deals_each_entry_once(tiny, seed):
    random = np.random.default_rng(seed)
    tensor, _ = models.random_tensor(random, tiny, models.random_shape(random, 8), special=False)
    train, test = map(entries_of, te.split(tensor.T, models.pick(random, [0, 0.3, 1]), seed=seed))
    assert not train.keys() & test.keys() and train | test == entries_of(tensor.T)


def test_a_split_depends_only_on_the_seed_and_the_coordinates(tiny, on_cluster):
    points = random_points(0, (70, 80, 3), 5000)

    def held_out(shape, engine, fraction=0.25, seed=7):
        return entries_of(te.split(te.from_coords(points, 1, shape, engine=engine), fraction, seed=seed)[1]).keys()

    expected, count = held_out((70, 80, 3), tiny), len(np.unique(points, axis=0))
    assert expected == held_out((70, 80, 3), on_cluster) == held_out((2**40, 2**40, 9), tiny)
    assert abs(len(expected) / count - 0.25) < 0.02 and held_out((70, 80, 3), tiny, 0.1) < expected
    assert abs(len(expected & held_out((70, 80, 3), tiny, seed=8)) / count - 0.25**2) < 0.015


def test_a_seed_keeps_its_split_between_releases():
    _, test = te.split(te.asarray(np.ones((4, 5))), 0.3, seed=0)
    assert np.flatnonzero(test.todense()).tolist() == [
        3,
        4,
        5,
        6,
        9,
        13,
        14,
        15,
    ]


def test_both_halves_of_a_split_take_one_pass_and_no_sort(engine, capsys):
    train, test = te.split(te.asarray(np.ones((30, 30)), engine=engine), 0.5, seed=0)
    test.explain()
    assert "passes: 1, sorts: 0" in capsys.readouterr().out
    assert sum(half.nnz for half in te.persist(train, test)) == 900


@pytest.mark.parametrize("fraction", [-0.1, 20, np.nan, "0.5", None])
def test_a_fraction_lies_between_0_and_1(fraction):
    with pytest.raises(ValueError, match="from 0 to 1"):
        te.split(te.asarray([1]), fraction, seed=0)
