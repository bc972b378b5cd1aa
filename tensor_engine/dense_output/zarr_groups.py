"""New zarr groups that xarray opens."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensor_engine.errors import ExistsError
from tensor_engine.storage import Location, StorageOptions, as_file, local_path, open_storage, whole_folder, zarr_store

_MARK = {"source": "tensor_engine"}  # CF's attribute for what made the data


def balanced_chunks(shape: Sequence[int], cells: int) -> tuple[int, ...]:
    """At most so many cells, by halving the longest side."""
    chunks = [max(1, size) for size in shape]
    while math.prod(chunks) > max(1, cells):
        axis = chunks.index(max(chunks))
        chunks[axis] = -(-chunks[axis] // 2)
    return tuple(chunks)


def consolidate(location: Location, names: Sequence[str]) -> None:
    """Copy the arrays' metadata into the group's, where xarray looks first and warns if it is not.

    zarr's own function warns in turn, with no argument that turns it off, that version 3 does not specify this yet.
    """
    storage = open_storage(location)
    members = {name: json.loads(storage.read(f"{name}/zarr.json")) for name in names}
    inline = {"kind": "inline", "must_understand": False, "metadata": members}
    storage.put(
        "zarr.json", json.dumps(json.loads(storage.read("zarr.json")) | {"consolidated_metadata": inline}).encode()
    )


def _is_ours(location: Location) -> bool:
    try:
        return _MARK.items() <= json.loads(open_storage(location).read("zarr.json"))["attributes"].items()
    except (OSError, ValueError, KeyError):
        return False


@contextmanager
def new_group(location: Location, options: StorageOptions, overwrite: bool) -> Iterator[Any]:
    """A local one appears whole. With `overwrite`, it replaces a group that was made here, and nothing else."""
    import zarr
    from zarr.core.sync import sync
    from zarr.storage import StorePath

    if local_path(location):
        with whole_folder(as_file(location), overwrite, _is_ours) as folder:
            yield zarr.create_group(folder, zarr_format=3, attributes=_MARK)
        return
    store, path = zarr_store(location, options)
    # A listing may leave out what is there.
    has_root = any(sync(store.exists(f"{path}/{name}".lstrip("/"))) for name in ("zarr.json", ".zgroup", ".zarray"))
    if (has_root or not sync(store.is_empty(path))) and not (overwrite and _is_ours(StorePath(store, path))):
        raise ExistsError(
            f"{open_storage(location, options).describe()} is not empty. Choose another place; "
            "overwrite replaces only what todense wrote."
        )
    try:
        yield zarr.create_group(store, path=path, zarr_format=3, attributes=_MARK, overwrite=True)
    except BaseException:
        sync(store.delete_dir(path))
        raise
