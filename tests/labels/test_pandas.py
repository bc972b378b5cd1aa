"""Handing tensors to pandas, and taking 1-D tensors as annotations and groups."""

import warnings

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.labels.examples import KINDS

COUNTS = np.array([[0, 1, 2], [3, 0, 0], [0, 0, 4], [5, 6, 0]])


@pytest.fixture
def t(engine):
    return te.asarray(COUNTS, engine=engine).with_labels({"obs": list("abcd"), "var": list("xyz")})


@pytest.mark.parametrize("kind", KINDS)
def test_labels_of_each_kind_become_the_index(t, kind):
    t = t.with_labels({"obs": KINDS[kind]})
    frame = (t + 1).to_pandas()
    assert frame.index.equals(t.labels["obs"]) and frame.columns.tolist() == list("xyz") and frame.columns.name == "var"
    assert np.array_equal(frame, COUNTS + 1)
    pd.testing.assert_series_equal((t + 1).sum("var").to_pandas(), frame.sum(axis=1))


def test_axes_without_labels_are_numbered(engine):
    pd.testing.assert_frame_equal(te.asarray(COUNTS, engine=engine).to_pandas(), pd.DataFrame(COUNTS))
    with pytest.raises(ValueError, match="has 3.*to_table"):
        te.zeros((2, 2, 2)).to_pandas()
    with pytest.raises(te.BudgetError, match="to_table"):
        te.zeros((10**9, 10**9)).to_pandas()


WAYS = {
    "new column": lambda obs, n: obs.__setitem__("n", n),
    "old column": lambda obs, n: obs.__setitem__("old", n),
    "loc, new": lambda obs, n: obs.loc.__setitem__((slice(None), "n"), n),
    "loc, old": lambda obs, n: obs.loc.__setitem__((slice(None), "old"), n),
    "loc, objects": lambda obs, n: obs.loc.__setitem__((slice(None), "text"), n),
    "insert": lambda obs, n: obs.insert(0, "n", n),
    "assign": lambda obs, n: obs.assign(n=n),
    "frame": lambda obs, n: pd.DataFrame({"n": n}, obs.index),
    "frame beside a series": lambda obs, n: pd.DataFrame({"old": obs.old, "n": n}),
    "frame of it": lambda obs, n: pd.DataFrame(n, obs.index),
    "series": lambda obs, n: pd.Series(n, obs.index),
    "series of objects": lambda obs, n: pd.Series(n, obs.index, object),
    "series of nullables": lambda obs, n: pd.Series(n, obs.index, "Int64"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_is_refused_as_a_column(t, way):
    """The frame's rows are in another order, so values that went by position would be under the wrong labels."""
    obs = pd.DataFrame({"old": 0, "text": "w"}, list("dcba"))
    with warnings.catch_warnings(action="ignore"), pytest.raises(TypeError, match=r"to_pandas\(\)"):
        WAYS[way](obs, t.sum("var"))
    assert obs.old.tolist() == [0] * 4 and obs.text.tolist() == ["w"] * 4


def test_the_advice_puts_values_under_their_labels(t):
    obs = pd.DataFrame(index=list("dcba"))
    obs["n"] = t.sum("var").to_pandas()
    assert obs.n.to_dict() == {"d": 11, "c": 4, "b": 3, "a": 3}


def test_a_tensor_can_still_be_iterated_over(t):
    assert [row.todense().tolist() for row in t] == COUNTS.tolist() and list(t.sum("var")) == [3, 3, 4, 11]


def test_a_tensor_as_an_annotation_and_as_groups(t):
    totals, is_deep = t.sum("var"), t.max("var") > 3
    columns = {"n": totals, "deep": is_deep, "half": totals.astype("f2"), "bare": te.asarray([1, 0, 0, 2]), "one": 1}
    expected = {"n": [3, 3, 4, 11], "deep": [False, False, True, True], "half": [3, 3, 4, 11], "bare": [1, 0, 0, 2]}
    assert t.with_labels(annotations={"obs": columns}).annotations["obs"].to_dict("list") == expected | {"one": [1] * 4}
    frame = t.to_pandas()
    for by, same in (totals, totals.to_pandas()), ([is_deep, totals], [is_deep.to_pandas(), totals.to_pandas()]):
        found, expected = t.groupby("obs", by).sum().to_pandas(), frame.groupby(same).sum()
        pd.testing.assert_frame_equal(found, expected, check_names=False)
    assert t.with_labels({"obs": totals}).labels["obs"].tolist() == [3, 3, 4, 11]


@pytest.mark.parametrize(
    "use",
    [
        lambda t, n: t.with_labels(annotations={"obs": {"n": n}}),
        lambda t, n: t.groupby("obs", n),
        lambda t, n: t.groupby("obs", [np.zeros(4), n]),
    ],
)
def test_a_tensor_with_other_labels_is_refused(t, use):
    backwards = t[::-1].sum("var")
    with pytest.raises(ValueError, match="label 'd' at position 0, but 'obs' has 'a'.*sel"):
        use(t, backwards)
    use(t, backwards.sel(obs=t.labels["obs"]))
    with pytest.raises(ValueError, match="has 3 labels, but 'obs' has 4"):
        use(t, t.sum("obs"))
    with pytest.raises(ValueError, match=r"must have one axis.*\(4, 1\)"):
        use(t, t.sum("var", keepdims=True))
