"""Inspecting the objects of other libraries, without importing a library that the caller has not imported."""

import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tensor_engine.model import Array
from tensor_engine.sources.source import StoredFile, local_file
from tensor_engine.storage import open_storage


def is_instance(value: object, module: str, *names: str) -> bool:
    """Return whether `value` is an instance of one of the named classes of a module, without importing the module."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def unmasked(array: Any, label: str) -> Array:
    """Return an array as a plain NumPy array, and raise if any of its cells is masked."""
    if np.ma.is_masked(array):
        raise ValueError(f"Some cells of {label} are masked. Give them a value first, as with .filled(np.nan).")
    return np.asarray(array)


class _Search(pickle.Pickler):
    """A pickler that writes nothing, and collects the objects for which `is_wanted` is true.

    It visits all that would be sent to a worker, except for code and the cells of arrays.
    """

    def __init__(self, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__(types.SimpleNamespace(write=len))
        self._is_wanted = is_wanted
        self.found: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if self._is_wanted(value):
            self.found[id(value)] = value
            return 0
        return 0 if isinstance(value, np.ndarray | bytes | type | types.FunctionType | types.ModuleType) else None


def _search(value: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    search = _Search(is_wanted)
    with suppress(Exception):  # A class may refuse to be pickled with any error, and then no worker gets it either.
        search.dump(value)
    return list(search.found.values())


def found_within(value: Any, module: str, *names: str) -> list[Any]:
    """Return the instances of the named classes of a module that `value` holds, at any depth."""
    return _search(value, lambda member: is_instance(member, module, *names))


def metadata_file(node: Any) -> StoredFile:
    """Return the file that holds the metadata of a zarr array or group."""
    name = "zarr.json" if node.metadata.zarr_format == 3 else ".zarray" if hasattr(node, "shape") else ".zgroup"
    return open_storage(node.store_path, to_read=True), name


def files_within(value: Any) -> Iterator[StoredFile]:
    """Yield the files that a lazy xarray variable or a dask array reads. Neither library has a way to ask for them."""

    def holds_file(member: Any) -> bool:
        return is_instance(member, "zarr", "Array", "Group") or is_instance(
            member, "xarray.backends", "CachingFileManager"
        )

    for holder in _search(value, holds_file):
        if is_instance(holder, "zarr", "Array", "Group"):
            yield metadata_file(holder)
        else:
            texts = _search(holder, lambda member: isinstance(member, str))
            yield from (local_file(text) for text in texts if os.path.isabs(text) and os.path.isfile(text))
