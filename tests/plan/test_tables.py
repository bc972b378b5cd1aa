"""The plans of `sample` and `from_table`, against the tasks that really run."""

import itertools
import re

import dask.dataframe
import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tensor_engine.execute import Executor
from tensor_engine.plan.explain import describe
from tests.grids.weather import assert_sampled, by_xarray, observations, weather
from tests.plan.plans import explained, promised
from tests.runtime.reruns import Runs

#: For the first word of each stage's line, the phases that the stage reports as its progress.
PHASES = {
    "keep": ["keep the table"],
    "route": ["route", "read chunks"],
    "code": ["code the labels", "number the labels"],
    "accumulate": ["accumulate"],
    "sort": ["sort"],
}


def phases_promised(text):
    firsts = (line for line in text.splitlines() if "in the same pass" not in line)
    words = (found[1] for line in firsts if (found := re.match(r"\d+\. (\w+)", line)))
    return [phase for word in words if word != "result" for phase in PHASES[word]]


def watch_phases(engine):
    """Return a function that gives the phases of stages that the engine has run, in order."""
    seen, known = [], set(itertools.chain(*PHASES.values()))
    engine._progress = lambda phase, done, total: seen.append(phase)
    return lambda: [phase for phase, _ in itertools.groupby(seen) if phase in known]


@pytest.mark.parametrize("kind", ["frame", "parquet", "dask"])
@pytest.mark.parametrize("engine_name", ["engine", "on_cluster"])
def test_sample_runs_the_stages_that_it_explains(request, tmp_path, engine_name, kind):
    engine, frame = request.getfixturevalue(engine_name), observations(500)
    frame.to_parquet(tmp_path / "points.parquet")
    weather().chunk(time=2, lon=6).to_zarr(tmp_path / "grid.zarr", consolidated=False)
    points = {"frame": frame, "parquet": tmp_path / "points.parquet", "dask": dask.dataframe.from_pandas(frame, 3)}
    stream = te.sample(tmp_path / "grid.zarr", points[kind], variables=["rain", "height"], engine=engine)
    text, (passes, sorts), phases = explained(stream), promised(stream), watch_phases(engine)
    assert ("keep the table" in text) == (kind == "dask" or (kind, engine_name) == ("frame", "on_cluster"))
    assert_sampled(stream.collect(), by_xarray(weather()[["rain", "height"]], frame))
    assert phases() == phases_promised(text)
    assert (stream._counts["passes"], stream._counts["sorts"]) == (passes, sorts)
    assert stream.stats.chunks_read == sum(map(int, re.findall(r"up to (\d+) chunks", text))) == 6 + 2
    assert ("any number of rows" if kind == "dask" else f"[{stream.stats.entries_in} rows]") in text


def sales(count, shops):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": random.integers(0, shops, count), "units": random.integers(1, 9, count)})
    return frame.assign(price=(frame.units / 2).where(random.random(count) < 0.7))


VALUES = {"units": "units", "last": ("units", "last"), "price": ("price", "mean")}


def assert_tallied(found, frame):
    groups = frame.groupby("shop")
    for name, expected in {
        "units": groups.units.sum(),
        "last": groups.units.last(),
        "price": groups.price.mean(),
    }.items():
        np.testing.assert_allclose(found[name].todense(), expected.reindex(found[name].labels["shop"]).fillna(0))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (range(20), [["accumulate"]]),
        (None, [["code the labels", "number the labels"], ["accumulate"]]),
        (range(50_000), [["code the labels", "number the labels"], ["sort"]]),
    ],
)
def test_from_table_runs_the_stages_of_its_plans(engine, monkeypatch, labels, expected):
    texts, run, frame, phases = [], Executor.run, sales(2000, 20), watch_phases(engine)
    monkeypatch.setattr(Executor, "run", lambda self, *rest: texts.append(describe(self._plan)) or run(self, *rest))
    found = te.from_table(frame, "shop", VALUES, labels={"shop": labels}, skipna=True, engine=engine)
    assert list(map(phases_promised, texts)) == expected
    # Labels that were given need no numbers.
    assert phases() == [each for each in itertools.chain(*expected) if not (labels and each == "number the labels")]
    # The two tensors without missing values share a sort.
    assert f"sorts: {2 * (expected[-1] == ['sort'])}," in texts[-1]
    assert_tallied(found, frame)


@pytest.mark.parametrize(("shops", "is_given"), [(20, True), (20, False), (10**6, False)])
@pytest.mark.parametrize("is_stored", [True, False])
def test_several_tensors_go_on_where_they_ended(tiny, scratch, monkeypatch, tmp_path, shops, is_given, is_stored):
    runs, frame = Runs(scratch, monkeypatch), sales(12_000, shops)

    def program(engine, name="resumed"):
        options = {
            "labels": {"shop": range(shops)} if is_given else None,
            "store": tmp_path / name if is_stored else None,
        }
        found = te.from_table(frame, "shop", VALUES, skipna=True, engine=engine, **options)
        assert_tallied(found, frame)

    runs.finished(lambda engine: program(engine, "whole"), memory="512KiB")
    whole = runs.done.total()
    runs.killed(program, half := (whole + 1) // 2, memory="512KiB")
    runs.finished(program, memory="512KiB")
    assert runs.done.total() == whole - half < whole
