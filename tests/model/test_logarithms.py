"""The engine's logarithms and exponentials beside NumPy's."""

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.model import vectorized

FUNCTIONS = [np.log, np.log1p, np.log2, np.log10, np.exp, np.exp2, np.expm1]


def numbers(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    ends = [0, -0.0, np.inf, -np.inf, np.nan, -1, limits.smallest_subnormal, limits.max, np.log(limits.max)]
    near_zero = random.normal(size=20_000) * 10.0 ** random.uniform(-18, 2, 20_000)
    any_bits = np.frombuffer(random.bytes(20_000 * limits.bits // 8), dtype)
    spread = [random.uniform(-1, 2, 20_000), random.uniform(-1100, 1100, 20_000), np.arange(-1100, 1100), near_zero]
    return np.concatenate([any_bits, ends, *spread], dtype=dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_are_within_two_last_places(function, dtype):
    with np.errstate(all="ignore"):
        given = numbers(dtype)
        found, numpys, exact = vectorized(function)(given), function(given), function(given.astype(np.longdouble))
        is_finite = np.isfinite(numpys)
        errors = (np.abs(found - exact) / np.spacing(np.abs(numpys)))[is_finite & (found != numpys)]
    assert found.dtype == dtype and not (errors > 2).any()
    np.testing.assert_array_equal(found[~is_finite], numpys[~is_finite])
    np.testing.assert_array_equal(np.signbit(found[is_finite]), np.signbit(numpys[is_finite]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_exact_results_are_exact(dtype):
    powers = np.arange(11, dtype=dtype)
    np.testing.assert_array_equal(vectorized(np.log10)(np.array([10**n for n in range(11)], dtype)), powers)
    np.testing.assert_array_equal(vectorized(np.log2)(np.array([2**n for n in range(11)], dtype)), powers)
    np.testing.assert_array_equal(vectorized(np.exp2)(powers), [2**n for n in range(11)])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_result_does_not_depend_on_its_place_in_an_array(function):
    given = np.random.default_rng(0).uniform(0, 9, 70)
    whole = vectorized(function)(given)
    assert all(np.array_equal(vectorized(function)(given[start:]), whole[start:]) for start in range(70))


def test_a_stored_cell_and_the_fill_value_have_the_same_logarithm():
    for fill in np.linspace(0.1, 9, 60):
        cells = np.log1p(te.from_coords([[0]], [fill], (2,), fill_value=fill)).todense()
        assert cells[0] == cells[1]
