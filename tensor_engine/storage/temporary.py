"""Where temporary files go."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import dask.config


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
