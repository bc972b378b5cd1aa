"""A program that updates a store, and is run again with resume=True, gives the result of an unbroken run."""

import numpy as np
import pytest

import tensor_engine as te
from tests.runtime.reruns import Killed, Runs


@pytest.fixture
def runs(tiny, scratch, monkeypatch):
    return Runs(scratch, monkeypatch)


def visits(users, engine, **options):
    return te.from_table({"user": list(users)}, "user", engine=engine, **options)


STEPS = [
    lambda t, path: t.delete(user="b"),
    lambda t, path: t.append(visits("ad", t._engine)),
    lambda t, path: t.append(visits("ad", t._engine)),
    lambda t, path: t.with_labels(annotations={"user": {"n": 1}}).save(path, overwrite=True),
    lambda t, path: (t * 10).save(path, overwrite=True),
    lambda t, path: t.append([0], [5]),
    lambda t, path: t.delete(user="c", keep_labels=True),
]


@pytest.mark.parametrize("builds", [True, False])
@pytest.mark.parametrize("ends", [(1,), (3,), (4, 2), (5, 5), (6, 7), (7, 7)])
def test_each_update_counts_once(runs, tmp_path, builds, ends):
    path = tmp_path / "t"
    if not builds:
        visits("abc", None, store=path)

    def program(engine, count=None):
        t = visits("abc", engine, store=path) if builds else te.open(path, engine=engine)
        for step in STEPS[:count]:
            t = step(t, path)
        return t.todense().tolist()

    for count in ends:
        with pytest.raises(Killed), runs.engine() as engine:
            program(engine, count)
            raise Killed
    assert runs.finished(program) == te.open(path).todense().tolist() == [35, 0, 20]
    assert te.open(path).annotations["user"].n.tolist() == [1, 1, 1]


def test_a_clean_finish_ends_the_run(runs, tmp_path):
    visits("a", None, store=tmp_path / "t")
    for _ in range(2):
        runs.finished(
            lambda engine: np.square(te.open(tmp_path / "t", engine=engine).append([0], [1])).save(
                tmp_path / "t", overwrite=True
            )
        )
    assert te.open(tmp_path / "t").sum() == 25


def test_another_update_of_the_same_build_is_not_added_to_the_first(runs, tmp_path):
    runs.killed(lambda engine: visits("a", engine, store=tmp_path / "t").append(visits("b", engine)))
    with pytest.raises(te.ConflictError, match="Remove the store"):
        runs.finished(lambda engine: visits("a", engine, store=tmp_path / "t").append(visits("c", engine)))


def test_a_changed_build_does_not_replace_what_others_have_added(runs, tmp_path):
    runs.killed(lambda engine: visits("a", engine, store=tmp_path / "t"))
    te.open(tmp_path / "t").append([0], [5])
    with pytest.raises(FileExistsError):
        runs.finished(lambda engine: visits("ab", engine, store=tmp_path / "t"))
    assert te.open(tmp_path / "t").sum() == 6
