import pickle
import struct
import tracemalloc
import uuid

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.formats.damage import mutations
from tests.support import assert_same

SAMPLES = [
    *(f"generated/align{i}" for i in range(4)),
    *("python/embeddings", "python/ff_buckets", "python/simple_vocab", "rust/quantized"),
]


def strings(*texts):
    return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)


def framed(*chunks):
    """A file of chunks, each an id, the fields before the padding, and the data if there is any."""
    data = b"FiFu" + struct.pack(f"<II{len(chunks)}I", 0, len(chunks), *(chunk[0] for chunk in chunks))
    for number, head, *arrays in chunks:
        body = head + (bytes(4 - len(data) % 4) + b"".join(a.tobytes() for a in arrays) if arrays else b"")
        data += struct.pack("<IQ", number, len(body)) + body
    return data


def simple_vocabulary(count):
    return 1, struct.pack("<Q", count) + strings(*map(str, range(count)))


def plain_matrix(matrix):
    return 2, struct.pack("<QII", *matrix.shape, 10), matrix


def quantized_file(rows, projected, scaled):
    random = np.random.default_rng(rows)
    projection, centroids, scales = (random.random(shape, "f4") for shape in ((12, 12), (3, 5, 4), rows))
    codes = random.integers(0, 5, (rows, 3), "u1")
    matrix = np.hstack([centroids[book, codes[:, book]] for book in range(3)])
    matrix = (matrix @ projection.T if projected else matrix) * (scales[:, None] if scaled else 1)
    head = struct.pack("<IIIIIQII", projected, scaled, 3, 12, 5, rows, 1, 10)
    chunk = 4, head, *[projection] * projected, centroids, *[scales] * scaled, codes
    return framed(simple_vocabulary(rows), chunk), matrix


def subword_file(number):
    """Two words and four more rows, or six rows and no words for floret."""
    vocabulary = {
        3: struct.pack("<QIII", 2, 3, 4, 2) + strings("a", "é"),
        7: struct.pack("<QIII", 2, 3, 4, 4) + strings("a", "é"),
        8: struct.pack("<QQII", 2, 2, 3, 4)
        + strings("a", "é", "<ab")
        + struct.pack("<Q", 3)
        + strings("ab>")
        + struct.pack("<Q", 0),
        9: struct.pack("<IIQII", 3, 4, 6, 2, 77) + strings("<", ">"),
    }[number]
    return framed((number, vocabulary), plain_matrix(np.arange(12, dtype="f4").reshape(6, 2)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "vectors.fifu"


def write_again(path, embeddings):
    te.write_finalfusion(
        path, embeddings.matrix, embeddings.words, norms=embeddings.norms, metadata=embeddings.metadata
    )


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_give_their_expected_values(samples, name, mmap):
    embeddings = te.read_finalfusion(samples / f"fifu/{name}.fifu", mmap=mmap)
    expected = np.load(samples / f"fifu/{name}.expected.npz")
    assert_same(np.asarray(embeddings.matrix), expected["matrix"])
    assert embeddings.words == expected["words"].tolist()
    assert_same(embeddings.norms, expected.get("norms"))
    assert_same(embeddings[embeddings.words[1]], expected["matrix"][1])
    assert_same(embeddings[[1, 0, -1, 1]], expected["matrix"][[1, 0, -1, 1]])
    assert_same(embeddings.matrix[[1, 0, 1]], expected["matrix"][[1, 0, 1]])


@pytest.mark.parametrize("name", SAMPLES[:4])
def test_the_reference_librarys_files_are_written_byte_for_byte(samples, path, name):
    original = samples / f"fifu/{name}.fifu"
    write_again(path, te.read_finalfusion(original))
    assert path.read_bytes() == original.read_bytes()


def test_the_bare_quantized_sample_is_refused_and_reads_behind_a_header(samples, path):
    bare = samples / "fifu/rust/quantized_storage.bin"
    with pytest.raises(te.FormatError, match="does not start with 'FiFu'"):
        te.read_finalfusion(bare)
    chunk = bare.read_bytes()
    path.write_bytes(framed(simple_vocabulary(100), (4, chunk[12:48], np.frombuffer(chunk[52:], "u1"))))
    assert np.isfinite(te.read_finalfusion(path).matrix.materialize().reshape(100, 100)).all()


@given(st.lists(st.text(max_size=5), unique=True, max_size=6), st.integers(0, 3), st.booleans(), st.booleans())
def test_round_trip(tmp_path_factory, words, width, has_norms, mmap):
    path = tmp_path_factory.mktemp("round") / "file"
    matrix = np.random.default_rng(width).random((len(words), width), "f4")
    norms = np.arange(len(words), dtype="f4") if has_norms else None
    te.write_finalfusion(path, matrix, iter(words), norms=norms)
    embeddings = te.read_finalfusion(path, mmap=mmap)
    assert (embeddings.words, embeddings.metadata, len(embeddings)) == (words, None, len(words))
    assert_same(embeddings.norms, norms)
    assert_same(embeddings.matrix.materialize(), matrix)
    assert_same(embeddings[words[::-1]], matrix[::-1])


def test_a_mapped_matrix_is_a_view_of_the_file_and_a_read_one_is_not(path):
    te.write_finalfusion(path, [[1.0]], ["a"])
    mapped, read = te.read_finalfusion(path), te.read_finalfusion(path, mmap=False)
    with open(path, "r+b") as file:
        file.seek(-4, 2)
        file.write(struct.pack("<f", 2))
    assert (mapped["a"][0], read["a"][0]) == (2, 1)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(("projected", "scaled"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_quantized_rows_are_decoded_and_joined(path, engine, projected, scaled, mmap):
    data, matrix = quantized_file(50_000 if projected and scaled else 3000, projected, scaled)
    path.write_bytes(data)
    embeddings = te.read_finalfusion(path, mmap=mmap)
    rows = np.random.default_rng(0).integers(0, len(matrix), 500)
    joined = te.gather(pickle.loads(pickle.dumps(embeddings.matrix)), rows[:, None], axes=(0,), engine=engine)
    for actual in (joined.collect(), embeddings[rows], embeddings.matrix.materialize()[rows]):
        np.testing.assert_allclose(actual, matrix[rows], rtol=1e-5, strict=True)


def test_a_code_beyond_the_codebook_is_an_error(path):
    path.write_bytes(quantized_file(4, 0, 0)[0][:-1] + b"\x05")
    with pytest.raises(te.FormatError, match="code 5 for a codebook of 5"):
        te.read_finalfusion(path)[3]


@pytest.mark.parametrize("number", [3, 7, 8, 9])
def test_subword_vocabularies_are_read_and_written_back(path, number):
    path.write_bytes(data := subword_file(number))
    embeddings = te.read_finalfusion(path)
    assert embeddings.words == ([] if number == 9 else ["a", "é"])
    assert embeddings[5].tolist() == [10, 11]
    write_again(path, embeddings)  # over the file that is mapped
    assert path.read_bytes() == data


def test_an_unknown_word_is_made_of_its_ngrams(path):
    path.write_bytes(subword_file(8))
    embeddings = te.read_finalfusion(path)
    np.testing.assert_allclose(embeddings[["ab", "é"]], [np.array([14, 16]) / np.hypot(14, 16), [2, 3]], rtol=1e-6)
    assert "ab" not in embeddings
    with pytest.raises(KeyError, match="'xyz' is not in the vocabulary"):
        embeddings["xyz"]
    with pytest.raises(IndexError, match="Row 6 is outside"):
        embeddings[[0, 6]]
    with pytest.raises(TypeError, match="got 1.5"):
        embeddings[1.5]


def test_metadata_reads_back_or_is_refused(path):
    metadata = {"model": {"rate": np.float32(0.5), "sizes": (1, 2)}, "name": 'ü "x"\n'}
    te.write_finalfusion(path, [[1]], ["a"], metadata=metadata)
    assert te.read_finalfusion(path).metadata == {"model": {"rate": 0.5, "sizes": [1, 2]}, "name": 'ü "x"\n'}
    te.write_finalfusion(path, [[1]], ["a"], metadata="mixed = [1, 'a']")
    assert te.read_finalfusion(path).metadata == {"mixed": [1, "a"]}
    for lossy in ({"a": None}, {1: 2}, {"a": object()}):
        with pytest.raises(ValueError, match="would not read back"):
            te.write_finalfusion(path, [[1]], ["a"], metadata=lossy)


@pytest.mark.parametrize("chunks", [(500, 128), (20_000, 16)])
def test_a_matrix_larger_than_the_budget_is_streamed(path, tmp_path, engine, chunks):
    matrix = np.random.default_rng(0).random((20_000, 128))
    stored = zarr.create_array(tmp_path / "z", data=matrix, chunks=chunks, compressors=None)
    words = list(map(str, range(len(matrix))))
    te.write_finalfusion(path, stored[:2], words[:2], engine=engine)
    tracemalloc.start()
    te.write_finalfusion(path, tmp_path / "z", words, engine=engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < engine.memory < matrix.nbytes
    assert_same(np.asarray(te.read_finalfusion(path).matrix), matrix.astype("f4"))


def test_urls():
    url = f"memory://{uuid.uuid4().hex}/vectors.fifu"
    te.write_finalfusion(url, np.eye(3), list("abc"), norms=[1, 2, 3])
    assert te.read_finalfusion(url)[["c", "a"]].tolist() == [[0, 0, 1], [1, 0, 0]]


def failing(block):
    raise OSError("the source failed")


@pytest.mark.parametrize(
    ("matrix", "words", "norms", "error", "message"),
    [
        (np.ones((2, 2)), ["a"], None, ValueError, r"shape \(2, 2\), and the words need \(1, width\)"),
        (np.ones(2), ["a", "b"], None, ValueError, "width"),
        (np.ones((2, 2)), ["a", "a"], None, ValueError, "'a' occurs 2 times"),
        (np.ones((2, 2)), "ab", None, TypeError, "list of strings"),
        (np.ones((2, 2)), ["a", 3], None, TypeError, "Word 1 is 3"),
        (np.ones((1, 2), complex), ["a"], None, TypeError, "complex128"),
        (np.ones((1, 2)), ["a"], [1, 2], ValueError, r"norms has shape \(2,\)"),
        ([[1e300]], ["a"], None, OverflowError, "too large for float32"),
        (da.ones((1, 2)).map_blocks(failing, meta=np.ones((0, 0))), ["a"], None, OSError, "the source failed"),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(path, matrix, words, norms, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        te.write_finalfusion(path, matrix, words, norms=norms)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_every_cut_is_an_error(path):
    te.write_finalfusion(path, np.eye(2), ["a", "bc"], norms=[1, 2], metadata={"k": 1})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(te.FormatError, match="vectors.fifu"):
            te.read_finalfusion(path)


def check_mutations(path, original):
    """The format has no checksums, so damage to words and values can pass. Nothing else may happen."""
    refused = 0
    tracemalloc.start()
    for number, data in enumerate(mutations(original, len(original), 200)):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            embeddings = te.read_finalfusion(path, mmap=number % 2 == 0)
            assert len(embeddings.matrix.materialize()) >= len(embeddings.words)
        except te.FormatError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 100 and peak < 2**23


@pytest.mark.parametrize("data", [*map(subword_file, (3, 7, 8, 9)), quantized_file(9, 1, 1)[0]], ids=range(5))
def test_mutations(path, data):
    check_mutations(path, data)


@pytest.mark.parametrize("name", SAMPLES[3:])
def test_mutations_of_samples(samples, path, name):
    check_mutations(path, (samples / f"fifu/{name}.fifu").read_bytes())
