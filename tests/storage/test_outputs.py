"""The hidden folders in which outputs are made, and uploads that fail."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile

import tensor_engine as te
from tensor_engine.storage import as_file, whole_file, whole_file_or_folder
from tests.support import python_command

WRITER = """
    import os, sys
    from tensor_engine.storage import as_file, whole_file, whole_folder, whole_file_or_folder

    os.chdir(sys.argv[1])
    with (
        whole_file(as_file("a.csv"), False) as stream,
        whole_folder(as_file("b.zarr"), False, bool) as folder,
        whole_file_or_folder(as_file("c.parquet"), ".parquet", False) as paths,
    ):
        open(os.path.join(folder, "zarr.json"), "w").close()
        open(next(paths), "w").close()
        print(flush=True)
        sys.stdin.readline()
"""


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_the_next_write_removes_what_dead_writers_left_and_no_more(out, engine):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    t = te.asarray(np.eye(3), engine=engine)
    with subprocess.Popen(python_command(WRITER, out), **pipes) as live:
        live.stdout.readline()
        own = set(out.iterdir())
        with subprocess.Popen(python_command(WRITER, out), **pipes) as dead:
            dead.stdout.readline()
            t.todense(out=out / "first.zarr")
            assert len(list(out.glob(".*.partial"))) == 6
            dead.kill()
        t.to_table().to_parquet(out / "second.parquet")
        assert set(out.glob(".*")) == own and len(own) == 3
    assert live.returncode == 0
    assert sorted(os.listdir(out)) == ["a.csv", "b.zarr", "c.parquet", "first.zarr", "second.parquet"]


def test_a_writer_in_the_same_process_is_left_alone(out):
    with whole_file(as_file(out / "a"), False) as outer:
        with whole_file(as_file(out / "b"), False):
            pass
        outer.write(b"a")
    assert (out / "a").read_bytes() == b"a" and len(os.listdir(out)) == 2


def test_a_folder_that_a_dead_writer_had_moved_aside_is_put_back(out):
    (out / "old.zarr").mkdir()
    (out / "old.zarr" / "data").write_text("precious")
    program = """
        import os, sys
        from tensor_engine.storage import as_file, whole_folder

        with whole_folder(as_file(sys.argv[1]), True, bool):
            os.replace = lambda *paths: os._exit(9)
    """
    assert subprocess.run(python_command(program, out / "old.zarr")).returncode == 9
    assert not (out / "old.zarr").exists()
    with whole_file(as_file(out / "other"), False):
        pass
    assert sorted(os.listdir(out)) == ["old.zarr", "other"] and (out / "old.zarr" / "data").read_text() == "precious"


class Remote:
    """A Parquet output in a bucket, which has a file for each value that is written."""

    def __init__(self, s3):
        self._s3, self.file = s3, as_file(f"{s3.url}/t.parquet", s3.options)

    def write(self, *values):
        with whole_file_or_folder(self.file, ".parquet", True) as paths:
            for value, path in zip(values, paths, strict=False):
                pq.write_table(pa.table({"i": [value], "value": [1]}), path)

    def fail_to_write(self, fault, *values):
        self._s3.requests.clear()
        self._s3.fault = fault
        with pytest.raises(OSError):
            self.write(*values)
        self._s3.fault = lambda method, path: None

    def read(self):
        return np.flatnonzero(te.read(self.file.location, storage_options=self._s3.options).todense()).tolist()

    def names(self):
        return sorted(self._s3.storage().walk(""))


def puts(s3):
    return list(dict.fromkeys(path for method, path in s3.requests if method == "PUT"))


@pytest.mark.parametrize("old", [[1], [1, 2, 3]])
@pytest.mark.parametrize(("good", "how"), [(0, "deny"), (2, "deny"), (2, "after")])
def test_a_failed_upload_of_a_folder_leaves_the_old_output(s3, old, good, how):
    (out := Remote(s3)).write(*old)
    names = out.names()
    out.fail_to_write(lambda method, path: how if method == "PUT" and len(puts(s3)) > good else None, 4, 5, 6)
    assert (out.names(), out.read()) == (names, old)
    out.write(4, 5)
    assert len(out.names()) == 2 and out.read() == [4, 5]


def test_a_folder_whose_writer_was_cut_off_is_unreadable_and_loses_nothing(s3):
    (out := Remote(s3)).write(1, 2)
    old = out.names()
    out.fail_to_write(lambda method, path: "deny" if len(puts(s3)) > 2 else None, 4, 5, 6)
    left = out.names()
    out.fail_to_write(lambda method, path: "deny" if method == "PUT" else None, 7, 8)
    assert out.names() == left == [*old, "t.parquet/part-00000002.parquet", "t.parquet/part-unfinished.parquet"]
    with pytest.raises(te.FormatError, match="part-unfinished"):
        out.read()
    with out.file.child("part-unfinished.parquet").open() as note:
        assert b"part-00000002.parquet to part-00000004.parquet" in note.read()
    out.write(7, 8)
    assert len(out.names()) == 2 and out.read() == [7, 8]


def test_old_files_that_could_not_be_deleted_are_never_read_with_new_ones(s3):
    def refuse_deletions(method, path):
        return "deny" if method in ("DELETE", "POST") else None

    (out := Remote(s3)).write(1, 2)
    out.fail_to_write(refuse_deletions, 3, 4)
    with pytest.raises(te.FormatError, match="part-unfinished"):
        out.read()
    out.fail_to_write(refuse_deletions, 5)
    assert out.read() == [5]
    out.write(6, 7)
    assert len(out.names()) == 2 and out.read() == [6, 7]


def test_a_folder_that_cannot_be_listed_is_not_overwritten(s3):
    (out := Remote(s3)).write(1, 2, 3)
    s3.refusal = "<Code>AccessDenied</Code>"
    with pytest.raises(FileExistsError, match="part-00000000"):
        out.write(4, 5)
    s3.refusal = None
    assert out.read() == [1, 2, 3]


def test_a_failed_upload_through_fsspec_leaves_the_old_output(tmp_path, monkeypatch):
    file, commit = as_file(f"memory://{tmp_path.name}/out"), MemoryFile.commit

    def write(*contents):
        with whole_file_or_folder(file, ".parquet", True) as paths:
            for content, path in zip(contents, paths, strict=False):
                Path(path).write_bytes(content)

    def failing(self):
        if self.getvalue() == b"fails":
            raise KeyboardInterrupt
        commit(self)

    monkeypatch.setattr(MemoryFile, "commit", failing)
    write(b"a", b"b")
    with pytest.raises(KeyboardInterrupt):
        write(b"c", b"fails")
    assert [each.open().read() for each in file.expand()] == [b"a", b"b"]
    write(b"c", b"d")
    assert [each.open().read() for each in file.expand()] == [b"c", b"d"]
    write(b"e")
    write(b"f")
    assert file.open().read() == b"f" and not file.child("part-*").expand()
    file.delete()
