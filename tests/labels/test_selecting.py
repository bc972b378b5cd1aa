"""sel, drop on a lazy tensor, and to_table."""

import datetime

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.labels.examples import CUBE, KINDS, assert_like, cube


def vector(labels, engine=None):
    """Each cell holds its position, counted from 1."""
    return te.asarray(np.arange(1, len(labels) + 1), engine=engine).with_labels({"x": labels})


def picked(t, wanted):
    found = t.sel(x=wanted)
    return (found.todense() - 1).tolist() if isinstance(found, te.SparseTensor) else found - 1


@pytest.mark.parametrize(
    "wanted",
    [
        {"user": "bo"},
        {"user": ["bo", "cy", "bo"], "item": [40, 30, 20]},
        {"user": slice("ann", None), "item": 10, "day": slice("2026-01-31", "2026-02-02")},
        {"day": "2026-02"},
        {"day": "2026-02-01", "item": []},
        {"day": ["2026-02-03", "2026-01-30"], "item": np.array([True, False, True, True])},
        {"day": slice(None, None, -2)},
    ],
)
def test_as_in_xarray(tiny, wanted):
    assert_like(cube(tiny).sel(**wanted), CUBE.sel(wanted))
    assert_like(cube(tiny).sel(wanted), CUBE.sel(wanted))


@pytest.mark.parametrize("kind", KINDS)
def test_each_label_finds_itself(engine, kind):
    index = KINDS[kind]
    t, codes = vector(index, engine), pd.factorize(index)[0]
    expected = [np.flatnonzero(codes == code).tolist() for code in codes]
    for label, positions in zip(index, expected, strict=True):
        assert picked(t, label) == (positions if len(positions) > 1 else positions[0])
    assert picked(t, index[::-1]) == [position for positions in expected[::-1] for position in positions]


def test_slices_go_by_value(engine):
    times = pd.to_datetime(["2026-01-31 18:00", "2025-12-31 00:00", None, "2026-02-01 00:00", "2026-01-01 00:00"])
    for index in (times, times.tz_localize("Asia/Tokyo"), times.to_period("h"), pd.CategoricalIndex(times)):
        t = vector(index, engine)
        assert picked(t, slice("2026-01-01", "2026-01-31")) == picked(t, "2026-01") == [0, 4]
        assert picked(t, slice(None, "2025-12-31")) == [1] and picked(t, slice("2027", None)) == []
    assert picked(vector(times), slice(datetime.date(2026, 1, 2), datetime.date(2026, 1, 31))) == [0]
    assert picked(vector([5, 1, 9, 3]), slice(2.5, 5)) == [0, 3] and picked(vector([5, 1, 9]), slice(9, 1)) == []
    assert picked(vector([90, 60, 30, 0]), slice(60, 30)) == [1, 2]
    assert picked(vector(np.array([0.3, 0.1, 0.2], "f4")), slice(0.1, 0.2)) == [1, 2]
    assert picked(vector(np.array([0.3, 0.1], "f4")), 0.1) == 1
    assert picked(vector(["ab", "b", "ca", "d"]), slice("a", "c")) == [0, 1]
    bins = vector(pd.IntervalIndex.from_breaks([0, 10, 20, 30], "left"))
    assert (picked(bins, 10), picked(bins, [25, 3]), picked(bins, slice(5, 10))) == (1, [2, 0], [0, 1])


@pytest.mark.parametrize(
    ("labels", "wanted", "named"),
    [
        (["a", "b"], "z", "'z' is no label of 'x'"),
        (["a", "b"], ["a", "y", "z"], r"'y' \(and 1 more\)"),
        (["a", "b"], ["a", 1], "1 is no label"),
        (["b", "a"], slice("a", "c"), "'c'"),
        ([1, 2], "1", "'1'.*int64"),
        ([1, 2], 1.5, "1.5"),
        ([1, 2], slice("a", None), "'a'"),
        (pd.date_range("2026", periods=2), "2027-01-01", "2027-01-01"),
        (pd.date_range("2026", periods=2), "soon", "soon"),
        (pd.date_range("2026", periods=2), 0, "0 is no label"),
    ],
)
def test_an_unknown_label_is_named(engine, labels, wanted, named):
    with pytest.raises(KeyError, match=named):
        vector(labels, engine).sel(x=wanted)


def test_annotations_masks_and_positions(engine):
    t = vector(list("abab"), engine).with_labels(annotations={"x": {"source": list("ppqq"), "n": [4, 3, 2, 1]}})
    assert t.sel(x="a", source="q").todense().tolist() == [3] and t.sel(n=slice(2, 3)).todense().tolist() == [2, 3]
    assert picked(t, t > 2) == picked(t, t.annotations["x"].source == "q") == [2, 3]
    assert te.asarray([7, 8, 9], engine=engine).sel(dim_0=[2, 0]).todense().tolist() == [9, 7]
    with pytest.raises(KeyError, match="no axis 'y'"):
        t.sel(y=1)


def test_many_labels_are_searched_a_stretch_at_a_time(tiny):
    names = [f"id-{number % 1500}" for number in range(2000)]
    assert picked(vector(names, tiny), ["id-1499", "id-7"]) == [1499, 7, 1507]


def test_drop_is_lazy_unless_the_tensor_is_stored(engine):
    expected = CUBE.copy()
    expected.loc[{"user": ["cy", "bo"], "day": slice(None, "2026-01-31")}] = 0
    assert_like(cube(engine).drop(user=["bo", "cy"], day=slice(None, "2026-01-31")), expected)
    with pytest.raises(TypeError, match="Say what to drop"):
        cube(engine).drop()


def test_to_table(tiny):
    expected = CUBE.to_series()
    found = cube(tiny).to_table().to_pandas()
    pd.testing.assert_frame_equal(found, expected[expected != 0].rename("value").reset_index())
    for kind in ("category", "cut", "zone", "period", "interval", "date"):
        table = vector(KINDS[kind], tiny).to_table()
        assert pd.Index(table.to_pandas().x).dropna().tolist() == KINDS[kind].dropna().tolist()
    assert vector(KINDS["levels"], tiny)[None].to_table().schema.names == ["dim_0", "letter", "x_1", "value"]
