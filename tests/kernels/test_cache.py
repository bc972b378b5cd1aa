"""Machine code is kept for as long as the source of all kernels is the same, wherever it can be kept."""

import os
import pty
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensor_engine
from tensor_engine.kernels import cache

HELPER = "from tensor_engine.kernels.jit import inline\n\n@inline\ndef number():\n    return {}\n"
KERNEL = """
from tensor_engine.kernels.helper import number
from tensor_engine.kernels.jit import kernel

@kernel
def answer():
    return number()
"""
PROGRAM = "from tensor_engine.kernels.small import answer; print(answer(), len(answer.stats.cache_hits))"
# File modes do not stop the superuser, so a folder is made read-only by refusing the test that it can be written.
READ_ONLY = """
import tempfile
def refuse(dir, allowed=tempfile.TemporaryFile):
    if dir.name == "__pycache__":
        raise PermissionError
    return allowed(dir=dir)
tempfile.TemporaryFile = refuse
"""


@pytest.fixture
def root(tmp_path):
    """Return a folder that holds a package with one small kernel."""
    package, kernels = Path(tensor_engine.__file__).parent, tmp_path / "first" / "tensor_engine" / "kernels"
    shutil.copytree(package / "kernels", kernels, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(package / "notes.py", kernels.parent)
    for path, text in {"../__init__": "", "helper": HELPER.format(1), "small": KERNEL}.items():
        (kernels / f"{path}.py").write_text(text)
    return tmp_path / "first"


def run(root, before="", terminal=False, **settings):
    """Return the kernel's result, whether it came from the cache, and what was shown beside the output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"PYTHONPATH": str(root), "HOME": str(root / "home"), "XDG_CACHE_HOME": str(root / "home")}
    reader, writer = pty.openpty() if terminal else os.pipe()
    command = [sys.executable, "-B", "-c", before + PROGRAM]
    done = subprocess.run(command, cwd=root, env=environment | settings, stdout=subprocess.PIPE, stderr=writer)
    os.write(writer, b" ")
    shown = os.read(reader, 10_000).decode().strip()
    os.close(reader), os.close(writer)
    assert done.returncode == 0, shown
    return *map(int, done.stdout.split()), shown


def test_a_change_to_a_helper_in_another_file_is_compiled_and_other_changes_are_not(root):
    *result, shown = run(root, terminal=True)
    assert result == [1, 0]
    assert shown.count("Compiling") == 1 and "happens once" in shown

    copy = shutil.copytree(root, root.with_name("copy"), copy_function=shutil.copy)
    (copy / "tensor_engine" / "__init__.py").write_text("EDITED = True\n")
    assert run(copy, terminal=True) == (1, 1, "")

    (copy / "tensor_engine" / "kernels" / "helper.py").write_text(HELPER.format(2))
    assert run(copy) == (2, 0, "")
    assert len(list(copy.rglob("*.nbc"))) == 1


def test_a_new_kernel_can_call_one_that_came_from_the_cache(root):
    run(root)
    program = """
from tensor_engine.kernels.jit import kernel
from tensor_engine.kernels.small import answer
answer()
assert kernel(lambda: answer() + 1)() == 2
"""
    assert run(root, program) == (1, 1, "")


def test_a_read_only_package_is_read_and_what_it_lacks_goes_to_the_users_folder(root):
    run(root)
    assert run(root, READ_ONLY) == (1, 1, "")
    assert run(root, READ_ONLY, NUMBA_CPU_NAME="generic") == (1, 0, "")
    assert run(root, READ_ONLY, NUMBA_CPU_NAME="generic") == (1, 1, "")
    assert len(list((root / "home").rglob("*.nbc"))) == 1


def test_without_a_writable_folder_a_warning_says_what_to_do(root):
    (root / "home").write_text("This is no folder.")
    *result, shown = run(root, READ_ONLY)
    assert result == [1, 0]
    assert "Set NUMBA_CACHE_DIR" in shown
    assert run(root, READ_ONLY, NUMBA_CACHE_DIR=str(root / "chosen")) == (1, 0, "")
    assert len(list((root / "chosen").rglob("*.nbc"))) == 1


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_candidates", lambda: [tmp_path])
    monkeypatch.setattr(cache, "writable_folder", lambda: tmp_path)
    return lambda: cache._Files(run)


def test_signatures_that_are_saved_at_the_same_time_keep_their_own_code(files):
    keys = list(range(40)) * 3
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: files().save(key, f"code {key}"), keys))
    assert [files().load(key) for key in keys] == [f"code {key}" for key in keys]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-5], lambda data: data.replace(b"co", b"mo")])
def test_a_damaged_file_is_not_loaded_and_is_replaced(files, tmp_path, damage):
    files().save(0, "code")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert files().load(0) is None
    files().save(0, "code")
    assert files().load(0) == "code"


def test_a_failure_to_save_is_only_a_warning(files, tmp_path):
    tmp_path.rmdir()
    with pytest.warns(UserWarning, match="cannot be saved"):
        files().save(0, "code")
