"""Axes that share their labels, and the operations that pair positions of two axes."""

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.store.test_labels import cells

PAIRING = [
    np.diagonal,
    te.triu,
    te.tril,
    lambda t: te.topk(t, 1, exclude="diagonal"),
    lambda t: t + t.T,
    lambda t: t @ t,
]


def graph(edges, engine, **options):
    return te.from_table(
        pd.DataFrame(list(map(list, edges)), columns=["src", "dst"]), ["src", "dst"], engine=engine, **options
    )


@pytest.mark.parametrize("call", PAIRING)
@pytest.mark.parametrize("edges", [["ab", "bc", "cd"], ["ax", "by"]])
def test_ends_with_labels_of_their_own_are_not_paired(engine, call, edges):
    with pytest.raises(ValueError, match="shared="):
        call(graph(edges, engine))


def test_given_labels_are_paired_unless_one_stands_elsewhere(engine):
    t = te.asarray([[1, 2, 3], [4, 5, 6]], engine=engine)
    for columns in ("abc", "xyz"):
        assert t.with_labels({"row": list("ab"), "column": list(columns)}).diagonal().todense().tolist() == [1, 5]
    shifted = t.with_labels({"row": list("bc"), "column": list("abc")})
    with pytest.raises(ValueError, match="'b' and 'a'"):
        shifted.diagonal()
    assert shifted.with_labels({"column": None}).diagonal().todense().tolist() == [1, 5]


def test_shared_labels_stay_equal(engine, tmp_path):
    t = graph(["bc", "cd", "de"], engine, shared=("src", "dst"))
    assert t.diagonal().nnz == 0 and te.triu(t, 1).nnz == te.topk(t, 1, exclude="diagonal").nnz == 3
    t.T.T.with_labels(dims=["from", "to"]).with_labels(dims=["src", "dst"]).save(tmp_path / "t")
    t = te.open(tmp_path / "t", engine=engine).append(graph(["za", "ba"], engine)).delete(dst="d")
    t = t.append(graph(["yy"], engine, shared=[("dst", "src")]), axis="src")
    assert t.labels["src"].tolist() == t.labels["dst"].tolist() == list("bceazy")
    assert set(cells(t)) == set(map(tuple, ["bc", "za", "ba", "yy"])) and cells(t.diagonal()) == {("y",): 1}
    rows = t.drop(src="b").save(tmp_path / "rows").append(graph(["xb"], engine))
    assert (rows.labels["src"].tolist(), rows.labels["dst"].tolist()) == (list("ceazyx"), list("bceazy"))


def test_shared_labels_that_do_not_fit(tiny):
    ends = np.random.default_rng(0).integers(0, 1500, (2000, 4))
    frame = pd.DataFrame({"a": ends[:, 0].astype(str), "b": ends[:, 1], "c": ends[:, 2].astype(str), "d": ends[:, 3]})
    frame = frame.astype({"c": "category", "d": "i2"})
    t = te.from_table(frame, list("abcd"), shared=[("a", "c"), ("d", "b")], engine=tiny)
    assert t.labels["a"].tolist() == t.labels["c"].tolist() == sorted({*frame.a, *frame.c})
    assert t.labels["b"].tolist() == t.labels["d"].tolist() == sorted({*frame.b, *frame.d})
    assert set(cells(t)) == set(frame.itertuples(index=False, name=None))


def test_an_option_of_one_shared_column_holds_for_both(engine):
    t = graph(["ab"], engine, shared=("src", "dst"), labels={"dst": list("cba")})
    assert t.todense().tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]
    stays = pd.DataFrame({"src": pd.to_datetime(["2026-01-01 10:00"]), "dst": pd.to_datetime(["2026-01-03"])})
    t = te.from_table(stays, ["src", "dst"], bins={"src": "1D"}, shared=("src", "dst"), engine=engine)
    assert t.todense().tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("edges", "options", "error", "message"),
    [
        (["ab"], {"shared": "src"}, ValueError, "two or more of the dims"),
        (["ab"], {"shared": ("src", "to")}, ValueError, "two or more of the dims"),
        (["ab"], {"shared": [("src", "dst"), ("dst", "src")]}, ValueError, "no column twice"),
        (["ab"], {"labels": {"src": list("ab"), "dst": list("ba")}}, ValueError, "only one of them"),
        ([("a", 1)], {}, TypeError, "cannot share labels.*types="),
        ([(2**53 + 1, 0.5)], {}, te.CoordinateError, "Row 0: 9007199254740993 cannot be held"),
    ],
)
def test_bad_sharing(engine, edges, options, error, message):
    with pytest.raises(error, match=message):
        graph(edges, engine, **{"shared": ("src", "dst"), **options})
