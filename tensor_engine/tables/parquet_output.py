"""Writing record batches as Parquet: one file, or a folder of parts where one footer would not fit the budget."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tensor_engine.storage import File, whole_parts
from tensor_engine.storage.local import start_sync
from tensor_engine.tables import arrow

GROUP_ROWS = 2**20  # the most in a row group
_FOOTER_BYTES = 1400  # that the writer keeps for each column of each row group


def row_groups(batches: Iterable[Any], memory: int) -> Iterator[Any]:
    """Tables of about a 32nd of `memory`."""
    waiting: list[Any] = []
    nbytes, count, tidier = 0, 0, arrow.Tidier(memory // 4)
    for batch in batches:
        waiting.append(batch)
        nbytes, count = nbytes + batch.nbytes, count + len(batch)
        del batch
        if nbytes >= memory // 32 or count >= GROUP_ROWS:
            yield pa.Table.from_batches(waiting)
            tidier.passed(nbytes)
            waiting, nbytes, count = [], 0, 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _repeats(kind: Any) -> bool:
    """Whether a dictionary is worth trying for a column of this type. For numbers it costs more than it saves."""
    return pa.types.is_dictionary(kind) or kind in (pa.string(), pa.large_string())


def writer_settings(schema: Any) -> dict[str, Any]:
    repeating = [field.name for field in schema if _repeats(field.type)]
    return {"use_dictionary": repeating, "write_page_checksum": True, "memory_pool": arrow.POOL}


def groups_per_part(schema: Any, footer_bytes: int) -> int:
    return max(1, footer_bytes // (max(1, len(schema)) * _FOOTER_BYTES))


def write_parquet(file: File, schema: Any, groups: Iterable[Any], footer_bytes: int, overwrite: bool) -> None:
    """Each of `groups` becomes a row group. A part ends when its footer takes `footer_bytes`."""
    per_part, rest, settings = groups_per_part(schema, footer_bytes), iter(groups), writer_settings(schema)
    with whole_parts(file, ".parquet", overwrite) as paths:
        ahead = list(itertools.islice(rest, 1))
        for path in paths:
            with (
                pa.OSFile(path, "wb") as sink,
                open(path, "rb") as same,  # The sink's own `fileno` fails before pyarrow 25.
                pq.ParquetWriter(sink, schema, **settings) as writer,
            ):
                for _ in range(per_part):
                    if ahead:
                        start = sink.tell()
                        writer.write(ahead.pop(), 2 * GROUP_ROWS)
                        start_sync(same.fileno(), start)
                        ahead += itertools.islice(rest, 1)
            if not ahead:
                break
