"""The checksums by which a store tells the retry of an update from other data under the same commit id.

They are stored, so the way in which they are computed must never change. They do not depend on the order of a batch's
labels, on the budget, or on what the store holds.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from tensor_engine import labels
from tensor_engine.execute import Flow, open_entries_of
from tensor_engine.labels import Axis
from tensor_engine.model import Array, KeySpace, batches, point_hashes
from tensor_engine.plan import SinkKind
from tensor_engine.runtime import Engine, Job, Task
from tensor_engine.store import LONGEST_SCAN, Blocks
from tensor_engine.tensor.tensor import BaseTensor


def checksum_of(*texts: object) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(map(str, texts)).encode(errors="surrogatepass"))


def _value_words(values: Array) -> Array:
    """Convert values to 64-bit integers for hashing, so that a number gets the same bits whatever its type's width.

    The result has one row, or two for the real and imaginary parts of complex values.
    """
    if values.dtype.kind in "biu":
        return values.astype(np.int64)[None]
    components = np.array([values.real, values.imag] if values.dtype.kind == "c" else [values], np.float64)
    # All NaN get the same bits, and so do both zeros.
    return np.where(np.isnan(components), np.nan, components + 0.0).view(np.int64)


def _sum_hashes(space: KeySpace, shared: Callable[[], Sequence[Array | None]], task: Task, partition: Blocks) -> int:
    total = 0
    for block in batches(partition.read(task), task.batch(16 * space.ndim + 96)):
        coords = space.decode(block.keys, by_axis=True)
        for positions, hashes in zip(coords, shared(), strict=True):
            if hashes is not None:
                positions[:] = hashes.view(np.int64)[positions]
        total += int(point_hashes(3, np.concatenate([coords, _value_words(block.values)])).sum())
    return total


def _axis_checksum(axis: Axis, hashes: Array | None, memory: int) -> int:
    """Return a checksum of an axis's labels and annotations, or 0 if it has neither.

    `hashes` has a hash of each label, or is None if the axis has no labels.
    """
    if axis.annotations:
        rows = labels.row_hashes(axis.annotations, memory)
        hashes = point_hashes(4, np.stack([np.arange(len(rows), dtype=np.uint64) if hashes is None else hashes, rows]))
    return 0 if hashes is None else int(hashes.sum())


def batch_checksum(t: BaseTensor, engine: Engine) -> str:
    """Return a checksum of a tensor's entries, labels and annotations, whatever the order of the labels.

    Each entry is hashed with its labels, or with its position on an axis that has none.
    """
    hashes = [labels.row_hashes(axis.labels, engine.memory) if axis.labels else None for axis in t._axes]
    with Job(engine) as job:
        partitions = Flow.of(open_entries_of(job, t._node, SinkKind.UNORDERED)).cut(job, LONGEST_SCAN)
        summing = partial(_sum_hashes, t._node.space, job.share(hashes))
        total = sum(job.map("checksum", summing, partitions, weigh=lambda partition: partition.count))
    return checksum_of(total % 2**64, *map(partial(_axis_checksum, memory=engine.memory), t._axes, hashes))


def _selector_checksum(wanted: Any) -> str:
    if isinstance(wanted, slice):
        return checksum_of("slice", wanted.start, wanted.stop, wanted.step)
    wanted = wanted.todense() if hasattr(wanted, "todense") else wanted
    if isinstance(wanted, str | bytes | tuple) or not np.iterable(wanted):
        wanted = [wanted]
    index = labels.to_index(list(wanted) if isinstance(wanted, set | frozenset) else wanted, "The labels to select")
    if index.dtype.kind == "b":
        return checksum_of("mask", xxhash.xxh3_64_hexdigest(index.to_numpy(bool, na_value=False).tobytes()))
    return checksum_of(sum(int(checksum_of(label), 16) for label in index) % 2**64)


def selection_checksum(indexers: Mapping[Any, Any]) -> str:
    """Return a checksum of a selection as the caller wrote it. Its labels need not be in the store any more."""
    return checksum_of(*sorted(f"{key}={_selector_checksum(each)}" for key, each in indexers.items()))
