"""Measuring resident memory, in a program of its own. It needs Linux."""

import re
import sys
import textwrap
from pathlib import Path

from tensor_engine.runtime.machine import return_freed_memory
from tests.support import run_python


def _status(field):
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def watch():
    """Gives a function that tells the peak from now on, in MiB beyond what is resident now."""
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    return_freed_memory()
    idle = _status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    return lambda: _status("VmHWM") - idle


def printed(code, *arguments):
    """The numbers that a program prints. It can use `watch`."""
    program = "from tests.peaks import watch\n" + textwrap.dedent(code)
    return list(map(float, run_python(program, *arguments, cwd=Path(__file__).parents[1]).split()))
