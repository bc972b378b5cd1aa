"""The hidden folders in which outputs are made."""

import os
import subprocess

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.storage import as_file, whole_file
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
