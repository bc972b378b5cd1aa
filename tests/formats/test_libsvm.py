import bz2

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import tensor_engine as te
from tests.formats.entries import described, saved
from tests.support import assert_same

R = [[0, 0, 5], [3, 4, 0]]
LINES = "1 3:5\n-1 1:3 2:4 # note\n"


@pytest.mark.parametrize(
    "options",
    [{}, {"query_id": np.arange(600) // 7}, {"multilabel": True}, {"zero_based": True, "comment": "made here"}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_what_scikit_learn_writes(tmp_path, tiny, options):
    random, path = np.random.default_rng(0), tmp_path / "t.svm"
    cells = random.normal(size=(600, 20)) * (random.random((600, 20)) < 0.1)
    cells[200:400] = cells[-2:] = 0
    is_multilabel = "multilabel" in options
    labels = random.integers(0, 2, (600, 3)) if is_multilabel else random.normal(size=600)
    dump_svmlight_file(cells, labels, str(path), **{"zero_based": False, **options})
    expected = load_svmlight_file(path, multilabel=is_multilabel)[0].toarray()
    assert_same(te.read(path, engine=tiny).todense(), expected)
    packed = saved(tmp_path, "t.libsvm.bz2", bz2.compress(path.read_bytes()))
    assert_same(te.read(packed).todense(), expected)


@pytest.mark.parametrize("name", ["t.svm", "t.LIBSVM", "a9a", "train.txt"])
def test_it_is_recognised(tmp_path, name):
    assert described(te.read(saved(tmp_path, name, LINES))) == ((2, 3), "int64", {(0, 2): 5, (1, 0): 3, (1, 1): 4})


def test_options(tmp_path):
    path = saved(tmp_path, "t.csv", "2 3 1\n1 2:5\r\n\n1\t0:3  1:4")
    assert te.read(path, format="libsvm", skip_rows=1, index_base=0).todense().tolist() == R
    assert te.read(saved(tmp_path, "t.svm", LINES), shape=(3, 9)).shape == (3, 9)
    assert te.read(saved(tmp_path, "t.svm", "1\n0\n")).shape == (2, 0)


def test_the_rows_of_several_files_follow_each_other(tmp_path):
    for number, line in enumerate(LINES.splitlines()):
        saved(tmp_path, f"part-{number}.libsvm", line)
    assert te.read(tmp_path).todense().tolist() == R


def test_a_long_line(tmp_path):
    path = saved(tmp_path, "t.svm", "1 " + " ".join(f"{i}:0.25" for i in range(1, 50_001)))
    assert te.read(path).sum() == 12_500


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("1 0:3", {}, "line 3.*index_base=0"),
        ("1 2 3", {}, "line 3.*'2' is neither"),
        ("cat 1:3", {}, "line 3.*'cat'"),
        ("1 1:2:3", {}, "line 3.*'1:2:3'"),
        ("1 1:", {}, "line 3.*missing"),
        ("1 a:1", {}, "line 3.*'a'"),
        ("1 4:1", {"shape": (3, 3)}, "line 3.*size 3"),
        ("1", {"shape": (2, 3)}, "3 rows"),
    ],
)
def test_a_broken_file(tmp_path, line, options, message):
    with pytest.raises(te.FormatError, match=message):
        te.read(saved(tmp_path, "t.svm", LINES + line), **options)
