"""The buckets that sort a transposed tensor, against a plain sort."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.model import Block, BucketLayout, Field, GroupBuckets, KeySpace, Schema, batches, concatenate

#: The size of a group, on both sides of each limit of the keys and the records.
GROUPS = [2, 3, 1000, 2**32 // 50, 2**32 - 1, 2**32, 2**32 + 1, 2**63 // 50]


def transposed_entries(seed, group, dtype, count=3000):
    """Return entries of a matrix with 50 rows in the order of its columns, which include the first and the last."""
    random, space = np.random.default_rng(seed), KeySpace((50, group))
    columns = np.append(random.integers(0, group, count - 100), [0, group - 1] * 50)
    pairs = np.unique(np.stack([columns, (random.zipf(1.3, count) + seed) % 50], axis=1), axis=0)
    block = Block(space.encode(pairs[:, ::-1]), random.integers(0, 100, len(pairs)).astype(dtype))
    return Schema.of(space, Field(np.dtype(dtype))), block


def assert_sorts(found, block):
    for array, expected in zip(concatenate(found).arrays, block.take(block.keys.argsort()).arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


@settings(max_examples=100)
@given(
    st.sampled_from(GROUPS),
    st.sampled_from(["f4", "i8", "c16", "?"]),
    st.sampled_from([3000, 4000, 10**4]),
    st.integers(1, 700),
    st.integers(0, 99),
)
def test_buckets_sort_again_and_again(group, dtype, longest, batch, seed):
    schema, _ = transposed_entries(seed, group, dtype)
    buckets = GroupBuckets(BucketLayout.within(2**20, schema, group, 50, longest))
    for run in range(2):
        _, block = transposed_entries(seed + run, group, dtype)
        for some in batches([block], 900):
            buckets.add(some)
        found = list(buckets.drain(batch))
        assert {len(some) for some in found[:-1]} <= {batch}
        assert_sorts(found, block)


@pytest.mark.parametrize("room", [2**14, 2**15, 2**16, 2**17])
def test_buckets_fit_their_room_when_each_wastes_the_most(room):
    schema = Schema.of(KeySpace((50, 10**6)), Field(np.dtype("f4")))
    layout = BucketLayout.within(room, schema, 10**6, 50, 10**6)
    keys = np.append(np.arange(1, 50) * 10**6, np.arange(layout.capacity - 49)).astype("u4")
    buckets, block = GroupBuckets(layout), Block(keys, keys.astype("f4"))
    buckets.add(block)
    assert sum(each.nbytes for each in vars(buckets).values() if isinstance(each, np.ndarray)) <= room
    assert_sorts(list(buckets.drain(500)), block)


def test_buckets_are_declined_where_they_do_not_pay_or_apply():
    values = Field(np.dtype("f4"))
    assert BucketLayout.within(2**30, Schema.of(KeySpace((10**6, 9)), values), 9, 10**6, 10**6) is None
    assert BucketLayout.within(2**20, Schema.of(KeySpace((10**6, 9)), values), 9, 10**6, 10**9) is None
    assert BucketLayout.within(2**20, Schema.of(KeySpace((3, 2**62)), values), 2**62, 3, 10**6) is None
