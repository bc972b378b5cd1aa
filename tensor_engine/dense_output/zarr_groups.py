"""Making zarr groups that xarray can open."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from tensor_engine.storage import (
    Location,
    StorageOptions,
    new_zarr_group,
    open_storage,
)

_MARK = {"source": "tensor_engine"}  # `source` is CF's attribute for what made the data.


def balanced_chunks(shape: Sequence[int], cells: int) -> tuple[int, ...]:
    """Return a chunk shape of at most `cells` cells, found by halving the longest side of `shape` until it fits."""
    chunks = [max(1, size) for size in shape]
    while math.prod(chunks) > max(1, cells):
        axis = chunks.index(max(chunks))
        chunks[axis] = -(-chunks[axis] // 2)
    return tuple(chunks)


def consolidate(location: Location, names: Sequence[str]) -> None:
    """Copy the metadata of the named arrays into that of their zarr group at `location`.

    xarray looks there first, and warns if it is missing. zarr's own function for this warns that version 3 does not
    specify it yet, and has no argument to turn that off.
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


def new_group(location: Location, options: StorageOptions, overwrite: bool) -> AbstractContextManager[Any]:
    """Return a context manager that creates a zarr group at `location`.

    With `overwrite`, it replaces an existing group, but only one that the engine wrote.
    """
    return new_zarr_group(location, options, overwrite, _is_ours, "what todense wrote", zarr_format=3, attributes=_MARK)
