"""Against TensorFlow. It runs in another process, which a malformed index could abort."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tensor_engine as te
from tests.support import assert_same, run_python

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16]
NARROW = [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.uint4]


def counted(count):
    random = np.random.default_rng(count)
    return {
        f"layer{i:02}/w": random.integers(-9, 99, (i % 3 + 1,) * (i % 4)).astype(DTYPES[i % 15]) for i in range(count)
    }


CASES = {
    **{f"{count} tensors": (counted(count), 1) for count in range(1, 65)},
    "names": ({name: np.arange(2) for name in ["é", "e\u0301", "重み/a", "重み/b", "😀", "\uffff", "z", "a b"]}, 1),
    "shards": (counted(20), 3),
    "more shards than tensors": (counted(2), 4),
    "several blocks": ({f"{i:04}/{'k' * 700}": np.array(i) for i in range(1200)}, 1),
    "shapes": ({"empty": np.ones((3, 0, 2)), "large": np.arange(2.0**21).reshape(2**10, -1).T}, 1),
    "strings": ({"scalar": np.array(b"\0\xff", object), "matrix": np.array([[b"a" * 300], [b""]], object)}, 1),
}

PROGRAM = """
    import pickle, sys
    import numpy as np, tensorflow as tf

    folder = sys.argv[1]
    cases = pickle.load(open(f"{folder}/cases", "rb"))
    loaded = {}
    for case, (tensors, _) in cases.items():
        reader = tf.train.load_checkpoint(f"{folder}/ours/{case}")
        loaded[case] = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        names, values = list(tensors), [tf.constant(array) for array in tensors.values()]
        tf.raw_ops.SaveV2(
            prefix=f"{folder}/theirs/{case}", tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )
    kinds = tf.train.load_checkpoint(f"{folder}/ours/narrow").get_variable_to_dtype_map()
    loaded["narrow"] = {name: kind.name for name, kind in kinds.items()}
    pickle.dump(loaded, open(f"{folder}/loaded", "wb"))

    big = np.arange(70_000 * 3, dtype="f4").reshape(-1, 3)
    specs = ["70000 3 0,9000:-", "70000 3 9000,61000:0,1", "70000 3 9000,61000:1,2", "3 0,1", "3 1,2"]
    tf.raw_ops.SaveV2(
        prefix=f"{folder}/theirs/slices",
        tensor_names=["é/v"] * 3 + ["text"] * 2,
        shape_and_slices=specs,
        tensors=[big[:9000], big[9000:, :1], big[9000:, 1:], tf.constant(["a"]), tf.constant(["bc", ""])],
    )
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=200_000)
    model = tf.train.Checkpoint(v=tf.Variable(big), iterator=iter(tf.data.Dataset.range(5)))
    model.write(f"{folder}/theirs/variant")
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(v=tf.Variable(big)).write(f"{folder}/theirs/policy", options=options)
"""
BIG = np.arange(70_000 * 3, dtype="f4").reshape(-1, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After TensorFlow has loaded each case as it was written here, and has written it too."""
    folder = tmp_path_factory.mktemp("checkpoints")
    (folder / "ours").mkdir()
    for case, (tensors, shards) in CASES.items():
        te.write_checkpoint(folder / "ours" / case, tensors, shards=shards)
    te.write_checkpoint(folder / "ours/narrow", {np.dtype(each).name: np.ones(3, each) for each in NARROW})
    (folder / "cases").write_bytes(pickle.dumps(CASES))
    run_python(PROGRAM, folder)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return pickle.loads((folder / "loaded").read_bytes())


@pytest.mark.parametrize("case", CASES)
def test_each_reads_what_the_other_writes(folder, loaded, case):
    tensors, shards = CASES[case]
    theirs = te.read_checkpoint(folder / "theirs" / case)
    assert sorted(loaded[case]) == sorted(theirs) == sorted(tensors)
    for name, array in tensors.items():
        assert_same(np.asarray(loaded[case][name], object if array.dtype == object else None), array)
        assert_same(theirs[name].materialize(), array)
    for suffix in (".index", ".data-00000-of-00001") if shards == 1 else ():
        assert (folder / f"ours/{case}{suffix}").read_bytes() == (folder / f"theirs/{case}{suffix}").read_bytes()


def test_the_large_index_has_several_blocks(folder):
    assert (folder / "ours/several blocks.index").stat().st_size > 3 * 2**18


def test_narrow_types_keep_their_names(loaded):
    assert loaded["narrow"] == {np.dtype(each).name: np.dtype(each).name for each in NARROW}


def test_sliced_variables(folder):
    slices = te.read_checkpoint(folder / "theirs/slices")
    assert_same(slices["é/v"].materialize(), BIG)
    assert slices["text"].tolist() == [b"a", b"bc", b""]
    assert len(list(folder.glob("theirs/policy.data-*"))) > 3
    assert_same(np.asarray(te.read_checkpoint(folder / "theirs/policy")["v/.ATTRIBUTES/VARIABLE_VALUE"]), BIG)


def test_a_variant_does_not_stop_the_listing(folder):
    tensors = dict(te.read_checkpoint(folder / "theirs/variant"))
    assert any(name.startswith("iterator") for name in tensors)
    assert_same(np.asarray(tensors["v/.ATTRIBUTES/VARIABLE_VALUE"]), BIG)
