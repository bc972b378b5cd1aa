"""The engine's settings, its scratch space, and jobs on this machine."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.runtime import budget, machine
from tensor_engine.runtime.budget import Lifetime, MinMemory
from tensor_engine.runtime.job import Job
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.storage import temporary
from tests.support import files_under, python_command, run_python


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"memory": "1MiB"}, te.BudgetError),
        ({"memory": "plenty"}, ValueError),
        ({"scheduler": "processes"}, ValueError),
        ({"workers": 0}, ValueError),
        ({"progress": "yes"}, TypeError),
        ({"scratch": 7}, TypeError),
    ],
)
def test_bad_settings(options, error):
    with pytest.raises(error):
        te.Engine(**options)


@given(st.integers(2**24, 2**36), st.integers(1, 256), st.integers(0, 2**32))
def test_shares_fit_the_budget_or_the_advice_does(memory, threads, nbytes):
    try:
        shares = budget.divide(memory, threads, MinMemory(nbytes, "a chunk"))
    except te.BudgetError as error:
        memory = budget.parse_memory(str(error).split("'")[1])
        shares = budget.divide(memory, threads, MinMemory(nbytes, "a chunk"))
    assert 1 <= shares.threads <= threads and shares.holdable >= 0
    assert shares.threads * (shares.working + nbytes) + shares.holdable <= memory


def test_buffers_pass_from_task_to_task_until_other_work_starts(scratch):
    def use(task, item):
        buffer = task.buffers.take() or []
        task.buffers.idle.append(buffer)
        buffer.append(item)
        return list(buffer)

    with te.Engine(scheduler="synchronous", scratch=scratch) as engine, Job(engine) as job:
        results = job.map("first", use, range(4))
        assert [next(results), next(results)] == [[0], [0, 1]]
        assert list(job.map("other", use, "a")) == [["a"]]
        assert list(results) == [[2], [2, 3]]


def test_scratch_is_gone_when_either_of_two_closers_returns(engine, scratch, monkeypatch):
    release, started = engine._scratch.release, threading.Event()
    monkeypatch.setattr(engine._scratch, "release", lambda storage: (started.set(), time.sleep(0.1), release(storage)))
    area = ScratchDir(engine._scratch)
    area.storage()
    threading.Thread(target=area.close).start()
    started.wait()
    area.close()
    assert not list(scratch.iterdir())


def test_held_memory_is_given_back(engine):
    with Job(engine) as job:
        room, task = job.room(Lifetime.JOB), job.local_task()
        reservation = task.hold(room, Lifetime.JOB)
        assert reservation and not task.hold(1, Lifetime.JOB)
        del reservation
        assert job.room(Lifetime.JOB) == room


def test_the_default_budget_fits_a_cgroup(tmp_path, monkeypatch):
    (tmp_path / "jobs/7").mkdir(parents=True)
    for name, text in {"self": "0::/jobs/7", "jobs/memory.max": str(500 * 2**20), "jobs/7/memory.max": "max"}.items():
        (tmp_path / name).write_text(text)
    limit = machine.memory_limit(str(tmp_path / "self"), str(tmp_path))
    monkeypatch.setattr(machine, "memory_limit", lambda: limit)
    assert (te.Engine().memory, te.Engine(memory="1GiB").memory) == (200 * 2**20, 2**30)


def test_a_folder_in_ram_is_recognised(tmp_path):
    (mounts := tmp_path / "mounts").write_text("disk / ext4 rw\nnone /ram tmpfs rw\ndisk /ram/disk xfs rw\n")
    found = [temporary.is_in_memory(folder, str(mounts)) for folder in ("/ram/a", "/ram/disk/a", "/ramp")]
    assert found == [True, False, False]


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_results_come_in_order_and_hold_the_producer_back(scratch, scheduler):
    drawn, calls = [], []
    engine = te.Engine(scratch=scratch, scheduler=scheduler, workers=2, progress=lambda *call: calls.append(call))
    with Job(engine) as job:
        items = (drawn.append(i) or i for i in range(20))
        results = job.map(
            "wait", lambda task, i: time.sleep(i % 3 / 500) or i, items, total=40, weigh=lambda i: 2, paced=True
        )
        assert next(results) == 0 and len(drawn) <= 3
        assert list(results) == list(range(1, 20))
    assert calls == sorted(calls) and (calls[0], calls[-1]) == (("wait", 0, 40), ("wait", 40, 40))


def test_a_slow_task_holds_no_other_up(engine):
    last_done = threading.Event()

    def work(task, number):
        if number == 19:
            last_done.set()
        return number or last_done.wait(30)

    with Job(engine) as job:
        assert list(job.map("wait", work, range(20))) == [True, *range(1, 20)]


def test_closing_the_engine_ends_its_jobs(engine, scratch):
    def endless(task, item):
        task.scratch.storage().put("spill", b"x")
        threading.Thread(target=engine.close).start()
        while True:
            task.checkpoint()

    with pytest.raises(te.TensorEngineError, match="closed"), Job(engine) as job:
        list(job.map("wait", endless, [0]))
    with pytest.raises(te.TensorEngineError, match="closed"):
        te.sorted_coords([0], 1, engine=engine)


def test_a_bar_is_drawn(capsys):
    te.sorted_coords(np.arange(1234), 1234, engine=te.Engine(progress=True)).collect()
    assert "1,234 entries" in capsys.readouterr().err


def test_a_notebook_gets_a_bar_without_widgets(monkeypatch):
    shown = []
    output = SimpleNamespace(update=lambda content, raw: shown.append(content))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *content, **options: output))
    te.sorted_coords(np.arange(1234), 1234, engine=te.Engine(progress=True)).collect()
    assert '<progress value="0" max="1234">' in shown[0]["text/html"]
    assert shown[-1]["text/plain"].startswith("sort: 1,234 of 1,234 entries")


def test_copies_of_an_engine_share_its_budget(engine):
    assert pickle.loads(pickle.dumps(engine)) is engine


def test_only_the_scratch_of_dead_processes_is_swept(scratch):
    code = """
        import sys, tensor_engine as te
        from tensor_engine.runtime import ScratchDir
        area = ScratchDir(te.Engine(scratch=sys.argv[1])._scratch)
        area.storage().put("spill", b"x")
        print(flush=True)
        sys.stdin.read()
    """
    (mine := scratch / "notes.txt").touch()
    with subprocess.Popen(python_command(code, scratch), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        Job(te.Engine(scratch=scratch)).close()
        assert len(files_under(scratch)) == 3
        process.send_signal(signal.SIGKILL)
    Job(te.Engine(scratch=scratch)).close()
    assert list(scratch.iterdir()) == [mine]


def test_unusable_scratch_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="scratch="):
        ScratchDir(te.Engine(scratch=tmp_path / "file")._scratch).storage()


@pytest.mark.skipif(not machine._libc("malloc_trim"), reason="needs glibc")
def test_a_worker_reuses_freed_memory_only_while_tasks_run():
    code = """
        import resource
        from tensor_engine.runtime.worker_process import WorkerSlot

        def fresh_pages():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(50):
                b"x" * size
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        size = 2**20
        with WorkerSlot("engine", "job", 2**28).running(2**26):
            during = fresh_pages()
        print(fresh_pages() > 10 * during)
    """
    assert run_python(code, env=os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}) == "True"


@pytest.mark.parametrize(
    ("memory", "workers", "of_scan", "of_sort"),
    [("1GiB", None, 16, 6), ("16GiB", None, 16, 16), ("64MiB", None, 16, 2), ("1GiB", 12, 12, 12)],
)
def test_on_many_cores_a_sort_leaves_some_idle_unless_workers_are_given(monkeypatch, memory, workers, of_scan, of_sort):
    cells, used, run = np.arange(60_000.0).reshape(20, 30, 100), [], Job.map
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    monkeypatch.setattr(Job, "map", lambda job, *a, **k: used.append(job.parallel) or run(job, *a, **k))
    with te.Engine(memory=memory, workers=workers) as engine:
        t = te.asarray(cells, engine=engine).persist()
        for threads, compute in (
            (of_sort, lambda x: x.transpose(2, 0, 1).reshape(-1)),
            (of_scan, lambda x: x.sum(axis=0)),
        ):
            used.clear()
            np.testing.assert_array_equal(compute(t).persist().todense(), compute(cells))
            assert used[0] == threads
