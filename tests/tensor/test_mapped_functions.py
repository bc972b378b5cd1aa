"""`map_stored` refuses a function whose results depend on how the entries are grouped, and no other."""

import math

import numpy as np
import pytest
import scipy.special

import tensor_engine as te
from tests.support import assert_same

DENSE = np.random.default_rng(0).integers(0, 2, (40, 50)) * np.random.default_rng(1).uniform(100, 5000, (40, 50))
NOT_ELEMENTWISE = "depends on the other values.*t.map_stored\\(np.divide, t.max\\(\\)\\).*te.split"


@pytest.fixture
def t(engine):
    return te.asarray(DENSE, engine=engine)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max(),
        lambda x: x - x.min(),
        lambda x: x / x.std(),
        lambda x: x / len(x),
        lambda x: x == x.max(),
        lambda x: x * (np.random.default_rng().random(len(x)) + 1),
        np.cumsum,
        np.sort,
        scipy.special.softmax,
    ],
)
def test_a_function_of_its_whole_group_is_refused_at_the_call(t, function):
    with pytest.raises(ValueError, match=NOT_ELEMENTWISE):
        t.map_stored(function)


def test_operands_are_tried_with_other_values_than_the_tensor(t):
    with pytest.raises(ValueError, match=NOT_ELEMENTWISE):
        t.map_stored(lambda x, y: (x - y) - (x - y).mean(), np.ones(50))


def refusing_the_sample(x):
    if len(x) > 1 and x.min() < 100:
        raise ValueError("These are not prices.")
    return x / x.max()


@pytest.mark.parametrize(
    "function",
    [
        refusing_the_sample,
        lambda x: np.where(x > 1000, x / x.max(), x),
        lambda x: np.minimum(x, max(x.mean(), 100)),
        lambda x: x / 1000 if x.max() > 4000 else x,
    ],
)
def test_what_the_sample_cannot_show_is_found_among_the_entries(t, function, tmp_path):
    with pytest.raises(ValueError, match=NOT_ELEMENTWISE):
        t.map_stored(function).save(tmp_path / "t")


def newton_root(x):
    root = x.copy()
    while np.abs(root * root / x - 1).max() > 1e-6:
        root = (root + x / root) / 2
    return root


WEIGHTS = np.random.default_rng(2).normal(size=(2, 64)).astype("f4")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.log(x - 2000),
        lambda x: np.sin(x.astype("f4")).astype("f8"),
        lambda x: np.arange(2)[(x // 4000).astype(int) if x.min() > 7 else x.astype(int)],
        lambda x: np.tanh(np.log(x).astype("f4")[:, None] * WEIGHTS[0]) @ WEIGHTS[1],
        lambda x: np.multiply(x, 2, out=x),
        lambda x: np.where(x > 3, np.inf, np.nan),
        lambda x: x * 1j,
        lambda x: (x / 8).astype("f2") ** 0.5,
        np.vectorize(math.lgamma),
        newton_root,
    ],
)
def test_elementwise_functions_are_never_refused(t, function):
    expected = np.zeros(DENSE.shape, complex)
    with np.errstate(all="ignore"):
        expected[DENSE > 0] = function(DENSE[DENSE > 0])
    np.testing.assert_allclose(t.map_stored(function).todense(), expected, 1e-3, 1e-4)


def test_the_advice_works(t):
    assert_same(t.map_stored(np.divide, t.max()).todense(), DENSE / DENSE.max())
