"""What the engine asks of a place that keeps files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import google_crc32c

from tensor_engine.errors import StorageError

#: The names of files that are not yet published, and of probes, start with this.
PENDING_PREFIX = ".pending-"


class NoListingError(StorageError):
    """Listing is not allowed. If a read raises this, the file may be either missing or forbidden."""


def checksum(data: Any) -> int:
    """Return the CRC-32C of bytes, or of a contiguous array."""
    return google_crc32c.value(data)  # type: ignore[no-untyped-call]


class Upload(ABC):
    """A file that is being written from front to back."""

    #: The memory that finishing may take, if that saves requests.
    room = 0

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    def write_all(self, buffers: Sequence[Any]) -> None:
        """Write vectors of bytes one after the other."""
        self.write(b"".join(buffers))

    @abstractmethod
    def finish(self) -> None:
        """Complete the file."""

    @abstractmethod
    def abandon(self) -> None:
        """Let go of what the upload holds. Never raises, and does nothing after `finish`."""


class BufferedUpload(Upload):
    """Gives all its bytes to `store` at the end."""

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
    """Files under one root, named by relative paths with forward slashes."""

    #: Whether an upload is held in memory until it is finished.
    buffers_uploads = False
    #: A read of more bytes than this saves no time.
    long_read = 2**20
    #: Whether a copy that was sent to another process reaches the same files.
    shareable = True

    @abstractmethod
    def below(self, folder: str) -> "Storage":
        """The storage whose root is a folder of this one."""

    @abstractmethod
    def describe(self, name: str = "") -> str:
        """The file's location, for messages. It holds no credentials."""

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """The bytes in a range, fewer if the file ends early. Raises FileNotFoundError.

        A negative `start`, with no `length`, counts from the end.
        """

    @abstractmethod
    def upload(self, name: str) -> Upload:
        """Start a file. Until it is finished, readers may see any part of it."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Publish a whole, durable file unless the name is taken. Of racing callers, one gets True."""

    @abstractmethod
    def children(self, folder: str = "") -> list[str]:
        """The names directly in a folder; none if it is missing."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[str]:
        """The full names of all the files below a folder."""

    @abstractmethod
    def modified(self, name: str) -> float | None:
        """When a file was last written, in seconds since the epoch, if the storage knows."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there."""

    def stamp(self, name: str) -> tuple[object, ...] | None:
        """What changes whenever the file does, if the storage knows of any such thing."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """Make the root ready for writing. Only the driver calls this."""

    def check_atomic(self) -> None:  # noqa: B027
        """Raise unless `create` can be trusted to choose one winner."""

    def not_atomic(self) -> StorageError:
        return StorageError(
            f"{self.describe()} cannot create a file atomically, so two writers could both commit one "
            'version. If yours is the only writer, pass storage_options={"single_writer": True}.'
        )

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Make finished files survive a power cut."""

    def prune(self, folder: str) -> None:  # noqa: B027
        """Remove the empty folders at and below `folder`."""

    def delete_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.delete(name)

    def start_read(self, name: str, start: int = 0, length: int | None = None) -> Callable[[], bytes]:
        """A function that gives what `read` would. A storage with long delays starts the request at once."""
        return partial(self.read, name, start, length)

    def put_all(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self.put(name, data)

    def put(self, name: str, data: bytes) -> None:
        upload = self.upload(name)
        try:
            upload.write(data)
            upload.finish()
        finally:
            upload.abandon()
