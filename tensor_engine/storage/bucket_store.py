"""A zarr store for a bucket, which makes its requests through `ObjectStorage`.

zarr's own `ObjectStore` hangs after a fork, cannot open anything without the right to list, and raises errors that may
repeat a credential.
"""

import asyncio
import posixpath
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest
from zarr.storage import ObjectStore

from tensor_engine.storage.base import NoListingError
from tensor_engine.storage.objects import ObjectStorage

#: zarr asks for all of these to find out what is at a path, so most of them are never there.
_METADATA = "zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata"


def _span(request: Any) -> tuple[int, ...]:
    """Convert zarr's request for a byte range into the `start` and `length` arguments of `Storage.read`."""
    if isinstance(request, RangeByteRequest):
        return request.start, request.end - request.start
    return () if request is None else (request.offset if isinstance(request, OffsetByteRequest) else -request.suffix,)


def _size(storage: ObjectStorage, key: str) -> int | None:
    """Return the size of an object, or None if it is missing.

    Without the right to list, a missing object looks like a forbidden one. A refused metadata file then counts as
    missing, and any other refused object raises NoListingError.
    """
    try:
        return storage.size(key)
    except (FileNotFoundError, NoListingError) as error:
        if isinstance(error, NoListingError) and posixpath.basename(key) not in _METADATA:
            raise
        return None


def _read(storage: ObjectStorage, key: str, *span: int) -> bytes | None:
    """Return the bytes of an object, or None if it is missing. `span` is an optional start and length.

    Without the right to list, a refused zarr metadata file counts as missing, and any other raises NoListingError.
    """
    try:
        return storage.read(key, *span)
    except (FileNotFoundError, NoListingError) as error:
        if isinstance(error, NoListingError) and _size(storage, key) is not None:
            raise
        return None


async def _list_in_thread(names: Callable[[str], Iterable[str]], folder: str) -> AsyncGenerator[str, None]:
    for name in await asyncio.to_thread(lambda: list(names(folder))):
        yield name


class BucketStore(ObjectStore):  # type: ignore[type-arg]
    @property
    def _storage(self) -> ObjectStorage:
        return ObjectStorage(self.store)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(_read, self._storage, key, *_span(byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(_size, self._storage, key) is not None

    async def getsize(self, key: str) -> int:
        return await asyncio.to_thread(self._storage.size, key)

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self._writable().put, key, value.to_bytes())

    async def set_if_not_exists(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self._writable().put_if_absent, key, value.to_bytes())

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(self._writable().delete, key)

    async def delete_dir(self, prefix: str) -> None:
        storage = self._writable()
        await asyncio.to_thread(storage.delete_all, storage.walk(prefix))

    def _writable(self) -> ObjectStorage:
        if self.read_only:
            raise ValueError("The store is read-only. Open it for writing.")
        return self._storage

    def list(self) -> AsyncGenerator[str, None]:
        return self.list_prefix("")

    def list_prefix(self, prefix: str) -> AsyncGenerator[str, None]:
        return _list_in_thread(self._storage.walk, prefix)

    def list_dir(self, prefix: str) -> AsyncGenerator[str, None]:
        return _list_in_thread(self._storage.children, prefix)
