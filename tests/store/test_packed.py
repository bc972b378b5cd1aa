"""Compiled code that reads a part's files by itself, against reading them in Python."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.errors import CorruptionError
from tensor_engine.kernels import checksums, tiles
from tensor_engine.model import Block, Field, Schema, concatenate
from tensor_engine.runtime import Job
from tensor_engine.storage import LocalStorage
from tensor_engine.store import (
    BlockList,
    Packed,
    PackedFiles,
    Target,
    new_cursor,
    new_frame,
    new_spare,
    unpack_into,
    write_list,
)
from tensor_engine.store.blocks import packed
from tests.support import assert_same


def stored(task, folder, dtype, block_length, key_type="u4", count=30_000, values=None):
    """Write random entries to a store in `folder`, or else to scratch space. Return them and their parts."""
    random = np.random.default_rng(0)
    keys = random.geometric(0.01, count).cumsum().astype(key_type) + (np.iinfo(key_type).max >> 1)
    values = random.integers(-100, 100, count) if values is None else values
    block = Block(keys, *([(values * (1 - 0.1j) if dtype[0] == "c" else values).astype(dtype)] if dtype else []))
    schema = Schema(tuple(Field(array.dtype) for array in block.arrays))
    written = write_list(task, [block], schema, Target(None, folder and LocalStorage(folder), "é ", block_length))
    return block, written.parts


def unpacked(parts, low=0, high=None, room=2**20):
    """Return the entries that `read_packed` gives, and how many of them compiled code has read by itself."""
    schema, cursor, count, spare = parts[0].layout.schema, new_cursor(), np.zeros(1, "i8"), new_spare()
    blocks, compiled, buffer = [schema.empty()], 0, np.empty(room, np.uint8)
    unpack_into(cursor, frame := new_frame(schema, parts[0].block_length))
    for entries in (each for part in parts for each in part.read_packed(low, high, room, 0, buffer)):
        if not isinstance(entries, Packed):
            blocks.append(entries)
            continue
        entries.load(cursor)
        while tiles.unpack_next(count, cursor, spare) or count.item() > 0:
            blocks.append(Block(*(array[: count.item()].copy() for array in frame.arrays)))
            compiled += count.item() * isinstance(entries, PackedFiles)
    return concatenate(blocks), compiled


def assert_entries(found, expected):
    for actual, wanted in zip(found.arrays, expected.arrays, strict=True):
        assert_same(actual, wanted)


@pytest.fixture
def task(engine):
    with Job(engine) as job:
        yield job.local_task()


@pytest.fixture
def needs_instruction():
    chunk = np.array([0, 8, -1])
    checksums.compute(np.zeros(1, np.uint64), chunk, 1)
    if chunk[2] < 0:
        pytest.skip("Without the processor's instruction for checksums, Python does all the reading.")


@settings(max_examples=120)
@given(
    st.sampled_from([None, "?", "i1", "u2", "f2", "f4", "i8", "c8", "c16"]),
    st.sampled_from(["u4", "u8"]),
    st.booleans(),
    st.sampled_from([130, 4096, 5000]),
    st.sampled_from([0, 2**9, 2**14, 2**20]),
    st.lists(st.integers(0, 29_999), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_any_range_is_read(task, tmp_path, dtype, key_type, is_store, block_length, room, ends):
    block, parts = stored(task, str(tmp_path) if is_store and dtype else None, dtype, block_length, key_type)
    assert_entries(unpacked(parts, room=room)[0], block)
    low, high = block.keys[ends].tolist()
    assert_entries(unpacked(parts, low, high, room)[0], block[slice(*ends)])
    assert_entries(unpacked(parts, low + 1, high + 1, room)[0], block.between(low + 1, high + 1))


@settings(max_examples=80)
@given(
    st.sampled_from([None, "?", "u2", "f4", "i8", "c8"]),
    st.booleans(),
    st.sampled_from([2500, 4096, 5000, 2**15]),
    st.lists(st.integers(0, 199_999), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_any_range_is_decoded_to_blocks(task, tmp_path, dtype, is_store, block_length, ends):
    block, parts = stored(task, str(tmp_path) if is_store and dtype else None, dtype, block_length, count=200_000)
    whole = BlockList(parts[0].layout.schema, parts)
    for room in 0, 2**20, 2**24:
        assert_entries(concatenate(list(whole.blocks(room))), block)
        assert_entries(concatenate(list(whole.narrow(*block.keys[ends].tolist()).blocks(room))), block[slice(*ends)])


@pytest.mark.parametrize("is_store", [False, True])
def test_python_reads_nothing_of_intact_files(task, tmp_path, needs_instruction, monkeypatch, is_store):
    block, parts = stored(task, str(tmp_path) if is_store else None, "f4", 4096, count=300_000)
    before = len(os.listdir("/dev/fd"))
    monkeypatch.setattr(LocalStorage, "_open", None)
    assert sum(map(len, parts[0].read(room=2**21))) == len(block)
    assert unpacked(parts)[1] == len(block) and len(os.listdir("/dev/fd")) == before


def test_python_goes_on_where_blosc_begins(task, tmp_path, needs_instruction):
    random = np.random.default_rng(0)
    values = np.r_[random.integers(0, 2**20, 60_000), np.tile(random.random(50), 4000)]
    block, parts = stored(task, str(tmp_path), "f8", 4096, count=len(values), values=values)
    found, compiled = unpacked(parts, room=2**15)
    assert_entries(found, block)
    assert_entries(concatenate(list(parts[0].read(room=2**20))), block)
    assert 50_000 < compiled < 100_000


def test_a_system_without_advice_on_reading_ahead(task, needs_instruction, monkeypatch):
    block, parts = stored(task, None, "i8", 4096, count=500_000)
    functions = packed._functions()
    monkeypatch.setattr(packed, "_functions", lambda: [*functions[:5], 0, *functions[6:]])
    assert unpacked(parts)[1] == len(block)


@pytest.mark.parametrize("file", ["/keys/c.0", "/values/c.0", "/index/c.0.0"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damage_is_reported_with_its_file(task, tmp_path, file, harm):
    _, (part,) = stored(task, str(tmp_path), "f4", 4096)
    data = bytearray((path := Path(tmp_path, part.name + file)).read_bytes())
    data[-20] ^= 1
    path.unlink() if harm == "remove" else path.write_bytes(data if harm == "flip" else data[:-24])
    with pytest.raises(CorruptionError, match=f"{file} is (damaged|cut short|missing)"):
        unpacked([part], room=2**14)
    with pytest.raises(CorruptionError, match=f"{file} is (damaged|cut short|missing)"):
        list(part.read(room=2**20))


@pytest.mark.parametrize("dtype", ["?", "f4", "c8"])
@pytest.mark.parametrize("is_local", [False, True])
def test_long_blocks_have_the_same_entries(task, tmp_path, monkeypatch, dtype, is_local):
    block, parts = stored(task, str(tmp_path), dtype, 5000, count=400_000)
    if not is_local:
        monkeypatch.setattr(LocalStorage, "local_path", lambda *_: None)
    scan, task = BlockList(parts[0].layout.schema, parts), replace(task, memory=2**25)
    for length in 3000, 150_000:
        blocks = list(scan.narrow(*block.keys[[7, -9]].tolist()).read_long(task, length))
        assert_entries(concatenate(blocks), block[7:-9])
        assert 0 < min(map(len, blocks)) <= max(map(len, blocks)) <= length


def test_wide_values_in_blocks_shorter_than_a_frame(task):
    block = Block(np.arange(20_000, dtype="u8"), np.random.default_rng(0).random((20_000, 4)))
    schema = Schema((Field(block.keys.dtype), Field(block.values.dtype, (4,))))
    written = write_list(task, [block], schema, Target(None, block_length=3500))
    assert_entries(concatenate(list(written.blocks(2**20))), block)
