"""Making a zarr group as a caller's output, in a local folder, at a URL or in a store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tensor_engine.errors import ExistsError
from tensor_engine.storage.files import as_file
from tensor_engine.storage.locations import Location, StorageOptions, local_path, open_storage, zarr_store
from tensor_engine.storage.outputs import whole_folder

#: The names of the files that make a folder a zarr array or group.
ZARR_ROOTS = ("zarr.json", ".zgroup", ".zarray")


@contextmanager
def new_zarr_group(
    location: Location,
    options: StorageOptions,
    overwrite: bool,
    is_replaceable: Callable[[Location], bool],
    replaceable: str,
    **settings: Any,
) -> Iterator[Any]:
    """Give a new group, which is made with the `settings` of `zarr.create_group`.

    With `overwrite`, it replaces what `is_replaceable`. The words `replaceable` tell the caller what that is.

    A local group is published whole. Elsewhere it is written in place, because it may be larger than any local disk,
    and is removed if the block fails.
    """
    import zarr
    from zarr.core.sync import sync
    from zarr.storage import StorePath

    if local_path(location):
        with whole_folder(as_file(location), overwrite, is_replaceable) as folder:
            yield zarr.create_group(folder, **settings)
        return
    store, path = zarr_store(location, options)
    # A listing may leave out what is there.
    has_root = any(sync(store.exists(f"{path}/{name}".lstrip("/"))) for name in ZARR_ROOTS)
    if (has_root or not sync(store.is_empty(path))) and not (overwrite and is_replaceable(StorePath(store, path))):
        raise ExistsError(
            f"{open_storage(location, options).describe() or 'The store'} is not empty. Choose another place; "
            f"overwrite replaces only {replaceable}."
        )
    try:
        yield zarr.create_group(store, path=path, overwrite=True, **settings)
    except BaseException:
        sync(store.delete_dir(path))
        raise
