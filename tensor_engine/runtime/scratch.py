"""Scratch space that is removed when it is no longer used, even if its process is killed.

An engine works in one private folder, which exists only while it holds something. The folder is locked, so that the
next job can tell if its process was killed, and remove it.
"""

import logging
import os
import threading
import uuid
import weakref
from contextlib import suppress

from tensor_engine.errors import StorageError, UsageError
from tensor_engine.runtime.function_contents import NotFingerprintable
from tensor_engine.storage import LocalStorage, Storage, temporary_folder
from tensor_engine.storage.local import explain_full_disk
from tensor_engine.storage.locked import make_locked, remove_folder, remove_orphans, remove_owned, unique_name


def locked_folder(path: str) -> int:
    """Make a private folder for scratch space. It is locked until the descriptor that this returns is closed."""
    try:
        os.makedirs(parent := os.path.dirname(path), exist_ok=True)
        return make_locked(path)
    except OSError as error:
        raise StorageError(
            error.errno,
            f"Cannot make scratch space in {parent}: {error.strerror}. "
            "Give a writable folder as scratch= or --scratch.",
        ) from error


class _Folder:
    """An engine's private folder, locked for as long as it exists."""

    def __init__(self, parent: str) -> None:
        self.path = os.path.join(parent, unique_name())
        # The removal is arranged before the folder is made, so that a Ctrl-C in between leaves nothing behind.
        locks: list[int] = []
        self.remove = weakref.finalize(self, self._release, self.path, locks, os.getpid())
        locks.append(locked_folder(self.path))

    @staticmethod
    def _release(path: str, locks: list[int], owner: int) -> None:
        if os.getpid() == owner:  # A forked child must leave its parent's files alone.
            remove_owned(path)
        for lock in locks:
            os.close(lock)
        if os.getpid() == owner:
            remove_folder(path)  # NFS keeps an open file's name until it is closed.


class Scratch:
    """One engine's scratch space, which hands out a separate folder, or *area*, to each of its users."""

    def __init__(self, parent: str | None) -> None:
        self._parent = parent
        self._lock = threading.RLock()
        self._folder: _Folder | None = None
        self._areas: set[str] = set()
        self._swept = self._closed = False
        self._owner = os.getpid()

    def sweep(self) -> None:
        """Remove the scratch folders that killed processes left behind. Only the first call does anything."""
        if not self._swept:
            self._parent = self._parent or temporary_folder()
            self._swept = True
            remove_orphans(self._parent)

    def acquire(self) -> Storage:
        with self._lock:
            if self._closed:
                raise UsageError("The engine is closed. Make a new te.Engine.")
            self.sweep()
            assert self._parent
            name = uuid.uuid4().hex
            # The name is added first, so that garbage collection of another area cannot remove the folder meanwhile.
            self._areas.add(name)
            try:
                self._folder = self._folder or _Folder(self._parent)
                storage = LocalStorage(path := os.path.join(self._folder.path, name))
                with explain_full_disk(path):  # `prepare` would also wait for the disk, which scratch space need not.
                    os.makedirs(path)
            except BaseException:
                self._forget(name)
                raise
            return storage

    def release(self, storage: Storage) -> None:
        if os.getpid() == self._owner:
            path = storage.describe()
            doomed = path + ".removed"
            with suppress(OSError):
                os.rename(path, doomed)  # From here on, stray tasks fail at their next file.
            remove_folder(doomed)
            remove_folder(path)
            self._forget(os.path.basename(path))

    def _forget(self, name: str) -> None:
        with self._lock:
            self._areas.discard(name)
            if not self._areas and self._folder:
                folder, self._folder = self._folder, None
                folder.remove()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._areas.clear()
            self._forget("")


class RemoteScratch(Scratch):
    """Scratch space at a URL or in a zarr store. It has no locks, so what a killed process leaves there stays."""

    def __init__(self, root: Storage) -> None:
        super().__init__(None)
        self._root = root
        self._held: set[Storage] = set()

    def sweep(self) -> None:
        pass

    def acquire(self) -> Storage:
        with self._lock:
            if self._closed:
                raise UsageError("The engine is closed. Make a new te.Engine.")
            self._held.add(storage := self._root.below(f"tensor-engine-{uuid.uuid4().hex}"))
            return storage

    def release(self, storage: Storage) -> None:
        with self._lock:
            if os.getpid() != self._owner or storage not in self._held:
                return
            self._held.remove(storage)
        try:
            storage.delete_all(storage.walk(""))
            storage.prune("")
        except OSError as error:  # A failure to clean up must not hide the job's result, or the job's own error.
            logging.getLogger("tensor_engine").warning("Scratch space was left behind: %s", error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for storage in list(self._held):
            self.release(storage)


class ScratchDir:
    """An area of scratch space that is made on first use, and removed by `close` or when the last reference goes."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._lock = threading.RLock()
        self._storage: Storage | None = None
        self._release: weakref.finalize[..., ScratchDir] | None = None
        self._closed = False

    def storage(self) -> Storage:
        with self._lock:
            if self._closed:
                raise UsageError(
                    "The job has ended and its scratch space is gone. Keep the stream and its engine open until you "
                    "have read all the results."
                )
            if self._storage is None:
                self._storage = self._scratch.acquire()
                self._release = weakref.finalize(self, self._scratch.release, self._storage)
            return self._storage

    def close(self) -> None:
        with self._lock:  # The lock makes sure that the files are gone when any of several callers returns.
            self._closed = True
            if self._release:
                self._release()

    def identity(self) -> None:
        raise NotFingerprintable("data in scratch space")

    def __reduce__(self) -> tuple[type["_SentScratchDir"], tuple[Storage]]:
        return _SentScratchDir, (self.storage(),)


class _SentScratchDir(ScratchDir):
    """A ScratchDir that was sent to another process, which may use it but does not remove it."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(Scratch(None))
        self._storage = storage


class KeptDir(_SentScratchDir):
    """A folder for a task's files that outlives the job, so that a rerun of the program can resume from them.

    Closing it does nothing. Only the `Journal` that owns the folder removes it.
    """

    def close(self) -> None:
        pass

    def identity(self) -> None:
        """Return None, so that the folder's path does not affect the hash by which a rerun recognises its work."""
