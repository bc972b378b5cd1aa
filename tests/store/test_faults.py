"""Failed operations, killed writers and damaged files."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.store import commits, writing
from tests.store.model import Failing, Watched, columns, entries_in_each_order, settled
from tests.support import entries_of, files_under, python_command

NOW = timedelta(0)
BASE = {(i,): i for i in range(10)}
SMALL, LARGE = {(3,): 100, (11,): 1}, {(i,): 7 for i in range(5, 20)}


def state(path, engine):
    try:
        cells = entries_of(te.open(path, engine=engine))
    except FileNotFoundError:
        return None
    te.verify(path, engine=engine)
    return cells


def build(store, engine):
    return te.from_coords(*columns(BASE), 20, store=store, engine=engine)


def add(batch):
    return lambda store, engine: te.open(store, engine=engine).append(*columns(batch), commit_id=str(batch))


def overwrite(store, engine):
    te.from_coords(*columns(LARGE), 20, engine=engine).save(store, overwrite=True)


def vacuum(store, engine):
    te.vacuum(store, older_than=NOW)


GROWN = settled(BASE, SMALL)
#: The steps that come before, the step that fails, and the cells before and after it.
SCENES = {
    "build": ([], build, None, BASE),
    "append": ([build], add(SMALL), BASE, GROWN),
    "compaction": ([build, add(SMALL)], add(LARGE), GROWN, settled(GROWN, LARGE)),
    "overwrite": ([build], overwrite, BASE, LARGE),
    "vacuum": ([build, add(SMALL), add(LARGE)], vacuum, settled(GROWN, LARGE), settled(GROWN, LARGE)),
}


@pytest.mark.parametrize("how", ["once", "for good", "after"])
@pytest.mark.parametrize("scene", SCENES)
def test_every_storage_operation_may_fail(serial, tmp_path, no_fsync, scene, how):
    before, step, old, new = SCENES[scene]
    (start := tmp_path / "start").mkdir()
    for earlier in before:
        earlier(start, serial)
    for number in itertools.count():
        path = shutil.copytree(start, tmp_path / "store")
        storage, raised = Failing(path, number, how), False
        try:
            step(storage, serial)
        except OSError as error:
            assert "injected" in str(error)
            raised = True
        found = state(path, serial)
        assert found in ((old, new) if raised else (new,))
        if step is not build or found is None:
            step(path, serial)
        vacuum(path, serial)
        assert state(path, serial) == new
        assert len(files_under(path)) == (19 if scene == "append" else 11)
        shutil.rmtree(path)
        if not storage.failed:
            break
    assert number > 30


def test_files_are_durable_before_the_manifest_appears(serial, path, monkeypatch):
    synced, link = set(), os.link
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    def checked_link(source, target):
        if target.endswith("1.json"):
            needed = [source, path.parent, path, path / "layers", *(path / "layers").rglob("*")]
            assert [file for file in needed if os.stat(file).st_ino not in synced] == []
            synced.clear()
        link(source, target)

    monkeypatch.setattr(os, "link", checked_link)
    build(path, serial)
    assert (path / "versions").stat().st_ino in synced


def test_the_disk_fills_during_an_append(serial, path):
    tensor, before = te.from_coords([0], [1.0], 10**5, store=path, engine=serial), files_under(path)
    batch = np.arange(10**4), np.random.default_rng(0).random(10**4)

    class Full(Watched):
        def upload(self, name):  # the kernel refuses the bytes
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))
            return super().upload(name)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match="Free some space") as caught:
            te.open(Full(path), engine=serial).append(*batch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (files_under(path), state(path, serial)) == (before, {(0,): 1})
    assert tensor.append(*batch).nnz == 10**4


KILLED = """
    import itertools, os, shutil, signal, sys
    import tensor_engine as te
    from tests.store.model import Watched
    from tests.store.test_faults import LARGE, add, build

    engine = te.Engine(scheduler="synchronous")
    folder = sys.argv[1]
    build(f"{folder}/warm-up", engine), add(LARGE)(f"{folder}/warm-up", engine)

    class Fatal(Watched):
        def around(self, operation, name, call):
            if operation not in ("read", "children") and next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return call()

    build(f"{folder}/start", engine)
    for number in itertools.count():
        counter, path = itertools.count(), shutil.copytree(f"{folder}/start", f"{folder}/killed-{number}")
        if not os.fork():
            add(LARGE)(Fatal(path), engine)
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            break
"""


def test_a_process_is_killed_at_each_step_of_an_append(serial, tmp_path, request):
    subprocess.run(python_command(KILLED, tmp_path), check=True, cwd=request.config.rootpath)
    new, found = settled(BASE, LARGE), []
    for path in tmp_path.glob("killed-*"):
        found.append(state(path, serial))
        assert found[-1] in (BASE, new)
        assert add(LARGE)(path, serial).version == 2
        assert (path / "versions/2.seal").exists()
        vacuum(path, serial)
        assert (state(path, serial), len(files_under(path))) == (new, 11)
    assert found.count(BASE) > 20 and found.count(new) > 2


def test_processes_are_killed_while_they_race(serial, path, scratch):
    code = """
        import sys, numpy as np, tensor_engine as te
        while True:
            try:
                tensor = te.open(sys.argv[1], engine=te.Engine(scratch=sys.argv[2])).append(np.arange(5000), 1)
                print(tensor.version, flush=True)
            except te.ConflictError:
                pass
    """
    te.from_coords(np.arange(5000), 1, 5000, store=path, engine=serial)
    writers = [subprocess.Popen(python_command(code, path, scratch), stdout=subprocess.PIPE) for _ in range(2)]
    versions = []
    try:
        for writer in writers:
            versions += [int(writer.stdout.readline()) for _ in range(5)]
            writer.send_signal(signal.SIGKILL)
    finally:
        for writer in writers:
            writer.kill()
            versions += map(int, writer.stdout.read().split())
            writer.communicate()
    tensor = te.open(path, engine=serial)
    assert len(set(versions)) == len(versions) and tensor.version >= max(versions)
    assert set(state(path, serial).values()) == {tensor.version}
    assert tensor.append([0], [1]).version == tensor.version + 1


def damages(file, files):
    data = file.read_bytes()
    yield None
    yield from (data[:length] for length in (0, len(data) // 2, len(data) - 1))
    for place in (0, len(data) // 2, len(data) - 4, len(data) - 1):
        yield data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :]
    yield data + b"\0"
    alike = (other.read_bytes() for other in files if other.name == file.name or other.parent == file.parent)
    yield from set(alike) - {data}


def test_damage_to_any_file_is_named_or_harmless(serial, path, monkeypatch):
    monkeypatch.setattr(writing, "_PART_ENTRIES", (8, 8))
    monkeypatch.setattr(commits, "_RECENT_IDS", 1)
    tensor = build(path, serial).append([3], [100], commit_id="a").append([11], [1], commit_id="b")
    files = files_under(path)
    assert len(tensor._snapshot.block_list(tensor._snapshot.manifest.layers[0]).parts) > 1
    assert any(file.name == "commit_ids.json" for file in files)
    for file in files:
        whole = file.read_bytes()
        for data in list(damages(file, files)):
            file.unlink(missing_ok=True)
            if data is not None:
                file.write_bytes(data)
            try:
                opened = te.open(path, engine=serial)
                assert (opened.version, entries_of(opened)) == (3, GROWN)
                assert opened.append([3], [100], commit_id="a").version == 3
            except (te.CorruptionError, te.FormatError) as error:
                assert str(file) in str(error)
            if data is not None or file.suffix != ".seal":
                with pytest.raises((te.CorruptionError, te.FormatError), match=str(file)):
                    te.verify(path, engine=serial)
            file.write_bytes(whole)


@pytest.mark.parametrize("damage", [os.unlink, lambda file: file.write_text("")])
def test_a_lost_newest_manifest_stops_all_but_a_deliberate_recovery(serial, path, damage):
    first = build(path, serial)
    first.append(*columns(SMALL))
    damage(path / "versions/2.json")
    before = files_under(path)
    for call in (te.open, te.verify, lambda path: vacuum(path, serial)):
        with pytest.raises(te.CorruptionError, match="2.json"):
            call(path)
    with pytest.raises(te.ConflictError):
        first.append([0], [1])
    assert files_under(path) == before
    te.open(path, version=1, engine=serial).save(path, overwrite=True)
    vacuum(path, serial)
    assert state(path, serial) == BASE


def test_a_damaged_block_is_not_merged_into_a_new_version(serial, path):
    tensor = build(path, serial)
    (file := next(path.glob("layers/*/*/values/c.0"))).unlink()
    with pytest.raises(te.CorruptionError, match=str(file)):
        tensor.append(*columns(LARGE))
    assert te.open(path).version == 1


def visits(users, engine):
    return te.asarray(np.ones(len(users), int), engine=engine).with_labels(
        {"user": list(users)}, annotations={"user": {"upper": list(users.upper())}}
    )


def ordered_start(path, engine):
    """Store two layers of a matrix, which is also kept by columns."""
    return te.asarray([[1, 2], [3, 0]], engine=engine).save(path, orders=[1]).append([[0, 1]], [5])


def ordered_state(path, engine):
    te.verify(path, engine=engine)
    return (tensor := te.open(path, engine=engine)).orders, entries_in_each_order(tensor)


def grow(t):
    return t.append([[2, 0], [1, 1]], [4, 4], shape=(3, 2), commit_id="1")


ORDERED = ("dim_1",), {(0, 0): 1, (0, 1): 7, (1, 0): 3}
KILLED_WITH_ORDERS = """
    import itertools, os, shutil, signal, sys
    import tensor_engine as te
    from tests.store.model import Watched
    from tests.store.test_faults import grow, ordered_start

    engine, folder = te.Engine(scheduler="synchronous"), sys.argv[1]

    class Fatal(Watched):
        def around(self, operation, name, call):
            if operation in ("finish", "create", "sync") and next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return call()

    os.fsync = lambda descriptor: None
    ordered_start(f"{folder}/start", engine), grow(ordered_start(f"{folder}/warm-up", engine))
    for number in itertools.count():
        counter, path = itertools.count(), shutil.copytree(f"{folder}/start", f"{folder}/killed-{number}")
        if not os.fork():
            grow(te.open(Fatal(path), engine=engine))
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            break
"""


def test_a_process_is_killed_at_each_step_of_an_append_to_two_orders(serial, tmp_path, request, no_fsync):
    subprocess.run(python_command(KILLED_WITH_ORDERS, tmp_path), check=True, cwd=request.config.rootpath)
    new, found = (ORDERED[0], ORDERED[1] | {(1, 1): 4, (2, 0): 4}), []
    for path in tmp_path.glob("killed-*"):
        found.append(ordered_state(path, serial))
        assert grow(te.open(path, engine=serial)).version == 3
        vacuum(path, serial)
        assert (ordered_state(path, serial), len(files_under(path))) == (new, 19)
    assert found.count(ORDERED) > 15 and found.count(new) > 1 and found.count(ORDERED) + found.count(new) == len(found)


def test_an_order_is_added_whole_or_not_at_all(serial, tmp_path, no_fsync):
    te.asarray([[1, 7], [3, 0]], store=tmp_path / "start", engine=serial)
    for number in itertools.count():
        path = shutil.copytree(tmp_path / "start", tmp_path / "store")
        with suppress(OSError):
            te.open(storage := Failing(path, number, "after"), engine=serial).add_order(1)
        assert ordered_state(path, serial) in (((), ORDERED[1]), ORDERED)
        te.open(path, engine=serial).add_order(1)
        vacuum(path, serial)
        assert (ordered_state(path, serial), len(files_under(path))) == (ORDERED, 19)
        shutil.rmtree(path)
        if not storage.failed:
            break
    assert number > 30


def test_damage_to_an_order_is_named_and_can_be_mended(serial, path, no_fsync):
    tensor = ordered_start(path, serial)
    (copy, _), files = tensor._snapshot.manifest.orders[0].layers, files_under(path)
    (part,) = tensor._snapshot.block_list(copy).parts
    for file in (path / name for name in (copy.file, *part.files)):
        whole = file.read_bytes()
        for data in list(damages(file, files)):
            file.unlink(missing_ok=True)
            if data is not None:
                file.write_bytes(data)
            with pytest.raises(te.CorruptionError, match=str(file)):
                te.verify(path, engine=serial)
            try:
                assert te.open(path, engine=serial)[:, 1].todense().tolist() == [7, 0]
            except te.CorruptionError as error:
                assert str(file) in str(error)
        file.write_bytes(whole)
    (path / copy.file).unlink()
    te.open(path, engine=serial).remove_order(1).add_order(1)
    vacuum(path, serial)
    assert ordered_state(path, serial) == ORDERED


def labelled_state(path, engine):
    te.verify(path, engine=engine)
    tensor = te.open(path, engine=engine)
    return list(zip(tensor.labels["user"], tensor.annotations["user"].upper, tensor.todense(), strict=True))


#: An update of the visits of a and b, and the label, the annotation and the value of each position after it.
UPDATES = {
    "append": (
        lambda t: t.append(visits("cb", t._engine), join="outer", existing="sum", commit_id="1"),
        [("a", "A", 1), ("b", "B", 2), ("c", "C", 1)],
    ),
    "replace": (
        lambda t: t.append(5 * visits("bc", t._engine), axis="user", replace={"user": ["b", "c"]}, commit_id="1"),
        [("a", "A", 1), ("b", "B", 5), ("c", "C", 5)],
    ),
    "delete": (lambda t: t.delete(user="a", commit_id="1"), [("b", "B", 1)]),
    "clear": (lambda t: t.delete(user="b", keep_labels=True), [("a", "A", 1), ("b", "B", 0)]),
}

KILLED_UPDATE = """
    import itertools, os, shutil, signal, sys
    import tensor_engine as te
    from tests.store.model import Watched
    from tests.store.test_faults import UPDATES, visits

    engine, folder = te.Engine(scheduler="synchronous"), sys.argv[1]

    class Fatal(Watched):
        def around(self, operation, name, call):
            if operation not in ("read", "children") and next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return call()

    os.fsync = lambda descriptor: None
    visits("ab", engine).save(f"{folder}/start")
    for scene in ("replace", "delete"):
        UPDATES[scene][0](visits("ab", engine).save(f"{folder}/warm-up-{scene}"))
        for number in itertools.count():
            counter, path = itertools.count(), shutil.copytree(f"{folder}/start", f"{folder}/{scene}-{number}")
            if not os.fork():
                UPDATES[scene][0](te.open(Fatal(path), engine=engine))
                os._exit(0)
            if not os.WIFSIGNALED(os.wait()[1]):
                break
"""


def test_a_process_is_killed_at_each_step_of_a_replacement_or_a_deletion(serial, tmp_path, request, no_fsync):
    subprocess.run(python_command(KILLED_UPDATE, tmp_path), check=True, cwd=request.config.rootpath)
    for scene in ("replace", "delete"):
        (update, new), old, found = UPDATES[scene], [("a", "A", 1), ("b", "B", 1)], []
        for path in tmp_path.glob(f"{scene}-*"):
            found.append(labelled_state(path, serial))
            assert update(te.open(path, engine=serial)).version == 2 and labelled_state(path, serial) == new
        assert found.count(old) > 20 and found.count(new) > 1 and found.count(old) + found.count(new) == len(found)


@pytest.mark.parametrize(("scene", "how"), [("append", "for good"), *((scene, "after") for scene in UPDATES)])
def test_labels_and_entries_are_committed_together(serial, tmp_path, no_fsync, scene, how):
    update, new = UPDATES[scene]

    def step(store):
        return update(te.open(store, engine=serial))

    old = labelled_state(visits("ab", serial).save(tmp_path / "start")._snapshot.store.storage, serial)
    counts = set()
    for number in itertools.count():
        path = shutil.copytree(tmp_path / "start", tmp_path / "store")
        storage, raised = Failing(path, number, how), False
        try:
            step(storage)
        except OSError as error:
            assert "injected" in str(error)
            raised = True
        assert labelled_state(path, serial) in ((old, new) if raised else (new,))
        step(path)
        vacuum(path, serial)
        assert labelled_state(path, serial) == new
        counts.add(len(files_under(path)))
        shutil.rmtree(path)
        if not storage.failed:
            break
    assert number > 30 and len(counts) == 1
