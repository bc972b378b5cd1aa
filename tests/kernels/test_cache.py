"""The cached machine code is used for as long as the source of all kernels is the same, and no longer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba

import tensor_engine.kernels

HELPER = "from tensor_engine.kernels.jit import inline\n\n@inline\ndef number():\n    return {}\n"
KERNEL = """
from tensor_engine.kernels.helper import number
from tensor_engine.kernels.jit import kernel

@kernel
def answer():
    return number()
"""
PROGRAM = "from tensor_engine.kernels.small import answer; print(answer(), len(answer.stats.cache_hits))"


def run(root):
    """Return the kernel's result, and whether it came from the cache."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = str(root)
    output = subprocess.check_output([sys.executable, "-B", "-c", PROGRAM], cwd=root, env=environment, text=True)
    return tuple(map(int, output.split()))


def test_a_change_to_a_helper_in_another_file_is_compiled_and_other_changes_are_not(tmp_path):
    (kernels := tmp_path / "first" / "tensor_engine" / "kernels").mkdir(parents=True)
    for name in "jit.py", "cache.py":
        shutil.copy(Path(tensor_engine.kernels.__file__).with_name(name), kernels)
    for path, text in {"../__init__": "", "__init__": "", "helper": HELPER.format(1), "small": KERNEL}.items():
        (kernels / f"{path}.py").write_text(text)
    assert run(tmp_path / "first") == (1, 0)

    # Older releases of numba also go by the time of the kernel's own file.
    keeps_times = numba.version_info.short < (0, 68)
    copy = shutil.copytree(
        tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy2 if keeps_times else shutil.copy
    )
    (copy / "tensor_engine" / "__init__.py").write_text("EDITED = True\n")
    assert run(copy) == (1, 1)

    (copy / "tensor_engine" / "kernels" / "helper.py").write_text(HELPER.format(2))
    assert run(copy) == (2, 0)
    assert len(list(copy.rglob("*.nbc"))) == 1
