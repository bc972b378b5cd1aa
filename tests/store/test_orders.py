"""Further sort orders of a stored tensor: making them, keeping them through updates, and looking after them."""

import json
import sys
from datetime import timedelta

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.cli import run
from tensor_engine.store import manifest as documents
from tests.peaks import printed
from tests.plan.plans import explained
from tests.runtime.reruns import Runs
from tests.store.model import Interrupted, entries_in_each_order
from tests.support import entries_of, files_under, random_points

CELLS = np.arange(60).reshape(3, 4, 5) % 7


@pytest.fixture
def t(engine, path, no_fsync):
    return te.asarray(CELLS, engine=engine).with_labels(dims=["user", "item", "day"]).save(path, orders=["item"])


def test_orders_are_added_and_removed_as_versions(t, path):
    both = t.add_order(("day", "item"))
    assert (t.orders, both.orders, both.version) == (("item",), ("item", ("day", "item")), 2)
    assert te.open(path).orders == both.orders and "orders=('item'," in repr(both)
    assert entries_in_each_order(both) == entries_of(t)
    for known in ("item", -2, ("item", "user"), "user", (0, 1, 2)):
        assert both.add_order(known).version == 2
    assert both.remove_order((1, 0, 2)).orders == (("day", "item"),)
    assert (t * 2).orders == t.persist().T.persist().orders == ()
    te.verify(path)


def test_save_takes_each_order_once(t, tmp_path):
    assert t.save(tmp_path / "a", orders=[*t.dims, 2, ("day", "user")]).orders == ("item", "day")
    assert t.save(tmp_path / "b", orders="day").orders == ("day",)
    assert te.zeros((0, 3)).save(tmp_path / "c", orders=[1]).append([[1, 2]], [5], shape=(2, 3)).T[2, 1] == 5


def test_wrong_orders_are_refused_before_any_work(t, path, tmp_path):
    for orders, error in ((["gene"], "gene"), ([3], "out of bounds"), ([(1, 1)], "repeated"), ([()], "An order is")):
        with pytest.raises((ValueError, TypeError, KeyError), match=error):
            t.save(tmp_path / "new", orders=orders)
    with pytest.raises(TypeError, match="An order is an axis"):
        t.add_order(None)
    for absent in ("day", "user"):
        with pytest.raises(ValueError, match=f"no further order '{absent}'. Give one of 'item'"):
            t.remove_order(absent)
    with pytest.raises(ValueError, match=r"Store this one first, with save\(\).$"):
        (t * 2).add_order("day")
    assert not (tmp_path / "new").exists() and te.open(path).version == 1


def test_copies_and_saves_over_the_store_keep_its_orders(t, path, tmp_path):
    assert t.save(tmp_path / "copy").orders == te.read(path, dtype=float, store=tmp_path / "read").orders == ("item",)
    assert (t * 2).save(tmp_path / "result").orders == t.save(tmp_path / "bare", orders=[]).orders == ()
    steps = [
        (lambda t: t, ("item",)),
        (lambda t: t.with_labels(dims={"item": "film"}), ("film",)),
        (lambda t: t[:, 1:].transpose("user", "day", "film") * 2, ("film",)),
        (lambda t: t.sum("day"), ("film",)),
        (lambda t: t.T, ()),
    ]
    for step, orders in steps:
        expected, t = entries_of(step(t)), step(t).save(path, overwrite=True)
        assert (t.orders, entries_in_each_order(t)) == (orders, expected)
    t.add_order(1)
    assert te.asarray(CELLS).save(path, overwrite=True).orders == ()
    te.verify(path)


def test_an_update_writes_only_the_copies_of_its_own_layer(t, path):
    before = t._snapshot.manifest.orders[0].layers
    t = t.append([[3, 1, 1]], [9], shape=(4, 4, 5)).with_labels(annotations={"user": {"n": 1}})
    t = t.save(path, overwrite=True, orders=["day", "item"])
    assert t._snapshot.manifest.orders[1].layers[:1] == before
    assert entries_in_each_order(t)[3, 1, 1] == 9


def test_float_sums_are_the_same_in_all_orders(serial, path, no_fsync):
    random = np.random.default_rng(0)
    t = te.from_coords(random_points(0, (6, 6), 99), np.float32(0.1), (6, 6), engine=serial).save(path, orders=[1])
    for count in (9, 4, 2, 1, 30, 5):
        t = t.append(random_points(count, (6, 6), count), random.lognormal(0, 8, count).astype("f4"))
        assert len(entries_in_each_order(t)) == t.nnz


def test_a_change_of_orders_does_not_make_other_writers_fail(t, path):
    t.add_order("day")
    t = t.delete(user=[0], keep_labels=True)
    assert (t.version, t.orders) == (3, ("item", "day"))
    racing = te.open(Interrupted(path, "create", "parts.json", lambda: t.remove_order("item").append([[0, 0, 0]], 1)))
    t = racing.append([[0, 0, 0]], 2)
    assert (t.version, t.orders, entries_in_each_order(t)[0, 0, 0]) == (6, ("day",), 3)
    with pytest.raises(te.ConflictError):
        racing.add_order(("day", "item"))


def test_a_layer_that_is_vacuumed_before_it_is_sorted_is_a_conflict(t, path):
    storage = Interrupted(path, "read", "layers/2-", lambda: te.vacuum(path, older_than=timedelta(0)))
    with pytest.raises(te.ConflictError, match="removed before they were committed"):
        te.open(storage).append([[0, 0, 0]], [1])
    assert entries_in_each_order(te.open(path)) == entries_of(t)


def test_vacuum_frees_an_order_that_was_removed(t, path, tmp_path):
    t = t.append([[0, 0, 0]], [1]).add_order("day").remove_order("item")
    te.vacuum(path, older_than=timedelta(0))
    te.verify(path)
    assert len(list(path.glob("layers/*/*/keys"))) == 4
    t = t.remove_order("day")
    te.vacuum(path, older_than=timedelta(0))
    assert len(files_under(path)) == 3 + 2 * 8 and t.sum() == CELLS.sum() + 1


@pytest.mark.parametrize("change", [lambda t: t * 2, lambda t: t.flip("day"), lambda t: t.append([[0, 0, 0]], [1])])
def test_verify_finds_an_order_with_other_entries(t, path, change):
    """All checksums hold, as they would after a fault of the writer."""
    change(t).save(path, overwrite=True)
    newest = path / f"versions/{te.open(path).version}.json"
    old, new = (json.loads(file.read_text())["content"] for file in (path / "versions/1.json", newest))
    newest.write_bytes(documents.dump(new | {"orders": old["orders"]}))
    with pytest.raises(te.CorruptionError, match="the order 'item' does not hold"):
        te.verify(path)
    te.open(path).remove_order("item").add_order("item")
    te.vacuum(path, older_than=timedelta(0))
    te.verify(path)


def test_the_command_line(t, path, tmp_path, capsys):
    assert run(["orders", str(path), "--add", "day,item", "--add", "2", "--remove", "item"]) == 0
    assert capsys.readouterr().out == "day,item\nday\n"
    assert run(["info", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["orders"] == [["day", "item"], "day"]
    assert run(["info", str(path)]) == 0
    assert "orders          ('day', 'item'), 'day'\n" in capsys.readouterr().out
    te.write(t, file := str(tmp_path / "t.npz"))
    assert run(["convert", str(path), str(tmp_path / "a")]) == run(["convert", file, f"{tmp_path}/b", "--order=1"]) == 0
    assert (te.open(tmp_path / "a").orders, te.open(tmp_path / "b").orders) == (te.open(path).orders, ("dim_1",))
    assert run(["convert", file, str(tmp_path / "t.tns"), "--order=1"]) == 2


SHAPE = 90, 110
POINTS = random_points(0, SHAPE, 3000)


@pytest.mark.parametrize("left", [1, 3, 7])
def test_a_save_with_orders_resumes(tiny, scratch, monkeypatch, tmp_path, no_fsync, left):
    runs, cells = Runs(scratch, monkeypatch), entries_of(te.from_coords(POINTS, 1, SHAPE, store=tmp_path / "in"))

    def save(name, orders=(1,)):
        return lambda engine: (te.open(tmp_path / "in", engine=engine) * 1).save(tmp_path / name, orders=orders)

    runs.finished(save("whole"))
    runs.killed(save("t"), runs.done.total() - left)
    runs.finished(save("t"))
    assert runs.done.total() == left and entries_in_each_order(te.open(tmp_path / "t")) == cells
    te.verify(tmp_path / "t")
    runs.killed(save("other", []))
    assert runs.finished(save("other")).orders == ("dim_1",)


def test_changes_of_orders_resume(tiny, scratch, monkeypatch, path, no_fsync):
    runs, cells = Runs(scratch, monkeypatch), entries_of(te.from_coords(POINTS, 1, SHAPE, store=path))
    runs.killed(lambda engine: te.open(path, engine=engine).add_order(1), 3)
    runs.finished(lambda engine: te.open(path, engine=engine).add_order(1))
    assert runs.skipped.total() == 3 and entries_in_each_order(te.open(path)) == cells
    runs.killed(lambda engine: te.open(path, engine=engine).remove_order(1))
    assert runs.finished(lambda engine: te.open(path, engine=engine).remove_order(1)).version == 3


def test_orders_on_a_cluster(on_cluster, path):
    t = te.asarray(CELLS, engine=on_cluster).save(path, orders=[1]).append([[0, 0, 0]], [1]).add_order(2)
    te.verify(path, engine=on_cluster)
    assert "in the order 'dim_2'" in explained(t[..., 3])
    np.testing.assert_array_equal(t[..., 3].todense(), CELLS[..., 3])
    assert entries_in_each_order(t)[0, 0, 0] == 1


PEAK = """
    import sys, numpy as np, tensor_engine as te

    for name, blocks in (("warm-up", 4), ("t", 45)):
        random, engine = np.random.default_rng(0), te.Engine(memory="64MiB", scratch=sys.argv[1])
        points = ((random.integers(0, (10**5, 10**5), (10**5, 2)), np.ones(10**5)) for _ in range(blocks))
        t = te.from_blocks(points, (10**5, 10**5), store=f"{sys.argv[1]}/{name}", engine=engine)
        peak = watch()
        t = t.save(f"{sys.argv[1]}/{name}-ordered", orders=[1])
        te.verify(f"{sys.argv[1]}/{name}-ordered", engine=engine)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_orders_are_made_within_the_budget(scratch):
    assert max(printed(PEAK, scratch)) <= 1.1 * 64
