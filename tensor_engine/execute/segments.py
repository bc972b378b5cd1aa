"""The segmented scan, which reduces trailing axes without a sort."""

from collections.abc import Iterator

from tensor_engine.execute.tiles import transformed
from tensor_engine.model import Block, Combine, Schema, batches, combine_neighbours
from tensor_engine.runtime import Task
from tensor_engine.store import Scan, Transform, Wrapper


class Segmented(Wrapper):
    """A scan that reduces each `group` consecutive keys of the sorted scan `inner` to one entry, as row sums do.

    `transform` gives entries their group's key, and `combine` merges those that then have the same key.
    """

    def __init__(self, inner: Scan, group: int, transform: Transform, combine: Combine, schema: Schema) -> None:
        self._inner, self._group, self._transform, self._combine = inner, group, transform, combine
        self.schema, self.first = schema, inner.first // group

    def read(self, task: Task) -> Iterator[Block]:
        maximum = task.batch(4 * self.schema.entry_bytes)  # The transform may have left few entries of each block.
        scan, transforms = self._inner.unwrapped()
        blocks = transformed(task, [*transforms, self._transform], scan)
        return combine_neighbours(batches(blocks, 2**62, maximum // 8), self._combine)

    def narrow(self, low: int, high: int | None) -> Scan:
        inner = self._inner.narrow(low * self._group, None if high is None else high * self._group)
        return Segmented(inner, self._group, self._transform, self._combine, self.schema)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        return ((key // self._group, count) for key, count in self._inner.first_keys(grain))
