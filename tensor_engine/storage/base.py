"""The interface that every kind of storage implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import google_crc32c

from tensor_engine.errors import StorageError

#: The names of files that are not yet published, and of probes, start with this.
PENDING_PREFIX = ".pending-"


class NoListingError(StorageError):
    """The credentials do not allow listing. If a read raises this, the file may be either missing or forbidden."""


def checksum(data: Any) -> int:
    """Return the CRC-32C of bytes, or of a contiguous array."""
    return google_crc32c.value(data)  # type: ignore[no-untyped-call]


class Upload(ABC):
    """A file that is being written from front to back."""

    #: `finish` may take this many bytes of memory, if that saves requests.
    room = 0

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    def write_all(self, buffers: Sequence[Any]) -> None:
        """Write several buffers of bytes, one after the other."""
        self.write(b"".join(buffers))

    @abstractmethod
    def finish(self) -> None:
        """Complete the file."""

    @abstractmethod
    def abandon(self) -> None:
        """Release the upload's buffers and open files. This never raises, and does nothing after `finish`."""


class BufferedUpload(Upload):
    """An upload that collects its bytes in memory, and passes them all to the function `store` when it is finished."""

    def __init__(self, store: Callable[[bytes], None]) -> None:
        self._store = store
        self._buffers: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._buffers.append(bytes(data))

    def finish(self) -> None:
        data = b"".join(self._buffers)
        self._buffers.clear()
        self._store(data)

    def abandon(self) -> None:
        self._buffers.clear()


class Storage(ABC):
    """A place that holds files under one root. They are named by relative paths with forward slashes."""

    #: If this is true, an upload is held in memory until it is finished.
    buffers_uploads = False
    #: Reading more than this many bytes in one call saves no further time.
    long_read = 2**20
    #: If this is true, a copy of this object in another process reaches the same files.
    shareable = True

    @abstractmethod
    def below(self, folder: str) -> "Storage":
        """Return a storage whose root is the given folder of this one."""

    @abstractmethod
    def describe(self, name: str = "") -> str:
        """Return the path or URL of a file, or of the root, for use in messages. It contains no credentials."""

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """Return `length` bytes of a file from `start` on, or fewer if the file ends early.

        Without a `length`, it reads to the end, and a negative `start` counts from there. A missing file raises
        FileNotFoundError.
        """

    @abstractmethod
    def upload(self, name: str) -> Upload:
        """Start writing a file. Until the upload is finished, readers may see any part of it."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Write a file atomically and durably unless the name is taken, and return whether it was written.

        If several callers race for one name, exactly one gets True.
        """

    @abstractmethod
    def children(self, folder: str = "") -> list[str]:
        """Return the names of the files and folders directly in a folder. A missing folder gives an empty list."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[str]:
        """Yield the name, relative to the root, of every file at any depth below a folder."""

    @abstractmethod
    def modified(self, name: str) -> float | None:
        """Return when a file was last written, in seconds since the epoch, or None if the storage does not know."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there."""

    def local_path(self, name: str) -> str | None:
        """Return the path at which compiled code may read a file by itself, or None if it is not a local file."""
        return None

    def size(self, name: str) -> int | None:
        """Return the number of bytes in a file, or None if the storage does not know."""
        return None

    def stamp(self, name: str) -> tuple[object, ...] | None:
        """Return metadata that changes whenever the file does, such as its ETag, or None if the storage has none."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """Make the root ready for writing. Only the driver calls this."""

    def check_atomic(self) -> None:  # noqa: B027
        """Raise unless `create` is atomic here, so that only one of several racing writers can succeed."""

    def not_atomic(self) -> StorageError:
        """Return the error to raise when this storage cannot create a file atomically."""
        return StorageError(
            f"{self.describe()} cannot create a file atomically, so two writers could both commit one "
            'version. If yours is the only writer, pass storage_options={"single_writer": True}.'
        )

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Flush finished files to the disk, so that they survive a power cut."""

    def prune(self, folder: str) -> None:  # noqa: B027
        """Remove the empty folders at and below `folder`."""

    def delete_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.delete(name)

    def expect_read(self, name: str, start: int, length: int) -> None:  # noqa: B027
        """Hint that a range of a file will be read soon, so that a disk can fetch it meanwhile."""

    def start_read_into(self, name: str, start: int, buffer: memoryview) -> Callable[[], bytes | memoryview]:
        """Start reading ``len(buffer)`` bytes of a file from `start` on, and return a function that waits for them.

        Use the bytes that the function returns, as a storage may ignore `buffer`. One that fills the buffer does so
        when the function is called, which saves the system from clearing new pages.
        """
        return self.start_read(name, start, len(buffer))

    def start_read(self, name: str, start: int = 0, length: int | None = None) -> Callable[[], bytes]:
        """Return a function that gives `length` bytes of a file from `start` on, as `read` would.

        A storage with high latency starts the request at once, so that the caller can do other work meanwhile.
        """
        return partial(self.read, name, start, length)

    def put_all(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self.put(name, data)

    def put(self, name: str, data: bytes) -> None:
        """Write a whole file, replacing any file of that name."""
        upload = self.upload(name)
        try:
            upload.write(data)
            upload.finish()
        finally:
            upload.abandon()
