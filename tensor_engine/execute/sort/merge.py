"""The merge of sorted runs."""

from collections.abc import Iterator, Sequence

from tensor_engine.execute.sort.combine import sorted_batches
from tensor_engine.model import Block, Combine, Schema, combined, counting_sort, sort_distinct
from tensor_engine.runtime import Task, TaskShare
from tensor_engine.store import Interleaved, Scan, concatenated_ranges, rounds

# A batch has this many bytes, counting one word for each key. A longer one falls out of the cache and sorts more
# slowly.
_BATCH_BYTES = 2**20
_SLICE = 2**11  # Each run should add this many entries to a batch, to be worth a visit.


def sorting_bytes(schema: Schema) -> int:
    """Return the bytes of memory per entry that it takes to sort a batch and combine its entries with equal keys.

    That covers three copies of the entry (concatenated, sorted and combined), a packed key and a row number.
    """
    return 3 * schema.entry_bytes + 16


class Merged(Interleaved):
    """A scan that merges the sorted scans `runs` into one sorted sequence.

    `combine` reduces entries with equal keys to one, taking them in the order of `runs`. A `group` above 1 is a promise
    that speeds up the merge: among keys with the same quotient by `group`, those of an earlier scan are the smaller.
    """

    def __init__(
        self, schema: Schema, runs: Sequence[Scan], combine: Combine | None, depth: int = 0, group: int = 1
    ) -> None:
        super().__init__(schema, [run for run in runs if run.count], depth)
        self._combine, self._group = combine, group

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._scans) == 1:
            yield from self._scans[0].read(task)
            return
        best = max(_BATCH_BYTES * 7 // 8 // self.schema.fields[0].dtype.itemsize, self._depth * _SLICE)
        batch = max(1, min(best, TaskShare.BATCH.of(task.memory) // sorting_bytes(self.schema)))
        for blocks in rounds(task, self._scans, batch):
            for block, is_mixed in concatenated_ranges(blocks, batch):
                task.checkpoint()
                yield combined(self._sorted(block), self._combine) if is_mixed else block
            del blocks

    def _sorted(self, block: Block) -> Block:
        """Stably sort a block that was concatenated from several sorted sequences by key, and return the result.

        If the block has no values, repeated keys are dropped. The block may be overwritten.
        """
        if not block.columns:  # The keys are new. Shrinking them spares whoever holds them a copy.
            block.keys.resize(sort_distinct(block.keys).shape, refcheck=False)
            return block
        if self._combine and block.keys.ndim == 1 and (dense := counting_sort(block.keys, block)):
            return dense[0]
        return next(sorted_batches(block, len(block), None, self._group))

    def narrow(self, low: int, high: int | None) -> Scan:
        return Merged(
            self.schema, [run.narrow(low, high) for run in self._scans], self._combine, self._depth, self._group
        )
