"""Plain bytes in scratch space, for data that is written once and is not worth compressing."""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tensor_engine.errors import CorruptionError
from tensor_engine.model import Array
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.runtime.task import Task
from tensor_engine.storage import Storage, checksum


def _checksums(data: Any, edges: Array) -> list[int]:
    cells = np.frombuffer(data, np.uint8)
    return [checksum(cells[a:b]) if b > a else 0 for a, b in itertools.pairwise(edges.tolist())]  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class ScratchFile:
    """A file in scratch space, or a byte range of one. It is cut at the offsets `edges` into checksummed segments."""

    storage: Storage
    name: str
    edges: Array
    sums: Array

    @classmethod
    def write(cls, task: Task, data: Any, edges: Array | None = None, scratch: ScratchDir | None = None) -> Self:
        """Write a contiguous buffer to a new file in `scratch`, or by default in the task's scratch space."""
        cells = np.frombuffer(data, np.uint8)
        edges = np.array([0, len(cells)]) if edges is None else edges
        storage, name = (scratch or task.scratch).storage(), uuid.uuid4().hex
        storage.put(name, memoryview(cells))  # type: ignore[arg-type]
        task.counts["bytes_spilled"] += len(cells)
        return cls(storage, name, edges, np.array(_checksums(cells, edges), np.uint32))

    @property
    def nbytes(self) -> int:
        return int(self.edges[-1] - self.edges[0])

    def segments(self, start: int, stop: int) -> Self:
        """Return the byte range of this file that holds the segments from `start` up to `stop`."""
        return replace(self, edges=self.edges[start : stop + 1], sums=self.sums[start:stop])

    def _damage(self, state: str) -> CorruptionError:
        return CorruptionError(f"{self.storage.describe(self.name)} is {state}. Run the job again.")

    def start_read(self) -> Callable[[], bytes]:
        """Start reading, and return a function that waits for the bytes, verifies their checksums and returns them."""
        start, length = int(self.edges[0]), self.nbytes
        wait = self.storage.start_read(self.name, start, length) if length else bytes

        def checked() -> bytes:
            try:
                data = wait()
            except FileNotFoundError:
                raise self._damage("missing") from None
            if len(data) < length or _checksums(data, self.edges - start) != self.sums.tolist():
                raise self._damage("damaged: its checksum does not match")
            return data

        return checked

    def read(self) -> bytes:
        return self.start_read()()

    def check_bytes(self) -> None:
        self.read()

    def identity(self) -> tuple[Array, Array]:
        return self.edges, self.sums

    def delete(self) -> None:
        self.storage.delete(self.name)
