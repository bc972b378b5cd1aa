import errno
import json
import os
import pickle
import shutil
import tracemalloc
import uuid
from dataclasses import replace

import cramjam
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensor_engine as te
from tensor_engine.formats.checkpoint import index_file
from tensor_engine.formats.checkpoint.index_file import decode_index, encode_index
from tensor_engine.formats.checkpoint.messages import Entry, Header, slice_key
from tensor_engine.formats.checkpoint.wire import Malformed, masked_crc, varint
from tests.formats.damage import mutations
from tests.support import assert_same

PLAIN = ["dtypes", "float_small", "many_keys", "multiblock", "object", "shapes", "strings", "unicode"]
GENERATED = [*PLAIN, "sliced", "two_shards"]
WILD = ["wild/half_plus_three/variables", "wild/half_plus_two_cpu/variables"]
DTYPES = [*"?bBhHiIqQefdFD", ">i4", ">c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
DAMAGE = te.FormatError, te.CorruptionError


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "model"


def contents(prefix):
    return {name: tensor.materialize() for name, tensor in te.read_checkpoint(prefix).items()}


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def write_sliced(prefix, array, slices):
    """One float32 variable named "v", as these extents."""
    values, data = {b"": Header(1).encode(), b"v": Entry(1, array.shape, slices=tuple(slices)).encode()}, b""
    for extents in slices:
        piece = array[tuple(slice(start, None if n is None else start + n) for start, n in extents)]
        entry = Entry(1, piece.shape, 0, len(data), piece.nbytes, masked_crc([piece.tobytes()]))
        values[slice_key(b"v", extents)], data = entry.encode(), data + piece.tobytes()
    prefix.with_suffix(".index").write_bytes(encode_index(values.items()))
    prefix.with_suffix(".data-00000-of-00001").write_bytes(data)


def test_masked_checksums():
    assert (masked_crc([b"1234", b"56789"]), masked_crc([])) == (0xC78AB0E5, 0xA282EAD8)


@pytest.mark.parametrize("name", GENERATED + WILD)
def test_samples_give_their_expected_values(samples, name):
    expected, actual = np.load(samples / f"tf/{name}.expected.npz"), contents(samples / "tf" / name)
    assert sorted(actual) == sorted(expected)
    for key, array in actual.items():
        if array.dtype == object:
            array = np.array([cell.hex() for cell in array.flat]).reshape(array.shape)
        assert_same(array.astype("f4") if array.dtype == ml_dtypes.bfloat16 else array, expected[key])


@pytest.mark.parametrize("name", ["minigo", "style", "transformer"])
def test_an_index_alone_gives_types_and_shapes(samples, name):
    checkpoint = te.read_checkpoint(samples / "tf/wild/index_only" / name)
    expected = json.loads((samples / f"tf/wild/index_only/{name}.expected.json").read_text())
    assert {key: [each.dtype.name, list(each.shape)] for key, each in checkpoint.items()} == expected
    with pytest.raises(te.CorruptionError, match=r"data-00000-of-\d+ is missing"):
        np.asarray(checkpoint[min(expected)])


@pytest.mark.parametrize("name", GENERATED)
def test_indexes_are_rebuilt_byte_for_byte_from_their_decoded_entries(samples, name):
    original = (samples / f"tf/{name}.index").read_bytes()
    decoded = {key: (Entry if key else Header).decode(value) for key, value in decode_index(original)}
    assert encode_index((key, entry.encode()) for key, entry in decoded.items()) == original


@pytest.mark.parametrize("name", PLAIN)
def test_whole_samples_are_written_byte_for_byte(samples, tmp_path, name):
    checkpoint = te.read_checkpoint(samples / "tf" / name)
    entries = {key.decode(): entry for key, entry in checkpoint._entries.items()}
    saved_order = sorted(entries, key=lambda key: (entries[key].offset, entries[key].size))
    te.write_checkpoint(tmp_path / name, {key: checkpoint[key] for key in saved_order})
    for file, data in files(tmp_path).items():
        assert data == (samples / "tf" / file).read_bytes()


@given(
    st.dictionaries(
        st.text(min_size=1, max_size=4).filter(lambda name: name[0] != "\0"),
        st.tuples(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
        max_size=20,
    ),
    st.integers(1, 3),
)
def test_round_trip(tmp_path_factory, kinds, shards):
    folder, random = tmp_path_factory.mktemp("round"), np.random.default_rng(shards)
    tensors = {name: random.integers(0, 7, shape).astype(dtype).T for name, (dtype, shape) in kinds.items()}
    te.write_checkpoint(folder / "c", tensors, shards=shards)
    actual = contents(folder / "c")
    assert list(actual) == sorted(tensors, key=str.encode) and len(files(folder)) == shards + 1
    for name, array in tensors.items():
        assert_same(actual[name], array.astype(array.dtype.newbyteorder("=")))


@given(st.dictionaries(st.binary(max_size=3) | st.just(b"\xff\xff"), st.binary(max_size=9), min_size=1, max_size=60))
def test_tables_of_many_blocks(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index_file, "_BLOCK_BYTES", 100)
        assert list(decode_index(encode_index(values.items()))) == sorted(values.items())


def test_strings_and_numbers(prefix):
    te.write_checkpoint(prefix, {"graph": b"\0\xff\0", "names": ["é", ""], "step": 7})
    assert {name: array.tolist() for name, array in contents(prefix).items()} == {
        "graph": b"\0\xff\0",
        "names": ["é".encode(), b""],
        "step": 7,
    }


def test_it_is_a_read_only_mapping_of_views(prefix):
    te.write_checkpoint(prefix, {"odd": np.ones(3, "u1"), "w": np.arange(6.0).reshape(2, 3)})
    checkpoint = pickle.loads(pickle.dumps(te.read_checkpoint(prefix.with_suffix(".index"))))
    assert "w" in checkpoint and "x" not in checkpoint and checkpoint.get("x") is None
    assert np.shares_memory(np.asarray(checkpoint["w"]), np.asarray(checkpoint["w"].T))
    assert te.gather(checkpoint["w"], [[1, 2], [0, 1]]).collect().tolist() == [5, 1]
    with pytest.raises(TypeError):
        checkpoint["x"] = 1
    with pytest.raises(FileNotFoundError, match="absent.index"):
        te.read_checkpoint(prefix.with_name("absent"))


def test_tensors_share_the_descriptor_of_their_shard(prefix):
    te.write_checkpoint(prefix, {str(i): i for i in range(100)})
    before = len(os.listdir("/dev/fd"))
    tensors = list(te.read_checkpoint(prefix).values())
    assert len(os.listdir("/dev/fd")) - before < 5 < len(tensors)


def test_bfloat16_is_a_source(prefix, engine):
    matrix = np.arange(40).reshape(10, 4).astype(ml_dtypes.bfloat16)
    te.write_checkpoint(prefix, {"m": matrix})
    stored = te.read_checkpoint(prefix)["m"]
    assert_same(te.gather(stored, [[7], [2], [7]], axes=(0,), engine=engine).collect(), matrix[[7, 2, 7]])


def test_a_sliced_variable_is_read_across_its_slices(prefix, engine):
    array = np.random.default_rng(0).random((9000, 70), "f4")
    write_sliced(prefix, array, [((0, 8200), (0, 3)), ((8200, 800), (0, None)), ((0, 8200), (3, 67))])
    tensor = pickle.loads(pickle.dumps(te.read_checkpoint(prefix)["v"]))
    assert_same(tensor.materialize(), array)
    assert_same(tensor[8100:8300, 1:5].T.materialize(), array[8100:8300, 1:5].T)
    assert_same(te.gather(tensor, [[8999], [3]], axes=(0,), engine=engine).collect(), array[[8999, 3]])


@pytest.mark.parametrize(
    ("slices", "message"),
    [([((0, 2),), ((1, 2),)], "overlap"), ([((0, 3),)], "do not cover"), ([((0, 2),), ((2, 9),)], "does not fit")],
)
def test_slices_must_cover_their_variable_once(prefix, slices, message):
    write_sliced(prefix, np.ones(4, "f4"), slices)
    with pytest.raises(te.FormatError, match=message):
        te.read_checkpoint(prefix)["v"]


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_tensor_is_verified_whenever_it_is_read_whole(prefix, is_sliced):
    array = np.ones((2, 3), "f4")
    if is_sliced:
        write_sliced(prefix, array, [((0, 1), (0, None)), ((1, 1), (0, None))])
    else:
        te.write_checkpoint(prefix, {"v": array})
    data = prefix.with_suffix(".data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:-1] + b"\0")
    tensor = te.read_checkpoint(prefix)["v"]
    assert tensor[0].materialize().tolist() == [1, 1, 1]
    copy = prefix.with_name("copy")
    for read in (np.asarray, lambda t: t.T.materialize(), lambda t: te.write_checkpoint(copy, {"v": t})):
        with pytest.raises(te.CorruptionError, match="'v' in .*model is damaged"):
            read(tensor)


def test_other_types_are_listed_and_big_endian_data_is_read(prefix):
    data = np.array([1, 2], ">i4").tobytes()
    entries = {b"": Header(1, True), b"a": Entry(3, (2,), 0, 0, 8, masked_crc([data])), b"iterator": Entry(21, (3,))}
    prefix.with_suffix(".index").write_bytes(encode_index((key, each.encode()) for key, each in entries.items()))
    prefix.with_suffix(".data-00000-of-00001").write_bytes(data)
    checkpoint = dict(te.read_checkpoint(prefix))
    assert np.asarray(checkpoint["a"]).tolist() == [1, 2] and checkpoint["iterator"].shape == (3,)
    with pytest.raises(te.FormatError, match="TensorFlow's type 21"):
        checkpoint["iterator"].materialize()


def test_a_tensor_larger_than_the_budget_is_streamed(prefix, tmp_path, engine):
    array = np.random.default_rng(0).random((2, 1500, 1000))
    stored = te.open_dense(zarr.create_array(tmp_path / "z", data=array, chunks=(2, 250, 250), compressors=None))
    te.write_checkpoint(prefix, {"w": stored[:, :2].T}, engine=engine)
    tracemalloc.start()
    te.write_checkpoint(prefix, {"w": stored, "t": stored.T}, engine=engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < engine.memory < array.nbytes
    assert_same(np.asarray(te.read_checkpoint(prefix)["w"]), array)
    assert_same(np.asarray(te.read_checkpoint(prefix)["t"]), array.T)


def test_urls():
    url = f"memory://{uuid.uuid4().hex}/model"
    te.write_checkpoint(url, {"a": np.arange(3), "b": 2.5, "c": b"x"}, shards=3)
    te.write_checkpoint(url, te.read_checkpoint(url), shards=2)
    assert {name: array.tolist() for name, array in contents(url).items()} == {"a": [0, 1, 2], "b": 2.5, "c": b"x"}


def test_replacing_removes_old_shards_and_never_mixes_versions(prefix):
    te.write_checkpoint(prefix, {"a": 1, "b": 2}, shards=2)
    old = te.read_checkpoint(prefix)
    mapped = old["a"]
    te.write_checkpoint(prefix, {"a": 3, "b": 4}, shards=2)
    assert np.asarray(mapped) == 1
    with pytest.raises(te.ConflictError, match="has been replaced"):
        old["b"]
    te.write_checkpoint(prefix, te.read_checkpoint(prefix))
    assert contents(prefix) == {"a": 3, "b": 4} and len(files(prefix.parent)) == 2


def failing(block):
    raise OSError("the source failed")


@pytest.mark.parametrize(
    ("tensors", "shards", "error", "message"),
    [
        ({"": 1}, 1, ValueError, "reserved"),
        ({"\0a": 1}, 1, ValueError, "reserved"),
        ({3: 1}, 1, TypeError, "must be a string"),
        ({"a": np.zeros(1, "M8[s]")}, 1, TypeError, "TensorFlow has no type"),
        ({"a": np.array([None])}, 1, TypeError, "Python objects"),
        ([1], 1, TypeError, "mapping"),
        ({"a": 1}, 0, ValueError, "shards must be"),
        ({"a": 1, "b": da.ones(2).map_blocks(failing, meta=np.ones(0))}, 2, OSError, "the source failed"),
    ],
)
def test_a_failed_write_leaves_the_old_checkpoint_alone(prefix, tensors, shards, error, message):
    te.write_checkpoint(prefix, {"old": 5}, shards=2)
    before = files(prefix.parent)
    with pytest.raises(error, match=message):
        te.write_checkpoint(prefix, tensors, shards=shards)
    assert files(prefix.parent) == before


def test_a_disk_that_fills_late_leaves_the_old_checkpoint_alone(prefix, monkeypatch):
    te.write_checkpoint(prefix, {"old": 5}, shards=2)
    before, synced = files(prefix.parent), []

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="space|full"):
        te.write_checkpoint(prefix, {"a": 1, "b": 2}, shards=2)
    assert files(prefix.parent) == before


def check_mutations(prefix):
    for file, original in files(prefix.parent).items():
        for data in mutations(original, len(original), 60):
            (prefix.parent / file).write_bytes(data)
            if not (data.startswith(original) and ".data" in file):
                with pytest.raises(DAMAGE):
                    contents(prefix)
        (prefix.parent / file).write_bytes(original)


def test_any_mutation_is_detected(prefix):
    te.write_checkpoint(prefix, {f"layer{i}/w": np.arange(i + 1.0) for i in range(18)} | {"s": ["ab", "c"]}, shards=2)
    check_mutations(prefix)


@pytest.mark.parametrize("name", ["object", "sliced", WILD[1]])
def test_any_mutation_of_a_sample_is_detected(samples, tmp_path, name):
    for file in [samples / f"tf/{name}.index", *(samples / "tf").glob(f"{name}.data-*")]:
        shutil.copyfile(file, tmp_path / file.name)
    check_mutations(tmp_path / os.path.basename(name))


@pytest.mark.parametrize("is_sliced", [False, True])
def test_mutated_entries_with_sound_checksums_allocate_nothing_large(prefix, is_sliced):
    if is_sliced:
        write_sliced(prefix, np.ones((4, 3), "f4"), [((0, 1), (0, None)), ((1, 3), (0, None))])
    else:
        te.write_checkpoint(prefix, {"a": np.ones((2, 3)), "e": np.ones((0, 2)), "s": [["ab"], ["c"]]})
    index, refused = prefix.with_suffix(".index"), 0
    values = dict(decode_index(index.read_bytes()))
    tracemalloc.start()
    for key, value in values.items():
        forged = [replace(Entry.decode(value), shape=(size, 3)).encode() for size in (2**33, 2**62) if key]
        for changed in [*forged, *mutations(value, len(key), 100)]:
            index.write_bytes(encode_index((values | {key: changed}).items()))
            try:
                assert all(array.size <= 12 for array in contents(prefix).values())
            except DAMAGE:
                refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 200 and peak < 2**23


@pytest.mark.parametrize("is_compressed", [False, True])
def test_mutated_blocks_with_sound_checksums_are_parsed_safely(is_compressed):
    entries = [(b"layer/%02d" % i, bytes(i)) for i in range(40)]
    builder, plain = index_file._BlockBuilder(16), bytearray()
    for entry in entries:
        builder.add(*entry)
    builder.append_to(plain)
    block = bytes(cramjam.snappy.compress_raw(plain[:-5]) if is_compressed else plain[:-5])

    def table_of(block):
        stored, index = block + bytes([is_compressed]), index_file._BlockBuilder(1)
        data = bytearray(stored + masked_crc([stored]).to_bytes(4, "little"))
        index.add(b"m", varint(0) + varint(len(block)))
        handles = index_file._BlockBuilder(1).append_to(data) + index.append_to(data)
        return bytes(data) + handles.ljust(40, b"\0") + index_file._MAGIC

    assert list(decode_index(table_of(block))) == entries
    refused = 0
    for changed in mutations(block, 0, 300):
        try:
            list(decode_index(table_of(changed)))
        except Malformed:
            refused += 1
    assert refused > 150
