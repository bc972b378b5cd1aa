"""`to_table` with labels that are too many to hold, against looking each label up in pandas."""

import itertools
import sys

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tensor_engine.labels import pieces
from tensor_engine.tensor import label_join
from tests.peaks import printed
from tests.runtime.reruns import Runs
from tests.support import distinct, files_under, random_points

SHAPE = (900, 1100, 3)
LABELS = {
    "user": pd.Index([f"user {'é' * (number % 7)}{number * 7919 % 900}" for number in range(900)]),
    "item": pd.MultiIndex.from_arrays(
        [pd.Categorical(np.arange(1100) % 3), pd.date_range("2026-01-01", periods=1100, tz="Asia/Tokyo")],
        names=["shelf", "day"],
    ),
    "size": pd.Index(["small", None, "large"]),
}


def stored(folder, engine, count=1500):
    points = distinct(random_points(0, SHAPE, count))
    t = te.from_coords(points, np.arange(1, len(points) + 1), SHAPE, engine=engine)
    t.with_labels(LABELS).save(folder)
    return te.open(folder, engine=engine)


def expected_frame(t):
    coords, values = t.blocks().collect()
    columns = {}
    for dim, positions in zip(t.dims, coords.T, strict=True):
        index = t.labels[dim].take(positions)
        names = index.names if index.nlevels > 1 else [dim]
        columns |= {name: index.get_level_values(level) for level, name in enumerate(names)}
    return pd.DataFrame(columns | {"value": values})


def assert_joined(t, capsys):
    t.to_table().explain()
    assert "join the entries with the labels" in capsys.readouterr().out
    pd.testing.assert_frame_equal(t.to_table().to_pandas(), expected_frame(t))


@pytest.mark.parametrize("order", list(itertools.permutations(LABELS)), ids="-".join)
def test_every_order_of_the_axes(tiny, scratch, tmp_path, capsys, order):
    assert_joined(stored(tmp_path / "t", tiny).transpose(order), capsys)
    assert not files_under(scratch)


def test_a_resumed_file_skips_the_finished_steps_of_the_join(tiny, scratch, tmp_path, monkeypatch):
    expected, runs = expected_frame(stored(tmp_path / "t", tiny).T), Runs(scratch, monkeypatch)

    def program(engine, name="out"):
        te.open(tmp_path / "t", engine=engine).T.to_table().to_parquet(tmp_path / f"{name}.parquet")
        return pd.read_parquet(tmp_path / f"{name}.parquet")

    whole = runs.finished(lambda engine: program(engine, "whole"))
    runs.killed(program, runs.done.total() - 1)
    pd.testing.assert_frame_equal(runs.finished(program), whole)
    assert runs.skipped["read labels"] and whole["user"].tolist() == expected["user"].tolist()


VIEWS = {
    "shuffled first axis": lambda t: t[:, :5].sel(user=np.random.default_rng(0).permutation(LABELS["user"])[:600]),
    "steps": lambda t: t[1::2, ::-1],
    "one label for all": lambda t: t[:1].sum("size"),
    "no entries": lambda t: (t[:, 0] * 0).prune().T,
    "both halves": lambda t: te.concatenate([t[:, 500:], t[:, :500]], "item"),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(tiny, tmp_path, capsys, name):
    assert_joined(VIEWS[name](stored(tmp_path / "t", tiny)), capsys)


def test_several_rounds_and_every_way_out(tiny, scratch, tmp_path, monkeypatch):
    rounds, real = [], label_join._in_rounds
    monkeypatch.setattr(label_join, "_in_rounds", lambda *given: (rounds.append(1) or each for each in real(*given)))
    t = stored(tmp_path / "t", tiny, 4000).T
    expected = expected_frame(t)[["user", "value"]]
    t.to_table().to_parquet(tmp_path / "t.parquet")
    assert len(rounds) > 1 and pd.read_parquet(tmp_path / "t.parquet")[["user", "value"]].equals(expected)
    with t.to_table() as batches:
        assert next(iter(batches))["user"][0].as_py() == expected.user[0]
    assert not files_under(scratch)
    assert t.to_table().to_dask().user.compute(scheduler="sync").tolist() == expected.user.tolist()


def long_labelled(folder, engine):
    """Return a stored matrix of 3 rows, whose columns have 6 MB of labels."""
    names = [f"{number:0100}" for number in range(60_000)]
    t = te.from_coords(random_points(0, (3, 60_000), 100_000), 1, (3, 60_000), engine=engine)
    t.with_labels({"row": list("abc"), "name": names}).save(folder)
    return te.open(folder, engine=engine)


def test_labels_are_not_read_again_for_each_batch(engine, tmp_path, monkeypatch):
    t, reads, real = long_labelled(tmp_path / "t", engine), [], pieces.Piece._arrays
    monkeypatch.setattr(pieces.Piece, "_arrays", lambda piece: reads.append(piece.token) or real(piece))
    assert len([len(batch) for batch in t.to_table()]) > 20
    assert len(reads) <= 3 * len(set(reads))


def test_on_a_cluster(on_cluster, tmp_path, capsys):
    assert_joined(long_labelled(tmp_path / "t", on_cluster), capsys)


PEAK = """
    import sys, numpy as np, pandas as pd, tensor_engine as te

    for count in (60_000, 300_000):
        t = te.from_coords(np.random.default_rng(0).integers(0, (3, count), (count, 2)), 1, (3, count))
        t.with_labels({"name": [f"{number:0100}" for number in range(count)]}, dims=["row", "name"]).save(
            path := f"{sys.argv[1]}/{count}"
        )
        t = te.open(path, engine=te.Engine(memory="16MiB", scratch=sys.argv[1]))
        peak = watch()
        assert sum(map(len, t.to_table())) == t.nnz
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_labels_of_twice_the_budget_stay_within_it(scratch):
    assert max(printed(PEAK, scratch)) <= 1.1 * 16
