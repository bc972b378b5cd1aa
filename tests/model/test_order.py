import bisect
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensor_engine import model as k
from tensor_engine.kernels.radix import CACHED, radix_sort
from tests.support import assert_same

TOP = 2**64 - 1

#: Words as a function of a generator and a count.
SPREADS = {
    "uniform": lambda random, n: random.integers(0, TOP, n, np.uint64, endpoint=True),
    "narrow": lambda random, n: TOP - random.integers(0, 1000, n, np.uint64),
    "equal": lambda random, n: np.full(n, 7, np.uint64),
    "extremes": lambda random, n: random.integers(0, 2, n, np.uint64) * np.uint64(TOP),
    "exponential": lambda random, n: SPREADS["uniform"](random, n) >> random.integers(0, 64, n, np.uint64),
    "clusters": lambda random, n: random.integers(0, 50, n, np.uint64) << 57 | random.integers(0, 2**20, n, np.uint64),
    "outlier": lambda random, n: np.append(random.integers(0, 2**30, n - 1, np.uint64), np.uint64(TOP)),
    "sorted": lambda random, n: np.sort(SPREADS["uniform"](random, n)),
    "reversed": lambda random, n: SPREADS["sorted"](random, n)[::-1].copy(),
}


@st.composite
def key_arrays(draw, lengths=(1, 2, 17, 300, 9000)):
    random, count = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(lengths))
    words = [
        SPREADS[name](random, count) for name in draw(st.lists(st.sampled_from(list(SPREADS)), min_size=1, max_size=3))
    ]
    return np.column_stack(words) if len(words) > 1 else words[0].astype(draw(st.sampled_from(["u4", "u8"])))


def numpy_order(keys):
    return np.lexsort(keys.reshape(len(keys), -1).T[::-1])


@pytest.mark.parametrize("dtype", ["u4", "u8"])
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.slow
def test_radix_sort_at_the_lengths_where_it_changes_method(spread, dtype):
    for count in (1, 2, 32, 33, 2**11, CACHED, CACHED + 1, 3 * CACHED):
        words = SPREADS[spread](np.random.default_rng(count), count).astype(dtype)
        expected = np.sort(words)
        radix_sort(words, (0,), np.empty(count if count > CACHED else 0, dtype))
        assert_same(words, expected)


@pytest.mark.parametrize("high", ["uniform", "narrow", "equal", "extremes", "exponential", "outlier"])
@pytest.mark.parametrize("low", [["uniform"], ["narrow"], ["exponential"], ["equal", "clusters"]])
@pytest.mark.slow
def test_long_stretches_of_wide_keys(high, low):
    random = np.random.default_rng(0)
    keys = np.column_stack([SPREADS[name](random, CACHED + 1) for name in (high, *low)])
    assert_same(k.sort_keys(keys.copy()), keys[numpy_order(keys)])


@pytest.mark.parametrize("bits", [1, 7, 8, 9, 56, 63, 64, 65, 71, 72, 127, 128, 129, 191])
def test_wide_keys_on_both_sides_of_a_carry(bits):
    random = np.random.default_rng(bits)
    for middle in (2**128, 2**191, 2**192 - 2 ** (bits - 1), 2 ** (bits - 1)):
        low = max(0, middle - 2 ** (bits - 1))
        numbers = [low + int.from_bytes(random.bytes(24)) % 2**bits for _ in range(300)]
        assert_same(k.sort_keys(k.to_keys(numbers, 3)), k.to_keys(sorted(numbers), 3))


@pytest.mark.parametrize("dtype", ["u4", "u8"])
@pytest.mark.parametrize("span", [1, 63, 64, 65, 32 * 500 - 1, 32 * 500])
def test_close_keys_at_both_ends_of_their_type(dtype, span):
    for low in (0, np.iinfo(dtype).max - span):
        keys = np.array([span, *np.random.default_rng(0).integers(0, span, 498), 0], dtype) + np.array(low, dtype)
        assert_same(k.sort_distinct(keys.copy()), np.unique(keys))


@given(key_arrays())
def test_sorting_matches_numpy(keys):
    order = numpy_order(keys)
    expected, starts = np.unique(keys[order], axis=0, return_index=True)
    in_order, rows = k.stable_order(keys.copy())
    assert_same(rows, order)
    assert_same(in_order, keys[order])
    assert_same(k.sort_keys(keys.copy()), keys[order])
    assert_same(k.sort_distinct(keys.copy()), expected)
    assert_same(k.sort_distinct(keys.copy("F")), expected)
    assert k.is_sorted(in_order) and k.is_sorted(keys) == np.array_equal(keys, in_order)
    found = k.group_starts(in_order)
    assert found is None if len(expected) == len(keys) else np.array_equal(found, starts)


@pytest.mark.parametrize("bits", range(52, 65))
def test_order_is_stable_where_key_and_row_just_fill_a_word(bits):
    choices = np.array([1, 2, 2 ** (bits - 1), 2**bits - 2, 2**bits - 1, min(2**bits, TOP)], np.uint64)
    keys = np.random.default_rng(bits).choice(choices, 1024)
    assert_same(k.stable_order(keys.copy())[1], numpy_order(keys))


@given(
    st.sampled_from([3, 20, 32, 50, 64]), st.sampled_from([0, 4, 12]), st.sampled_from([1, 2, 9]), st.integers(0, 99)
)
def test_pieces_are_ordered_as_the_whole_would_be(bits, low_bits, pieces, seed):
    random, count = np.random.default_rng(seed), 150_000
    # Many keys share their high bits, and so tie where a piece's range and its row numbers do not fit one word.
    highs = random.choice(random.integers(0, 2**bits, 2000, "u8"), count)
    keys = np.sort(highs ^ random.integers(0, 2**low_bits, count, "u8")).astype("u4" if bits <= 32 else "u8")
    edges = [0, *np.sort(keys.searchsorted(random.choice(keys, pieces - 1))).tolist(), count]
    for start, stop in itertools.pairwise(edges):
        random.shuffle(keys[start:stop])
    ordered, rows = k.stable_order(keys.copy(), edges)
    assert_same(rows, numpy_order(keys))
    assert_same(ordered, keys[rows])


@given(key_arrays((1, 2, 300)))
def test_searching_is_exact(keys):
    keys = keys[numpy_order(keys)]
    numbers = [k.key_at(keys, row) for row in range(len(keys))]
    for bound in (-1, 0, 2**32, 2**64, 2**200, *(number + by for number in numbers[::37] for by in (-1, 0, 1))):
        assert k.first_at_least(keys, bound) == bisect.bisect_left(numbers, bound)
    positions, found = k.locate(keys[::2], keys)
    assert positions.tolist() == [bisect.bisect_left(numbers[::2], number) for number in numbers]
    assert_same(k.search(keys[::2], keys), positions)
    assert found.tolist() == [number in numbers[::2] for number in numbers]


@given(key_arrays())
def test_differences_of_unsorted_keys_accumulate_again(keys):
    steps = k.differences(keys)
    k.accumulate(steps)
    assert_same(steps, keys)


@given(
    key_arrays((2, 300, 9000)), st.sampled_from([1, 40, 10**6]), st.sampled_from(["u1", "f4", "c16", "S3", "(3,)f8"])
)
def test_buckets_are_key_ranges_that_keep_the_order_of_rows(keys, length, dtype):
    rows, values = np.arange(len(keys)), np.zeros(len(keys), dtype)
    values.view("u1").flat = np.random.default_rng(0).integers(0, 99, values.nbytes)
    arrays = [keys, rows, values]
    targets = [np.empty_like(array) for array in arrays]
    buckets = list(itertools.starmap(slice, itertools.pairwise(k.distribute(arrays, targets, length))))
    assert len(buckets) > 1 or (keys == keys[0]).all()
    assert_same(targets[0], keys[targets[1]])
    assert_same(targets[2], k.take(values, targets[1]))
    assert_same(
        np.concatenate([targets[1][span][numpy_order(targets[0][span])] for span in buckets]), numpy_order(keys)
    )
