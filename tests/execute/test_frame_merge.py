"""The compiled merges of sorted runs, against a plain sort."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.errors import CorruptionError
from tensor_engine.execute.sort.frame_merge import MergedByGroups, MergedByKeys, has_long_stretches, suits_key_merge
from tensor_engine.model import Block, Field, Schema, batches, concatenate
from tensor_engine.runtime import Job, Lifetime
from tensor_engine.store import BlockList, Target, write_list
from tensor_engine.store.blocks import encoding
from tests.model.test_transposing import GROUPS, assert_sorts, transposed_entries


def written(task, schema, runs, lifetime=None, block_length=None, room=2**22):
    target = Target(lifetime, block_length=block_length, part_length=12_000)
    return [BlockList(schema, write_list(task, [run], schema, target).parts, room=room) for run in runs]


def sorted_runs(block, count):
    return [run.take(run.keys.argsort()) for run in batches([block], -(-len(block) // count))]


@settings(max_examples=120)
@given(
    st.sampled_from(GROUPS),
    st.sampled_from(["?", "i2", "f2", "f4", "i8", "c8", "c16"]),
    st.integers(2, 7),
    st.sampled_from([None, None, Lifetime.JOB]),
    st.sampled_from([700, 4096, 5000]),
    st.sampled_from([0, 2**22]),
    st.sampled_from([2**14, 2**24]),
    st.integers(0, 99),
)
def test_any_range_of_the_runs_is_merged(engine, group, dtype, count, lifetime, block_length, room, memory, seed):
    schema, block = transposed_entries(seed, group, dtype, 40_000)
    low, high = np.sort(np.random.default_rng(seed).choice(block.keys, 2, False)).tolist()
    with Job(engine) as job:
        runs = written(task := job.local_task(), schema, sorted_runs(block, count), lifetime, block_length, room)
        merged, task = MergedByGroups(schema, runs, 0, group), replace(task, memory=memory)
        assert_sorts(list(merged.read(task)), block)
        assert_sorts(list(merged.narrow(low, high).read(task)), block.where((low <= block.keys) & (block.keys < high)))
        assert not list(merged.narrow(low, low).read(task))


def test_a_merge_reaches_the_last_key_of_a_word(engine):
    keys = np.arange(2**64 - 100, 2**64, dtype="u8")
    schema, block = Schema((Field(keys.dtype), Field(keys.dtype))), Block(keys, keys)
    with Job(engine) as job:
        runs = written(task := job.local_task(), schema, [block[:60], block[60:]])
        assert_sorts(list(MergedByGroups(schema, runs, 0, 2**63 + 1).read(task)), block)


def test_short_stretches_are_left_to_the_sort(engine):
    schema, block = transposed_entries(0, 1000, "f4")
    with Job(engine) as job:
        runs = written(job.local_task(), schema, sorted_runs(block, 3))
    assert has_long_stretches(schema, runs, 1000) and not has_long_stretches(schema, runs, 2)


def in_order_of_runs(block, starts):
    """Combine values so that the result depends on each of them and on their order."""
    ranks = np.arange(len(block)) - np.repeat(starts, np.diff(starts, append=len(block)))
    return (
        np.add.reduceat((block.values.T * (ranks + 1)).T.astype(block.values.dtype), starts, dtype=block.values.dtype),
    )


KEYS = {
    "dense": lambda random, n, run: random.integers(0, 2 * n, n).astype("u4"),
    "the same": lambda random, n, run: np.arange(n, dtype="u4") * 3,
    "spread": lambda random, n, run: random.integers(0, 2**64 - 1, n, "u8"),
    "skewed": lambda random, n, run: random.zipf(1.1, n).astype("u8") % 2**40,
    "in turn": lambda random, n, run: random.integers(n * run, n * (run + 1.1), n).astype("u4"),
    "at the ends": lambda random, n, run: np.r_[0, 2**32 - 1, random.integers(0, 2**32, n >> run)].astype("u4"),
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(KEYS)),
    st.sampled_from([("i2", ()), ("f8", ()), ("i4", ()), ("c16", ()), ("i8", (3,)), ("i4", (4,)), ("i2", (2,))]),
    st.sampled_from([2, 3, 7, 40]),
    st.sampled_from([None, None, Lifetime.JOB]),
    st.sampled_from([700, 4096, 5000]),
    st.sampled_from([0, 2**22]),
    st.sampled_from([2**16, 2**24]),
    st.sampled_from([in_order_of_runs, in_order_of_runs, None]),
    st.integers(0, 99),
)
def test_runs_are_merged_by_key(engine, kind, field, count, lifetime, block_length, room, memory, combine, seed):
    random, (dtype, row) = np.random.default_rng(seed), field
    keys = [np.unique(KEYS[kind](random, 50_000 // count, run)) for run in range(count)]
    blocks = [Block(each, random.integers(-9, 9, (len(each), *row)).astype(dtype)) for each in keys]
    schema, whole = Schema((Field(keys[0].dtype), Field(np.dtype(dtype), row))), concatenate(blocks)
    expected = whole.take(whole.keys.argsort(kind="stable"))
    if combine:
        distinct, starts = np.unique(expected.keys, return_index=True)
        expected = Block(distinct, *combine(expected, starts))
    low, high = np.sort(random.choice(expected.keys, 2)).tolist()
    with Job(engine) as job:
        runs = written(task := job.local_task(), schema, blocks, lifetime, block_length, room)
        merged, task = MergedByKeys(schema, runs, 0, combine), replace(task, memory=memory)
        for scan, wanted in (merged, expected), (merged.narrow(low, high), expected.between(low, high)):
            found = concatenate([schema.empty(), *scan.read(task)])
            np.testing.assert_array_equal(found.keys, wanted.keys, strict=True)
            np.testing.assert_array_equal(found.values, wanted.values, strict=True)


@settings(max_examples=60)
@given(
    st.sampled_from(list(KEYS)),
    st.sampled_from([2, 7, 40]),
    st.sampled_from([100, 4096, 5000]),
    st.sampled_from([0, 2**22]),
    st.sampled_from([2**16, 2**24]),
    st.integers(0, 99),
)
def test_keys_without_values_are_merged(engine, kind, count, block_length, room, memory, seed):
    random = np.random.default_rng(seed)
    keys = [np.unique(KEYS[kind](random, 50_000 // count, run)) for run in range(count)]
    schema, expected = Schema((Field(keys[0].dtype),)), Block(np.unique(np.concatenate(keys)))
    low, high = np.sort(random.choice(expected.keys, 2)).tolist()
    with Job(engine) as job:
        runs = written(task := job.local_task(), schema, map(Block, keys), None, block_length, room)
        merged, task = MergedByKeys(schema, runs, 0, None), replace(task, memory=memory)
        for scan, wanted in (merged, expected), (merged.narrow(low, high), expected.between(low, high)):
            found = concatenate([schema.empty(), *scan.read(task)])
            np.testing.assert_array_equal(found.keys, wanted.keys, strict=True)


def test_the_last_key_of_a_word_is_left_to_the_general_merge(engine):
    keys = np.arange(2**64 - 2**18, 2**64, dtype="u8")
    schema, block = Schema((Field(keys.dtype), Field(keys.dtype))), Block(keys, keys)
    with Job(engine) as job:
        runs = written(job.local_task(), schema, [block[0:-1:2], block[1:-1:2], block[-1:]])
    assert suits_key_merge(schema, runs[:2]) and not suits_key_merge(schema, runs)


@pytest.mark.parametrize("merge", [partial(MergedByGroups, group=10**6), partial(MergedByKeys, combine=None)])
def test_a_frame_that_cannot_be_decoded_is_reported(engine, monkeypatch, merge):
    schema, block = transposed_entries(0, 10**6, "f4")
    pack = encoding.Encoder._packed

    def with_unknown_mode(encoder, arrays):
        data, chunks = pack(encoder, arrays)
        start, size, _ = chunks[-1, -1].tolist()
        data[start] = 99
        chunks[-1, -1, 2] = encoding.checksum(bytes(data[start : start + size]))
        return data, chunks

    monkeypatch.setattr(encoding.Encoder, "_packed", with_unknown_mode)
    with Job(engine) as job, pytest.raises(CorruptionError, match="cannot be decoded"):
        runs = written(task := job.local_task(), schema, sorted_runs(block, 2))
        list(merge(schema, runs, 0).read(task))
