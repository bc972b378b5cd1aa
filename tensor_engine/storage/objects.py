"""Storage in a bucket, through obstore, which retries transient errors itself."""

import errno
import functools
import itertools
import os
import pickle
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from obstore import exceptions

from tensor_engine.errors import StorageError
from tensor_engine.storage.base import PENDING_PREFIX, NoListingError, Storage, Upload
from tensor_engine.storage.local import explain_full_disk
from tensor_engine.storage.relay import REQUESTS, connect, perform, relay
from tensor_engine.storage.s3 import reason_of
from tensor_engine.storage.temporary import temporary_folder

_RANGE_BYTES = 2**22  # A longer read is split into several requests that run at once.
UPLOAD_CHUNK_BYTES = 5 * 2**20  # This is the smallest part of an upload that S3 accepts.
_MAX_UPLOAD_CHUNKS = 10_000
_SECRET_WORDS = "key", "secret", "token", "password"
#: A 403 reply with one of these codes refuses the credentials themselves, whatever was asked for.
_BAD_CREDENTIALS = re.compile("InvalidAccessKeyId|SignatureDoesNotMatch|Token(Refresh|</Code>)|RequestTimeTooSkewed")


@functools.cache
def _requests() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, "object-requests")


@functools.lru_cache(64)
def _restore(pickled: bytes, *settings: Any) -> "ObjectStorage":
    """Unpickle an ObjectStorage, and return one shared object for equal arguments, as tasks send back many copies."""
    storage = ObjectStorage(connect(pickled), *settings)
    storage._pickled = pickled
    return storage


os.register_at_fork(after_in_child=_requests.cache_clear)  # A child does not have its parent's threads.


@contextmanager
def _sendable(file: BinaryIO) -> Iterator[BinaryIO | Path]:
    """Yield what obstore is to upload for an open file, which is usually the file itself.

    After a fork, a helper process makes the requests and cannot use the open file, so it gets a temporary copy's path.
    """
    if not relay():
        yield file
        return
    with tempfile.NamedTemporaryFile(dir=temporary_folder()) as copy:
        with explain_full_disk(copy.name):
            shutil.copyfileobj(file, copy)
            copy.flush()
        yield Path(copy.name)


class _SpooledUpload(Upload):
    """An upload that is held in memory while it fits one request, and in a temporary file beyond that."""

    def __init__(self, storage: "ObjectStorage", name: str) -> None:
        self._storage, self._name = storage, name
        self._data = bytearray()
        self._file: BinaryIO | None = None

    def write(self, data: bytes) -> None:
        if not self._file and len(self._data) + len(data) <= UPLOAD_CHUNK_BYTES:
            self._data += data
            return
        with explain_full_disk(f"a temporary copy of {self._storage.describe(self._name)}"):
            self._file = self._file or tempfile.TemporaryFile(dir=temporary_folder())  # noqa: SIM115
            self._file.writelines([self._data, data])
            self._file.flush()
            self._data.clear()

    def finish(self) -> None:
        if self._file:
            self._storage.send(self._name, self._file, overwrite=True, room=self.room)
        else:
            self._storage.put(self._name, bytes(self._data))
        self.abandon()

    def abandon(self) -> None:
        self._data.clear()
        if self._file:
            with suppress(OSError):
                self._file.close()


class ObjectStorage(Storage):
    buffers_uploads = True
    long_read = _RANGE_BYTES

    def __init__(self, store: Any, prefix: str = "", label: str = "", single_writer: bool = False) -> None:
        """Use the keys below `prefix` in the obstore `store`. `label` names the root of `store` in messages."""
        self._store, self._single_writer = store, single_writer
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._label = label or _label_of(store)
        self._checked = single_writer
        self.shareable = type(store).__name__ != "MemoryStore"

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self._store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._pickled, self._prefix, self._label, self._single_writer)

    def below(self, folder: str) -> "ObjectStorage":
        return ObjectStorage(self._store, self._prefix + folder, self._label, self._single_writer)

    def describe(self, name: str = "") -> str:
        return f"{self._label}/{self._prefix}{name}".rstrip("/")

    def _request(self, function: str, *arguments: Any, **options: Any) -> Any:
        if self.shareable and (process := relay()):
            return process.perform(self._pickled, function, *arguments, **options)
        return perform(self._store, function, *arguments, **options)

    @contextmanager
    def _translating_errors(self, verb: str, name: str) -> Iterator[None]:
        """Turn obstore's errors in the block into ones that can be pickled, and that repeat no credential.

        `verb`, such as "read" or "list", says what was being done to the file `name`.
        """
        try:
            yield
        except (FileNotFoundError, exceptions.BaseError) as error:
            raise self._failure(verb, name, error) from None

    def _failure(self, verb: str, name: str, error: Exception) -> OSError:
        config = getattr(self._store, "config", {})
        reason = reason_of(error, (config[key] for key in config if any(word in key for word in _SECRET_WORDS)))
        is_missing = isinstance(error, FileNotFoundError) or type(error).__name__ == "NotFoundError"
        # obstore has no exception class for a refused listing.
        is_refused = isinstance(error, exceptions.PermissionDeniedError) or "403 Forbidden" in reason
        kind, advice = StorageError, "Check the bucket, and the endpoint, region and credentials in storage_options."
        if is_refused and verb in ("read", "list") and not _BAD_CREDENTIALS.search(reason):
            # When it refuses a read, S3 names the right to list only if the key is not there.
            is_there = None if verb == "list" else "s3:ListBucket" not in reason and self._is_listed(name)
            is_missing = is_there is False
            if is_there is None:
                kind = NoListingError
                advice += " They may lack the right to list (s3:ListBucket)"
                advice += "." if verb == "list" else ", without which a missing object looks like a forbidden one."
        if is_missing and verb == "read":
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.describe(name))
        return kind(f"Cannot {verb} {self.describe(name)}. {advice} The client says: {reason[:600]}")

    def _is_listed(self, name: str) -> bool | None:
        """Return whether a listing shows the file, or None if the listing is refused too.

        Reading a missing key gets a 403 unless the whole bucket may be listed, even where the key's own folder may be.
        """
        key = self._prefix + name
        folder, after = posixpath.dirname(key) or None, key[:-1].rstrip("/") or None
        with suppress(NoListingError), self._translating_errors("list", posixpath.dirname(name)):
            while page := [*itertools.chain(*self._request("list", folder, offset=after, chunk_size=1000, pages=1))]:
                if (after := page[-1]["path"]) >= key:  # Keys are listed in order.
                    return any(entry["path"] == key for entry in page)
            return False
        return None

    def _get(self, name: str, start: int, length: int | None) -> bytes:
        span: Any = {"suffix": -start} if start < 0 else {"offset": start}
        options: Any = {"range": (start, start + length)} if length else {"range": span} if start else None
        with self._translating_errors("read", name):
            try:
                return self._request("get", self._prefix + name, options=options)
            except exceptions.NotSupportedError:  # Azure has no ranges that count from the end.
                if start >= 0:
                    raise
            except exceptions.GenericError as error:
                # obstore has no exception class for a range that starts at or after the end.
                if options and "range" in str(error).lower() and self.size(name) <= max(start, 0):
                    return b""
                raise
        return self._get(name, max(0, self.size(name) + start), None)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if length is None or length <= _RANGE_BYTES:
            return self._get(name, start, length) if length != 0 else b""
        starts = range(start, start + length, _RANGE_BYTES)
        ranges = [self.start_read(name, first, min(_RANGE_BYTES, start + length - first)) for first in starts]
        return b"".join(wait() for wait in ranges)

    def start_read(self, name: str, start: int = 0, length: int | None = None) -> Callable[[], bytes]:
        if length and length > _RANGE_BYTES:  # The pool's threads must not wait for each other.
            return super().start_read(name, start, length)
        return _requests().submit(self.read, name, start, length).result

    def _head(self, name: str) -> Any:
        with self._translating_errors("read", name):
            return self._request("head", self._prefix + name)

    def size(self, name: str) -> int:
        return int(self._head(name)["size"])

    def stamp(self, name: str) -> tuple[Any, ...] | None:
        facts = self._head(name)
        return (facts["size"], facts["e_tag"]) if facts.get("e_tag") else None

    def modified(self, name: str) -> float:
        return float(self._head(name)["last_modified"].timestamp())

    def put(self, name: str, data: bytes) -> None:
        with self._translating_errors("write", name):
            self._request("put", self._prefix + name, data, use_multipart=False)

    def put_all(self, files: dict[str, bytes]) -> None:
        requests = [_requests().submit(self.put, *file) for file in files.items()]
        for error in [request.exception() for request in requests]:
            if error:
                raise error

    def upload(self, name: str) -> Upload:
        return _SpooledUpload(self, name)

    def send(self, name: str, file: BinaryIO, overwrite: bool, room: int = 0) -> bool:
        """Upload a whole local file, and return False if the name is taken and `overwrite` is false.

        For a large file, or with `single_writer`, the name is checked only when the upload starts. `room` is the memory
        that the upload may use to send larger chunks.
        """
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if not overwrite:
            if size <= UPLOAD_CHUNK_BYTES and not self._single_writer:
                return self.create(name, file.read())
            with suppress(FileNotFoundError):
                self._head(name)
                return False
        with _sendable(file) as source, self._translating_errors("write", name):
            chunk_bytes = max(UPLOAD_CHUNK_BYTES, room // 4, -(-size // _MAX_UPLOAD_CHUNKS))
            self._request("put", self._prefix + name, source, chunk_size=chunk_bytes, max_concurrency=2)
        return True

    def put_if_absent(self, name: str, data: bytes) -> bool:
        with self._translating_errors("write", name):
            try:
                self._request("put", self._prefix + name, data, mode="create")
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

    def create(self, name: str, data: bytes) -> bool:
        for _ in range(8):
            if not self._single_writer and self.put_if_absent(name, data):
                return True
            # If the reply to a put is lost, the put is repeated, and then finds its own object in the way. S3 also
            # refuses a put while another is in progress, and that other one may yet fail.
            try:
                return self.read(name, 0, len(data) + 1) == data
            except FileNotFoundError:
                if self._single_writer:
                    self.put(name, data)
                    return True
        raise StorageError(
            f"Cannot create {self.describe(name)}: the server says that it exists, but does not find it when it is "
            "read. Another writer may be creating it. Try again."
        )

    def prepare(self) -> None:
        """Raise StorageError unless the server can refuse to overwrite an existing key, which atomic commits need.

        Some servers accept that condition and ignore it, so it is tested with a temporary object. The test is skipped
        once it has passed, and with `single_writer`.
        """
        for _ in range(0 if self._checked else 2):  # It is tried twice, as a vacuum may delete a probe.
            probe = PENDING_PREFIX + uuid.uuid4().hex
            self.put(probe, b"probe")
            try:
                self._checked = not self.put_if_absent(probe, b"probe")
            finally:
                self.delete(probe)
            if self._checked:
                return
        if not self._checked:
            raise self.not_atomic()

    def children(self, folder: str = "") -> list[str]:
        with self._translating_errors("list", folder):
            found = self._request("list_with_delimiter", (self._prefix + folder).rstrip("/") or None)
        paths = *found["common_prefixes"], *(entry["path"] for entry in found["objects"])
        return [path.rpartition("/")[2] for path in paths if path != (self._prefix + folder).rstrip("/")]

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        """Yield the name and the size of each file below a folder."""
        prefix = (self._prefix + folder).rstrip("/")
        with self._translating_errors("list", folder):
            for entries in self._request("list", prefix or None, chunk_size=1000):
                yield from ((e["path"].removeprefix(self._prefix), e["size"]) for e in entries if e["path"] != prefix)

    def walk(self, folder: str) -> Iterator[str]:
        return (name for name, _ in self.sizes(folder))

    def delete(self, name: str) -> None:
        with self._translating_errors("delete", name), suppress(FileNotFoundError):
            self._request("delete", self._prefix + name)

    def delete_all(self, names: Iterable[str]) -> None:
        names = iter(names)
        while some := list(itertools.islice(names, 1000)):
            try:
                with self._translating_errors("delete", some[0]):
                    self._request("delete", [self._prefix + name for name in some])
            except StorageError:  # Some backends stop at a file that is already gone.
                super().delete_all(some)


def _label_of(store: Any) -> str:
    bucket = getattr(store, "config", {}).get("bucket") if type(store).__name__ == "S3Store" else None
    root = f"s3://{bucket}" if bucket else f"<{type(store).__name__}>"
    return f"{root}/{getattr(store, 'prefix', None) or ''}".rstrip("/")
