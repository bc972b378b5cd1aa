"""What this process may use: cores, memory and a temporary folder."""

import ctypes
import functools
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.config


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


def is_in_memory(folder: str, mounts: str = "/proc/mounts") -> bool:
    """Whether files in `folder` take up RAM."""
    path, deepest, kind = Path(os.path.realpath(folder)), -1, ""
    with suppress(OSError):
        for line in Path(mounts).read_text().splitlines():
            _, point, system, *_ = line.split()
            if path.is_relative_to(point) and len(point) >= deepest:
                deepest, kind = len(point), system
    return kind in ("tmpfs", "ramfs")


def temporary_folder() -> str:
    """dask's temporary directory, or a folder on a real disk if that one is in RAM."""
    preferred = str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    if is_in_memory(preferred):
        for folder in ("/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~")):
            if os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(folder):
                return folder
    return preferred


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_freed_memory() -> None:
    """Ask glibc to give freed pages back to the system. It would otherwise keep each thread's peak."""
    if trim := _malloc_trim():
        trim(0)
