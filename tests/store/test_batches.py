"""Batches and selections that do not quite fit a store are converted where that is safe, and else refused."""

import uuid

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.store.test_labels import cells
from tests.store.test_updates import daily, days_of, sample, table  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("no_fsync")


@pytest.fixture
def counts(engine):
    return lambda labels, **options: te.from_table(pd.DataFrame({"x": labels}), "x", engine=engine, **options)


def by_label(t):
    assert t.labels["x"].is_unique
    return dict(zip(t.labels["x"], t.todense().tolist(), strict=True))


def test_deleting_an_edge_keeps_its_nodes(table, path):
    t = table(("a", "b", 1), ("b", "c", 2), ("a", "c", 3), shared=("user", "item"), store=path)
    with pytest.raises(ValueError, match="keep_labels=True"):
        t.delete(user="a", item="b")
    assert cells(t.delete(user="a", item="b", keep_labels=True)) == {("b", "c"): 2, ("a", "c"): 3}


@pytest.mark.parametrize(("ours", "theirs"), [("max", "sum"), ("sum", "mean"), ("first", "last"), ("error", "count")])
def test_a_batch_with_other_duplicates_needs_existing(table, path, ours, theirs):
    t, batch = table(("a", "x", 4), duplicates=ours, store=path), table(("b", "x", 1), ("b", "x", 1), duplicates=theirs)
    for options in ({}, {"axis": "user"}, {"replace": {"user": "b"}}):
        with pytest.raises(ValueError, match=f"duplicates='{ours}', and the new one with '{theirs}'.*existing="):
            t.append(batch, **options)
    with pytest.raises(TypeError, match="existing="):
        t.append(batch, duplicates=ours)
    assert t.append(batch, existing="replace").sum() == 4 + batch.sum()


def test_batches_whose_duplicates_agree_with_the_store(table, path):
    t = table(("a", "x", 4), store=path).append(table(("a", "x", 9), ("a", "x", 9), duplicates="count"))
    assert t.append(table(("a", "x", 10), duplicates="error")).append(table(("a", "x", 50)) * 2).sum() == 116


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_plain_text_keeps_the_order_of_categories(counts, path, dtype):
    levels = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    t, batch = (
        counts(pd.Series(["low", "high"], dtype=levels), store=path),
        counts(pd.Series(["mid", "high"], dtype=dtype)),
    )
    for found in (te.align(t, batch)[1], t := t.append(batch)):
        assert found.labels["x"].dtype == levels and found.labels["x"].tolist() == ["low", "mid", "high"]
    assert t.todense().tolist() == [1, 1, 2]
    for other in (pd.Series(["top"], dtype=dtype), pd.Categorical(["low"], ["high", "low"], ordered=True)):
        for options in ({}, {"axis": "x"}):
            with pytest.raises(ValueError, match="ordered categories: 'low', 'mid', 'high'.*pd.Categorical"):
                t.append(counts(other), **options)
    t = t.append(counts(pd.Categorical(["top"], ["low", "mid", "top", "high"], ordered=True)))
    assert t.labels["x"].tolist() == ["low", "mid", "top", "high"]


def test_plain_text_keeps_the_order_of_an_annotation(counts, path):
    size = pd.Categorical(["small"], ["small", "big"], ordered=True)
    t = counts(["a"]).with_labels(annotations={"x": {"size": size}}).save(path)
    found = t.append(counts(["b"]).with_labels(annotations={"x": {"size": ["big"]}})).annotations["x"]["size"]
    assert found.dtype == size.dtype and found.tolist() == ["small", "big"]


def test_a_batch_must_lie_within_what_it_replaces(daily, on_cluster, path):
    t = daily(1, 2, 3, store=path)
    for batch, replace, cell in [
        (daily(2, 3), {"time": "2026-01-02"}, "2026-01-03"),
        (daily(2, 3, engine=on_cluster), {"time": "2026-01-02"}, "2026-01-03"),
        (daily(2), {"time": "2026-01-09"}, "2026-01-02"),
        (daily(2, user="bob"), {"time": "2026-01-02", "user": "ann"}, "user='bob'"),
    ]:
        with pytest.raises(ValueError, match=f"{cell}.* is outside of what replace= selects"):
            t.append(batch, replace=replace, engine=batch._engine)
    with pytest.raises(ValueError, match="2026-01-01.* is outside"):
        t.append([[0, 0]], [5], replace={"time": "2026-01-02"})
    # The batch has the label of the day between its two days, but no entry there.
    t = t.append(daily(1, 3, n=5), replace={"time": ["2026-01-01", "2026-01-03"]})
    t = t.append(daily(4, n=7), replace={"time": ["2026-01-03", "2026-01-04", "2026-01-05"]})
    assert (t.version, t.todense().ravel().tolist()) == (3, [5, 1, 0, 7])


def test_a_sample_replaces_only_under_its_own_key(sample, path):
    t = te.concatenate({"a": sample(["c0", "c1"], ["g"]), "b": sample(["c0"], ["g"], 5)}).save(path)
    new = sample(["c7"], ["g"], 9)
    with pytest.raises(ValueError, match="obs='c7'.* is outside"):
        t.append(new, axis="obs", key="b", replace={"source": "a"})
    t = t.append(new, axis="obs", key="c", replace={"source": ["a", "c"]})
    assert t.todense().ravel().tolist() == [5, 9] and t.annotations["obs"].source.tolist() == ["b", "c"]


def test_a_key_is_refused_where_positions_are_matched(daily, path):
    with pytest.raises(ValueError, match="'time' has bins or shared labels"):
        daily(1, store=path).append(daily(1), axis="time", key="late")


def test_an_inner_join_removes_no_stored_label(sample, path):
    t, new = sample(["AAC"], ["g", "h", "i"]).save(path), sample(["TTT"], ["j", "i", "g"], 10)
    for options, message in [({"join": "inner"}, "lacks 'h'.*delete"), ({}, "'outer'.*'inner'")]:
        with pytest.raises(ValueError, match=message):
            t.append(new, axis="obs", **options)
    t = t.delete({"var": ~t.labels["var"].isin(new.labels["var"])}).append(new, axis="obs", join="inner")
    assert t.labels["var"].tolist() == ["g", "i"] and t.todense().tolist() == [[1, 3], [12, 11]]


def test_repeated_barcodes_are_told_about_axis(sample, path):
    t = te.concatenate({"a": sample(["AAC"], ["g"]), "b": sample(["AAC"], ["g"])}).save(path)
    with pytest.raises(ValueError, match="more than once.*axis='obs'"):
        t.append(sample(["AAC"], ["g"]))


@pytest.mark.parametrize(("first", "second"), [("f4", "f8"), ("f8", "f4")])
def test_floats_are_matched_as_they_print(counts, tmp_path, first, second):
    ours, theirs = counts(np.array([0.1, 0.7], first)), counts(np.array([0.1, 0.3], second))
    t = ours.save(tmp_path / "t").append(theirs)
    assert t.labels["x"].dtype == first and t.todense().tolist() == [2, 1, 1]
    assert by_label(t.append(counts([0.1, 1 / 3]))) == {0.1: 3, 0.3: 1, 1 / 3: 1, 0.7: 1}
    assert by_label(sum(te.align(ours, theirs))) == {0.1: 2, 0.3: 1, 0.7: 1}
    assert te.concatenate([ours, theirs]).labels["x"].tolist() == [0.1, 0.7, 0.1, 0.3]
    assert sum(te.align(ours, counts(np.array([0.1, 0.7], second)))).todense().tolist() == [2, 2]


def test_floats_that_were_widened_still_match(counts, path):
    narrow = np.array([0.1, 0.7], "f4")
    assert counts(narrow[:1].astype("f8"), store=path).append(counts(narrow)).todense().tolist() == [2, 1]


@pytest.mark.parametrize("files", [["007 12", "12", "-3 12"], ["12 7", "007 12", "7"], ["12", "1 +1x", "12"]])
def test_ids_that_are_integers_in_some_files(tiny, tmp_path, files):
    def read(name, text, **options):
        (tmp_path / name).write_text("x\n" + text.replace(" ", "\n") + "\n")
        return te.from_table(tmp_path / name, "x", engine=tiny, **options)

    expected, batches = by_label(read("all.csv", " ".join(files))), [read(f"{n}.csv", x) for n, x in enumerate(files)]
    t = batches[0].save(tmp_path / "t")
    for number, batch in enumerate(batches[1:]):
        t = t.append(batch, commit_id=str(number)).append(batch, commit_id=str(number))
    assert by_label(te.open(tmp_path / "t")) == by_label(sum(te.align(*batches))) == expected
    assert by_label(te.concatenate(batches).groupby("x", "x").sum()) == expected
    assert t.sel(x=12) == t.sel(x="12") == expected["12"] and "12" not in by_label(t.delete(x=[12], errors="ignore"))


def test_a_store_keeps_its_integers_while_it_can(counts, table, path):
    t = counts(np.array([7, 12], "i2"), store=path).append(counts(["12", "3"]))
    assert by_label(t) == {3: 1, 7: 1, 12: 2} and t.sel(x=["12", 7]).todense().tolist() == [2, 1]
    with pytest.raises(KeyError, match="'007'"):
        t.sel(x="007")
    graph = table((1, 2, 5), shared=("user", "item"), store=path.with_name("graph")).append(table((2, "01", 6)))
    assert cells(graph) == {("1", "2"): 5, ("2", "01"): 6} and graph.labels["user"].equals(graph.labels["item"])


@pytest.mark.parametrize(
    "empty", [pd.DataFrame(columns=["time", "x", "y"]), pd.DataFrame({"time": [], "x": [], "y": []})]
)
def test_a_day_without_rows_needs_no_types(engine, path, empty):
    options = {"bins": {"time": "1D", "x": [0, 1, 2]}, "labels": {"y": ["a", "b"]}, "engine": engine}
    rows = pd.DataFrame({"time": pd.DatetimeIndex(["2026-01-01"], tz="Asia/Tokyo"), "x": 1, "y": "b"})
    t, batch = te.from_table(rows, list(rows), store=path, **options), te.from_table(empty, list(rows), **options)
    after = t.append(batch, commit_id="2").append(batch, replace={"time": "2026-01-02"})
    assert cells(after) == cells(t) and after.labels["time"].equals(t.labels["time"])
    for column in ("time", "y"):
        with pytest.raises(TypeError, match=f"'{column}'"):
            te.from_table(rows.assign(**{column: 0.5}), list(rows), **options)


def test_a_value_that_the_store_cannot_hold_is_named_by_its_labels(table, path):
    t, batch = table(("a", "x", 1), ("b", "x", 1), store=path), table(("c", "x", 1.5))
    for commit_id in (None, "1"):
        with pytest.raises(ValueError, match=r"\(user='c', item='x'\) is 1.5, .*stored int64.*astype\('float64'\)"):
            t.append(batch, commit_id=commit_id)
    assert t.astype("float64").save(path, overwrite=True).append(batch).append(batch).sum() == 5


def test_uuids_are_labels(counts, engine, path):
    ids = [uuid.UUID(int=number << 120 | 0xFF) for number in range(3)]
    given = te.asarray([5, 6], engine=engine).with_labels({"x": ids[1:]})
    t = counts(ids[:2], store=path).append(given, join="outer", commit_id="1").delete(x=ids[0])
    assert by_label(te.open(path)) == {ids[1]: 6, ids[2]: 6} and given.sel(x=ids[2]) == t.sel(x=ids[2].bytes) == 6
    assert t.to_table().collect()["x"].to_pylist() == ids[1:]
    assert counts(list(map(str, ids))).sel(x=ids[1:]).shape == (2,)


def test_absent_labels_can_be_ignored(table, path):
    t = table(("a", "x", 1), ("b", "x", 2), store=path)
    with pytest.raises(ValueError, match="'raise' or 'ignore'"):
        t.delete(user="a", errors="skip")
    t = t.delete(user="gone", errors="ignore").delete(user=["gone", "a"], errors="ignore")
    assert cells(t) == {("b", "x"): 2}


def test_only_whole_bins_are_removed(daily, path):
    t = daily(5, 7, 12, bins={"time": "W"}, store=path)
    wednesday = daily(7, bins={"time": "W"})
    for wanted in ("2026-01-07", ["2026-01-05", "2026-01-07"], pd.Timestamp("2026-01-05 10:00")):
        with pytest.raises(ValueError, match="only a part of one.*'2026-01-05 00:00:00'"):
            t.delete(time=wanted, errors="ignore")
        with pytest.raises(ValueError, match="only a part of one"):
            t.append(wednesday, replace={"time": wanted})
    assert days_of(t.delete(time="2026-01-05 00:00:00")) == [12]


def test_calls_in_the_manner_of_pandas_are_told_what_to_do(table, engine, path):
    t, rows = table((1, 0, 1), (0, 1, 1), store=path), pd.DataFrame({"user": [1], "item": [1], "n": [3]})
    for arguments in ([rows], [rows, "n"], [rows[["user", "item"]], [3]], [rows.to_dict("list")], ["rows.csv", "n"]):
        with pytest.raises(TypeError, match=r"te.from_table\(rows, \['user', 'item'\]"):
            t.append(*arguments)
    with pytest.raises(TypeError, match="got True.*existing='replace'"):
        t.append(t, replace=True)
    assert t.append(te.from_coords(rows, "n", t.shape, engine=engine)).sum() == 5
