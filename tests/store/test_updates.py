"""Appends, replacements, deletions and saves go by what a stored tensor remembers of its axes and values."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tensor_engine as te
from tensor_engine.labels import extending
from tests.store.test_labels import cells
from tests.support import files_under

pytestmark = pytest.mark.usefixtures("no_fsync")


@pytest.fixture
def table(engine):
    def make(*rows, **options):
        frame = pd.DataFrame(rows, columns=["user", "item", "n"])
        return te.from_table(frame, ["user", "item"], "n", engine=engine, **options)

    return make


@pytest.fixture
def daily(engine):
    def make(*days, user="ann", n=1, zone=None, **options):
        times = pd.DatetimeIndex([f"2026-01-{day:02} 12:00" for day in days], tz=zone)
        options = {"bins": {"time": "1D"}, "engine": engine, **options}
        return te.from_table(pd.DataFrame({"time": times, "user": user, "n": n}), ["time", "user"], "n", **options)

    return make


@pytest.fixture
def sample(engine):
    def make(barcodes, genes, first=1, **var):
        counts = first + np.arange(len(barcodes) * len(genes)).reshape(len(barcodes), len(genes))
        adata = anndata.AnnData(counts, pd.DataFrame(index=barcodes), pd.DataFrame(var, genes))
        return te.asarray(adata, engine=engine)

    return make


def days_of(t):
    return t.labels["time"].day.tolist()


@pytest.mark.parametrize(
    ("duplicates", "expected"), [("sum", 12), ("max", 5), ("min", 3), ("count", 3), ("first", 4), ("last", 3)]
)
def test_a_stored_cell_settles_as_in_the_build(table, engine, tmp_path, duplicates, expected):
    built = table(("a", "x", 4), ("a", "x", 5), duplicates=duplicates)
    batch = table(("a", "x", 3), duplicates=duplicates)
    kept = built.T.drop(user=[]).astype("f4")[[0]].with_labels(annotations={"user": {"age": [3]}}).persist()
    for number, t in enumerate([built, kept, te.concatenate([built, built[:0]]), te.asarray(built, dtype="i2")]):
        t.save(tmp_path / str(number))
        assert te.open(tmp_path / str(number), engine=engine).append(batch).sum() == expected
    plain = te.from_coords([0, 0], [4, 5], 1, duplicates=duplicates, store=tmp_path / "plain", engine=engine)
    assert plain.append([0], [3]).sum() == expected


def test_the_rows_of_a_batch_settle_as_in_the_build(engine, path):
    t = te.from_coords([0], [4], 2, duplicates="max", store=path, engine=engine)
    assert t.append([0, 0, 1, 1], [3, 3, 2, 1]).todense().tolist() == [4, 2]


def test_values_that_cannot_take_more_rows_need_existing(table, engine, tmp_path):
    batch = table(("a", "x", 11))
    mean = table(("a", "x", 10), ("a", "x", 12), duplicates="mean", store=tmp_path / "mean")
    unique = table(("a", "x", 10), duplicates="error", store=tmp_path / "unique")
    computed = np.log1p(batch).save(tmp_path / "log"), (batch + batch).save(tmp_path / "sum")
    for t, rule in zip((mean, unique, *computed), ("mean", "error", "sum", "sum"), strict=True):
        batch, other = (table((user, "x", n), duplicates=rule) for user, n in (("a", 11), ("b", 1)))
        with pytest.raises(te.DuplicateError, match=r"\(user='a', item='x'\) is already stored.*existing="):
            t.append(batch)
        assert t.append(other).append(batch, existing="replace").todense().tolist() == [[11], [1]]
    with pytest.raises(te.DuplicateError, match="It is a mean.*existing="):
        te.open(tmp_path / "mean", engine=engine).append([[0, 0]], [1])


def test_a_sample_that_shares_a_barcode_needs_axis(sample, path):
    t = sample(["AAC", "AGT"], ["g", "h"]).save(path)
    for barcodes in (["TTT", "AGT"], ["AGT"], ["AGT", "AAC"]):
        with pytest.raises(ValueError, match="'(AGT|AAC)'.*axis='obs'"):
            t.append(sample(barcodes, ["g", "h"]))
    with pytest.raises(ValueError, match="'AGT'.*axis='obs'"):  # Its entries meet no stored cell.
        t.append(sample(["AGT", "TTT"], ["g", "h"]).map_stored(np.multiply, [[0], [1]]).prune())
    t = t.append(sample(["CCC"], ["h", "g"], 10)).append(sample(["AGT"], ["g", "h"], 20), axis="obs", key="late")
    assert t.todense().tolist() == [[1, 2], [3, 4], [11, 10], [20, 21]]
    assert t.sel(source="late").labels["obs"].tolist() == ["AGT"]


def test_samples_whose_genes_differ_need_a_join(sample, tmp_path):
    first, second = sample(["AAC"], ["g", "h", "i"]), sample(["TTT"], ["j", "i", "g"], 10)
    stored = first.save(tmp_path / "t")
    for other in (second, sample(["TTT"], ["g"]), sample(["TTT"], ["g", "h", "i", "j"]), sample(["TTT"], ["ENSG1"])):
        for call in (
            te.concatenate,
            lambda both: stored.append(both[1], axis="obs"),
            lambda both: stored.append(both[1]),
        ):
            with pytest.raises(ValueError, match="labels of 'var' differ(?=.*'inner')(?=.*'outer')"):
                call([first, other])
    for join in ("outer", "left"):
        expected = te.concatenate({"a": first, "b": second}, join=join)
        found = te.concatenate({"a": first}).save(tmp_path / join).append(second, axis="obs", join=join, key="b")
        assert cells(found) == cells(expected) and set(found.labels["var"]) == set(expected.labels["var"])
        assert found.annotations["obs"].source.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="differ"):
        stored.append(second, axis="obs", join="exact")
    for options in ({"join": "inner"}, {"key": "b"}):
        with pytest.raises(TypeError, match="axis='obs'"):
            stored.append(second, **options)


def test_given_labels_refuse_a_row_that_the_build_would_refuse(table, path):
    t = table(("a", "x", 1), labels={"item": ["y", "x"]}, store=path).append(table(("b", "x", 2)))
    with pytest.raises(ValueError, match="stored tensor lacks 'z'.*join='outer'"):
        t.append(table(("b", "z", 3)))
    assert t.append(table(("b", "z", 3)), join="outer").todense().tolist() == [[0, 1, 0], [0, 2, 3]]


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_symbols_are_not_joined_by_position(sample, path):
    first, same, turned = (sample(["c"], ["g", "g", "h"], gene_ids=list(ids)) for ids in ("123", "123", "213"))
    assert te.concatenate([first, same]).shape == (2, 3)
    for call in (te.concatenate, lambda both: both[0].save(path).append(both[1], axis="obs"), sum):
        with pytest.raises(ValueError, match="'g' is on 'var' more than once.*var_names="):
            call([first, turned])


def test_a_sample_is_replaced_with_its_positions(sample, path):
    t = te.concatenate({"a": sample(["c0", "c1"], ["g"]), "b": sample(["c0"], ["g"], 5)}).save(path)
    with pytest.raises(ValueError, match="replace={'source': 'a'}"):
        t.append(sample(["c7"], ["g"], 9), axis="obs", key="a")
    for key in "ac":
        t = t.append(sample(["c7"], ["g"], 9), axis="obs", key=key, replace={"source": key})
    assert t.todense().ravel().tolist() == [5, 9, 9] and t.annotations["obs"].source.tolist() == ["b", "a", "c"]


def test_days_come_in_any_order(daily, tmp_path):
    for number, order in enumerate([(1, 2, 4, 5, 6, 3), (6, 5, 1, 3, 4, 2), (3, 6, 1)]):
        t = daily(order[0], n=order[0], store=tmp_path / str(number))
        for day in order[1:]:
            t = t.append(daily(day, n=day), axis="time" if number == 1 else None)
        whole = daily(*order, n=order)
        pd.testing.assert_index_equal(t.labels["time"], whole.labels["time"])
        assert t.coarsen(time=2).sum().todense().tolist() == whole.coarsen(time=2).sum().todense().tolist()


def test_other_bins_are_refused(daily, engine, path):
    t = daily(1, 2, zone="America/New_York", store=path)
    in_utc = daily(3, zone="UTC")
    for other in (
        in_utc,
        daily(3),
        daily(3, zone="America/New_York", bins=None),
        daily(1, zone="America/New_York", bins={"time": "MS"}),
        daily(3, zone="America/New_York", bins={"time": ["2026-01-03", "2026-01-04"]}),
    ):
        for call in (t.append, lambda other: te.align(t, other), lambda other: te.concatenate([t, other], "user")):
            with pytest.raises(ValueError, match="bins={'time': '1D'} and timezone='America/New_York'"):
                call(other)
    t = t.append(in_utc.with_labels({"time": [pd.Timestamp("2026-01-04 05:00Z")]}))
    t = t.append(daily(6, zone="America/Toronto", bins={"time": "24h"}))
    assert t.todense().ravel().tolist() == [1, 1, 0, 1, 0, 1] and str(t.labels["time"].tz) == "America/New_York"

    def sizes(edges, **options):
        return te.from_table({"x": [1.5]}, "x", bins=edges and {"x": edges}, engine=engine, **options)

    t = sizes([0, 1, 2, 3], store=path.with_name("sizes")).append(sizes([0.0, 1.0, 2.0, 3.0]))
    for edges in ([0, 1, 2], [0, 2, 4], None):
        with pytest.raises(ValueError, match="the same bins="):
            t.append(sizes(edges))


def test_a_slice_of_found_labels_goes_by_value(table, path, monkeypatch):
    t = table(*((user, 7 + n, n) for n, user in enumerate(["u1", "u2", "u3"])), store=path)
    monkeypatch.setattr(extending, "MAX_ORDERED_NUMBERS", 3)
    t = t.append(table(("u0", 3, 5)))
    assert (t.labels["user"].tolist(), t.labels["item"].tolist()) == (["u1", "u2", "u3", "u0"], [7, 8, 9, 3])
    found = (t * 2).sel(user=slice("u0", "u2"), item=slice(None, 8))
    assert (found.labels["user"].tolist(), found.labels["item"].tolist()) == (["u0", "u1", "u2"], [3, 7, 8])
    assert found.todense().tolist() == [[10, 0, 0], [0, 0, 0], [0, 0, 2]]
    with pytest.raises(ValueError, match="out of order"):
        t.coarsen(item=2)
    assert t.sel(item=t.labels["item"].unique().sort_values()).coarsen(item=2).sum().sum("user").todense().tolist() == [
        5,
        3,
    ]


def test_a_late_day_rewrites_only_the_layers_after_it(daily, path):
    t = daily(*range(1, 20), store=path).delete(time="2026-01-19").append(daily(19, 21).drop(time="2026-01-20"))
    first = t._snapshot.manifest.layers[0]
    for batch, options in ((daily(20), {}), (daily(21, n=5), {"replace": {"time": "2026-01-21"}})):
        t = t.append(batch, **options)
        assert t._snapshot.manifest.layers[0] == first
    assert days_of(t) == list(range(1, 22)) and t.todense().ravel().tolist() == [1] * 20 + [5]


def test_a_deleted_day_stays_out(daily, path):
    assert days_of(daily(1, 2, 3, store=path).delete(time="2026-01-02").append(daily(5))) == [1, 3, 4, 5]


def test_a_save_from_an_older_version_is_a_conflict(table, engine, path):
    first = table(("a", "x", 1), store=path)
    kept = (first * 2).persist()
    te.open(path, engine=engine).append(table(("b", "x", 2)))
    noted = first.with_labels(annotations={"user": {"age": [3]}})
    stream = te.from_blocks(first.blocks(), first.shape)
    for t in (noted, first, first.drop(user="a"), first.T @ first, stream, te.open(path, version=1)):
        with pytest.raises(te.ConflictError, match="version 1 of .* moved on to version 2"):
            t.save(path, overwrite=True)
    copy = first.save(path.with_name("copy"))
    te.vacuum(path, older_than=timedelta(0))
    with pytest.raises(te.ConflictError, match="moved on"):
        kept.save(path, overwrite=True)
    assert te.open(path).sum() == 3 and copy.save(path, overwrite=True).sum() == 1


def test_a_store_that_is_saved_over_itself_keeps_its_commit_ids(table, path):
    batch = table(("a", "x", 10))
    t = table(("a", "x", 1), ("b", "y", 2), store=path).append(batch, commit_id="1")
    for change in (lambda t: t.with_labels(annotations={"user": {"age": 3}}), lambda t: t.drop(item="y"), np.abs):
        t = change(t).save(path, overwrite=True)
        assert t.append(batch, commit_id="1").version == t.version
    assert table(("a", "x", 1)).save(path, overwrite=True).append(batch, commit_id="1").sum() == 11


def test_a_wrong_day_is_corrected_with_replace(daily, path):
    t = daily(1, store=path).append(daily(2, user="bob", n=99), commit_id="2")
    t, right = t.delete(time="2026-01-02", keep_labels=True), daily(2, n=5)
    with pytest.raises(ValueError, match="commit_id '2' already, for other data.*replace="):
        t.append(right, commit_id="2")
    for _ in range(2):
        t = t.append(right, replace={"time": "2026-01-02"}, commit_id="2")
        assert (t.version, t.todense().tolist()) == (4, [[1, 0], [5, 0]])
    with pytest.raises(ValueError, match="an id of its own"):
        t.append(daily(2, n=6), replace={"time": "2026-01-02"}, commit_id="2")
    assert t.append([[0, 0]], [3], replace={"user": "ann"}).todense().tolist() == [[3, 0], [0, 0]]


def test_a_retry_is_known_by_its_data_alone(engine, tiny, path):
    frame = pd.DataFrame({"time": pd.date_range("2026", periods=900), "id": np.arange(900) % 7, "n": np.arange(900)})

    def build(frame, engine=engine, dims=("time", "id")):
        return te.from_table(frame, dims, "n", engine=engine)

    t = build(frame[:1]).save(path).append(build(frame), commit_id="x").delete(id=0)
    narrow = frame.astype({"time": "M8[s]", "id": "i1", "n": "f4"})
    for same in (build(frame[::-1]), build(narrow, tiny, ["id", "time"]), build(frame).flip()):
        assert t.append(same, commit_id="x", engine=same._engine).version == 3
    noted = build(frame).with_labels(annotations={"id": {"kind": "a"}})
    for other in (build(frame[1:]), build(frame) * 2, build(frame.assign(id=frame.id + 1)), noted):
        with pytest.raises(ValueError, match="for other data"):
            t.append(other, commit_id="x")


def test_nothing_is_left_of_a_deleted_label(engine, path):
    def visits(*users):
        t = te.from_table(
            {"user": users, "friend": users[::-1]}, ["user", "friend"], shared=("user", "friend"), engine=engine
        )
        names = t.labels["user"]
        return t.with_labels(annotations={"user": {"mail": names + "@", "kind": pd.Categorical(names.str.upper())}})

    t = visits("a", "b", "erase-me", "z").save(path).append(visits("erase-me", "c"), commit_id="1")
    t = t.delete(user="erase-me", commit_id="2")
    assert t.delete(user=["erase-me"], commit_id="2").version == 3
    te.vacuum(path, older_than=timedelta(0))
    assert cells(te.open(path, engine=engine)) == {("a", "z"): 1, ("z", "a"): 1}
    assert t.annotations["user"].kind.tolist() == ["A", "B", "Z", "C"]
    for file in files_under(path):
        data = file.read_bytes()
        if file.suffix == ".arrow":
            columns = pa.ipc.open_file(data).get_batch(0).columns
            data = b"".join(each.to_pybytes() for column in columns for each in column.buffers() if each)
        assert b"erase" not in data.lower()


def test_the_last_label_leaves_no_bytes_in_the_padding(engine, path):
    te.asarray([1, 2], engine=engine).with_labels({"user": ["a", "qq"]}).save(path).delete(user="qq")
    te.vacuum(path, older_than=timedelta(0))
    columns = [column for file in path.rglob("*.arrow") for column in pa.ipc.open_file(file).get_batch(0).columns]
    assert not any(b"qq" in each.to_pybytes() for column in columns for each in column.buffers() if each)


def test_what_cannot_be_deleted_changes_nothing(table, path):
    t = table(("a", "x", 1), ("a", "y", 2), ("b", "x", 3), store=path)
    for call, error, message in [
        (lambda: t.delete(user="a", item="x"), ValueError, "keep_labels=True"),
        (lambda: t.delete(user="c"), KeyError, "'c' is not a label"),
        (lambda: t.delete(), TypeError, "Say what to delete"),
        (lambda: t.delete("a"), TypeError, "which axis"),
        (lambda: (t * 2).delete(user="a"), ValueError, "stored tensor"),
        (lambda: t.append(t, replace={}), TypeError, "Say what to replace"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert t.delete(user="a", item="x", keep_labels=True).todense().tolist() == [[0, 2], [3, 0]]


def test_an_append_adds_the_annotations_that_the_store_lacks(table, path):
    t = table(("a", "x", 1), ("b", "x", 1)).with_labels(annotations={"user": {"age": [30, None]}}).save(path)
    batch = table(("a", "x", 1), ("b", "x", 1), ("c", "x", 1))
    t = t.append(batch.with_labels(annotations={"user": {"age": [1, 2, 3], "town": list("pqr")}}))
    assert t.annotations["user"].to_dict("list") == {"age": [30, 2, 3], "town": list("pqr")}


def test_labels_keep_a_type_that_holds_them_all(engine, tmp_path):
    def of(labels):
        return te.from_table({"x": labels}, "x", engine=engine)

    for number, (first, second) in enumerate(
        [
            (np.array(["9999-12-31"], "M8[s]"), np.array(["2026-01-01"], "M8[ns]")),
            (np.array([2**64 - 1], "u8"), np.array([5])),
            (np.array([2**53 + 1]), np.array([7.0])),
        ]
    ):
        t = of(first).save(tmp_path / str(number)).append(of(second))
        assert t.labels["x"].tolist() == [*pd.Index(second), *pd.Index(first)] and t.labels["x"].dtype == first.dtype
    with pytest.raises(TypeError, match="none of uint64 and int64 holds them all"):
        te.open(tmp_path / "1").append(of(np.array([-1])))


def test_writers_that_race_give_one_build(daily, path):
    t, days = daily(5, store=path), [9, 1, 3, 7, 2, 5]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda day: t.append(daily(day, user=f"u{day % 2}"), commit_id=str(day)), days))
    whole = daily(5, *days, user=["ann", *(f"u{day % 2}" for day in days)])
    assert cells(te.open(path)) == cells(whole) and days_of(te.open(path)) == days_of(whole)


def test_updates_on_a_cluster(on_cluster, daily, path):
    t = daily(2, 3, 4, user=["a", "b", "c"], engine=on_cluster, store=path)
    t = t.append(daily(1, 4, user=["d", "b"], engine=on_cluster), commit_id="1").delete(user="b")
    t = t.append(daily(4, user="a", n=7, engine=on_cluster), replace={"time": "2026-01-04"}, commit_id="2")
    assert t.todense().tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0], [7, 0, 0]]
    assert t.drop(time="2026-01-02").todense().tolist() == [[0, 0, 1], [0, 0, 0], [7, 0, 0]]
