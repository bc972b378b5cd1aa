"""Presents the entries of a plan as the rows of a table."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tensor_engine.execute import Executor, result_partitions
from tensor_engine.labels import LabelTable
from tensor_engine.model import Array, Block, batches
from tensor_engine.plan import Node, SinkKind, explanation, make_plan
from tensor_engine.runtime import Engine, Job, Partition, Task
from tensor_engine.store import BlockList, Blocks, Target, write_partitions
from tensor_engine.tensor.items import ItemForm
from tensor_engine.tensor.label_join import LabelJoin, Labelled
from tensor_engine.tensor.stream_arrays import input_lengths
from tensor_engine.tensor.table_stream import RowPlan


def _converted(form: ItemForm, shared: Callable[[], Any], length: int, task: Task, blocks: Iterator[Block]) -> Any:
    return map(shared(), map(form.arrays, batches(blocks, length, length // 4)))


def _with_labels(shared: Callable[[], Any], task: Task, labelled: Iterator[Labelled]) -> Any:
    return itertools.starmap(shared(), labelled)


class EntryRows(RowPlan):
    """The plan of a table stream with a row for each entry of a node.

    `convert` makes a record batch from coordinates and values, and needs `row_bytes` for each row. `joined` has the
    labels, by axis, that are looked up through scratch space.
    """

    def __init__(
        self,
        node: Node,
        form: ItemForm,
        convert: Callable[[Sequence[Array]], Any],
        row_bytes: int,
        row_chunks: Sequence[float] | None,
        joined: Mapping[int, LabelTable],
    ) -> None:
        self._node, self._form, self._convert, self._row_chunks = node, form, convert, row_chunks
        self._row_bytes = 2 * form.item_bytes + row_bytes
        self._join = LabelJoin(form, joined, self._row_bytes) if joined else None
        self.schema = convert(form.arrays(form.schema.empty())).schema

    def explanation(self, engine: Engine) -> str:
        steps = explanation(self._node, engine)
        if self._join:
            steps += f"\nthen: join the entries with the labels of axes {sorted(self._join.tables)}, in scratch space"
        return steps

    def partitions(self, job: Job, as_given: bool) -> tuple[Iterable[Partition[Task, Any]], int | None]:
        executor, schema = Executor(job, make_plan([self._node], SinkKind.ORDERED, job.scheduler)), self._form.schema
        (entries,) = executor.run()
        if self._join:
            labelled = self._join.partitions(job, result_partitions(job, entries, schema))
            with_labels = partial(_with_labels, job.share(self._convert))
            return (partition.then(with_labels) for partition in labelled), entries.count
        partitions: Iterable[Blocks] = result_partitions(job, entries, schema, self._row_bytes - self._form.item_bytes)
        if as_given and (lengths := input_lengths(executor, self._row_chunks)):
            written = write_partitions(job, "read", partitions, schema, Target(None), entries.count)
            whole = BlockList(schema, (part for each in written for part in each.parts))
            spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
            partitions = (Partition(whole.narrow(low, high).read, high - low) for low, high in spans)
        convert = partial(_converted, self._form, job.share(self._convert), job.local_task().batch(self._row_bytes))
        return (partition.then(convert) for partition in partitions), entries.count
