"""Runs of positions, against a list of the same positions."""

import bisect

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensor_engine.model import Runs, below, complement

ENDS = st.none() | st.integers(-14, 14)
SLICES = st.builds(slice, ENDS, ENDS, st.sampled_from([None, None, None, 2, -1, -3]))
RANGES = st.builds(range, st.integers(0, 12), st.integers(0, 12), st.sampled_from([1, 1, 2, 5]))


def check_span(span, expected):
    assert [span[place] for place in range(len(span))] == expected
    places = [bisect.bisect_left(expected, index) for index in range(15)]
    assert [below(span, index) for index in range(15)] == places
    if isinstance(span, Runs):
        assert span[np.arange(len(span))[::-1]].tolist() == expected[::-1]
        assert span.searchsorted(np.arange(15)).tolist() == places


@settings(max_examples=150)
@given(RANGES | st.sets(st.integers(0, 11)).map(sorted), SLICES, SLICES)
@example(range(12), slice(None), slice(None))
@example([3, 4, 8], slice(3, 6), slice(1, None))
def test_a_complement_and_its_slices_match_a_list(removed, first, second):
    span = complement(removed if isinstance(removed, range) else np.array(removed, np.int64), 12)
    expected = [index for index in range(12) if index not in removed]
    assert isinstance(span, Runs) == bool((np.diff(expected) > 1).any())
    check_span(span, expected)
    for part in first, second:
        span, expected = span[part], expected[part]
        if (part.step or 1) < 0:
            assert list(span) == expected
            break
        check_span(span, expected)


@pytest.mark.parametrize("size", [2**32, 2**53 + 1, 2**63 - 1])
def test_positions_are_exact_on_the_longest_axes(size):
    span = complement(np.array([1, size - 2]), size)
    assert len(span) == size - 2 and span[len(span) - 1] == size - 1
    assert [below(span, size - back) for back in (3, 2, 1, 0)] == [size - 4, size - 3, size - 3, size - 2]
    assert span[-2:][np.arange(2)].tolist() == [size - 3, size - 1]
    assert complement(range(2, size - 1), size)[np.arange(3)].tolist() == [0, 1, size - 1]
