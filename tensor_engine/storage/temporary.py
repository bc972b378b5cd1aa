"""Choosing the folder for temporary files."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import dask.config


def is_in_memory(folder: str, mounts: str = "/proc/mounts") -> bool:
    """Return whether files in `folder` take up RAM, as they do on a tmpfs."""
    path, deepest, kind = Path(os.path.realpath(folder)), -1, b""
    with suppress(OSError):
        # A mount point's name may hold any bytes. The kernel writes a space, a tab, a newline and a backslash as octal
        # escapes.
        for line in filter(None, Path(mounts).read_bytes().split(b"\n")):
            _, escaped, system, *_ = line.split(b" ")
            point = os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), escaped))
            if path.is_relative_to(point) and len(point) >= deepest:
                deepest, kind = len(point), system
    return kind in (b"tmpfs", b"ramfs")


def temporary_folder() -> str:
    """Return the temporary directory that dask is configured with, or else the system's.

    If that is in RAM, return /var/tmp, ~/.cache or the home folder instead, provided that one is writable and on a
    disk.
    """
    preferred = str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    if is_in_memory(preferred):
        for folder in ("/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~")):
            if os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(folder):
                return folder
    return preferred
