"""What this process may use: cores and memory."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any


def usable_cores() -> int:
    from dask.system import cpu_count  # honours CPU affinity and cgroup quotas

    return cpu_count()


def memory_limit(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> int | None:
    """The tightest limit among this process's cgroup and its ancestors."""
    limits = []
    with suppress(OSError):
        for line in Path(membership).read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top, file = (Path(root, "memory"), "memory.limit_in_bytes") if controllers else (root, "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(top, str(folder).lstrip("/"), file).read_text()))
    return min(limits, default=None)


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_freed_memory() -> None:
    """Ask glibc to give freed pages back to the system. It would otherwise keep each thread's peak."""
    if trim := _malloc_trim():
        trim(0)
