"""Private, locked folders, which can be cleaned up after their process is killed.

The owner keeps a lock on a file in its folder. The kernel drops that lock when the process dies, so a folder whose lock
can be taken is an orphan. Only this host's folders are examined, as shared file systems may not share their locks.
"""

import fcntl
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

LOCK = "owner.lock"
_UNCLAIMED_SECONDS = 3600  # A folder of this age that has no lock file lost its owner while it was being made.


def _prefix() -> str:
    return f"tensor-engine-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"


def unique_name() -> str:
    """Return a new, unique name for a folder, which includes a hash of this host's name."""
    return _prefix() + uuid.uuid4().hex


def remove_folder(folder: str) -> None:
    for _ in range(20):  # A cancelled task on a cluster may still be adding files.
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.lexists(folder):
            return


def remove_owned(folder: str) -> None:
    """Remove a locked folder. The lock file goes last, so that an interrupted removal leaves a recognisable orphan."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name != LOCK:
                remove_folder(os.path.join(folder, name))
    remove_folder(folder)


def remove_orphans(parent: str, form: str = "{}", remove: Callable[[str], None] = remove_owned) -> None:
    """Remove the locked folders in `parent` that this user's killed processes on this host left behind.

    `form` is a regular expression for their names, with {} in the place of what `unique_name` returned. `remove` is
    called with the path of each whose lock is free. One that has no lock file is deleted once it is an hour old.
    """
    pattern = re.compile(form.format(re.escape(_prefix()) + "[0-9a-f]{32}"))
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(parent)):
            folder = os.path.join(parent, name)
            with suppress(OSError):
                if (facts := os.lstat(folder)).st_uid != os.getuid():
                    continue
                try:
                    with open(os.path.join(folder, LOCK), "r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        remove(folder)
                except FileNotFoundError:
                    if time.time() - facts.st_mtime > _UNCLAIMED_SECONDS:
                        remove_folder(folder)


def make_locked(path: str) -> int:
    """Make a private folder. It is locked until the descriptor that this returns is closed."""
    lock = None
    try:
        os.mkdir(path, 0o700)
        # The file is locked under another name first, so that no other process finds it unlocked.
        claim = os.path.join(path, "claim")
        lock = os.open(claim, os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(OSError):  # Where locks do not work, no other process can take this one either.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.rename(claim, os.path.join(path, LOCK))
        return lock
    except BaseException:
        if lock is not None:
            os.close(lock)
        remove_folder(path)
        raise
