"""The lean pipeline gives what numba's own gives."""

import gc
import sys

import numba
import numpy as np
import pytest
from numba.core.compiler import Compiler
from numba.core.runtime import _nrt_python, rtsys

from tensor_engine.kernels.compiler import KernelCompiler
from tensor_engine.kernels.jit import inline, pointer_to, subroutine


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


def juggle(given, pair, rounds):
    """Pass arrays of its own and of its caller through the same variables."""
    kept, other = given, pair[0][1:]
    result = 0.0
    for i in range(rounds):
        own = np.zeros(4)
        own[1] = i + 1
        both = own[1:], given
        for value in both[i % 2]:
            result += value
        if i % 3:
            kept, other = other, own[1:3]
        picked = given[pair[1]]
        np.empty(4)[:] = -1  # This would overwrite an array that was freed too early.
        result += kept[0] + other[0] + picked[0] + len(picked)
    return result


@pytest.fixture
def live_arrays():
    """Give a function that returns how many arrays compiled code has allocated and not freed."""
    was_counting = _nrt_python.memsys_stats_enabled()
    _nrt_python.memsys_enable_stats()
    yield lambda: (counts := rtsys.get_allocation_stats()).mi_alloc - counts.mi_free
    if not was_counting:
        _nrt_python.memsys_disable_stats()


def test_a_kernel_keeps_its_own_arrays_while_it_needs_them_and_then_frees_them(live_arrays):
    ours, arguments = compiled(juggle), (np.arange(5.0), (np.arange(10.0, 14), np.array([3, 1])))
    ours(*arguments, 0)
    before = live_arrays()
    assert [ours(*arguments, rounds) for rounds in range(8)] == [juggle(*arguments, rounds) for rounds in range(8)]
    assert live_arrays() == before


def rotate(a, b, c):
    for i in range(7):
        if i % 3 == 0:
            last = a
            continue
        while a > b:
            a -= 3
            if a % 2:
                break
        a, b, c = b + last, c, a
    return a, b, c, last


def test_variables_keep_their_values_across_branches_and_loops():
    ours = compiled(rotate)
    for case in np.random.default_rng(0).integers(-20, 20, (30, 3)).tolist():
        assert ours(*case) == rotate(*case)


def describe(array, numbers, nothing):
    return array.shape, array.strides, array.size, array.itemsize, array.sum(), numbers, len(nothing)


@pytest.mark.parametrize("nogil", [False, True])
def test_arguments_and_results_pass_as_through_the_entry_point_of_numba(nogil):
    ours, theirs = compiled(describe, nogil=nogil), compiled(describe, Compiler)
    integers = -(2**63), 2**64 - 1, np.int8(-3), np.uint16(65_535), np.int32(-1), np.uint64(2**63)
    numbers = integers, (True, np.False_), (0.1, np.float32(0.1), -np.inf)
    for array in np.array(2.5), np.arange(24, dtype=np.int16).reshape(2, 3, 4)[:, ::-1, 1:], np.ones((0, 2), bool):
        assert repr(ours(array, numbers, ())) == repr(theirs(array, numbers, ()))
    assert compiled(lambda: None, nogil=nogil)() is None


@subroutine
def refuse(number):
    if number < 0:
        raise ValueError("The number is negative.")


@inline
def checked(number):
    refuse(number)
    return number


def test_an_exception_of_a_helper_reaches_the_caller():
    ours = compiled(lambda number: checked(number), nogil=True)
    assert ours(3) == 3
    with pytest.raises(ValueError, match="is negative"):
        ours(-3)
    with pytest.raises(ValueError, match="zero-size"):  # This one comes from a function of numba's.
        compiled(lambda array: array.max())(np.zeros(0))


def through_pointer(array):
    pointer = pointer_to(array)
    pointer[0] = pointer[np.uint8(200)] + pointer[np.int8(3)] + 0.5
    pointer[np.uint32(1)] = pointer[2]


def test_pointers_are_indexed_like_arrays():
    compiled(through_pointer)(array := np.arange(256, dtype=np.int16))
    assert array[:3].tolist() == [203, 2, 2]
