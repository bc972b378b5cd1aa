"""Turning a caller's path, URL or zarr store into an object that reads and writes files."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from tensor_engine.storage import s3
from tensor_engine.storage.base import Storage
from tensor_engine.storage.local import LocalStorage

#: A location is a path, a URL or a zarr store.
Location: TypeAlias = Any
StorageOptions: TypeAlias = Mapping[str, Any] | None


def local_path(location: Location) -> str | None:
    """Return the absolute path that `location` names, or None if it is a remote URL or no path at all."""
    if not isinstance(location, str | os.PathLike):
        return None
    text = os.fsdecode(location)
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif "://" in text:
        return None
    if not text:
        raise ValueError("The path is empty. Give the path of a file or folder.")
    return os.path.abspath(os.path.expanduser(text))


def public_url(location: str) -> str:
    """Return a URL without its user name, password and query, which may hold credentials."""
    if s3.is_s3(location):
        return "s3://" + "/".join(s3.split(location)).rstrip("/")
    url = urlsplit(location)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def fsspec_options(options: StorageOptions) -> dict[str, Any]:
    return {name: value for name, value in (options or {}).items() if name != "single_writer"}


def _bucket_store(bucket: Any, read_only: bool = False) -> Any:
    from tensor_engine.storage.bucket_store import BucketStore

    return BucketStore(bucket, read_only=read_only)


def zarr_store(location: Location, options: StorageOptions = None) -> tuple[Any, str]:
    """Return the zarr store that holds `location`, and the path within that store."""
    from zarr.abc.store import Store
    from zarr.storage import FsspecStore, LocalStore, ObjectStore, StorePath

    if isinstance(location, Store | StorePath):
        store, prefix = (location, "") if isinstance(location, Store) else (location.store, location.path)
        return _bucket_store(store.store, store.read_only) if type(store) is ObjectStore else store, prefix
    if (path := local_path(location)) is not None:
        return LocalStore(path), ""
    if s3.is_s3(location):
        bucket, key = s3.split(location)
        return _bucket_store(s3.open_bucket(bucket, options or {})), key
    if isinstance(location, str):
        return FsspecStore.from_url(location, storage_options=fsspec_options(options)), ""
    raise TypeError(f"Expected a path, a URL or a zarr store; got {type(location).__name__}.")


def open_storage(location: Location, options: StorageOptions = None, *, to_read: bool = False) -> Storage:
    """Return the Storage for a path, a URL or a zarr store. With `to_read`, the caller promises not to write to it."""
    if isinstance(location, Storage):
        return location
    single_writer = bool((options or {}).get("single_writer"))
    if (path := local_path(location)) is not None:
        return LocalStorage(path, single_writer)

    from zarr.storage import LocalStore, ObjectStore

    from tensor_engine.storage.zarr_stores import ZarrStorage

    store, prefix = zarr_store(location, options)
    if to_read or not store.read_only:
        if type(store) is LocalStore:
            return LocalStorage(os.path.join(store.root, prefix), single_writer)
        if isinstance(store, ObjectStore):
            from tensor_engine.storage.bucket_store import BucketStore
            from tensor_engine.storage.objects import ObjectStorage

            if type(store) is BucketStore:  # A caller's subclass may do more than pass requests on.
                return ObjectStorage(store.store, prefix, single_writer=single_writer)
    label = public_url(location) if isinstance(location, str) else ""
    return ZarrStorage(store, prefix, label=label, single_writer=single_writer)
