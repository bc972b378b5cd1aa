"""Racing writers, vacuum, and places that hold something else."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta

import numpy as np
import pytest
import zarr
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore

import tensor_engine as te
from tests.store.model import Interrupted
from tests.support import entries_of, files_under

NOW = timedelta(0)


@pytest.fixture
def tensor(engine, path):
    return te.from_coords(np.arange(8), 1, 8, store=path, engine=engine)


def contents(folder):
    return {file: file.read_bytes() for file in files_under(folder)}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"existing": "replace"}),
        ({"existing": "max"}, {}),
        ({"existing": "keep"}, {"existing": "keep"}),
        ({"replace": {0: 0}}, {}),
        ({}, {"replace": {0: 1}}),
        ({"shape": 9}, {"shape": 9}),
    ],
)
def test_an_append_whose_result_depends_on_the_order_loses_the_race(tensor, path, first, second):
    tensor.append([0], [1], **first)
    before = contents(path)
    with pytest.raises(te.ConflictError, match="te.open"):
        tensor.append([1], [1], **second)
    assert contents(path) == before


def test_an_append_follows_only_appends(tensor, path, engine):
    tensor.append([0], [1], shape=9).append([0], [1])
    newest = tensor.append(iter([[[1]]]), 5)
    assert newest.todense().tolist() == [3, 6, 1, 1, 1, 1, 1, 1, 0]
    for change in (lambda t: t.delete(dim_0=8), lambda t: (t * 2).save(path, overwrite=True)):
        older, newest = newest, change(newest).append([0], [1])
        with pytest.raises(te.ConflictError):
            older.append([1], [1])
    newest.append([0], [1])
    with pytest.raises(te.ConflictError):  # The batch was computed from what the store held.
        newest.append(newest * 2)


STEPS = [("upload", "keys"), ("sync", "keys"), ("create", "parts.json"), ("walk", "layers"), ("create", "2.json")]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("vacuum", [False, True])
@pytest.mark.parametrize("existing", ["sum", "replace"])
def test_the_writer_that_is_overtaken_adds_later_or_loses(tensor, path, serial, step, vacuum, existing):
    def overtake():
        tensor.append([0], [10]).append([0], [10])
        if vacuum:  # which frees the number 2 again
            te.vacuum(path, older_than=NOW)

    with pytest.raises(te.ConflictError) if existing == "replace" else nullcontext():
        te.open(Interrupted(path, *step, overtake), engine=serial).append([1], [100], existing=existing)
    assert te.open(path).todense().tolist() == [21, 101 if existing == "sum" else 1] + [1] * 6
    te.verify(path)


def test_a_writer_that_others_build_on_at_once_has_won(tensor, path, serial):
    storage = Interrupted(path, "create", "2.seal", lambda: te.open(path).append([0], [10]))
    assert te.open(storage, engine=serial).append([1], [100]).version == 2
    assert te.open(path).todense().tolist()[:2] == [11, 101]


def test_a_writer_that_cannot_know_says_so(tensor, path, serial):
    def move_on():
        te.open(path).append([0], [10]).append([0], [10])
        te.vacuum(path, older_than=NOW)

    with pytest.raises(OSError, match="unknown whether") as caught:
        te.open(Interrupted(path, "create", "2.seal", move_on), engine=serial).append([1], [100], commit_id="x")
    assert not isinstance(caught.value, te.ConflictError)
    assert te.open(path).append([1], [100], commit_id="x").todense().tolist()[:2] == [21, 101]
    te.verify(path)


def test_racing_retries_of_one_commit_count_once(tensor, path, serial):
    storage = Interrupted(path, "create", "2.json", lambda: tensor.append([0], [10], commit_id="x"))
    assert te.open(storage, engine=serial).append([0], [10], commit_id="x").todense()[0] == 11


def test_racing_builds(path, engine, serial):
    storage = Interrupted(path, "create", "1.json", lambda: te.from_coords([0], [1], 2, store=path, engine=engine))
    with pytest.raises(te.ConflictError):
        te.from_coords([1], [2], 2, store=storage, engine=serial)
    assert entries_of(te.open(path)) == {(0,): 1}


@pytest.mark.parametrize("step", STEPS)
def test_vacuum_never_lets_a_writer_commit_lost_files(tensor, path, serial, step):
    storage = Interrupted(path, *step, lambda: te.vacuum(path, older_than=NOW))
    added = 0
    with suppress(te.ConflictError):
        te.open(storage, engine=serial).append([0], [10])
        added = 10
    assert storage.action is None
    assert te.open(path).todense()[0] == 1 + added
    te.verify(path)


def test_vacuum_spares_a_version_that_is_committed_meanwhile(tensor, path):
    te.vacuum(Interrupted(path, "walk", "layers", lambda: tensor.append([0], [10])), older_than=NOW)
    assert te.open(path).todense()[0] == 11


def test_two_vacuums_at_once(tensor, path):
    tensor.append([0], [1]).append([0], [1])
    te.vacuum(Interrupted(path, "read", "2.json", lambda: te.vacuum(path, older_than=NOW)))
    assert te.open(path).todense()[0] == 3


@pytest.mark.parametrize("kind", ["folder", "memory"])
def test_writers_readers_and_vacuum_together(engine, path, no_fsync, kind):
    store = path if kind == "folder" else MemoryStore()
    te.from_coords(np.arange(8), 0, 8, store=store, engine=engine)
    done = threading.Event()

    def write(name):
        for number in range(8):
            while True:
                with suppress(te.ConflictError):
                    te.open(store, engine=engine).append(np.arange(8), 1, commit_id=f"{name}{number}")
                    break

    def read():
        while not done.is_set():
            with suppress(te.ConflictError):
                snapshot = te.open(store, engine=engine)
                assert snapshot.todense().tolist() == [snapshot.version - 1] * 8
            te.vacuum(store, older_than=timedelta(seconds=2))

    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(write, "abc"))
        finally:
            done.set()
        reader.result()
    assert te.open(store).todense().tolist() == [24] * 8


def test_readers_go_on_through_an_overwrite_until_vacuum(tiny, path):
    old = te.from_coords(np.arange(5000), 1, 5000, store=path, engine=tiny)
    new = te.from_coords([[1, 1]], [2.5], (2, 2), engine=tiny).save(path, overwrite=True)
    te.vacuum(path)
    assert (new.version, old.todense().sum(), te.open(path, version=1).shape) == (2, 5000, (5000,))
    blocks = iter(old.blocks())
    next(blocks)
    te.vacuum(path, older_than=NOW)
    for read in (lambda: list(blocks), old.todense, lambda: te.open(path, version=1)):
        with pytest.raises(te.ConflictError, match="vacuum"):
            read()
    assert len(files_under(path)) == 11
    with pytest.raises(ValueError, match="no version 3"):
        te.open(path, version=3)


def test_vacuum_counts_age_from_when_a_version_was_replaced(tensor, path):
    tensor.append([0], [1]).append([0], [1])
    for file in files_under(path):
        if not file.name.startswith("3."):
            os.utime(file, (1, 1))
    te.vacuum(path)
    assert sorted(os.listdir(path / "versions")) == ["2.json", "2.seal", "3.json", "3.seal"]
    te.verify(path)


def test_a_store_that_was_made_anew_is_not_mistaken_for_the_old(tensor, path, engine):
    shutil.rmtree(path)
    te.from_coords([0], [5], 8, store=path, engine=engine)
    for use in (tensor.todense, lambda: tensor.append([0], [1])):
        with pytest.raises(te.ConflictError, match="made anew"):
            use()


@pytest.mark.parametrize("kind", ["file", "folder", "zarr array", "zarr group", "lookalike"])
def test_something_else_is_refused_and_left_alone(tmp_path, path, engine, kind):
    if kind == "zarr array":
        zarr.create_array(path, data=np.ones(3))
    elif kind == "zarr group":
        zarr.create_group(path)
    else:
        file = {"file": path, "folder": path / "notes.txt", "lookalike": path / "versions/1.json"}[kind]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
    before, tensor = contents(tmp_path), te.from_coords([0], [1], 2, engine=engine)
    for overwrite in (False, True):
        with pytest.raises(FileExistsError, match="not a stored tensor"):
            tensor.save(path, overwrite=overwrite)
    for call in (te.open, te.verify, te.vacuum):
        with pytest.raises(te.FormatError, match="not a stored tensor"):
            call(path)
    assert contents(tmp_path) == before


def test_foreign_files_in_a_store_survive(tensor, path):
    part = next(path.glob("layers/*/*/keys"))
    folders = [path, path / "versions", path / "layers", part, part.parent, part.parent.parent]
    foreign = [folder / name for folder in folders for name in ("notes.txt", ".pending-mine")]
    for file in foreign:
        file.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tensor.save(path)
    tensor.save(path, overwrite=True)
    te.vacuum(path, older_than=NOW)
    assert [file.read_text() for file in foreign] == ["mine"] * len(foreign)
    assert len(files_under(path)) == 11 + len(foreign)


def test_nothing_is_made_by_looking(path):
    for call in (te.open, te.verify, te.vacuum):
        with pytest.raises(FileNotFoundError, match="t.tensor"):
            call(path)
    assert not path.exists()


@pytest.mark.parametrize("make", [lambda path: MemoryStore(), LocalStore, lambda p: WrapperStore(LocalStore(p))])
def test_zarr_stores(tiny, path, make):
    store = make(path)
    te.from_coords(np.arange(1500), 1, 1500, store=store, engine=tiny).append(np.arange(1500), 2)
    te.vacuum(store, older_than=NOW)
    te.verify(store, engine=tiny)
    assert te.open(store, engine=tiny).todense().tolist() == [3] * 1500


def test_a_read_only_store_is_only_read(tensor, path):
    opened = te.open(LocalStore(path, read_only=True))
    assert opened.todense().sum() == 8
    with pytest.raises(OSError, match="read-only"):
        opened.append([0], [1])


def test_a_store_with_no_atomic_create_needs_a_single_writer(tensor, tmp_path):
    url = f"memory://{tmp_path.name}"
    for store in (url, FsspecStore.from_url(url)):
        with pytest.raises(OSError, match="single_writer"):
            tensor.save(store)
    tensor.save(url, storage_options={"single_writer": True}).append([0], [1])
    assert te.open(url).todense().sum() == 9
