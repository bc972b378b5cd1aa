"""The command that compiles ahead of time, and the notice that is shown when a job has to compile."""

import io
import pkgutil
import sys
import time

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine import kernels, notes
from tensor_engine.cli import compiling, run
from tensor_engine.kernels import cache
from tensor_engine.runtime.progress import Progress
from tests.support import run_python


def test_every_module_of_kernels_is_reached():
    """If this fails, add a call that reaches the new kernels to `cli/rehearsals.py`."""
    # A module of kernels is imported only when a job needs it, so this takes a process that has run nothing else.
    program = """
        import sys
        from tensor_engine.cli import compiling, run
        compiling.SHAPES = compiling.SHAPES[:1]
        assert run(["compile", "--dtype", "float32"]) == 0
        print(*sys.modules)
    """
    output = run_python(program)
    modules = {module.name for module in pkgutil.iter_modules(kernels.__path__, "tensor_engine.kernels.")}
    assert modules - set(output.split()) == set()
    assert f"for the processor {cache.processor()}" in output


def test_compile_fails_if_its_work_would_be_lost(monkeypatch, capsys):
    monkeypatch.setitem(compiling.REHEARSALS, "files", lambda case: cache._warn_unsaved("/full (No space left)"))
    assert run(["compile", "files"]) == 1
    assert "cannot be saved in /full" in capsys.readouterr().err
    monkeypatch.setattr(cache, "writable_folder", lambda: None)
    assert run(["compile"]) == 1
    assert "Set NUMBA_CACHE_DIR" in capsys.readouterr().err


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def watch(monkeypatch):
    """Return a function that puts a terminal in place of standard error. pytest would undo that after a fixture."""
    monkeypatch.setattr(notes, "_told", set())
    return lambda: monkeypatch.setattr(sys, "stderr", Terminal()) or sys.stderr


def test_a_notice_is_printed_once_and_above_the_progress_bars(watch, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, progress = watch(), Progress(True)
    progress.update("sort", 1, 2)
    for _ in range(2):
        notes.tell("Wait.")
    progress.close()
    before, after = terminal.getvalue().split("tensor_engine: Wait.\n")
    assert before.endswith("\x1b[2K") and "sort" in after  # The bar was erased, and is drawn again below.
    assert notes.printers == []


def test_a_workers_notice_is_shown_on_the_clients_terminal(watch, client, on_cluster):
    terminal = watch()
    te.sorted_coords(np.arange(10), 10, engine=on_cluster).collect()
    client.submit(notes.tell, "Wait for the worker.").result()
    deadline = time.monotonic() + 30
    while "Wait for the worker." not in terminal.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)
    client.unsubscribe_topic(notes.TOPIC)
    assert "tensor_engine: Wait for the worker.\n" in terminal.getvalue()
