"""Jobs on worker processes, under the faults that clusters have."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.utils import key_split
from zarr.storage import MemoryStore

import tensor_engine as te
from tensor_engine.cli import run
from tensor_engine.execute.sort import sorter
from tensor_engine.runtime import schedulers
from tensor_engine.runtime.budget import MinMemory
from tensor_engine.runtime.job import Job
from tensor_engine.storage import LocalStorage
from tests.grids.weather import observations, weather
from tests.store.model import assert_race_was_settled
from tests.support import assert_same, files_under, local_client, python_command, random_points

SHAPE, COUNT = (700, 900), 600_000
PHASES = ["sort", "plan", "merge", "write"]


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("input") / "points.npy", random_points(0, SHAPE, COUNT))
    return path


@pytest.fixture(scope="module")
def counts(points):
    return np.bincount(np.ravel_multi_index(np.load(points).T, SHAPE), minlength=np.prod(SHAPE)).reshape(SHAPE)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A cluster whose workers may be killed. Their nannies start new ones."""
    pytest.importorskip("distributed")  # which adds its settings
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})  # or a slow restart ends the nanny
    with patient, local_client(tmp_path_factory.mktemp("workers")) as client:
        yield client


@pytest.fixture
def few_cursors(monkeypatch):
    """So that a few runs take a merge pass."""
    monkeypatch.setattr(sorter, "_FAN_IN", (2, 2))


def wrap_tasks(monkeypatch, wrapper):
    """Workers run ``wrapper(phase, call)`` in place of each task."""
    submit = schedulers.Cluster.submit
    monkeypatch.setattr(
        schedulers.Cluster, "submit", lambda self, name, f: submit(self, name, partial(wrapper, name, f))
    )


def die_once(folder, phases, phase, call):
    result = call()  # its files are written, and nobody hears of them
    if phase in phases:
        try:
            (folder / phase).touch(exist_ok=False)
        except FileExistsError:
            return result
        os.kill(os.getpid(), signal.SIGKILL)
    return result


def twice(phase, call):
    call()
    return call()


def test_the_main_job(on_cluster, points, counts, tmp_path, scratch):
    source = zarr.create_array(tmp_path / "source", data=np.arange(630_000.0).reshape(SHAPE), chunks=(100, 128))
    wanted, given = np.argwhere(counts), np.load(points)
    for coords in (points, given[: COUNT // 2], da.from_array(given, (10**5, 2)), iter(np.array_split(given, 7))):
        expected = np.unique(coords, axis=0) if isinstance(coords, np.ndarray) else wanted
        assert_same(te.sorted_coords(coords, SHAPE, engine=on_cluster).collect(), expected)
    assert_same(te.sorted_values(source, points, engine=on_cluster).collect()[1], source[:][counts > 0])
    assert_same(te.gather(source, points, engine=on_cluster).collect(), source[:][tuple(given.T)])
    assert not files_under(scratch)


def test_a_worker_is_killed_in_each_phase(fragile, points, counts, tmp_path, scratch, monkeypatch, few_cursors):
    wrap_tasks(monkeypatch, partial(die_once, tmp_path, [*PHASES, "join"]))
    source = zarr.create_array(tmp_path / "source", data=counts, chunks=(100, 128))
    with te.Engine(memory="16MiB", scratch=scratch, scheduler=fragile) as engine:
        tensor = te.from_coords(points, 1, SHAPE, store=tmp_path / "t", engine=engine)
        some = np.argwhere(counts > 2)  # The sort has been through its deaths, so the join needs few points.
        assert_same(te.sorted_values(source, some[::-1], engine=engine).collect()[1], counts[counts > 2])
    assert all((tmp_path / phase).exists() for phase in [*PHASES, "join"])
    te.vacuum(tmp_path / "t", older_than=timedelta(0))
    te.verify(tmp_path / "t")
    assert_same(te.open(tmp_path / "t").todense(), counts)
    assert tensor.nnz == np.count_nonzero(counts)


@pytest.mark.slow
def test_a_worker_is_killed_in_each_kind_of_stage(fragile, tmp_path, scratch, monkeypatch):
    """The first task of each named phase dies. The plan shows that the stage is of the kind that is meant."""
    dense = np.random.default_rng(0).poisson(0.5, (600, 500))
    t, wide = te.asarray(dense, store=tmp_path / "t"), te.asarray(np.tile(dense.T, (1, 6)), store=tmp_path / "wide")
    best = np.where((-dense).argsort(1, kind="stable").argsort(1) < 5, dense, 0)
    grid, rows = weather(), observations()
    expected, fit = te.sample(grid, rows).collect(), te.cp_als(t, 2, seed=0, max_iter=2, tol=0).fit
    plans = {
        "accumulate": (t.sum(axis=0), dense.sum(axis=0), "accumulate"),
        "hold in memory": (t * t[:1], dense * dense[:1], "read"),
        "panel": (t[:3] @ wide, dense[:3] @ np.tile(dense.T, (1, 6)), "multiply"),
        "best": (te.topk(t, 5), best, "write"),
    }
    phases = ["route", "read", "sample", "iterate:", "code", "number", "write"]

    def dying(name, *phases):
        (folder := tmp_path / f"died in {name}").mkdir()
        monkeypatch.undo()
        wrap_tasks(monkeypatch, partial(die_once, folder, phases))
        return folder

    with te.Engine(memory="16MiB", scratch=scratch, scheduler=fragile) as engine:
        for label, (tensor, answer, phase) in plans.items():
            assert label in te.plan.explanation(tensor._node, engine)
            folder = dying(label, phase)
            assert_same(tensor.persist(engine=engine).todense(engine=te.Engine(scheduler="threads")), answer)
            assert os.listdir(folder) == [phase]
        folder = dying("others", *phases)
        assert te.sample(grid, rows, engine=engine).collect().equals(expected)
        assert te.cp_als(t, 2, seed=0, max_iter=2, tol=0, engine=engine).fit == pytest.approx(fit)
        counted = te.from_table(rows, "station", engine=engine)
        assert counted.todense().tolist() == rows.station.value_counts()[counted.labels["station"]].tolist()
        target = zarr.create_array(tmp_path / "target", data=dense, chunks=(100, 128))
        te.scatter(target, np.argwhere(dense), dense[dense > 0], existing="sum", engine=engine)
        assert_same(target[:], 2 * dense)
        assert set(os.listdir(folder)) == set(phases)


def test_workers_join_and_retire(fragile, points, counts, scratch, few_cursors):
    fragile.wait_for_workers(2)
    cluster, phases = fragile.cluster, set()

    def progress(phase, done, total):
        if done and phase in ("sort", "write") and phase not in phases:
            phases.add(phase)
            cluster.scale(1 if phase == "sort" else 2)

    with te.Engine(memory="16MiB", scratch=scratch, scheduler=fragile, progress=progress) as engine:
        assert_same(te.from_coords(points, 1, SHAPE, engine=engine).todense(), counts)
    assert phases == {"sort", "write"}


def test_a_job_uses_workers_that_join_it(on_cluster, client, monkeypatch):
    monkeypatch.setattr(schedulers, "_CENSUS_SECONDS", 0)
    drawn = []
    with Job(on_cluster) as job:
        # Only a paced map draws exactly a window. Any other draws more while its first task is slow.
        results = job.map("echo", lambda task, item: item, (drawn.append(i) for i in range(100)), paced=True)
        next(results)
        assert len(drawn) == 4
        monkeypatch.setattr(client, "nthreads", lambda: dict.fromkeys(range(5), 1))
        next(results)
        assert len(drawn) == 11


def test_every_task_runs_twice(on_cluster, points, counts, tmp_path, monkeypatch, few_cursors):
    wrap_tasks(monkeypatch, twice)
    stream = te.sorted_coords(iter(np.array_split(np.load(points), 3)), SHAPE, engine=on_cluster)
    assert_same(stream.collect(), np.argwhere(counts))
    assert stream.stats.entries_in == COUNT
    some = np.argwhere(counts > 2)  # A build sorts as an append does, so only the append needs many points.
    tensor = te.from_coords(some, 1, SHAPE, store=tmp_path / "t", engine=on_cluster).append(points, 2)
    te.vacuum(tmp_path / "t", older_than=timedelta(0))
    assert_same(tensor.todense(), (counts > 2) + 2 * counts)


def test_stored_results_stay_on_the_workers(client, points, counts, tmp_path, scratch, monkeypatch, few_cursors):
    read, seen, phases = LocalStorage.read, [], set()

    def recording(self, name, *span):
        data = read(self, name, *span)
        seen.append((name, len(data)))
        return data

    monkeypatch.setattr(LocalStorage, "read", recording)
    engine = te.Engine(memory="16MiB", scratch=scratch, scheduler=client, progress=lambda name, *_: phases.add(name))
    with engine:
        tensor = te.from_coords(points, 1, SHAPE, store=tmp_path / "t", engine=engine)
        tensor = tensor.append(np.load(points)[:50_000], 0).append(points, 1, existing="max")
        assert tensor.blocks().to_dask()[1].sum().compute(scheduler=client) == COUNT
        te.verify(tmp_path / "t", engine=engine)
    assert not [name for name, _ in seen if "/keys/" in name or "/values/" in name]
    assert sum(size for _, size in seen) < 16 * COUNT // 100 + 2**17  # and the headers of the input
    story = client.run_on_scheduler(lambda dask_scheduler: [entry[0] for entry in dask_scheduler.transition_log])
    assert phases >= set(PHASES) <= set(map(key_split, story))


@pytest.fixture
def unshared(client, tmp_path, monkeypatch):
    """A path that leads each process to a folder of its own, as /tmp does each host."""
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("needs /proc")
    monkeypatch.chdir(tmp_path)
    return f"/proc/self/cwd/private-{tmp_path.name}"


def untouched():
    raise AssertionError("work began")
    yield


def test_unshared_scratch_is_refused_before_any_work(client, unshared):
    with te.Engine(scratch=unshared, scheduler=client) as engine, pytest.raises(OSError, match="2 of the.*--scratch"):
        te.sorted_coords(untouched(), SHAPE, engine=engine).collect()
    assert not files_under(unshared)


def test_an_unshared_store_is_refused(on_cluster, engine, unshared):
    with pytest.raises(OSError, match="cannot see the store"):
        te.from_coords([0], [1], 2, store=unshared, engine=on_cluster)
    tensor = te.from_coords([0], [1], 2, store=unshared, engine=engine)
    for use in (tensor.todense, partial(tensor.append, [1], [1]), partial(te.verify, unshared)):
        with pytest.raises(OSError, match="cannot see the store"):
            use(engine=on_cluster)


def test_an_unshared_source_is_never_read_as_fill(on_cluster, unshared):
    source = zarr.create_array(unshared, data=np.ones((4, 4)), chunks=(2, 2))
    with pytest.raises(OSError, match="cannot see"):
        te.gather(source, [[1, 1]], engine=on_cluster).collect()


def test_a_blind_worker_that_joins_late_fails_the_job(client, unshared, monkeypatch):
    monkeypatch.setattr(schedulers.Cluster, "require_visible", lambda *arguments: None)
    with te.Engine(scratch=unshared, scheduler=client) as engine, pytest.raises(OSError, match=unshared):
        te.sorted_coords([[1, 1]], SHAPE, engine=engine).collect()


def test_in_memory_places_are_refused(client, on_cluster):
    with pytest.raises(OSError, match="in-memory store"):
        te.from_coords([0], [1], 2, store=MemoryStore(), engine=on_cluster)
    with pytest.raises(OSError, match="in-memory scratch"):
        te.from_coords([0], [1], 2, engine=te.Engine(scratch=MemoryStore(), scheduler=client))


def test_the_budget_must_fit_the_workers(client, scratch):
    with pytest.raises(te.BudgetError, match="limit is 2 GiB"):
        te.sorted_coords(untouched(), SHAPE, engine=te.Engine(memory="1.5GiB", scheduler=client)).collect()
    with Job(te.Engine(scratch=scratch, scheduler=client)) as job:
        assert job.budget < 2**30


def test_a_workers_threads_share_its_budget(tmp_path, scratch):
    def span(task, item):
        start = time.monotonic()
        time.sleep(0.05)
        return start, time.monotonic()

    def spans(engine):
        with Job(engine, MinMemory(2**21, "a chunk")) as job:
            return list(job.map("wait", span, range(6)))

    with (
        local_client(tmp_path, n_workers=1, threads_per_worker=8, processes=False, protocol="tcp://") as client,
        te.Engine(memory="16MiB", scratch=scratch, scheduler=client) as engine,
        ThreadPoolExecutor(2) as pool,
    ):
        found = [each for job in pool.map(spans, [engine] * 2) for each in job]
    assert max(sum(start <= moment < end for start, end in found) for moment, _ in found) == 2


def test_errors_arrive_unchanged(on_cluster, scratch):
    with pytest.raises(te.CoordinateError, match="Row 1"):
        te.sorted_coords([[0, 0], [700, 0]], SHAPE, engine=on_cluster).collect()
    with pytest.raises(te.DuplicateError, match=r"\(1,\)"):
        te.from_coords([1, 1], 1, 2, duplicates="error", engine=on_cluster)
    assert not files_under(scratch)


def test_two_jobs_on_one_cluster(on_cluster, points, counts):
    abandoned = iter(te.sorted_coords(points, SHAPE, engine=on_cluster))
    next(abandoned)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(te.from_coords, points, value, SHAPE, engine=on_cluster) for value in (1, 2)]
        abandoned.close()
        for value, job in enumerate(jobs, 1):
            assert_same(job.result().todense(), value * counts)


@pytest.mark.parametrize("existing", ["sum", "replace"])
def test_two_racing_committers(client, on_cluster, tmp_path, existing):
    tensor, both = te.from_coords([0], [0], 2, store=tmp_path / "t", engine=on_cluster), threading.Barrier(2)

    def batch():
        both.wait(30)  # each has found its version to be the newest
        yield np.array([0])

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(tensor.append, batch(), value, existing=existing) for value in (1, 2)]
    errors = [job.exception() for job in jobs]
    assert_race_was_settled(te.open(tmp_path / "t"), existing, errors, os.listdir(tmp_path / "t/layers"))


def test_a_stopped_job_ends_its_running_tasks(on_cluster, tmp_path):
    def endless(task, number):
        try:
            (tmp_path / "started").touch() if number else None
            while number or not (tmp_path / "started").exists():
                task.checkpoint()
                time.sleep(0.01)
        finally:
            (tmp_path / f"ended-{number}").touch()

    with Job(on_cluster) as job:
        next(job.map("wait", endless, range(2)))
    assert (tmp_path / "ended-1").exists()


def test_cancelling_publishes_nothing(client, points, tmp_path, scratch):
    def progress(phase, done, total):
        if phase == "write" and done:
            raise KeyboardInterrupt

    engine = te.Engine(memory="16MiB", scratch=scratch, scheduler=client, progress=progress)
    with pytest.raises(KeyboardInterrupt):
        te.from_coords(points, 1, SHAPE, store=tmp_path / "t", engine=engine)
    assert (files_under(tmp_path), files_under(scratch)) == ([tmp_path / "t/zarr.json"], [])


def test_losing_the_client_publishes_nothing(client, on_cluster, points, counts, tmp_path, scratch):
    code = """
        import os, signal, sys, distributed, tensor_engine as te
        address, scratch, store, points = sys.argv[1:]

        def progress(phase, done, total):
            if phase == "write" and done and os.listdir(store + "/layers")[1:]:
                os.kill(os.getpid(), signal.SIGKILL)

        engine = te.Engine(memory="16MiB", scratch=scratch, scheduler=distributed.Client(address), progress=progress)
        te.open(store, engine=engine).append(points, 1)
    """
    tensor = te.from_coords([[0, 0]], [0], SHAPE, store=(store := tmp_path / "t"), engine=te.Engine(scratch=scratch))
    lost = subprocess.run(python_command(code, client.scheduler.address, scratch, store, points))
    assert lost.returncode == -signal.SIGKILL
    assert te.open(store).version == 1
    assert_same(tensor.append(points, 1, engine=on_cluster).todense(), counts)
    assert not files_under(scratch)  # the lost client's was swept


def test_the_command_line_takes_a_scheduler(client, tmp_path, scratch, engine, capsys):
    te.from_coords([0], [1], 2, store=tmp_path / "t", engine=engine)
    options = ["--scheduler", client.scheduler.address, "--scratch", str(scratch)]
    assert (run(["verify", str(tmp_path / "t"), *options]), capsys.readouterr().out) == (0, "ok\n")
