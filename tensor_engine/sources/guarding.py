"""Keeping later changes to a caller's arrays out of lazy results, by copying small arrays and watching the others."""

import numbers
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.runtime import Watch, cells_checksum, content_checksum, digest
from tensor_engine.sources.dense_tensor import DenseTensor
from tensor_engine.sources.foreign import is_instance
from tensor_engine.sources.memory import ArraySource, FlatSource, array_source, is_mapped
from tensor_engine.sources.source import Source

_COPIED_BYTES = 2**20

STREAM_ADVICE = "Pass a copy, as with .copy(), or finish with the stream before you change it."
_TENSOR_ADVICE = "Pass array.copy(), or call persist() on the result before you change the array."


def copied_if_small(source: Source) -> Source:
    """Return a source over a private copy of the cells if they are a NumPy array or a mapped file of at most 1 MiB.

    Any other source is returned as it is.
    """
    if not isinstance(source, FlatSource) or source.array.nbytes > _COPIED_BYTES:
        return source
    copied = ArraySource(source.array.copy())
    copied.attributes, copied.unpacker, copied.dims = source.attributes, source.unpacker, source.dims
    return copied


def _underlying(source: Source) -> Source:
    """Return the source beneath any number of views, such as slices, or `source` itself if it is not a view."""
    while isinstance(base := getattr(source, "base", None), Source):
        source = base
    return source


def _is_changeable(source: Source) -> bool:
    """Return whether the cells lie in the caller's memory, or in a file that is mapped for writing."""
    if not isinstance(source, FlatSource):
        return False
    owner = source.array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return source.resident or owner.flags.writeable


def _checksum(value: Any) -> str | None:
    if isinstance(value, DenseTensor):
        value = value._source
    elif type(value) in (np.ndarray, np.memmap) and is_mapped(value):
        value = array_source(value)  # A source releases the pages of a mapped file as it reads them.
    if isinstance(value, Source):
        if not _is_changeable(source := _underlying(value)):
            return None
        with source.open() as read:
            return digest([cells_checksum(np.asarray(read(index))) for index in source.indices()])
    if isinstance(value, Mapping):
        value = [*map(str, value), *value.values()]
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], numbers.Number)):
        return digest(list(map(_checksum, value)))
    if is_instance(value, "pandas", "Series"):  # Only the values are read, and an index may take long to go through.
        return content_checksum(type(value)(value.array, dtype=value.dtype, copy=False))
    return content_checksum(value)


def guarded_operand(source: Source) -> tuple[Source, list[Watch]]:
    """Protect an array that a lazy tensor will read later against changes that the caller makes meanwhile.

    Return the source to read, and a list of at most one Watch, whose `check` raises if the array's checksum has
    changed. A small NumPy array is copied. A larger one, in memory or mapped for writing, gets the Watch. Any other
    source is returned unprotected.
    """
    if (copied := copied_if_small(source)) is not source or not _is_changeable(_underlying(source)):
        return copied, []
    return source, [Watch(partial(_checksum, source), f"An operand of shape {source.shape}", _TENSOR_ADVICE)]


def stream_watches(values: Iterable[Any], what: str) -> list[Watch]:
    """Take a checksum of `values` now, and return a list of one Watch, whose `check` raises if they have since changed.

    The values are arrays, sources or columns that a stream will read later, and `what` names them in the message. If
    there are no values, the list is empty.
    """
    held = list(values)
    return [Watch(partial(_checksum, held), what, STREAM_ADVICE)] if held else []


def is_in_memory(source: Source) -> bool:
    """Return whether a source is an array in the caller's memory, or a view of one."""
    return isinstance(_underlying(source), ArraySource)
