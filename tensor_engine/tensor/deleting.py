"""Turns the arguments of `SparseTensor.delete` into a change of a stored tensor."""

from collections.abc import Mapping
from typing import Any

from tensor_engine import labels
from tensor_engine.model import KeySpace
from tensor_engine.runtime import Job
from tensor_engine.store import Change, Snapshot, Update
from tensor_engine.tensor.checksums import checksum_of, selection_checksum
from tensor_engine.tensor.selecting import ascending, remaining, skips_unknown


class Deletion(Update):
    kind = "delete"

    def __init__(self, indexers: Mapping[Any, Any], keeps_labels: bool, errors: str) -> None:
        self._indexers, self._keeps_labels, self._skips_unknown = indexers, keeps_labels, skips_unknown(errors)

    def _checksum(self) -> str:
        return checksum_of(selection_checksum(self._indexers), self._keeps_labels)

    def change(self, job: Job, base: Snapshot) -> Change:
        job.require(base.need)
        shape, axes, memory = list(base.space.shape), list(base.axes), job.budget
        found = labels.selections(
            axes, shape, self._indexers, memory, skips_unknown=self._skips_unknown, is_deleting=True
        )
        box = {axis: ascending(each) for axis, each in found.items()}
        if self._keeps_labels:
            return Change(base.space, axes, cleared=box)
        if len(box) > 1:
            dims = " and ".join(repr(labels.dims_of(axes)[axis]) for axis in sorted(box))
            raise ValueError(
                f"Deleting on both {dims} could mean two things. To remove only the entries that match all of the "
                "selection, give keep_labels=True. To remove the labels with all of their entries, delete on one axis "
                "at a time."
            )
        # Axes that share their labels lose them together.
        ((selected, removed),), firsts = box.items(), labels.sharing(axes, memory)
        places = [axis for axis, first in enumerate(firsts) if first == firsts[selected]]
        kept = remaining(removed, shape[places[0]], memory)
        if not len(removed):
            return Change(base.space, axes)
        for axis in places:
            axes[axis], shape[axis] = labels.erased(axes[axis], removed, kept, memory), len(kept)
        return Change(KeySpace(shape), axes, moves=dict.fromkeys(places, (kept, range(len(kept)))))
