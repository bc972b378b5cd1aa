"""The Stream class, a job that runs when its results are asked for."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.execute import Executor, result_partitions
from tensor_engine.labels import LabelTable
from tensor_engine.model import Array, Block, batches
from tensor_engine.plan import LookUp, Node, SinkKind, explanation, make_plan
from tensor_engine.runtime import Engine
from tensor_engine.store import deliver
from tensor_engine.tensor.entry_rows import EntryRows
from tensor_engine.tensor.items import ItemForm
from tensor_engine.tensor.one_use import OneUse
from tensor_engine.tensor.stream_arrays import dask_arrays, input_lengths
from tensor_engine.tensor.table_stream import TableStream


class Stream(OneUse):
    """The blocks of a result, which are computed as you take them.

    A stream does nothing until it is used. You can use it once, by iterating over it or by calling `collect`, `to_dask`
    or `to_table`. No block is empty, and you may keep each one. The stream's scratch space is removed when it ends,
    fails or is closed, and when you leave a loop over it early.

    Examples
    --------
    >>> with te.sorted_coords([[1, 0], [0, 1], [1, 0]], (2, 2)) as stream:
    ...     [block.tolist() for block in stream]
    [[[0, 1], [1, 0]]]
    >>> stream.stats.entries_in, stream.stats.entries_out
    (3, 2)
    """

    def __init__(
        self,
        engine: Engine,
        node: Node,
        phase: str,
        names: Sequence[Any] | None = None,
        row_chunks: Sequence[float] | None = None,
        dims: Sequence[str] | None = None,
    ) -> None:
        super().__init__(engine)
        # `row_chunks` has the chunk lengths of a gather's coordinates, if those are in dask. NaN is an unknown length.
        self._node, self._phase, self._row_chunks, self._dims = node, phase, row_chunks, dims
        is_numbered = isinstance(node, LookUp) and node.is_numbered
        self._form = ItemForm(node.schema, None if is_numbered else node.space, names)

    def explain(self) -> None:
        """Print the steps that the stream takes, with its passes, sorts and scratch space. This does not use it up."""
        print(explanation(self._node, self._engine))

    def _start(self) -> Executor:
        """Mark the stream as used, plan its work, and return the executor that will run the plan.

        Raises BudgetError before any work if no plan fits the memory budget.
        """
        job = self._open()
        try:
            return Executor(job, make_plan([self._node], SinkKind.ORDERED, job.scheduler))
        except BaseException:
            job.close()
            raise

    def _items(self) -> Generator[Any, None, None]:
        return _items(self._start(), self._form, self._phase)

    def collect(self) -> Any:
        """Run the job, and return all the blocks joined into one, in memory."""
        form, executor = self._form, self._start()
        with executor.job:
            found = [form.arrays(form.schema.empty())]
            found += map(form.arrays, _blocks(executor, form, self._phase, paced=False))
        return form.item([np.concatenate(arrays) for arrays in zip(*found, strict=True)])

    def to_dask(self) -> Any:
        """Run the job, and return what `collect` would, but as dask arrays that read from scratch space.

        That space is kept until the engine closes.
        """
        executor = self._start()
        with executor.job as job:
            (entries,) = executor.run()
            lengths = input_lengths(executor, self._row_chunks)
            return self._form.item(dask_arrays(job, self._phase, entries, self._form, lengths))

    def to_table(self) -> TableStream:
        """Return the same result as a table stream. Using either stream uses up both.

        Coordinates become a column for each axis, named for the source's dimension or else ``dim_0``, ``dim_1``, ...
        Values become the column ``value``, or one for each named source, with fixed-size lists for rows of values.

        Examples
        --------
        >>> te.sorted_values(np.array([[1, 2], [3, 4]]), [[1, 1], [0, 1]]).to_table().collect().to_pydict()
        {'dim_0': [0, 1], 'dim_1': [1, 1], 'value': [2, 4]}
        """
        return self._named_table(self._dims)

    def _named_table(self, dims: Sequence[str] | None) -> TableStream:
        from tensor_engine.tables.output_columns import entries_batch

        form = self._form
        dims = dims or [f"dim_{axis}" for axis in range(self._node.ndim)]
        names = ["value"] * len(form.schema.columns) if form.names is None else list(map(str, form.names))
        return self._table(partial(entries_batch, dims if form.space else (), names))

    def _table(
        self,
        convert: Callable[[Sequence[Array]], Any],
        row_bytes: int = 0,
        joined: Mapping[int, LabelTable] | None = None,
    ) -> TableStream:
        """Return this stream as a table stream whose record batches are made by `convert`.

        `convert` takes the coordinates, if there are any, and each array of values. It runs in tasks, and is sent to
        each worker once. `row_bytes` is the memory that a row takes beyond those arrays. If `joined` has the labels of
        some axes, `convert` is also given each entry's labels on those axes.
        """
        rows = EntryRows(self._node, self._form, convert, row_bytes, self._row_chunks, joined or {})
        return TableStream(self._engine, rows, self._phase, self)


def _blocks(executor: Executor, form: ItemForm, phase: str, *, paced: bool) -> Iterator[Block]:
    job, (entries,) = executor.job, executor.run()
    blocks = deliver(job, phase, result_partitions(job, entries, form.schema), form.schema, entries.count, paced=paced)
    for block in batches(blocks, job.local_task().batch(form.item_bytes)):
        job.check_running()
        job.counts["entries_out"] += len(block)
        yield block
        del block


def _items(executor: Executor, form: ItemForm, phase: str) -> Generator[Any, None, None]:
    with executor.job as job:
        job.check_running()
        yield from map(form.item, map(form.arrays, _blocks(executor, form, phase, paced=True)))
        job.check_watches()
