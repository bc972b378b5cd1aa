"""sel, drop and to_table."""

import datetime

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.labels.examples import CUBE, KINDS, assert_like, cube
from tests.support import entries_of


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
        (["a", "b"], "z", "'z' is not a label of 'x'"),
        (["a", "b"], ["a", "y", "z"], r"'y' \(and 1 more\)"),
        (["a", "b"], ["a", 1], "1 is not a label"),
        (["b", "a"], slice("a", "c"), "'c'"),
        ([1, 2], "1", "'1'.*int64"),
        ([1, 2], 1.5, "1.5"),
        ([1, 2], slice("a", None), "'a'"),
        (pd.date_range("2026", periods=2), "2027-01-01", "2027-01-01"),
        (pd.date_range("2026", periods=2), "soon", "soon"),
        (pd.date_range("2026", periods=2), 0, "0 is not a label"),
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


def test_drop_as_in_xarray(tiny):
    expected = CUBE.drop_sel(user=["bo", "cy"], day=CUBE.day[[1, 3]], item=[10])
    assert_like(cube(tiny).drop(user=["bo", "cy"], day=["2026-02-02", "2026-01-31"], item=10), expected)
    assert_like(cube(tiny).drop(item=20).drop(day="2026-02-01").T[::-1, 1:], CUBE[:, [1, 3], [0, 1, 3, 4]].T[::-1])
    with pytest.raises(TypeError, match="Say what to drop"):
        cube(tiny).drop()


def test_drop_leaves_a_store_as_it_is(engine, tmp_path):
    stored = cube(engine).save(tmp_path / "t")
    train = stored.drop(day="2026-02-01")
    assert te.open(tmp_path / "t").version == 1 and train.version is None
    assert_like(train.mean("day"), CUBE.drop_sel(day="2026-02-01").mean("day"))
    with pytest.raises(ValueError, match="call delete"):
        train.append(train)


def test_dropping_from_a_huge_axis_holds_only_what_goes(engine):
    t = te.from_coords([[5, 0], [2**40, 1], [2**50, 1]], [1, 2, 3], (2**60, 2), engine=engine)
    assert entries_of(t.drop(dim_0=[7, 2**40])) == {(5, 0): 1, (2**50 - 2, 1): 3}
    assert entries_of(t.drop(dim_0=slice(6, 2**41))) == {(5, 0): 1, (2**50 - 2**41 + 6, 1): 3}


def test_an_annotation_selects_in_the_order_of_the_list(engine):
    notes = {"symbol": ["CD4", "CD8A", "MS4A1", "CD4"], "kind": list("ppqq")}
    t = vector(list("abcd"), engine).with_labels(annotations={"x": notes})
    assert t.sel(symbol=["MS4A1", "CD4"]).labels["x"].tolist() == list("cad")
    assert t.sel(kind="q", symbol=["CD4", "MS4A1"]).labels["x"].tolist() == list("dc")
    assert t.sel(x=slice("a", "c"), symbol=["MS4A1", "CD4"]).labels["x"].tolist() == list("ca")
    assert t.sel(symbol=["MS4A1", "CD4"], x=["a", "c"]).labels["x"].tolist() == list("ac")


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (np.array([3, 2**64 - 1], "u8"), -1),
        (np.array([3, -1]), 2**64 - 1),
        (np.array([3, 44], "i1"), 300),
        (np.array([3, 2**53 + 1]), float(2**53)),
        (np.array([3.0, 2**53]), 2**53 + 1),
        (np.array([3, np.inf], "f4"), 1e300),
        (np.array([3, 0], "f4"), 1e-60),
        (np.array([3, 2**24], "f4"), 2.0**24 + 1),
        (np.array([3, 1], "m8[s]"), pd.Timedelta("1500ms")),
        (np.array(["2026-01-01", "9999-12-31"], "M8[s]"), pd.Timestamp("2026-01-01 00:00:00.5")),
        (pd.date_range("2026", periods=2), np.datetime64("2610-07-22T23:34:33", "s")),
    ],
)
def test_no_label_is_matched_through_a_cast_that_loses_something(engine, labels, wanted):
    t = vector(labels, engine)
    for call in (t.sel, t.drop):
        for each in (wanted, [wanted], np.array([wanted])):
            with pytest.raises(KeyError, match="is not a label"):
                call(x=each)


def test_times_beyond_the_range_of_nanoseconds_are_found(engine):
    t = vector(np.array(["2026-01-01", "9999-12-31", "1500-06-01T12"], "M8[s]"), engine)
    assert picked(t, [pd.Timestamp("2026-01-01")]) == picked(t, pd.date_range("2026", periods=1)) == [0]
    assert picked(t, ["9999-12-31", "2026-01-01"]) == [1, 0] and picked(t, pd.Timestamp("9999-12-31")) == 1
    assert picked(t, "9999-12-31") == 1 and picked(t, "1500") == picked(t, slice(None, "1500-06-01")) == [2]
    assert picked(t, datetime.date(1500, 6, 1)) == 2


def test_to_table(tiny):
    expected = CUBE.to_series()
    found = cube(tiny).to_table().to_pandas()
    pd.testing.assert_frame_equal(found, expected[expected != 0].rename("value").reset_index())
    for kind in ("category", "cut", "zone", "period", "interval", "date"):
        table = vector(KINDS[kind], tiny).to_table()
        assert pd.Index(table.to_pandas().x).dropna().tolist() == KINDS[kind].dropna().tolist()
    assert vector(KINDS["levels"], tiny)[None].to_table().schema.names == ["dim_0", "letter", "x_1", "value"]


def test_a_slice_of_ordered_categories_needs_no_rows_at_its_ends(engine):
    sizes = pd.Categorical(["XL", "S", "L"], ["XS", "S", "M", "L", "XL"], ordered=True)
    t = te.from_table(pd.DataFrame({"x": sizes}), "x", engine=engine)
    for ends, expected in [
        (("M", None), ["L", "XL"]),
        (("XS", "M"), ["S"]),
        (("M", "M"), []),
        (("S", "L"), ["S", "L"]),
    ]:
        assert t.sel(x=slice(*ends)).labels["x"].tolist() == expected
    with pytest.raises(KeyError, match="'XXL'"):
        t.sel(x=slice("M", "XXL"))


@pytest.mark.parametrize("kind", KINDS)
def test_drop_can_ignore_what_is_absent(engine, kind):
    index = KINDS[kind].dropna().unique()
    t = vector(index[1:], engine)
    assert t.drop(x=index[0], errors="ignore").shape == t.shape
    assert t.drop(x=[index[0], index[-1]], errors="ignore").todense().tolist() == list(range(1, len(index) - 1))


def test_drop_ignores_labels_of_other_types_as_pandas_does(engine):
    for labels, wanted in [
        ([3, 4], [4, 1.5, "a"]),
        (["a", "b"], [1, "b"]),
        (CUBE.day.values[:2], ["soon", "2026-01-31"]),
    ]:
        assert vector(labels, engine).drop(x=wanted, errors="ignore").todense().tolist() == [1]
    assert te.asarray([7, 8], engine=engine).drop(dim_0=[1, 5], errors="ignore").todense().tolist() == [7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.drop(10, axis="item"), "{'item': 10}"),
        (lambda t: t.drop([10], axis=1), r"{'item': \[10\]}"),
        (lambda t: t.drop(labels="bo", axis="index"), "{'user': 'bo'}"),
        (lambda t: t.drop(user="bo", inplace=True), "no option inplace="),
        (lambda t: t.sel(item=11, method="nearest"), "no option method=.*get_indexer"),
        (lambda t: t.groupby("user", {"bo": 1}), r"t.labels\['user'\].map"),
        (lambda t: t.groupby("user", str.upper), r"t.labels\['user'\].map"),
        (lambda t: t.groupby("day", pd.Grouper(freq="MS")), "to_period"),
    ],
)
def test_calls_in_the_manner_of_pandas_are_told_what_to_do(engine, call, message):
    with pytest.raises(TypeError, match=message):
        call(cube(engine))


def test_an_axis_may_have_the_name_of_an_option(engine):
    assert vector(["a", "b"], engine).with_labels(dims=["method"]).sel(method="b") == 2
