"""Finding the cores and the memory that this process may use, and tuning glibc's allocator."""

import ctypes
import functools
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.runtime.budget import MIN_MEMORY, format_size

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These numbers come from malloc.h.
_MMAP_THRESHOLDS = 2**17, 2**25  # These are glibc's initial threshold and its greatest.


def usable_cores() -> int:
    from dask.system import cpu_count  # It honours CPU affinity and cgroup quotas.

    return cpu_count()


def memory_limit(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> int | None:
    """Return the lowest memory limit of this process's cgroup and its ancestors, or None if there is none.

    `memory.high` counts as a limit too, because a process above it is slowed to a crawl.
    """
    limits = []
    with suppress(OSError):
        for line in filter(None, os.fsdecode(Path(membership).read_bytes()).split("\n")):
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top = Path(root, "memory" if controllers else "")
            files = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
            for folder, file in itertools.product((Path(group), *Path(group).parents), files):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(top, str(folder).lstrip("/"), file).read_text()))
    return min(limits, default=None)


def check_fits_machine(nbytes: int, what: str, advice: str) -> None:
    """Raise BudgetError if `nbytes` is more than all the memory of this machine or container.

    The system might grant such an allocation, and later kill the process.
    """
    if nbytes <= MIN_MEMORY:
        return
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > (total := min(total, memory_limit() or total)):
        raise BudgetError(
            f"{what} would take {format_size(nbytes)} of memory, and this machine has {format_size(total)}. {advice}."
        )


@functools.cache
def _libc(function: str) -> Any:
    return getattr(ctypes.CDLL(None), function, None)


def return_freed_memory() -> None:
    """Ask glibc to give freed pages back to the system. It would otherwise keep each thread's peak."""
    if trim := _libc("malloc_trim"):
        trim(0)


def expect_temporaries(nbytes: int) -> None:
    """Make glibc keep up to twice `nbytes` of a thread's freed memory, so that each batch does not fault in new pages.

    `nbytes` is capped at 16 MiB. glibc keeps such memory once it has seen a block of this size freed. The block is
    never touched, so it is never resident.
    """
    np.empty(min(nbytes, _MMAP_THRESHOLDS[1] // 2), np.uint8)


def reuse_freed_memory(nbytes: int | None) -> None:
    """Make glibc keep freed blocks of up to `nbytes` for reuse. None restores the settings that the process began with.

    This acts only if the environment sets MALLOC_TRIM_THRESHOLD_, as dask does for its workers, and does not set
    MALLOC_MMAP_THRESHOLD_. The first of these stops glibc from learning to keep such blocks by itself. Every temporary
    array is then made of fresh pages, which doubles the time of a sort.
    """
    started_with = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if started_with.isdigit() and "MALLOC_MMAP_THRESHOLD_" not in os.environ and (mallopt := _libc("mallopt")):
        largest = min(max(nbytes or 0, _MMAP_THRESHOLDS[0]), _MMAP_THRESHOLDS[1])
        mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_TRIM_THRESHOLD, 2 * largest if nbytes else int(started_with))
        if not nbytes:
            return_freed_memory()
