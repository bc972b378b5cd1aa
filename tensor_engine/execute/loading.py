"""Holding an operand whole. All the tasks of a process share one copy."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tensor_engine.execute.flow import Flow, result_partitions
from tensor_engine.model import Array, Schema, is_sorted, leading, stable_order
from tensor_engine.plan import Load, LoadSource
from tensor_engine.runtime import Job, Lifetime, Reservation
from tensor_engine.sources import all_values, views
from tensor_engine.store import Scan, deliver

Operand = TypeVar("Operand")


class Loaded(NamedTuple):
    """A tensor or a dense array that is held whole in memory, either cell by cell or as its entries.

    Without `keys`, `values` has all cells, and `stored` marks the stored ones or is None if all are. Otherwise `values`
    has the entries at the sorted `keys`.
    """

    values: Array
    stored: Array | None = None
    keys: Array | None = None


class Reserved(Generic[Operand]):
    """Wraps `get`, a function that returns an operand held in memory, and is called in its place.

    It holds the `reservation`, if there is one, so that the operand counts against the memory budget for as long as
    anything refers to this object.
    """

    def __init__(self, get: Callable[[], Operand], reservation: Reservation | None) -> None:
        self._get, self._reservation = get, reservation

    def __call__(self) -> Operand:
        return self._get()


def load_tensor(job: Job, action: Load, entries: Scan | Flow, schema: Schema) -> Callable[[], Loaded]:
    reservation = job.hold(action.nbytes, Lifetime.JOB)
    blocks = deliver(job, "read", result_partitions(job, entries, schema), schema)
    if action.cells is not None:
        values, stored = np.full(action.cells, action.fill), np.zeros(action.cells, bool)
        for block in blocks:
            values[block.keys], stored[block.keys] = block.values, True
        return Reserved(job.share(Loaded(values, None if stored.all() else stored)), reservation)
    whole, count = schema.empty(action.nbytes // schema.entry_bytes), 0  # Pages that stay empty are never resident.
    for block in blocks:
        whole.keys[count : count + len(block)], whole.values[count : count + len(block)] = block.arrays
        count += len(block)
    keys, values = whole[:count].arrays
    if count and not is_sorted(keys):
        keys, order = stable_order(keys)
        values = values[order]
    return Reserved(job.share(Loaded(values, keys=keys)), reservation)


def load_source(job: Job, action: LoadSource) -> Callable[[], Loaded]:
    reservation, source = job.hold(action.nbytes, Lifetime.JOB), action.source
    if action.matrix_type is None:
        return Reserved(job.share(Loaded(all_values(source))), reservation)
    source = views.transposed(source, tuple(leading(action.row_axes, source.ndim)))
    matrix = np.require(all_values(source), action.matrix_type, ["C", "A", "E"])
    return Reserved(job.share(Loaded(matrix.reshape(math.prod(source.shape[: len(action.row_axes)]), -1))), reservation)
