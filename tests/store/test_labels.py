"""Labels in a store: kept, appended to, deleted from, checked and vacuumed."""

import pickle
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.labels import Axis, Column, HeldTable
from tensor_engine.store import writing
from tests.labels.examples import CUBE, KINDS, assert_like, cube
from tests.store.model import Watched
from tests.store.test_faults import damages
from tests.support import entries_of, files_under

NOW = timedelta(0)
FRAME = pd.DataFrame({name: values for name, values in KINDS.items() if values.nlevels == 1})


def day(number, users, engine):
    t = te.asarray(np.full((1, len(users)), number + 1), engine=engine)
    return t.with_labels({"day": [pd.Timestamp("2026-01-01") + pd.Timedelta(number, "D")], "user": users})


def cells(t):
    frame = t.to_table().to_pandas()
    assert len(entries_of(t)) == len(frame)
    return {tuple(row[:-1]): row[-1] for row in frame.itertuples(index=False)}


def size(path):
    return sum(file.stat().st_size for file in files_under(path))


def every_kind(engine):
    t = te.from_coords([[1] * len(KINDS)], [5], [4] * len(KINDS), engine=engine)
    return t.with_labels(KINDS, annotations={"int": FRAME})


@pytest.mark.parametrize("is_new", [True, False])
def test_types_come_back(engine, path, is_new):
    """The folder in the project must never be written again."""
    if is_new:
        every_kind(engine).save(path)
    else:
        shutil.copytree(Path(__file__).parent / "format-2/labels", path)
    te.verify(path, engine=engine)
    t = te.open(path, engine=engine)
    for each in (t, pickle.loads(pickle.dumps(t)), t.append([[0] * t.ndim], [1])):
        assert each.version and each.dims == tuple(KINDS)
        for dim, index in KINDS.items():
            pd.testing.assert_index_equal(each.labels[dim], index)
        pd.testing.assert_frame_equal(each.annotations["int"], FRAME.set_axis(KINDS["int"]))


def test_labels_are_read_when_first_used(engine, path):
    cube(engine).with_labels(annotations={"user": {"age": [1, 2, 3]}}).save(path)
    names = []

    class Reads(Watched):
        def around(self, operation, name, call):
            names.append(name)
            return call()

    t = te.open(Reads(path), engine=engine)
    assert "user [string labels; annotations age]" in repr(t) and list(t.labels) == list(t.dims)
    (t[1:] * t[1:]).sum("day").T.todense()
    assert not [name for name in names if str(name).endswith(".arrow")]
    assert_like(t, CUBE)


def test_new_labels_alone_leave_the_entries_as_they_are(engine, path):
    t = cube(engine).save(path)
    renamed = t.with_labels(dims={"user": "person"}, annotations={"person": {"age": [1, 2, 3]}})
    assert renamed.version is None
    with pytest.raises(ValueError, match="Store this one first"):
        renamed.append(renamed)
    new = renamed.save(path, overwrite=True)
    te.vacuum(path, older_than=NOW)
    assert new._snapshot.manifest.layers == t._snapshot.manifest.layers
    assert_like(te.open(path, engine=engine), CUBE.rename(user="person"))
    assert te.asarray(new, dtype="f4", store=path.with_name("copy")).annotations["person"].age.tolist() == [1, 2, 3]


STEPS = st.tuples(st.sampled_from(["append", "append", "clear", "clear to", "clear user"]), st.integers(0, 5))


@settings(max_examples=12)
@given(steps=st.lists(st.tuples(STEPS, st.lists(st.sampled_from("abcdefg"), unique=True, min_size=1)), max_size=7))
def test_a_rolling_window_as_in_a_dict(serial, tmp_path_factory, no_fsync, monkeypatch, steps):
    monkeypatch.setattr(writing, "_PART_ENTRIES", (4, 4))
    path = tmp_path_factory.mktemp("store")
    first = te.concatenate([day(number, list("dcba"), serial) for number in range(4)])
    t, model, users = first.save(path), cells(first), list("dcba")
    for (step, number), names in steps:
        new = day(number, names, serial)
        date = new.labels["day"][0]
        if step == "append":
            t, users = t.append(new.T, join="outer", existing="sum"), list(dict.fromkeys(users + names))
            model |= {key: model.get(key, 0) + value for key, value in cells(new).items()}
        elif step == "clear user":
            t = t.delete(user=users[number % 4], keep_labels=True)
            model = {key: value for key, value in model.items() if key[1] != users[number % 4]}
        else:
            start = date if step == "clear" else pd.Timestamp("2020")
            t = t.delete(day=slice(start, date), keep_labels=True)
            model = {key: value for key, value in model.items() if not start <= key[0] <= date}
        te.vacuum(path, older_than=NOW)
        assert cells(te.open(path, engine=serial)) == model and t.labels["user"].tolist() == users
    te.verify(path, engine=serial)


def test_a_day_costs_what_it_holds(engine, path, no_fsync, monkeypatch):
    monkeypatch.setattr(writing, "_PART_ENTRIES", (2**15, 2**15))
    users, random = [f"user-{number}" for number in range(40_000)], np.random.default_rng(0)
    days = te.asarray(random.random((6, len(users))), engine=engine)
    t = days.with_labels({"day": pd.date_range("2026", periods=6), "user": users}).save(path)
    before = size(path)
    new = day(6, ["user-7", "new"], engine)
    t = t.append(new, join="outer", commit_id="6").delete(day=slice(None, "2026-01-03"), keep_labels=True)
    assert size(path) - before < 20_000 and t.nnz == 120_002
    assert te.open(path, version=1, engine=engine).sel(day="2026-01-01").nnz == 40_000
    te.vacuum(path, older_than=NOW)
    assert size(path) < 0.75 * before and t.sum("day").sel(user="new") == 7
    assert t.delete(day="2026-01-07", keep_labels=True).append(new, join="outer", commit_id="6").nnz == 120_000
    with pytest.raises(te.ConflictError):
        t.delete(day="2026-01-04")


def test_many_appends_leave_few_files(engine, path, no_fsync):
    t = day(0, ["u"], engine).save(path)
    for number in range(1, 31):
        t = t.append(day(number, [f"u{number}"], engine), join="outer")
    te.vacuum(path, older_than=NOW)
    assert len(list(path.rglob("*.arrow"))) <= 12 and t.todense().trace() == 31 * 16


def test_append_along_an_axis(engine, path):
    def sample(genes, **columns):
        t = te.asarray(np.ones((2, len(genes)), "i1"), engine=engine)
        return t.with_labels({"cell": ["c0", "c1"], "gene": genes}, annotations={"cell": columns})

    t = sample(["b", "a"], kind=pd.Categorical(["T", "B"]), n=[1, 2]).save(path)
    t = t.append(
        sample(["c", "b"], kind=pd.Categorical(["N", "T"]), doublet=[True, False]).astype("i8"),
        axis="cell",
        join="outer",
    )
    t = t.append(sample(["a"], n=[0.5, 1.5]), axis=0, join="outer")
    assert t.todense().tolist() == [[1, 1, 0]] * 2 + [[1, 0, 1]] * 2 + [[0, 1, 0]] * 2
    expected = {
        "kind": pd.Categorical(["T", "B", "N", "T", None, None], ["B", "T", "N"]),
        "n": [1, 2, np.nan, np.nan, 0.5, 1.5],
        "doublet": pd.array([None, None, True, False, None, None]),
    }
    pd.testing.assert_frame_equal(te.open(path).annotations["cell"], pd.DataFrame(expected, ["c0", "c1"] * 3))
    plain = te.asarray(np.eye(2), store=path.with_name("plain"), engine=engine)
    assert plain.append(plain[:1], axis=0).append(plain.T).todense().tolist() == [[2, 0], [0, 2], [1, 0]]


def test_what_cannot_be_appended_changes_nothing(engine, path):
    t = cube(engine).astype("i1").save(path)
    before = files_under(path)
    for arguments, options, error, message in [
        ([t[[0, 0]]], {}, ValueError, "'cy' is on 'user' more than once"),
        ([t.with_labels({"item": list("abcd")})], {}, TypeError, "'item'"),
        ([t[:2].with_labels({"user": None})], {}, ValueError, "Only the stored tensor has labels on 'user'"),
        ([t.with_labels({"user": None})], {"axis": "user"}, ValueError, "Only the stored"),
        ([t.with_labels(dims=["a", "b", "c"])], {}, ValueError, "same names"),
        ([t[0]], {}, ValueError, "expand_dims"),
        ([t + 1], {}, ValueError, "fill value"),
        ([t.astype("i8") * 1000], {}, OverflowError, "int8"),
        ([t, [1]], {}, TypeError, "by itself"),
        ([[[3, 0, 0]], [1]], {"shape": (4, 4, 5)}, ValueError, "'user' has labels"),
    ]:
        with pytest.raises(error, match=message):
            t.append(*arguments, **options)
    assert files_under(path) == before


def test_damage_to_labels_is_named(serial, path):
    day(0, ["a", "b"], serial).save(path).append(day(1, ["c"], serial), join="outer")
    files = [file for file in files_under(path) if len(file.stem) == 32]
    for file in files:
        whole = file.read_bytes()
        for data in list(damages(file, files))[::3]:
            file.unlink(missing_ok=True)
            if data is not None:
                file.write_bytes(data)
            with pytest.raises(te.CorruptionError, match=str(file)):
                te.verify(path, engine=serial)
            with pytest.raises(te.CorruptionError, match=str(file)):
                [dict(te.open(path, version=version, engine=serial).labels) for version in (1, 2)]
        file.write_bytes(whole)


def test_labels_of_a_vacuumed_version(engine, path):
    old = day(0, ["a"], engine).save(path)
    day(1, ["b"], engine).save(path, overwrite=True)
    te.vacuum(path, older_than=NOW)
    with pytest.raises(te.ConflictError, match="removed by vacuum"):
        old.labels["user"]
    assert len(list(path.rglob("*.arrow"))) == 4


def test_a_batch_whose_items_are_the_first_stored_ones_keeps_its_users(engine, path):
    def table(*rows):
        return te.from_table(pd.DataFrame(rows, columns=["user", "item", "n"]), ["user", "item"], "n", engine=engine)

    t = table(("bob", "apple", 1), ("cat", "pear", 2)).save(path).append(table(("ann", "pear", 4)))
    t = t.append(table(("ann", "apple", 10), ("bob", "apple", 20)))
    assert cells(t) == {("bob", "apple"): 21, ("cat", "pear"): 2, ("ann", "pear"): 4, ("ann", "apple"): 10}


def test_text_of_pandas_3_opens_under_any_pandas(engine, tmp_path):
    text = Column("gene", "str", pa.large_string())
    kinds = Column("kind", "category", pa.int32(), text.named(None), pa.array(["B", "T"], text.type))
    notes = HeldTable([text.named("note"), kinds], [pa.array(["x", None], text.type), pa.array([1, 0], pa.int32())])
    axis, t = (
        Axis("gene", HeldTable([text], [pa.array(["b", "a"], text.type)]), notes),
        te.asarray([1, 2], engine=engine),
    )
    t._like(t._node, [axis]).save(tmp_path / "t")
    t = te.open(tmp_path / "t", engine=engine)
    frame = t.annotations["gene"]
    assert frame.index.tolist() == ["b", "a"] and frame.kind.tolist() == ["T", "B"] and np.isnan(frame.note["a"])
    assert t.sel(gene="a") == 2 and t.groupby("gene", "kind").sum().todense().tolist() == [2, 1]
    longer = t.append(te.from_table({"gene": ["c"]}, "gene", engine=engine), join="outer", existing="sum")
    assert longer.labels["gene"].tolist() == ["b", "a", "c"]
