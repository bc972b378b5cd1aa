"""Resuming output files and iterations, and real kills."""

import os
import random
import signal
import subprocess
import time
from contextlib import ExitStack
from functools import partial

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import zarr

import tensor_engine as te
from tensor_engine.algorithms import checkpoints, passes, singular
from tests.grids.weather import observations, weather
from tests.runtime.reruns import Runs
from tests.support import assert_same, files_under, python_command, random_points, run_python

DENSE = np.random.default_rng(0).poisson(0.4, (300, 60)) * np.linspace(1, 3, 60)


@pytest.fixture
def runs(tiny, scratch, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARE", np.inf)
    return Runs(scratch, monkeypatch)


@pytest.mark.parametrize("kind", ["files", "memory", "parts"])
def test_sampling_to_parquet(runs, kind, tmp_path, capsys):
    grid, points, out = weather(), observations(4000), tmp_path / "out"
    points.loc[::7, "lat"] = 80
    if kind == "files":
        grid.to_netcdf(grid := tmp_path / "grid.nc", engine="h5netcdf")
        points.to_parquet(points := tmp_path / "points.parquet", row_group_size=500)
    out.mkdir()

    def program(engine, name="a.parquet"):
        (table := te.sample(grid, points, method="linear", outside="drop", engine=engine)).explain()
        table._write_parquet(out / name, False, None, 2**15 if kind == "parts" else 2**20)

    program(None, "expected.parquet")
    runs.finished(partial(program, name="whole.parquet"), memory="512KiB")
    whole, written = runs.done.total(), runs.done["sample"]
    assert "resume: stages 1, 2 can be kept\npasses" in capsys.readouterr().out and written > 4
    runs.killed(program, 2, memory="512KiB")
    runs.killed(program, whole - 4, memory="512KiB")
    if kind == "memory":
        file = next(each for each in runs.scratch.glob("*/*/*") if each.read_bytes().startswith(b"PAR1"))
        with file.open("r+b") as stream:
            stream.seek(file.stat().st_size * 3 // 4)
            stream.write(b"damage")
    runs.killed(program, memory="512KiB")
    # Of all the tasks, the two attempts have left two undone. Only a damaged one is done twice.
    assert set(runs.done) == {"sample"} and runs.done["sample"] == 2 + (kind == "memory")
    runs.finished(program, memory="512KiB")
    assert not runs.done and not os.listdir(runs.scratch) and len(os.listdir(out)) == 3
    assert (out / "a.parquet").is_dir() == (kind == "parts")
    found = pq.read_table(out / "a.parquet", page_checksum_verification=True)
    pd.testing.assert_frame_equal(found.to_pandas(), pd.read_parquet(out / "expected.parquet"))
    assert pl.read_parquet(out / "a.parquet")["rain"].to_list() == found["rain"].to_pylist()


@pytest.mark.parametrize("name", ["t.mtx", "t.npz", "t.h5ad"])
def test_a_program_that_replaces_its_input_does_not_do_so_twice(runs, tmp_path, name):
    te.write(te.asarray(DENSE[:9]), path := tmp_path / name)

    def program(engine):
        te.write(te.read(path, engine=engine) * 2, path, overwrite=True)

    runs.killed(program, memory="16MiB")
    with pytest.raises(te.ConflictError, match="has already replaced"):
        runs.finished(program, memory="16MiB")
    assert_same(te.read(path).todense(), 2 * DENSE[:9])


def test_an_earlier_attempt_s_file_is_replaced_whatever_it_holds(runs, tmp_path):
    def program(engine, labels=True):
        t = te.asarray(DENSE[:2], engine=engine).with_labels({"dim_0": ["a", "b"]})
        te.write(t, tmp_path / "t.h5ad", labels=labels)
        return te.read(tmp_path / "t.h5ad", labels=True, engine=engine).labels["obs"].tolist()

    runs.killed(program, memory="16MiB")
    assert runs.finished(partial(program, labels=False), memory="16MiB") == ["0", "1"]


def daily_sums(path, days, engine, is_new=False):
    with ExitStack() as stack:
        if path.suffix == ".h5":
            target = stack.enter_context(h5py.File(path, "a")).require_dataset("sums", (50, 4), "i4")
        elif path.suffix == ".zarr":
            target = zarr.open_array(path, mode="a", shape=(50, 4), chunks=(10, 4), dtype="i4")
        else:
            target = np.memmap(path, "i4", "r+" if path.exists() else "w+", shape=(50, 4))
        if is_new:
            target[:] = 0
        for day in days:
            te.scatter(target, random_points(day, (50, 4), 300), 1, duplicates="sum", existing="sum", engine=engine)
        return int(target[:].sum())


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("name", ["sums.zarr", "sums.h5", "sums.raw"])
def test_a_scatter_adds_once(runs, tmp_path, name, is_new):
    runs.killed(partial(daily_sums, tmp_path / name, range(3), is_new=is_new))
    assert runs.finished(partial(daily_sums, tmp_path / name, range(4), is_new=is_new), memory="1MiB") == 1200
    assert runs.finished(partial(daily_sums, tmp_path / name, range(1))) == 1500


def test_a_scatter_that_was_cut_off_while_it_wrote_is_not_added_again(runs, tmp_path):
    runs.killed(program := partial(daily_sums, tmp_path / "sums.zarr", range(2)))
    zarr.open_array(tmp_path / "sums.zarr")[40:] = 0
    with pytest.raises(te.ConflictError, match="count some values twice"):
        runs.finished(program)


def test_changed_points_are_sampled_again(runs, tmp_path):
    grid, points = weather(), observations(2000)

    def program(engine):
        te.sample(grid, points, engine=engine).to_parquet(tmp_path / "a.parquet")

    for change in "note", "grid":
        runs.killed(program, memory="512KiB")
        if change == "note":
            points.loc[1998, "note"] = "changed"
        else:
            grid["rain"][-1] = 0
    runs.finished(program, memory="512KiB")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet"), te.sample(grid, points).to_pandas())


@pytest.mark.parametrize("suffix", ["mtx.gz", "parquet", "h5ad"])
def test_conversions(runs, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("tensor_engine.execute.files._PARTITION_ENTRIES", 1000)
    stored, path = te.asarray(DENSE, store=tmp_path / "t"), tmp_path / f"out.{suffix}"

    def program(engine, scale=1):
        te.write(stored.T * scale, path, engine=engine)

    runs.killed(program, 2, memory="256KiB")
    runs.killed(program, memory="256KiB")
    stamp = path.stat().st_mtime_ns
    runs.killed(program, memory="256KiB")
    assert path.stat().st_mtime_ns == stamp and not runs.done
    assert_same(te.read(path).todense(), DENSE.T)
    runs.killed(partial(program, scale=2), memory="256KiB")
    assert_same(te.read(path).todense(), 2 * DENSE.T)
    (min(path.iterdir()) if path.is_dir() else path).write_bytes(b"Another program wrote this.")
    with pytest.raises(FileExistsError):
        runs.finished(program)


def _cp(t, **options):
    found = te.cp_als(t.reshape(300, 6, 10), 3, max_iter=8, tol=0, **options)
    return [found.weights, *map(np.array, found.factors)]


def _pca(t, **options):
    found = te.pca(t, 3, **options)
    return [found.components, found.scores[:]]


ITERATIONS = {
    "cp": partial(_cp, starts=2),
    "cp of stored entries": partial(_cp, missing="unstored"),
    "svd": partial(te.svd, k=3),
    "pca": _pca,
}


@pytest.mark.parametrize("name", ITERATIONS)
def test_iterations(runs, name, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "MIN_PARTITION", 100)
    monkeypatch.setattr(singular, "_LARGEST_GRAM", 0 if name == "svd" else 100)
    te.asarray(np.tile(DENSE, (4, 1)) if name == "pca" else DENSE, store=tmp_path / "t")

    def program(engine, seed=0, **options):
        return ITERATIONS[name](te.open(tmp_path / "t", engine=engine) * 2, seed=seed, **options)

    expected = runs.finished(program, memory="4MiB")
    whole = runs.done.total()
    runs.killed(program, whole - 2, memory="4MiB")
    for found, wanted in zip(runs.finished(program, memory="4MiB"), expected, strict=True):
        assert_same(found, wanted)
    assert runs.done.total() <= whole * 0.6
    runs.killed(partial(program, out=tmp_path / "out"), memory="4MiB")
    runs.killed(partial(program, out=tmp_path / "out"), memory="4MiB")
    assert runs.done.total() <= 1  # The long vectors are multiplied out again.
    runs.finished(partial(program, seed=1), memory="4MiB")
    assert runs.done["iterate"] + runs.done["multiply"] > 1


def test_fits_without_a_seed_differ_and_are_resumed(runs):
    fits = []

    def program(engine):
        fits.extend(_cp(te.asarray(DENSE, engine=engine))[0].tolist() for _ in range(2))

    runs.killed(program, memory="4MiB")
    runs.finished(program, memory="4MiB")
    assert fits[0] != fits[1] and fits[:2] == fits[2:] and not runs.done


SCRIPT = """
import sys, tensor_engine as te
folder, scheduler = sys.argv[1:]
if scheduler != "threads":
    from distributed import Client
    scheduler = Client(scheduler)
def job(progress):
    options = {"scheduler": scheduler, "progress": progress}
    with te.Engine(memory="16MiB", scratch=folder + "/scratch", resume=True, **options) as e:
        t = te.from_coords(folder + "/points.npy", 1, (700, 900), store=folder + "/a", engine=e)
        te.write((t.T * 2).save(folder + "/b"), folder + "/b.parquet")
"""


def _check_job(folder):
    counts = np.bincount(np.ravel_multi_index(np.load(folder / "points.npy").T, (700, 900)), minlength=630_000)
    for tensor in te.open(folder / "b"), te.read(folder / "b.parquet"):
        assert_same(tensor.todense(), 2 * counts.reshape(700, 900).T)
    assert te.open(folder / "a").version == 1
    assert sorted(os.listdir(folder)) == ["a", "b", "b.parquet", "points.npy", "scratch"]
    assert not files_under(folder / "scratch")


def _prepared(folder, monkeypatch):
    folder.mkdir()
    np.save(folder / "points.npy", random_points(0, (700, 900), 400_000))
    monkeypatch.setattr("sys.argv", ["job", str(folder), "threads"])
    exec(SCRIPT, names := {})
    return partial(names["job"], False)


def _forked(job):
    if not (child := os.fork()):
        try:
            job()
            os._exit(0)
        finally:
            os._exit(1)
    return child


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigkill_at_random_moments(tmp_path, monkeypatch):
    _prepared(tmp_path / "warm", monkeypatch)()
    job, start = _prepared(tmp_path / "timed", monkeypatch), time.monotonic()
    job()
    job, seconds, moments = _prepared(tmp_path / "killed", monkeypatch), time.monotonic() - start, random.Random(0)
    with monkeypatch.context() as patch:
        patch.setattr(te.Engine, "__exit__", lambda *error: time.sleep(60) if not error[1] else None)
        for attempt in range(8):
            child = _forked(job)
            time.sleep(seconds * moments.uniform(0.1, 0.3 + attempt / 20))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
    job()
    _check_job(tmp_path / "killed")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_do_the_same_work_on_one_folder(tmp_path, scratch):
    np.save(points := tmp_path / "points.npy", random_points(0, (700, 900), 400_000))

    def job(name, dies=False):
        def progress(phase, done, total):
            if dies and phase == "write" and done:
                os.kill(os.getpid(), signal.SIGKILL)

        with te.Engine(memory="16MiB", scratch=scratch, resume=True, progress=progress) as engine:
            te.from_coords(points, 1, (700, 900), engine=engine).T.save(tmp_path / name)

    job("alone")
    for deaths in (True, True, False), (False, True, False), (False, False, False):
        names = [name for name in "abc" if not (tmp_path / name / "versions" / "1.json").exists()]
        children = {_forked(partial(job, *each)): each[1] for each in zip(names, deaths, strict=False)}
        assert all(os.waitpid(child, 0)[1] == signal.SIGKILL * dies for child, dies in children.items())
    for name in "abc":
        assert_same(te.open(tmp_path / name).todense(), te.open(tmp_path / "alone").todense())
    assert not files_under(scratch)


KILLED_AT_RANDOM = """
import os, random, threading
moments, calls = random.Random(SEED), []
left = moments.randrange(1, 6)
def progress(phase, done, total):
    calls.append(phase)
    if len(calls) == left + 3 * SEED:
        threading.Timer(moments.uniform(0, 0.1), os.kill, [os.getpid(), 9]).start()
te.Engine.__exit__ = lambda *error: None if error[1] else threading.Event().wait(1) or os.kill(os.getpid(), 9)
job(progress)
"""


@pytest.mark.slow
def test_sigkill_at_random_moments_on_a_cluster(client, tmp_path):
    """The tasks of each killed client run on while the next one starts."""
    np.save(tmp_path / "points.npy", random_points(0, (700, 900), 400_000))
    for seed in range(8):
        program = SCRIPT + KILLED_AT_RANDOM.replace("SEED", str(seed))
        assert subprocess.run(python_command(program, tmp_path, client.scheduler.address)).returncode == -9
    run_python(SCRIPT + "job(False)", tmp_path, client.scheduler.address)
    _check_job(tmp_path)


def test_sigkill_of_a_cluster_s_client(client, tmp_path, monkeypatch, caplog):
    np.save(tmp_path / "points.npy", random_points(0, (700, 900), 400_000))
    dying = "import os\njob(lambda phase, done, total: phase == 'write' and done and os.kill(os.getpid(), 9))"
    assert subprocess.run(python_command(SCRIPT + dying, tmp_path, client.scheduler.address)).returncode == -9
    monkeypatch.setattr("sys.argv", ["job", str(tmp_path), "threads"])
    exec(SCRIPT, names := {})
    names["scheduler"] = client
    monkeypatch.setattr(type(client), "nthreads", lambda self: dict.fromkeys(range(3), 1))  # A worker has joined.
    monkeypatch.setattr(te.runtime.schedulers, "_CENSUS_SECONDS", 0)
    with caplog.at_level("INFO", "tensor_engine"):
        names["job"](False)
    assert {"sort", "write"} <= {message.partition(":")[0] for message in caplog.messages}
    _check_job(tmp_path)
