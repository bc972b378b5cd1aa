"""Keying numba's cache by the source of all the kernels.

numba looks only at the file that defines a kernel. It would miss a change to a helper in another file, or to the
options in `jit.py`, and pip leaves the cache in place on an upgrade. numba names its files after a function's qualified
name, so `jit.py` adds a hash of all the kernels' source to that name.
"""

import functools
import hashlib
import os
from contextlib import suppress
from importlib import resources


@functools.cache
def source_key() -> str:
    """Return a hash of the names and the contents of this package's source files."""
    files = sorted(resources.files(__name__.rpartition(".")[0]).iterdir(), key=lambda file: file.name)
    sources = [(file.name, file.read_bytes()) for file in files if file.name.endswith(".py") and file.is_file()]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:16]


@functools.cache
def remove_outdated(folder: str) -> None:
    """Remove the machine code of other versions of the source from this package's cache folder."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith((".nbi", ".nbc")) and source_key() not in name:
                with suppress(OSError):  # Another process may be doing the same.
                    os.unlink(os.path.join(folder, name))
