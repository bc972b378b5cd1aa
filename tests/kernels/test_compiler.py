"""The lean pipeline gives what numba's own gives."""

import gc
import sys

import numba
import numpy as np
import pytest
from numba.core.compiler import Compiler

from tensor_engine.kernels.compiler import KernelCompiler
from tensor_engine.kernels.jit import inline, subroutine


def compiled(function, pipeline=KernelCompiler, **options):
    return numba.njit(pipeline_class=pipeline, error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def extremes(a, b, c):
    return min(a, b), max(a, b), min(a, b, c), max(c, a, 1), int(c), min((a, a))


def arithmetic(a, b, c):
    a += c
    return a - b, a * c, a / c, a // c, a % c, a**2, a < b, b == c, (a > 0) & (b > 0), c << 2, -a


@pytest.mark.parametrize("function", [extremes, arithmetic])
def test_numbers_get_the_same_values_and_types(function):
    ours, theirs = compiled(function), compiled(function, Compiler)
    cases = [(np.float32(a), b, np.int8(c)) for a in (np.nan, -2.5, 7) for b in (np.nan, -0.0) for c in (-3, 0)]
    cases += [(np.uint64(a), np.int32(b), np.uint8(200)) for a in (0, 2**64 - 1) for b in (-1, 5)]
    for case in cases:
        assert repr(ours(*case)) == repr(theirs(*case))
    assert ours.nopython_signatures == theirs.nopython_signatures


def indexing(cube, flags, row, out):
    for i in range(-2, 2):
        for j in range(np.uint8(3)):
            out[i, j] = cube[np.int8(i), np.uint64(j), -1] * 1.5 + row[i] + cube[i][j, 0]
            flags[i] = out[i, j] > 20
    out[0, 0] += flags[-1]


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray, lambda array: np.repeat(array, 2, -1)[..., ::-2]])
def test_elements_are_found_in_every_layout(arrange):
    def results(function):
        arrays = np.arange(60).reshape(4, 3, 5), np.zeros(4, bool), np.arange(4.0), np.zeros((4, 3), np.int16)
        function(*(arrays := list(map(arrange, arrays))))
        return [array.tolist() for array in arrays]

    assert results(compiled(indexing)) == results(indexing)


def loops(start, stop):
    total, last, numbers = 0, -1, range(start, stop)
    for i in range(start, stop):
        for j in range(stop, start, -2):
            total += j
        for last in numbers:
            if last > i:
                break
    for i in range(stop):
        total += i
    return total, last


def test_loops_over_ranges_are_as_in_python():
    ours = compiled(loops)
    for ends in (0, 0), (3, 1), (-3, 4), (-5, -2), (np.uint8(1), np.uint8(4)):
        assert ours(*ends) == loops(*map(int, ends))
    assert gc.isenabled()


def test_bounds_are_checked_on_request():
    with pytest.raises(IndexError):
        compiled(lambda array: array[3], boundscheck=True)(np.zeros(3))


def test_new_arrays_are_as_numpy_makes_them():
    make = compiled(lambda n, like: (np.zeros((n, 3), like.dtype), np.empty(n), np.zeros(np.uint8(2), dtype=np.int8)))
    cleared, empty, small = make(2, np.ones(1, np.uint16))
    np.testing.assert_array_equal(cleared, np.zeros((2, 3), np.uint16), strict=True)
    assert (cleared.strides, empty.shape, empty.dtype, small.tolist()) == ((6, 2), (2,), np.float64, [0, 0])
    for length in -1, 2**62:
        with pytest.raises(ValueError, match="negative or too large"):
            make(length, cleared[0])


@inline
def rest(array):
    return array[1:]


@subroutine
def total(array):
    result = 0.0
    for value in rest(array):
        result += value
    return result


def test_references_to_arrays_are_neither_lost_nor_leaked():
    def sums(pair):
        own = np.zeros(3)
        own[1] = 5
        return total(pair[0]) + total(rest(own))

    summing, viewing, array = compiled(sums), compiled(lambda array: rest(array)), np.arange(4.0)
    before = sys.getrefcount(array)
    assert summing((array, 1)) == 6
    view = viewing(array)
    assert view.tolist() == [1, 2, 3] and sys.getrefcount(array) == before + 1
    del view
    assert sys.getrefcount(array) == before
