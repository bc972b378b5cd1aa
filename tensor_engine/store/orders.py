"""Chooses the further sort orders of a stored version, and checks them against its layers.

An order has a copy of each layer, which is made by sorting that layer. So all orders combine the same values in the
same steps, and agree to the last bit.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from tensor_engine import labels
from tensor_engine.errors import CorruptionError
from tensor_engine.labels import Axis
from tensor_engine.model import KeySpace, batches, inverse, leading, point_hashes
from tensor_engine.runtime import Job, Task, partition_size
from tensor_engine.store.blocks.scan import Blocks, cut
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.data import LONGEST_SCAN, TensorData
from tensor_engine.store.manifest import Layer, Manifest, Order
from tensor_engine.store.snapshot import Snapshot, order_name

#: Each order is given by the axes that come first in it.
Orders: TypeAlias = Sequence[tuple[int, ...]]
#: A function that sorts entries, given all of their axes in a new order. The partitions last until the context ends.
SortByAxes: TypeAlias = Callable[[Job, TensorData, Sequence[int]], AbstractContextManager[Iterable[Blocks]]]


def orders_of(manifest: Manifest) -> Orders:
    return [tuple(order.axes) for order in manifest.orders]


def distinct_orders(orders: Iterable[tuple[int, ...]], ndim: int) -> Orders:
    """Return `orders` without those that sort entries as the tensor itself does, or as an earlier one does.

    An order is a tuple of the axes that come first in an extra sorted copy of the entries.
    """
    found = {tuple(range(ndim)): tuple(range(ndim))}
    for axes in orders:
        found.setdefault(tuple(leading(axes, ndim)), axes)
    return list(found.values())[1:]


def inherited_orders(old: Snapshot, axes: Sequence[Axis]) -> Orders:
    """Return the extra sort orders of the version `old`, renumbered for the tensor with `axes` that replaces it.

    An axis is found by its name. If it was renamed, it is the one in the same place, unless axes have come or gone. An
    order is dropped if one of its axes is not found.
    """
    before, after = labels.dims_of(old.axes), labels.dims_of(axes)
    places = {axis: after.index(dim) for axis, dim in enumerate(before) if dim in after}
    if len(before) == len(after):
        places = {axis: axis for axis, dim in enumerate(after) if dim not in before} | places
    kept = (order for order in orders_of(old.manifest) if places.keys() >= set(order))
    return distinct_orders((tuple(places[axis] for axis in order) for order in kept), len(after))


def _sum_hashes(space: KeySpace, axes: Sequence[int], task: Task, partition: Blocks) -> int:
    """Return the sum of a hash of each entry's coordinates, taken in the order of `axes`, and of its value's bits."""
    total = 0
    for block in batches(partition.read(task), task.batch(24 * space.ndim + 80)):
        words = np.ascontiguousarray(block.values).view(f"i{min(8, block.values.itemsize)}").reshape(len(block), -1)
        coords = space.decode(block.keys, by_axis=True)[list(axes)]
        total += int(point_hashes(5, np.concatenate([coords, words.T])).sum())
    return total


def _layer_checksum(job: Job, snapshot: Snapshot, layer: Layer, axes: Sequence[int]) -> int:
    """Return a checksum of the stored list of entries `layer` that does not depend on their order."""
    entries = surveyed(job, snapshot.block_list(layer))
    partitions = cut(entries, partition_size(job, entries.count, LONGEST_SCAN))
    summing = partial(_sum_hashes, KeySpace(layer.shape), axes)
    return sum(job.map("compare orders", summing, partitions, weigh=attrgetter("count"))) % 2**64


class OrderCheck:
    """Checks that the copies which a store keeps in other axis orders have the same entries as their originals.

    A list of entries that several versions use is read once.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._checksums: dict[str, int] = {}

    def _facts(self, snapshot: Snapshot, layers: Sequence[Layer], axes: Sequence[int]) -> Iterator[object]:
        """Yield each layer's entry count, combining rule, shape and checksum, which all its sorted copies must share.

        `axes` puts the axes of the layers back in the tensor's own order.
        """
        for layer in layers:
            if layer.identity not in self._checksums:
                self._checksums[layer.identity] = _layer_checksum(self._job, snapshot, layer, axes)
            yield layer.entries, layer.existing, [layer.shape[axis] for axis in axes], self._checksums[layer.identity]

    def check(self, snapshot: Snapshot, order: Order) -> None:
        ndim = snapshot.space.ndim
        expected = list(self._facts(snapshot, snapshot.manifest.layers, range(ndim)))
        if list(self._facts(snapshot, order.layers, inverse(leading(order.axes, ndim)))) != expected:
            raise CorruptionError(
                f"In version {snapshot.manifest.version} of {snapshot.store}, the order "
                f"{order_name(order.axes, snapshot.axes)!r} does not hold the tensor's entries. Make it again with "
                "remove_order and add_order, and then vacuum the store."
            )
