"""Keeping data between tasks: in memory while the budget has room, and in scratch space beyond that."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tensor_engine.model import Array
from tensor_engine.runtime.budget import Lifetime, Reservation
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.runtime.scratch_file import ScratchFile
from tensor_engine.runtime.task import Task


@dataclass(frozen=True, slots=True)
class HeldBytes:
    """Bytes that stayed in memory. They are read in the same ways as a `ScratchFile`."""

    data: Array
    edges: Array
    reservation: Reservation

    @property
    def nbytes(self) -> int:
        return int(self.edges[-1] - self.edges[0])

    def segments(self, start: int, stop: int) -> Self:
        return replace(self, edges=self.edges[start : stop + 1])

    def read(self) -> Any:
        return self.data[self.edges[0] : self.edges[-1]].data.toreadonly()

    def start_read(self) -> Callable[[], Any]:
        return self.read

    def delete(self) -> None:
        """Do nothing, as the memory is free once the last reference is gone."""


#: Either kind holds bytes in segments, of which any consecutive ones can be read.
KeptBytes = HeldBytes | ScratchFile


class Spiller:
    """Decides which of one task's results stay in memory, and writes the others to `scratch`.

    A result stays if the budget has room for data of that `lifetime`, until `max_held` bytes have been offered.
    Without a lifetime nothing stays, and neither does anything on a cluster. `scratch` is by default the task's.
    """

    def __init__(
        self, task: Task, lifetime: Lifetime | None, scratch: ScratchDir | None = None, max_held: float = math.inf
    ) -> None:
        self._task, self._lifetime, self._scratch, self._allowance = task, lifetime, scratch, max_held

    def keep(self, data: Any, edges: Array | None = None) -> KeptBytes:
        """Keep a contiguous array or buffer in memory, uncopied, if there is room, or else write it to a scratch file.

        Return an object from which the bytes can be read back. `edges` are row numbers, from 0 to the length, that cut
        the data into segments which can be read separately.
        """
        rows = np.asarray(data if isinstance(data, np.ndarray) else memoryview(data))
        cells = rows.reshape(-1).view(np.uint8)
        edges = np.array([0, len(cells)]) if edges is None else edges * (len(cells) // max(1, len(rows)))
        if reservation := self.hold(cells.nbytes + edges.nbytes):
            return HeldBytes(cells, edges, reservation)
        return self.spill(cells, edges)

    def hold(self, nbytes: int) -> Reservation | None:
        """Reserve `nbytes` of the memory budget for a result and return the reservation, or None if it must go to disk.

        The bytes count towards `max_held` either way. Use this and `spill` in place of `keep` for objects that take
        work to serialize.
        """
        self._allowance -= nbytes
        return self._task.hold(nbytes, self._lifetime) if self._lifetime and self._allowance >= 0 else None

    def spill(self, data: Any, edges: Array | None = None) -> ScratchFile:
        """Write a contiguous buffer to a new scratch file, and return that file.

        `edges` are byte offsets, from 0 to the length, that cut the data into segments which can be read separately.
        """
        return ScratchFile.write(self._task, data, edges, self._scratch)
