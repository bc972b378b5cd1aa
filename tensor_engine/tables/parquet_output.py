"""Writing record batches as Parquet. Tasks encode and compress row groups, and the driver joins them in order.

The result is one file, or a folder of files where one footer would not fit the budget.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.runtime import KeptBytes, Lifetime, Partition, Spiller, Task
from tensor_engine.storage import File, whole_file_or_folder
from tensor_engine.storage.local import start_sync
from tensor_engine.tables import arrow
from tensor_engine.tables.output_columns import portable_schema, writable
from tensor_engine.tables.parquet_footer import MAGIC, GrowingFooter

_GROUP_ROWS = 2**20  # A row group ends with the batch that brings it to this length.
_FOOTER_BYTES = 1400  # A reader holds about this much for each column of each row group.


@dataclass(frozen=True)
class RowGroup:
    """This holds one row group, encoded as a Parquet file of its own."""

    count: int
    content: KeptBytes

    def take(self, is_needed_again: bool) -> Any:
        """Return this row group's Parquet bytes, and delete their scratch file unless `is_needed_again`."""
        content = self.content.read()
        if not is_needed_again:
            self.content.delete()
        return content


def _suits_dictionary(kind: Any) -> bool:
    """Return whether dictionary encoding is worth trying for this type. For numbers it costs more than it saves."""
    return pa.types.is_dictionary(kind) or kind in (pa.string(), pa.large_string())


def _parquet_file(schema: Any, batches: list[Any]) -> Any:
    """Return the bytes of a file with one row group, or with none if there are no batches."""
    table = writable(pa.Table.from_batches(batches)) if batches else None
    with pq.ParquetWriter(
        sink := pa.BufferOutputStream(arrow.POOL),
        schema if table is None else table.schema,
        use_dictionary=[field.name for field in schema if _suits_dictionary(field.type)],
        write_page_checksum=True,
        write_page_index=False,  # An index holds positions in the file, and the pages are going to move.
        store_schema=not batches,
        memory_pool=arrow.POOL,
    ) as writer:
        if table is not None:
            writer.write_table(table, len(table))
    return sink.getvalue()


def encode_row_groups(
    schema: Any, group_bytes: int, max_held: int, task: Task, partition: Partition[Task, Any]
) -> list[RowGroup]:
    """Encode the record batches of `partition` as Parquet row groups, each from about `group_bytes` of data.

    Only the columns of `schema` are kept. Up to `max_held` encoded bytes stay in memory, and the rest go to scratch
    files.
    """
    batches, releaser = filter(len, partition.read(task)), arrow.PageReleaser(task.memory)
    spiller = Spiller(task, Lifetime.TRANSIT, max_held=max_held)
    groups: list[RowGroup] = []
    while True:
        waiting, nbytes, count = [], 0, 0
        for batch in batches:
            task.checkpoint()
            waiting.append(batch.select(schema.names))
            nbytes, count = nbytes + batch.nbytes, count + len(batch)
            del batch
            if nbytes >= group_bytes or count >= _GROUP_ROWS:
                break
        if not waiting:
            return groups
        content = _parquet_file(schema, waiting)
        del waiting
        groups.append(RowGroup(count, spiller.keep(content)))
        del content
        releaser.passed(nbytes)


def write_parquet(file: File, schema: Any, groups: Iterable[Any], footer_bytes: int, overwrite: bool) -> None:
    """Write encoded row groups as one Parquet file, or as a folder of files.

    A new file is started whenever a reader would need more than `footer_bytes` to hold the footer.
    """
    per_file = max(1, footer_bytes // (max(1, len(schema)) * _FOOTER_BYTES))
    empty, rest = _parquet_file(portable_schema(schema), []), iter(groups)
    with whole_file_or_folder(file, ".parquet", overwrite) as paths:
        ahead = list(itertools.islice(rest, 1))
        for path in paths:
            with open(path, "wb") as stream:
                stream.write(MAGIC)
                footer = GrowingFooter(empty)
                for _ in range(per_file):
                    if not ahead:
                        break
                    stream.write(footer.add(ahead.pop(), start := stream.tell()))
                    start_sync(stream.fileno(), start)
                    ahead += itertools.islice(rest, 1)
                stream.write(footer.to_bytes())
            if not ahead:
                break
