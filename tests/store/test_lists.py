import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.model.block import Block, Field, Schema, batches, concatenate, exact_batches
from tensor_engine.model.space import KeySpace
from tensor_engine.runtime.budget import Lifetime
from tensor_engine.runtime.job import Job
from tensor_engine.store.blocks import writer
from tensor_engine.store.blocks.align import aligned
from tensor_engine.store.blocks.parts import MemoryPart, StoredPart
from tensor_engine.store.blocks.scan import cut
from tensor_engine.store.blocks.writer import Target, write_list
from tests.support import assert_same, distinct, files_under, random_points

SHAPES = [(50, 60), (2**20, 2**30), (2**40, 2**40, 9)]


@pytest.fixture
def task(tiny):
    with Job(tiny) as job:
        yield job.local_task()


def entries(shape, count=500, seed=0):
    space = KeySpace(shape)
    keys = space.encode(distinct(np.vstack([random_points(seed, shape, count), [[0] * len(shape)]])))
    return space, Block(keys, np.arange(len(keys), dtype="f4"))


def write(task, space, block, lifetime=None):
    schema = Schema.of(space, *(Field(column.dtype, column.shape[1:]) for column in block.columns))
    return write_list(task, batches([block], 70), schema, Target(lifetime, block_length=32))


def assert_blocks(found, expected):
    for actual, wanted in zip(concatenate([expected[:0], *found]).arrays, expected.arrays, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("dtype", ["M8[s]", "U3", "i2,f8", "longdouble"])
def test_types_that_zarr_lacks_pass_through(task, dtype):
    space, block = entries(SHAPES[0])
    block = Block(block.keys, np.arange(len(block)).astype(dtype), np.empty((len(block), 0)))
    assert_blocks(write(task, space, block).read(task), block)


@given(st.sampled_from(SHAPES), st.sampled_from([None, Lifetime.JOB, Lifetime.TENSOR]), st.data())
def test_key_ranges_and_look_ups(task, shape, lifetime, data):
    space, block = entries(shape)
    written = write(task, space, block, lifetime)
    start, stop = sorted(data.draw(st.integers(0, len(block) - 1)) for _ in range(2))
    narrowed = written.narrow(block[start:].first, block[stop:].first)
    assert_blocks(narrowed.read(task), block[start:stop])
    assert_blocks(narrowed.narrow(0, None).find(task, block.keys[::45]), block[-(-start // 45) * 45 : stop : 45])
    size = data.draw(st.integers(8, 600))
    partitions = [list(partition.read(task)) for partition in cut(written, size)]
    assert all(sum(map(len, partition)) <= size * 5 // 4 for partition in partitions)
    assert_blocks(itertools.chain(*partitions), block)


def test_a_list_spills_once_memory_is_full(task, scratch):
    space, block = entries(SHAPES[1], 20_000)
    written = write(task, space, block, Lifetime.JOB)
    kinds = [type(part) for part in written.parts]
    assert kinds[0] is MemoryPart and kinds[-2:] == [StoredPart] * 2
    assert_blocks(written.read(task), block)
    written.delete()
    assert [file.name for file in files_under(scratch)] == ["owner.lock"]


@given(st.sampled_from(SHAPES), st.lists(st.integers(0, 400), min_size=1, max_size=5), st.integers(10, 500))
def test_aligned_scans_give_disjoint_ascending_ranges(task, shape, counts, batch):
    made = [entries(shape, count, seed) for seed, count in enumerate(counts)]
    found, last = [[] for _ in made], -1
    for step in aligned(task, [write(task, *each) for each in made], batch):
        assert min(block.first for _, block in step) > last
        last = max(block.last for _, block in step)
        for position, block in step:
            found[position].append(block)
    for blocks, (_, block) in zip(found, made, strict=True):
        assert_blocks(blocks, block)


@given(st.lists(st.integers(0, 40), max_size=12), st.integers(1, 30), st.integers(1, 30))
def test_batching_keeps_the_entries(lengths, most, least):
    whole = Block(np.arange(sum(lengths), dtype="u4"))
    given = [whole[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    exact, loose = list(exact_batches(given, most)), list(batches(given, most, least))
    assert all(len(block) == most for block in exact[:-1]) and all(0 < len(block) <= most for block in exact + loose)
    assert_blocks(exact, whole)
    assert_blocks(loose, whole)


def _flip(path, other):
    data = bytearray(path.read_bytes())
    data[20] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "lost": lambda path, other: path.unlink(),
    "emptied": lambda path, other: path.write_bytes(b""),
    "cut": lambda path, other: path.write_bytes(path.read_bytes()[: path.stat().st_size // 3]),
    "replaced": lambda path, other: shutil.copy(other, path),
    "flipped": _flip,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error_that_names_the_file(task, damage):
    space, block = entries(SHAPES[0])
    lists = [write(task, space, Block(block.keys + np.uint32(i), block.values + i)) for i in range(2)]
    path, other = (Path(each.parts[0].storage.describe(each.parts[0].name)) for each in lists)
    DAMAGE[damage](path, other)
    with pytest.raises(te.CorruptionError, match=str(path)):
        list(lists[0].read(task))


def test_two_blocks_of_one_file_swapped(task):
    written = write(task, KeySpace((1000,)), Block(np.arange(64, dtype="u4")))
    path = Path(written.parts[0].storage.describe(written.parts[0].name))
    data, end = path.read_bytes(), written.parts[0].index_start
    path.write_bytes(data[end // 2 : end] + data[: end // 2] + data[end:])
    with pytest.raises(te.CorruptionError, match="block 0"):
        list(written.read(task))


@given(
    st.lists(st.sampled_from([0, 1, 7, 10, 11, 25, 40, 130]), min_size=1, max_size=12), st.sampled_from([10, 60, 10**6])
)
def test_a_list_is_the_same_however_its_entries_were_cut(engine, monkeypatch, lengths, part_length):
    monkeypatch.setattr(writer, "_BATCH_ENTRIES", 40)
    keys = np.arange(sum(lengths), dtype="u4") ** 2
    whole, schema = Block(keys, keys.astype("f4")), Schema((Field(keys.dtype), Field(np.dtype("f4"))))
    pieces = [whole[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    with Job(engine) as job:
        target = Target(None, block_length=10, part_length=part_length)
        cut, uncut = (write_list(job.local_task(), each, schema, target) for each in (pieces, [whole]))
        assert [part.identity() for part in cut.parts] == [part.identity() for part in uncut.parts]
        assert [key for block in cut.blocks() for key in block.keys.tolist()] == keys.tolist()


def test_the_next_part_is_announced_before_one_is_read(task, monkeypatch):
    space, block = entries(SHAPES[1], 5000)
    written, announced = write(task, space, block), []
    monkeypatch.setattr("tensor_engine.store.blocks.parts._LONG_PART", 1)
    monkeypatch.setattr(written.parts[0].storage, "expect_read", lambda name, *_: announced.append(name))
    next(written.read(task))
    assert set(announced) == {written.parts[1].name}
