"""A stream's life: when it starts, how far it runs ahead, and what is left when it ends."""

import errno
import itertools
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.storage import local
from tests.sources.stores import Counted, numbered
from tests.support import assert_same, distinct, files_under, python_command, random_points, run_python

SHAPE = (400, 400)
POINTS = random_points(0, SHAPE, 20_000)


def spilling(engine):
    return te.sorted_coords(POINTS, SHAPE, engine=engine)


def test_nothing_is_drawn_until_the_stream_is_used(engine):
    calls = []
    blocks = (calls.append(1) or [[0, 1]] for _ in range(3))
    stream = te.sorted_coords(blocks, (2, 2), engine=engine)
    assert not calls and stream.stats.entries_in == 0
    stream.collect()
    assert len(calls) == 3
    with pytest.raises(te.TensorEngineError, match="exhausted"):
        te.sorted_coords(blocks, (2, 2), engine=engine).collect()


@pytest.mark.parametrize("first", [list, te.Stream.collect, te.Stream.to_dask, te.Stream.close])
@pytest.mark.parametrize("second", [list, next, te.Stream.collect, te.Stream.to_dask])
def test_a_second_use_raises(engine, first, second):
    stream = te.sorted_coords([[0, 1]], (2, 2), engine=engine)
    first(stream)
    with pytest.raises(te.TensorEngineError, match="used"):
        second(stream)


def test_a_loop_goes_on_after_next(tiny):
    stream = spilling(tiny)
    assert_same(np.vstack([next(stream), next(stream), *stream]), distinct(POINTS))
    with pytest.raises(te.TensorEngineError, match="used"):
        list(stream)


def test_blocks_are_the_callers_to_keep(tiny):
    data, kept = numbered(SHAPE), []
    for coords, values in te.sorted_values(data, POINTS, engine=tiny):
        kept.append(values.copy())
        coords[:] = values[:] = -1
    assert_same(np.concatenate(kept), np.unique(numbered(SHAPE)[tuple(POINTS.T)]))
    assert_same(data, numbered(SHAPE))


def test_a_slow_consumer_holds_the_work_back(tiny):
    source = Counted(numbered(SHAPE), (2, 400))
    with te.sorted_values(source, POINTS, engine=tiny) as stream:
        next(stream)
        time.sleep(0.2)
        assert 0 < len(source.log) < 40


def test_gather_from_memory_serves_an_endless_input(engine):
    with te.gather(numbered(SHAPE), itertools.repeat(POINTS), engine=engine) as stream:
        assert next(stream)[0] == POINTS[0] @ [400, 1]


@pytest.mark.parametrize("ending", ["break", "exception", "close", "close the engine", "exhaust"])
def test_no_ending_leaves_scratch(tiny, scratch, ending):
    stream = spilling(tiny)
    try:
        for number, _ in enumerate(stream):
            assert number or files_under(scratch)
            if ending == "break":
                break
            if ending == "exception":
                raise KeyError
            if ending != "exhaust":
                (stream if ending == "close" else tiny).close()
    except (KeyError, te.TensorEngineError) as error:
        assert isinstance(error, KeyError) if ending == "exception" else "closed" in str(error)
    else:
        assert ending in ("break", "exhaust")
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("where", ["tiny", "on_cluster"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failing_input_leaves_no_scratch(request, scratch, where, error):
    def blocks():
        yield from [POINTS] * (1 if where == "tiny" else 60)
        assert files_under(scratch)
        raise error

    with pytest.raises(error):
        te.sorted_coords(blocks(), SHAPE, engine=request.getfixturevalue(where)).collect()
    assert not list(scratch.iterdir())


def test_a_failing_chunk_stops_the_other_tasks(tiny, scratch):
    class Failing(Counted):
        def _read(self, index):
            return 1 / 0 if index == (0, 5) else super()._read(index)

    source = Failing(numbered(SHAPE), (400, 2))
    with pytest.raises(ZeroDivisionError):
        te.gather(source, POINTS, engine=tiny).collect()
    assert len(source.log) < 50 and not list(scratch.iterdir())


@pytest.mark.parametrize("writes", [0, 100, 700])
def test_a_full_disk_is_explained_and_the_engine_goes_on(tiny, scratch, monkeypatch, writes):
    write, done = local._LocalUpload.write, itertools.count()

    def failing(self, data):
        if next(done) >= writes:
            with local.explain_full_disk(self._path):
                raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="scratch=") as caught:
        patch.setattr(local._LocalUpload, "write", failing)
        te.gather(Counted(numbered(SHAPE), (400, 2)), POINTS, engine=tiny).collect()
    assert caught.value.errno == errno.ENOSPC and not list(scratch.iterdir())
    assert not tiny._ledger._running and len(spilling(tiny).collect())


def test_closing_from_another_thread_stops_an_endless_sort(engine, scratch):
    stream = te.sorted_coords(itertools.repeat(POINTS), SHAPE, engine=engine)
    threading.Timer(0.3, stream.close).start()
    with pytest.raises(te.TensorEngineError, match="closed"):
        stream.collect()
    assert not list(scratch.iterdir())


def test_streams_share_an_engine_side_by_side_and_in_a_chain(tiny):
    data, expected = numbered(SHAPE), distinct(POINTS[:5000])
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: te.sorted_coords(POINTS[:5000], SHAPE, engine=tiny).collect(), range(3)):
            assert_same(found, expected)
    chained = te.gather(Counted(data, (20, 20)), te.sorted_coords(POINTS[:5000], SHAPE, engine=tiny), engine=tiny)
    assert_same(chained.collect(), data[tuple(expected.T)])


ENDLESS = """
    import itertools, signal, sys, numpy as np, tensor_engine as te
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def blocks():
        for number in itertools.count():
            if number == 30:
                print("spilled", flush=True)
                if sys.argv[2] == "wait":
                    input()
            yield np.random.default_rng(number).integers(0, 2**40, 100_000)
    te.sorted_coords(blocks(), 2**40, engine=te.Engine(memory="16MiB", scratch=sys.argv[1])).collect()
"""


@pytest.fixture
def start(scratch):
    started = []

    def start(mode):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(subprocess.Popen(python_command(ENDLESS, scratch, mode), text=True, **pipes))
        assert started[0].stdout.readline() == "spilled\n" and len(files_under(scratch)) > 1
        return started[0]

    yield start
    started[0].kill()
    started[0].communicate()


def test_ctrl_c_leaves_no_scratch(start, scratch):
    process = start("run")
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
    assert not list(scratch.iterdir())


def test_a_later_run_removes_the_scratch_of_the_dead_but_not_of_the_living(start, scratch):
    def run():
        with te.Engine(scratch=scratch) as engine:
            spilling(engine).collect()

    process, (folder,) = start("wait"), scratch.iterdir()
    (scratch / "notes.txt").touch()
    run()
    assert len(files_under(folder)) > 1
    process.kill()
    process.wait()
    run()
    assert list(scratch.iterdir()) == [scratch / "notes.txt"]


def test_a_thousand_runs_under_a_limit_of_64_open_files(scratch):
    code = """
        import resource, sys, numpy as np, tensor_engine as te
        from tensor_engine.execute.sort import sorter
        sorter._RUN_LENGTH = 100, 100
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        points = np.random.default_rng(0).permutation(100_000)
        te.runtime.budget.Ledger.hold = lambda *arguments: None
        stream = te.sorted_coords(points, 2**40, engine=te.Engine(memory="16MiB", scratch=sys.argv[1]))
        assert (stream.collect().ravel() == np.arange(100_000)).all()
        print(stream.stats.runs, stream.stats.merge_passes)
    """
    runs, passes = map(int, run_python(code, scratch).split())
    assert runs == 1000 and passes >= 2
