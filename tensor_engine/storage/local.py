"""Storage in a folder of a POSIX file system."""

import errno
import fcntl
import functools
import os
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from tensor_engine.errors import StorageError
from tensor_engine.storage.base import PENDING_PREFIX, Storage, Upload

_READ_AHEAD = 2**19
_BUFFERS_PER_WRITE = 512  # This is below the limit of `writev` on any usual system.

# Making a hard link raises one of these on FAT, on some network shares, and on mounted buckets.
_NO_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS


class FileStamp(NamedTuple):
    """The metadata that changes whenever a local file does.

    Programs such as cp and rsync set the modification time, but none can set the inode or the time of change. The
    device is left out, because each host gives a shared file system a number of its own.
    """

    size: int
    modified: int
    inode: int
    changed: int

    @classmethod
    def of(cls, facts: os.stat_result) -> "FileStamp":
        return cls(facts.st_size, facts.st_mtime_ns, facts.st_ino, facts.st_ctime_ns)


@contextmanager
def explain_full_disk(path: str) -> Iterator[None]:
    """Turn the error of a full disk or quota, met while writing `path`, into a StorageError that says what to do."""
    try:
        yield
    except OSError as error:
        if isinstance(error, StorageError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StorageError(
            error.errno,
            f"{os.strerror(error.errno)} while writing {path}. Free some space, or put the store or the "
            "scratch space (scratch=, --scratch) on a larger disk.",
        ) from error


def start_sync(descriptor: int, start: int) -> None:
    """Ask Linux to start writing a file to the disk from `start` on, so that a later sync has little to wait for."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, 0, os.POSIX_FADV_DONTNEED)


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file to the disk, so that it survives a power cut.

    On macOS this takes F_FULLFSYNC, because fsync leaves the bytes in the drive's cache.
    """
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Network shares do not support F_FULLFSYNC.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def _fsync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with explain_full_disk(path):
            sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


class _LocalUpload(Upload):
    def __init__(self, path: str) -> None:
        self._path = path
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with explain_full_disk(self._path):
            while rest:
                rest = rest[self._file.write(rest) :]

    def write_all(self, buffers: Sequence[Any]) -> None:
        for start in range(0, len(buffers), _BUFFERS_PER_WRITE):
            some = buffers[start : start + _BUFFERS_PER_WRITE]
            try:
                written = os.writev(self._file.fileno(), some)
            except OSError:  # Entering the context for every write would be a sixth of the time that holds the GIL.
                with explain_full_disk(self._path):
                    raise
            if written < sum(map(len, some)):
                self.write(b"".join(some)[written:])

    def finish(self) -> None:
        with explain_full_disk(self._path):
            self._file.close()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()


class LocalStorage(Storage):
    """Storage in a local folder.

    Each read opens and closes its file, so any number of files can be read side by side under a low limit on open
    files.
    """

    def __init__(self, root: str, single_writer: bool = False) -> None:
        self.root, self._single_writer = os.path.abspath(root), single_writer

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.root, self._single_writer)

    def below(self, folder: str) -> "LocalStorage":
        return LocalStorage(self.describe(folder), self._single_writer)

    def describe(self, name: str = "") -> str:
        return f"{self.root}/{name}" if name else self.root

    def local_path(self, name: str) -> str | None:
        return self.describe(name)

    def _open(self, name: str) -> int:
        try:
            return os.open(self.describe(name), os.O_RDONLY)
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), error.filename) from None

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        descriptor = self._open(name)
        try:
            if length is None:
                size = os.fstat(descriptor).st_size
                start = max(0, size + start) if start < 0 else start
                length = max(0, size - start)
            data = os.pread(descriptor, length, start)
            while len(data) < length and (more := os.pread(descriptor, length - len(data), start + len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)

    def start_read(self, name: str, start: int = 0, length: int | None = None) -> Callable[[], bytes]:
        """Return a function that reads a byte range, and now and then ask the system to read ahead.

        The system reads ahead by itself only in a file that stays open.
        """
        if length and start % _READ_AHEAD + length >= _READ_AHEAD:
            self.expect_read(name, start, 2 * _READ_AHEAD)
        return super().start_read(name, start, length)

    def expect_read(self, name: str, start: int, length: int) -> None:
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                descriptor = self._open(name)
                try:
                    os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)

    def start_read_into(self, name: str, start: int, buffer: memoryview) -> Callable[[], bytes | memoryview]:
        return partial(self._read_into, name, start, buffer)

    def _read_into(self, name: str, start: int, buffer: memoryview) -> memoryview:
        descriptor, count = self._open(name), 0
        try:
            while count < len(buffer) and (more := os.preadv(descriptor, [buffer[count:]], start + count)):
                count += more
            if hasattr(os, "posix_fadvise"):  # The disk fetches the next range while this one is worked on.
                os.posix_fadvise(descriptor, start + count, len(buffer), os.POSIX_FADV_WILLNEED)
            return buffer[:count]
        finally:
            os.close(descriptor)

    def upload(self, name: str) -> Upload:
        path = self.describe(name)
        with explain_full_disk(path):
            self._make_folder(posixpath.dirname(name))
            return _LocalUpload(path)

    def _make_folder(self, folder: str) -> None:
        # The root is never made here. A task that outlives its job, or runs on a host that cannot see
        # the root, must fail rather than write where nobody will look.
        if not os.path.isdir(self.describe(folder)):
            if not folder:
                raise StorageError(
                    f"Cannot write to {self.root}: the folder was removed, or this host cannot see it. "
                    "Use a folder that every host can see, and keep it until the job has ended."
                )
            self._make_folder(posixpath.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(self.describe(folder))

    def create(self, name: str, data: bytes) -> bool:
        pending = posixpath.join(posixpath.dirname(name), PENDING_PREFIX + uuid.uuid4().hex)
        try:
            self.put(pending, data)
            _fsync(self.describe(pending))
            with explain_full_disk(self.describe(name)):
                if not self._publish(self.describe(pending), self.describe(name)):
                    return False
        finally:
            with suppress(OSError):
                os.unlink(self.describe(pending))
        self._sync_folders([name])
        return True

    def _publish(self, pending: str, path: str) -> bool:
        """Give the file at `pending` the name `path` unless that is taken, and return whether it got the name."""
        try:
            os.link(pending, path)
        except FileExistsError:
            # If the reply to a link is lost, NFS repeats the request, which then finds its own link in the way.
            with suppress(FileNotFoundError):
                return os.path.samefile(pending, path)
            return False
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            if not self._single_writer:
                raise self.not_atomic() from error
            if os.path.exists(path):
                return False
            os.rename(pending, path)
        return True

    def children(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.describe(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, folder: str) -> Iterator[str]:
        for parent, _, files in os.walk(self.describe(folder)):
            for file in files:
                yield os.path.relpath(os.path.join(parent, file), self.root)

    def modified(self, name: str) -> float:
        return os.stat(self.describe(name)).st_mtime

    def size(self, name: str) -> int:
        return os.stat(self.describe(name)).st_size

    def stamp(self, name: str) -> FileStamp:
        return FileStamp.of(os.stat(self.describe(name)))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.describe(name))

    def prepare(self) -> None:
        if not os.path.isdir(self.root):
            with explain_full_disk(self.root):
                os.makedirs(self.root, exist_ok=True)
            with suppress(PermissionError):
                _fsync(os.path.dirname(self.root))

    def sync(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            _fsync(self.describe(name))
        self._sync_folders(names)

    def _sync_folders(self, names: Iterable[str]) -> None:
        folders = set()
        for name in names:
            while name:
                name = posixpath.dirname(name)
                folders.add(name)
        for folder in sorted(folders, reverse=True):
            _fsync(self.describe(folder))

    def prune(self, folder: str) -> None:
        for parent, _, _ in os.walk(self.describe(folder), topdown=False):
            with suppress(OSError):
                os.rmdir(parent)


@functools.lru_cache(64)
def _restore(root: str, single_writer: bool) -> LocalStorage:
    """Unpickle a LocalStorage, and return one shared object for equal arguments, as tasks send back many copies."""
    return LocalStorage(root, single_writer)
