"""Storage in any zarr store."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import cpu

# zarr has no public way to wait for a store's method. Another event loop would not do, as the sessions of fsspec's
# file systems belong to the loop that first used them, which is zarr's.
from zarr.core.sync import sync
from zarr.storage import LocalStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

from tensor_engine.errors import StorageError
from tensor_engine.storage.base import BufferedUpload, Storage, Upload
from tensor_engine.storage.local import LocalStorage

_creating = threading.Lock()  # This makes `create` atomic for stores that live in this process.


async def _listed(method: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    """Collect the names that a store's listing method yields. Some such methods can be called only in the
    event loop.
    """
    return [name async for name in method(prefix)]


def names_in(store: Store, folder: str) -> list[str]:
    """Return the names of the files and folders that lie directly in a folder of a store."""
    return sync(_listed(store.list_dir, folder))


def innermost(store: Store) -> Store:
    """Return the store that lies inside any number of `WrapperStore` objects."""
    while isinstance(store, WrapperStore):
        store = store._store  # WrapperStore has no public name for what it wraps.
    return store


class ZarrStorage(Storage):
    buffers_uploads = True

    def __init__(self, store: Store, prefix: str = "", *, label: str = "", single_writer: bool = False) -> None:
        self.store = store
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._single_writer = single_writer
        inner = innermost(store)
        self.shareable = not isinstance(inner, MemoryStore | ZipStore) and not label.startswith("memory:")
        self._label = label or f"<{type(inner).__name__}>/{self._prefix}"
        self._local = LocalStorage(f"{inner.root}/{self._prefix}") if isinstance(inner, LocalStore) else None

    def below(self, folder: str) -> "ZarrStorage":
        label = f"{self._label.rstrip('/')}/{folder}"
        return ZarrStorage(self.store, self._prefix + folder, label=label, single_writer=self._single_writer)

    def describe(self, name: str = "") -> str:
        return self._local.describe(name) if self._local else f"{self._label.rstrip('/')}/{name}".rstrip("/")

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        request: Any = None
        if length is not None:
            request = RangeByteRequest(start, start + length)
        elif start:
            request = OffsetByteRequest(start) if start > 0 else SuffixByteRequest(-start)
        data = sync(self.store.get(self._prefix + name, cpu.buffer_prototype, request))
        if data is None:
            raise FileNotFoundError(self.describe(name))
        content = data.to_bytes()
        # An HTTP server may ignore the range and send the whole file.
        if len(content) > (length or (-start if start < 0 else len(content))):
            return content[start:][:length]
        return content

    def put(self, name: str, data: bytes) -> None:
        sync(self.store.set(self._prefix + name, cpu.Buffer.from_bytes(data)))

    def upload(self, name: str) -> Upload:
        return BufferedUpload(partial(self.put, name))

    def create(self, name: str, data: bytes) -> bool:
        with _creating:
            sync(self.store.set_if_not_exists(self._prefix + name, cpu.Buffer.from_bytes(data)))
        # zarr does not say which writer won. Callers that need to know put a unique token in `data`.
        won = self.read(name) == data
        if won:
            self.sync([name])
        return won

    def children(self, folder: str = "") -> list[str]:
        return sync(_listed(self.store.list_dir, (self._prefix + folder).rstrip("/")))

    def walk(self, folder: str) -> Iterator[str]:
        keys = sync(_listed(self.store.list_prefix, f"{self._prefix}{folder}/" if folder else self._prefix))
        return (key.removeprefix(self._prefix) for key in keys)

    def modified(self, name: str) -> float | None:
        return self._local.modified(name) if self._local else None

    def delete(self, name: str) -> None:
        sync(self.store.delete(self._prefix + name))

    def prepare(self) -> None:
        if self.store.read_only:
            raise StorageError(f"{self.describe()} is a read-only store. Open it for writing.")

    def check_atomic(self) -> None:
        if not (self._single_writer or isinstance(innermost(self.store), LocalStore | MemoryStore | ObjectStore)):
            raise self.not_atomic()

    def sync(self, names: Any) -> None:
        if self._local:
            self._local.sync(names)

    def prune(self, folder: str) -> None:
        if self._local:
            self._local.prune(folder)
