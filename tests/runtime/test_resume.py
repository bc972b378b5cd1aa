"""Work that is kept for the next process: what is skipped, what never is, and what is left behind."""

import functools
import math
import os
import time
from contextlib import suppress
from datetime import timedelta

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import tensor_engine as te
from tensor_engine.cli import run
from tensor_engine.runtime import Fingerprints, Job, NotFingerprintable, ScratchFile, fingerprints, journal
from tests.runtime.reruns import Killed, Runs
from tests.support import assert_same, files_under, random_points, run_python

SHAPE, COUNT = (90, 110), 4000
POINTS = random_points(0, SHAPE, COUNT)
COUNTS = np.bincount(np.ravel_multi_index(POINTS.T, SHAPE), minlength=math.prod(SHAPE)).reshape(SHAPE)
SCALE = 2


@pytest.fixture
def runs(tiny, scratch, monkeypatch):
    return Runs(scratch, monkeypatch)


@pytest.fixture
def stored(tmp_path):
    te.from_coords(POINTS, 1, SHAPE, store=tmp_path / "in")
    return tmp_path / "in"


def _write_input(kind, folder):
    """A function that builds COUNTS from a file."""
    path, frame = folder / f"in.{kind}", pd.DataFrame({"i": POINTS[:, 0], "j": POINTS[:, 1], "v": 1})
    if kind == "npy":
        np.save(path, POINTS)
        return functools.partial(te.from_coords, path, 1, SHAPE)
    if kind == "frame":
        return functools.partial(te.from_coords, frame, "v", SHAPE)
    if kind == "table":
        return functools.partial(te.from_table, frame.astype({"i": "category"}), ["i", "j"], "v")
    if kind == "scipy":
        return functools.partial(te.asarray, scipy.sparse.csc_array(COUNTS))
    if kind == "parquet":
        frame.to_parquet(path, row_group_size=500)
    elif kind == "csv":
        frame.to_csv(path, index=False)
    else:
        te.write(te.asarray(COUNTS), path)
    return functools.partial(te.read, path)


@pytest.mark.parametrize("kind", ["npy", "frame", "table", "scipy", "parquet", "csv", "h5ad"])
def test_a_build_goes_on_where_it_ended(runs, kind, tmp_path):
    build = _write_input(kind, tmp_path)
    options = {"memory": "512KiB"} if kind in ("h5ad", "npy", "parquet", "table") else {}
    runs.finished(lambda engine: build(store=tmp_path / "whole", engine=engine), **options)
    whole = runs.done.total()
    runs.killed(lambda engine: build(store=tmp_path / "t", engine=engine), whole - 2, **options)
    runs.finished(lambda engine: build(store=tmp_path / "t", engine=engine), **options)
    assert runs.done.total() == 2
    assert_same(te.open(tmp_path / "t").todense(), COUNTS)
    te.verify(tmp_path / "t")
    assert len(files_under(tmp_path / "t")) == len(files_under(tmp_path / "whole"))
    assert not os.listdir(runs.scratch)


def test_the_few_labels_of_a_long_table_outlast_the_engine(scratch):
    frame = pd.DataFrame({"name": np.resize(["x", "y", "z"], 300_000), "v": 1.0})
    with te.Engine(scratch=scratch, resume=True, memory="64MiB") as engine:
        t = te.from_table(frame, ["name"], "v", engine=engine)
    assert list(t.labels["name"]) == ["x", "y", "z"]


OPERATIONS = {
    "transpose": lambda t: t.T,
    "product": lambda t: t[:10] @ t.T,
    "top-k": lambda t: te.topk(t, 30, axis=0),
    "normalise": lambda t: np.log1p(t.map_stored(np.divide, t.sum(axis=0, keepdims=True))),
    "function": lambda t: (t.map_stored(lambda values: np.sqrt(values) * SCALE) * np.arange(110.0)).T,
    "join": lambda t: te.concatenate([t[:, ::-1], t * t], axis=1).reshape(110, -1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_task_is_done_twice(runs, stored, name, tmp_path):
    def program(engine, out="t"):
        return OPERATIONS[name](te.open(stored, engine=engine)).save(tmp_path / out).todense()

    expected = runs.finished(functools.partial(program, out="whole"))
    whole = runs.done.total()
    for _ in range(3):
        runs.killed(program, whole // 4)
    assert_same(runs.finished(program), expected)
    assert runs.done.total() == whole - whole // 4 * 3
    assert not os.listdir(runs.scratch)


def test_a_script_skips_its_finished_calls_under_any_budget(runs, tmp_path):
    build = _write_input("csv", tmp_path)

    def program(engine):
        first = build(store=tmp_path / "a", engine=engine)
        turned = (first.T * 2).persist().with_labels({"dim_0": [f"n{i}" for i in range(110)]})
        saved = turned.save(tmp_path / "b", overwrite=True)
        with pytest.raises(FileExistsError):
            first.save(tmp_path / "a")
        return saved

    runs.killed(program)
    saved = runs.finished(program)
    assert not runs.done
    assert saved.version == 1 and saved.labels["dim_0"][7] == "n7"
    assert_same(te.open(tmp_path / "b").todense(), 2 * COUNTS.T)
    with pytest.raises(FileExistsError):
        runs.finished(program)

    def other(engine):
        return te.open(tmp_path / "a", engine=engine).T.persist().todense()

    runs.killed(other)
    assert_same(runs.finished(other, memory="128KiB"), COUNTS.T)
    assert not runs.done


@pytest.mark.parametrize(
    ("change", "after"),
    [
        *((change, None) for change in ("file", "option", "global", "closure", "array", "code", "labels", "release")),
        *((change, -2) for change in ("file", "closure", "array")),
    ],
)
def test_a_change_is_never_served_old_work(runs, change, after, tmp_path, monkeypatch):
    np.savetxt(path := tmp_path / "points.csv", POINTS[:2000], "%d", ",")
    settings, weights = {"duplicates": "sum", "shift": 1, "name": "a"}, np.ones(110)

    def program(engine, out="t"):
        shift = settings["shift"]
        function = (lambda v: v * SCALE + shift) if settings.get("code") else lambda v: v * SCALE - shift
        t = te.from_coords(path, 1, SHAPE, duplicates=settings["duplicates"], engine=engine)
        t = (t.map_stored(function) * weights).T.with_labels({"dim_1": [f"{settings['name']}{i}" for i in range(90)]})
        return t.save(tmp_path / out)

    if after:
        runs.finished(functools.partial(program, out="whole"))
    runs.killed(program, after and runs.done.total() + after)
    if change == "file":
        path.write_text(path.read_text().replace("7", "3"))
    elif change == "global":
        monkeypatch.setitem(globals(), "SCALE", 3)
    elif change == "array":
        weights[77] = 5
    elif change == "release":
        monkeypatch.setattr(fingerprints, "code_version", lambda: "another")
    else:
        settings |= {"option": {"duplicates": "max"}, "closure": {"shift": 0}, "code": {"code": 1}}.get(
            change, {"name": "b"}
        )
    runs.finished(program)
    assert not (runs.skipped and change in ("file", "option", "release"))
    expected, found = program(None, "expected"), te.open(tmp_path / "t")
    assert_same(found.todense(), expected.todense())
    assert found.labels["dim_1"].equals(expected.labels["dim_1"])
    assert not os.listdir(runs.scratch)


@pytest.mark.parametrize("options", [{"memory": "96KiB"}, {"scheduler": "threads", "workers": 2}])
def test_other_partitions_are_not_mixed_with_the_old(runs, stored, options, tmp_path):
    def program(engine):
        return te.open(stored, engine=engine).T.save(tmp_path / "t").todense()

    runs.killed(program, 7)
    assert_same(runs.finished(program, **options), COUNTS.T)
    assert not os.listdir(runs.scratch)


def test_what_has_no_sure_fingerprint_is_computed_again(runs, tmp_path, capsys):
    array = zarr.create_array(tmp_path / "z", data=POINTS, chunks=(200, 2))
    kinds = {"zarr array": lambda: array, "generator": lambda: iter([array[:]]), "dask": lambda: da.asarray(array[:])}
    for reason, given in kinds.items():

        def program(engine, given=given, reason=reason):
            te.sorted_coords(given(), SHAPE, engine=engine).explain()
            te.from_coords(given(), 1, SHAPE, engine=engine).T.explain()
            return te.from_coords(given(), 1, SHAPE, store=tmp_path / reason, engine=engine).todense()

        array[:] = POINTS // 2
        runs.killed(program, memory="512KiB")
        array[:] = POINTS
        capsys.readouterr()
        assert_same(runs.finished(program, memory="512KiB"), COUNTS)
        lines = capsys.readouterr().out.splitlines()
        assert sum("computed again" in line and reason in line for line in lines) >= 2
        assert lines[-1].startswith("passes:") and not runs.skipped


def test_the_sure_stages_of_a_plan_are_kept(runs, tmp_path, capsys):
    source = zarr.create_array(tmp_path / "z", data=COUNTS, chunks=(5, 110))

    def program(engine):
        (stream := te.sorted_values(source, POINTS, engine=engine)).explain()
        return stream.collect()[1]

    runs.killed(program, memory="128KiB")
    source[:] = 2 * COUNTS
    assert_same(runs.finished(program, memory="128KiB"), 2 * COUNTS[COUNTS > 0])
    assert runs.skipped["sort"] and not runs.done
    assert "resume: stage 1 can be kept\nresume: stage 2 will be computed again" in capsys.readouterr().out


def _write_checked(task, number):
    return ScratchFile.write(task, bytes([number]))


def _write_unchecked(task, number):
    (storage := task.scratch.storage()).put(name := f"number-{number}", bytes([number]))
    return storage, name


def _give_a_function(task, number):
    return lambda: number


@pytest.mark.parametrize(("function", "skipped"), [(_write_checked, 3), (_write_unchecked, 0), (_give_a_function, 0)])
def test_a_new_kind_of_task_is_skipped_only_if_its_result_can_be_checked(runs, function, skipped, monkeypatch):
    monkeypatch.setitem(globals(), "__name__", "tensor_engine.new_operator")

    def program(engine):
        with Job(engine) as job, job.keeping(job.origin_of("new work")):
            assert len(list(job.map("new phase", function, range(3)))) == 3

    runs.killed(program)
    runs.finished(program)
    assert (runs.skipped.total(), runs.done.total()) == (skipped, 3 - skipped)


def _helper(values):
    return values * SCALE


class _Model:
    def __call__(self, values):
        return values


def test_fingerprints_of_functions(monkeypatch):
    random = np.random.default_rng(0)
    unsure = [
        lambda v: v + np.random.random(),
        lambda v: v + random.random(),
        lambda v: v * time.time(),
        lambda v: v * float(os.environ["SCALE"]),
        lambda v: v * np.load("scale.npy"),
        lambda v: v * len(open("scale").read()),  # noqa: SIM115
        lambda v: v * __import__("os").getpid(),
        lambda v: v * te.open("t").nnz,
        lambda v: _helper(np),
        _Model(),
        _Model().__call__,
    ]
    for function in unsure:
        with pytest.raises(NotFingerprintable):
            Fingerprints()(function)

    def recursive(v):
        return recursive(v[1:]) if len(v) else _helper(v)

    def sure():
        yield from (lambda v: _helper(v), lambda v: [_helper(x) for x in v], recursive)
        yield from (lambda v, scale=SCALE: np.add.reduce(v) * scale, functools.partial(np.multiply, SCALE))

    before = [Fingerprints()(function) for function in sure()]
    assert before == [Fingerprints()(function) for function in sure()]
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert len({*before, *(Fingerprints()(function) for function in sure())}) == 10


def test_fingerprints_of_frames():
    def frames():
        for text in "ab", "ac":
            yield from (
                pd.DataFrame({"x": pd.Series(list(text), dtype=kind)}) for kind in (object, "string", "category")
            )
            yield from (pd.DataFrame({"x": [1, 2]}, list(text)), pd.DataFrame({text: [1, 2]}))

    assert list(map(Fingerprints(), frames())) == list(map(Fingerprints(), frames()))
    assert len(set(map(Fingerprints(), frames()))) == 10


def test_fingerprints_of_arrays(tmp_path):
    whole = np.arange(3 * 2**16).reshape(-1, 3)
    views = [whole, whole.T, whole[:, 1], whole[::2], whole.T[::2], np.broadcast_to(whole[5], (10**9, 3))]
    views += [np.ma.masked_equal(whole, 1), whole.view(float), whole.reshape(3, -1)]
    before = list(map(Fingerprints(), views))
    whole[-2:], whole[5] = -1, -1
    assert len({*before, *map(Fingerprints(), views)}) >= 2 * len(views) - 1  # The masked one may be a copy.
    np.save(tmp_path / "a.npy", whole)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for changing in np.load(tmp_path / "a.npy", "r+"), te.sources.as_source(file.create_dataset("a", data=whole)):
            with pytest.raises(NotFingerprintable, match="open for writing"):
                Fingerprints()(changing)


@pytest.mark.parametrize(("how", "is_finished"), [("flip", False), ("flip", True), ("cut", False), ("remove", True)])
def test_damaged_work_is_done_again(runs, stored, how, is_finished, tmp_path):
    def program(engine, out="t"):
        return (te.open(stored, engine=engine).T.persist() * 2).T.save(tmp_path / out).todense()

    runs.finished(functools.partial(program, out="whole"))
    whole = runs.done.total()
    runs.killed(program, None if is_finished else whole - 2)
    files = [file for file in files_under(runs.scratch) if file.name not in ("owner.lock", "versions.record")]
    for file in files[::3] + [file for file in files_under(tmp_path / "t" / "layers") if file.name == "c.0"][:2]:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.unlink() if how == "remove" else file.write_bytes(data if how == "flip" else data[: len(data) // 2])
    assert_same(runs.finished(program), 2 * COUNTS)
    assert runs.done.total() > 2


def test_a_draft_that_was_vacuumed_or_half_committed_is_written_again(runs, stored, tmp_path, monkeypatch):
    def program(engine):
        return te.open(stored, engine=engine).save(tmp_path / "t").todense()

    def fail(*arguments):
        raise Killed

    runs.killed(program, 4)
    te.vacuum(tmp_path / "t", older_than=timedelta(0))
    with monkeypatch.context() as patch:
        patch.setattr(te.store.Store, "commit", fail)
        runs.killed(program)
    assert_same(runs.finished(program), COUNTS)
    te.verify(tmp_path / "t")


def test_engines_on_one_folder_leave_each_other_alone(runs, stored, tmp_path, monkeypatch):
    def program(engine, out):
        return te.open(stored, engine=engine).T.save(tmp_path / out)

    runs.killed(functools.partial(program, out="a"), 5)
    with runs.engine() as first:
        turned = te.open(stored, engine=first).T.persist()
        with runs.engine() as second:
            assert_same(te.open(stored, engine=second).T.persist().todense(), COUNTS.T)
            program(second, "b")
            assert not runs.skipped
        assert_same(turned.todense(), COUNTS.T)
    runs.finished(functools.partial(program, out="a"))
    assert runs.skipped.total() == 5
    assert not os.listdir(runs.scratch)

    runs.killed(functools.partial(program, out="c"), 5)
    monkeypatch.setattr(journal, "_EXPIRY_SECONDS", -1)
    runs.finished(lambda engine: None)
    assert not os.listdir(runs.scratch)


def test_a_run_that_finds_its_save_done_leaves_nothing(runs, stored, tmp_path):
    def program(engine):
        te.open(stored, engine=engine).T.save(tmp_path / "out")

    runs.killed(program)
    runs.finished(program)
    assert not runs.done and not os.listdir(runs.scratch)


def test_unused_work_of_every_earlier_attempt_at_an_output_is_removed(runs, stored, tmp_path, monkeypatch):
    """The attempts have different commands, so only their output tells that they belong together."""

    def program(engine, has_extra_step=False):
        t = te.open(stored, engine=engine)
        if has_extra_step:
            (t.T * 3).persist()
        t.T.save(tmp_path / "out")

    for attempt in range(2):
        monkeypatch.setattr("sys.orig_argv", ["python", f"attempt-{attempt}.py"])
        runs.killed(functools.partial(program, has_extra_step=attempt == 0))
    assert len(os.listdir(runs.scratch)) == 2
    monkeypatch.setattr("sys.orig_argv", ["python", "last.py"])
    runs.finished(program)
    assert not os.listdir(runs.scratch)


def test_an_engine_that_is_never_closed(stored, scratch):
    code = """
        import os, sys, tensor_engine as te
        t = te.asarray(te.open(sys.argv[1]), engine=te.Engine(scratch=sys.argv[2], resume=True))
        t.save(sys.argv[1] + "-copy")
        if len(sys.argv) > 3:
            sys.excepthook = lambda *error: print("failed", flush=True)
            raise RuntimeError
    """
    with suppress(AssertionError):
        run_python(code, stored, scratch, "fail")
    assert os.listdir(scratch)
    run_python(code, stored, scratch)
    assert not os.listdir(scratch)


def test_the_command_line(runs, tmp_path):
    _write_input("csv", tmp_path)
    arguments = ["convert", tmp_path / "in.csv", tmp_path / "t", "--transpose", "1,0", "--memory", "256KiB", "--resume"]
    assert run(list(map(str, arguments))) == 1
    arguments = [*map(str, arguments), "--scratch", str(runs.scratch)]
    runs._left = 5
    with pytest.raises(Killed):
        run(arguments)
    runs._left = None
    assert run(arguments) == 0 and runs.skipped
    assert_same(te.open(tmp_path / "t").todense(), COUNTS.T)
    assert not os.listdir(runs.scratch)


def test_resuming_needs_a_folder():
    for scratch in None, "memory://scratch":
        with pytest.raises(ValueError, match="scratch="):
            te.Engine(scratch=scratch, resume=True)
    with pytest.raises(TypeError, match="True or False"):
        te.Engine(resume="folder")
