"""Making a zarr group as a caller's output, in a local folder, at a URL or in a store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tensor_engine.errors import ExistsError
from tensor_engine.storage.files import as_file
from tensor_engine.storage.locations import Location, StorageOptions, local_path, open_storage, zarr_store
from tensor_engine.storage.outputs import whole_folder

#: A file with one of these names makes its folder a zarr array or group.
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
    """Yield a new zarr group at `location`, which is made by `zarr.create_group` with the given `settings`.

    With `overwrite`, it replaces what is there if `is_replaceable` returns True for that. `replaceable` says in words
    what may be replaced, for the error message.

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
    # A listing may leave out files that exist, so the root's metadata is looked up by name.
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
