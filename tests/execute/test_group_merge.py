"""The merge of a transposed tensor's runs, against a plain sort."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.errors import CorruptionError
from tensor_engine.execute.sort.group_merge import MergedByGroups, has_long_stretches
from tensor_engine.model import Block, Field, Schema, batches
from tensor_engine.runtime import Job, Lifetime
from tensor_engine.store import BlockList, Target, write_list
from tensor_engine.store.blocks import codec
from tests.model.test_transposing import GROUPS, assert_sorts, transposed_entries


def written(task, schema, runs, lifetime=None, block_length=None, room=2**22):
    target = Target(lifetime, block_length=block_length, part_length=12_000)
    return [BlockList(schema, write_list(task, [run], schema, target).parts, room=room) for run in runs]


def sorted_runs(block, count):
    return [run.take(run.keys.argsort()) for run in batches([block], -(-len(block) // count))]


@settings(max_examples=120)
@given(
    st.sampled_from(GROUPS),
    st.sampled_from(["?", "i2", "f4", "i8", "c8", "c16"]),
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


def test_a_frame_that_cannot_be_decoded_is_reported(engine, monkeypatch):
    schema, block = transposed_entries(0, 10**6, "f4")
    pack = codec.packed

    def cut_short(*arguments):
        return [(data := bytes(whole[:-8]), codec.checksum(data)) for whole, _ in pack(*arguments)]

    monkeypatch.setattr(codec, "packed", cut_short)
    with Job(engine) as job, pytest.raises(CorruptionError, match="cannot be decoded"):
        runs = written(task := job.local_task(), schema, sorted_runs(block, 2))
        list(MergedByGroups(schema, runs, 0, 10**6).read(task))
