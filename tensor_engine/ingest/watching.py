"""Detecting changes to a stream's coordinates and sources between the making of the stream and its use."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import xxhash

from tensor_engine.ingest.intake import Intake, ReaderIntake
from tensor_engine.ingest.readers import ColumnReader
from tensor_engine.model import Array, leading
from tensor_engine.runtime import Watch
from tensor_engine.sources import STREAM_ADVICE, ArraySource, Source, is_in_memory, stream_watches

_FETCH_BYTES = 1024  # This many bytes can be checksummed in the time that it takes to fetch one scattered cell.
_BATCH_BYTES = 2**18


def coordinate_watches(intake: Intake) -> list[Watch]:
    return stream_watches(intake.borrowed(), "An array or a table of coordinates")


def _cells_checksum(array: Array, points: ColumnReader, window: Sequence[int], batch: int) -> str | None:
    """Return a checksum of the cells of `array` in a window of the shape `window` at each of the `points`.

    The points index the leading axes, and are read `batch` at a time. Return None if they are not valid numbers.
    """
    offsets, content = np.indices(window).reshape(len(window), -1), xxhash.xxh3_128()
    try:
        for partition in points.partitions(batch):
            for groups in partition.read(batch):
                with np.errstate(invalid="ignore"):
                    columns = np.column_stack([np.asarray(group).astype(np.int64) for group in groups]).T
                axes = zip(columns, offsets, array.shape, strict=False)
                cells = array[tuple(np.clip(own[:, None] + steps, 0, size - 1) for own, steps, size in axes)]
                content.update(cells.tobytes())
    except (TypeError, ValueError, OverflowError):  # The stream itself will say what is wrong with the coordinates.
        return None
    return content.hexdigest()


def source_watches(source: Source, intake: Intake, axes: Sequence[int], window: Sequence[int] | None) -> list[Watch]:
    """Return checks that detect whether the caller changes the array `source` before a job has read it.

    There are none unless the array is in memory. `intake` has the points at which it will be read, which index `axes`,
    and `window` is the shape of the cells read at each. If the points are few and in memory, only those cells are
    checked, so that a small job stays quick.
    """
    if not is_in_memory(source):
        return []
    what, window = f"A source of shape {source.shape}", window or [1] * len(axes)
    points = intake.reader if isinstance(intake, ReaderIntake) and not intake.is_in_dask else None
    if isinstance(source, ArraySource) and points and points.resident and points.count is not None:
        array = source.array.transpose(leading(axes, source.ndim))
        point_bytes = math.prod(window) * (_FETCH_BYTES + 4 * array.itemsize * math.prod(array.shape[len(axes) :]))
        if points.count * point_bytes < array.nbytes and point_bytes < 8 * _BATCH_BYTES:
            batch = max(1, 8 * _BATCH_BYTES // point_bytes)
            return [Watch(partial(_cells_checksum, array, points, window, batch), what, STREAM_ADVICE)]
    return stream_watches([source], what)
