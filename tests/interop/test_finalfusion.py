"""Against the finalfusion package."""

import finalfusion
import numpy as np
import pytest
from finalfusion.metadata import Metadata
from finalfusion.norms import Norms
from finalfusion.storage import NdArray
from finalfusion.subword import ExplicitIndexer, FastTextIndexer, FinalfusionHashIndexer
from finalfusion.vocab import ExplicitVocab, FastTextVocab, FinalfusionBucketVocab, SimpleVocab

import tensor_engine as te
from tests.formats.test_finalfusion import quantized_file
from tests.support import assert_same

WORDS = ["cat", "Straße", "重み", ""]
METADATA = {"model": {"sizes": [1, 2], "rate": 0.05, "deep": {"on": True}}, "name": 'ü "x"\n'}
VOCABULARIES = {
    "bucket": lambda: FinalfusionBucketVocab(WORDS, FinalfusionHashIndexer(8, 2, 5)),
    "fasttext": lambda: FastTextVocab(WORDS, FastTextIndexer(301, 3, 6)),
    "explicit": lambda: ExplicitVocab(WORDS, ExplicitIndexer(["<do", "öße", "み重>", "og>"], 3, 6)),
}


@pytest.mark.parametrize("metadata", [None, {}, METADATA])
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize("shift", range(4))
def test_both_write_the_same_bytes_and_it_reads_them(tmp_path, shift, has_norms, metadata):
    words, random = [*WORDS, "x" * (1 + shift)], np.random.default_rng(0)
    matrix, norms = random.random((5, 7), "f4"), random.random(5, "f4") if has_norms else None
    extras = Norms(norms) if has_norms else None, None if metadata is None else Metadata(metadata)
    finalfusion.Embeddings(NdArray(matrix), SimpleVocab(words), *extras).write(tmp_path / "theirs")
    te.write_finalfusion(tmp_path / "ours", matrix, words, norms=norms, metadata=metadata)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    for mmap in (False, True):
        loaded = finalfusion.load_finalfusion(tmp_path / "ours", mmap=mmap)
        assert (loaded.vocab.words, loaded.metadata) == (words, metadata)
        assert_same(np.asarray(loaded.storage), matrix)


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_subword_vocabularies(tmp_path, kind):
    vocabulary = VOCABULARIES[kind]()
    matrix = np.random.default_rng(0).random((vocabulary.upper_bound, 5), "f4")
    finalfusion.Embeddings(NdArray(matrix), vocabulary).write(tmp_path / "theirs")
    ours = te.read_finalfusion(tmp_path / "theirs")
    te.write_finalfusion(tmp_path / "ours", ours.matrix, ours.words)
    if kind != "explicit":  # for which it writes too short a chunk length
        assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    theirs = finalfusion.load_finalfusion(tmp_path / "ours")
    assert ours.words == WORDS and theirs.vocab == vocabulary
    for word in [*WORDS, "dog", "Größe", "😀み重"]:
        np.testing.assert_allclose(ours[word], theirs[word], rtol=1e-5)


@pytest.mark.parametrize(("projected", "scaled"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_quantized_rows_decode_alike(tmp_path, projected, scaled):
    (tmp_path / "file").write_bytes(quantized_file(50, projected, scaled)[0])
    ours, theirs = te.read_finalfusion(tmp_path / "file"), finalfusion.load_finalfusion(tmp_path / "file")
    np.testing.assert_allclose(ours[ours.words], [theirs[word] for word in ours.words], rtol=1e-5)
