"""From the arguments of `SparseTensor.delete` to a change of a stored tensor."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.model import KeySpace
from tensor_engine.runtime import Job
from tensor_engine.store import Change, Snapshot, Update
from tensor_engine.tensor.checksums import checksum_of, selection_checksum
from tensor_engine.tensor.selecting import ascending, remaining


class Deletion(Update):
    kind = "delete"

    def __init__(self, indexers: Mapping[Any, Any], keeps_labels: bool) -> None:
        self._indexers, self._keeps_labels = indexers, keeps_labels

    def _checksum(self) -> str:
        return checksum_of(selection_checksum(self._indexers), self._keeps_labels)

    def change(self, job: Job, base: Snapshot) -> Change:
        job.require(base.need)
        shape, axes, memory = list(base.space.shape), list(base.axes), job.budget
        box = {axis: ascending(each) for axis, each in labels.selections(axes, shape, self._indexers, memory).items()}
        if self._keeps_labels:
            return Change(base.space, axes, cleared=box)
        firsts = labels.sharing(axes, memory)
        if len(groups := {firsts[axis] for axis in box}) > 1:
            dims = " and ".join(repr(labels.dims_of(axes)[axis]) for axis in sorted(box))
            raise ValueError(
                f"Deleting on both {dims} could mean two things. To remove only the entries that match all of the "
                "selection, give keep_labels=True. To remove the labels with all of their entries, delete on one axis "
                "at a time."
            )
        # Axes that share their labels lose them together.
        places = [axis for axis, first in enumerate(firsts) if first in groups]
        removed = reduce(np.union1d, map(labels.as_array, box.values())) if len(box) > 1 else box[min(box)]
        kept = remaining(removed, shape[places[0]], memory)
        if not len(removed):
            return Change(base.space, axes)
        for axis in places:
            axes[axis], shape[axis] = labels.erased(axes[axis], removed, kept, memory), len(kept)
        return Change(KeySpace(shape), axes, moves=dict.fromkeys(places, (kept, range(len(kept)))))
