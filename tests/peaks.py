"""Measuring resident memory, in a program of its own. It needs Linux."""

import re
import sys
import textwrap
from pathlib import Path

from tensor_engine.runtime.machine import return_freed_memory
from tests.support import run_python


def _status(field):
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _restart():
    """Return what is resident now, and have the system count the peak from here."""
    return_freed_memory()
    resident = _status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    return resident


class _Peak:
    """The peak beyond what was resident at the start. Compiling is no part of the promise, and is left out.

    A job's warm-up cannot reach every kernel, and whether the others are in the cache depends on the order of the
    tests.
    """

    def __init__(self):
        self._idle, self._earlier, self._before = _restart(), 0, []

    def __call__(self):
        return max(self._earlier, _status("VmHWM") - self._idle)

    def pause(self):
        self._earlier = self._earlier if self._before else self()
        return_freed_memory()
        self._before.append(_status("VmRSS"))

    def resume(self):
        before = self._before.pop()
        if not self._before:  # A kernel may be compiled in the midst of another that calls it.
            self._idle += max(0, _restart() - before)


def watch():
    """Return a function that tells the peak from now on, in MiB beyond what is resident now."""
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    peak = _Peak()
    if cache := sys.modules.get("tensor_engine.kernels.cache"):
        save = cache.KernelCache.__mro__[1].save_overload
        # The first of these is called before a kernel is compiled, and the second afterwards.
        cache._announce = peak.pause
        cache.KernelCache.save_overload = lambda *arguments: (save(*arguments), peak.resume())
    return peak


def printed(code, *arguments):
    """The numbers that a program prints. It can use `watch`."""
    program = "from tests.peaks import watch\n" + textwrap.dedent(code)
    return list(map(float, run_python(program, *arguments, cwd=Path(__file__).parents[1]).split()))
