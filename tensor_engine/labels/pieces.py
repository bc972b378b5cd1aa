"""Keeping label tables as *pieces* of about a megabyte.

A piece is a checksummed Arrow file in a store or in scratch space, or arrays in memory.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tensor_engine.errors import CorruptionError, UsageError
from tensor_engine.kernels import Array
from tensor_engine.labels.columns import Column, joined
from tensor_engine.labels.libraries import pa, pool
from tensor_engine.labels.tables import Arrays, ChainedTable, HeldTable, LabelTable, taken
from tensor_engine.runtime import DriverShare, Engine, Lifetime, ScratchDir, ScratchFile, Spiller, Task, TaskShare
from tensor_engine.runtime.machine import return_freed_memory
from tensor_engine.storage import Storage, checksum

PIECE_BYTES = 2**20
_PANDAS = b"pandas"


def _dump(batch: Any, codec: str | None = "lz4") -> bytes:
    sink = pa.BufferOutputStream(pool())
    with pa.ipc.new_file(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)) as w:
        w.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _load(data: bytes) -> Any:
    return pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False), memory_pool=pool()).get_batch(0)


def dump_rows(arrays: Arrays, codec: str | None = "lz4") -> bytes:
    # Arrow pads a slice with the bytes that follow it, which may be those of a deleted label. A copy has none.
    arrays = [pa.concat_arrays([array], pool()) for array in arrays]
    return _dump(pa.record_batch(arrays, names=[str(number) for number in range(len(arrays))]), codec)


def load_rows(data: bytes) -> Arrays:
    return _load(data).columns


def dump_columns(columns: Sequence[Column]) -> bytes:
    """Serialise the names, types and categories of some columns as an Arrow file.

    The file has one row, with a list for each column: its categories, or else an empty list of its type.
    """
    fields, lists = [], []
    for number, column in enumerate(columns):
        values = column.category_values if column.categories else column.nulls(0)
        lists.append(pa.LargeListArray.from_arrays([0, len(values)], values))
        facts: dict[str, Any] = {"name": column.name, "dtype": (column.categories or column).dtype}
        facts |= {"ordered": column.is_ordered} if column.categories else {}
        fields.append(pa.field(str(number), lists[-1].type, metadata={_PANDAS: json.dumps(facts)}))
    return _dump(pa.record_batch(lists, schema=pa.schema(fields)))


def load_columns(data: bytes) -> list[Column]:
    batch, columns = _load(data), []
    for field, lists in zip(batch.schema, batch.columns, strict=True):
        facts = json.loads(field.metadata[_PANDAS])
        column = Column(facts["name"], facts["dtype"], lists.values.type)
        if "ordered" in facts:
            column = Column(column.name, "category", pa.int32(), column.named(None), lists.values, facts["ordered"])
        columns.append(column)
    return columns


def cut_rows(stretches: Iterable[Arrays], nbytes: int) -> Iterator[Arrays]:
    """Regroup consecutive batches of rows, each a list of Arrow arrays, and yield batches of at most `nbytes`.

    They also stay within `PIECE_BYTES`, so that any budget can read them. A single row may be larger than that.
    """
    limit, waiting, held = min(PIECE_BYTES, nbytes), list[Arrays](), 0
    passed = 0

    def cut(arrays: Arrays) -> Iterator[Arrays]:
        if len(arrays[0]) > 1 and _nbytes(arrays) > limit:
            half = len(arrays[0]) // 2
            yield from cut([array[:half] for array in arrays])
            yield from cut([array[half:] for array in arrays])
        elif len(arrays[0]):
            yield arrays

    for arrays in (each for stretch in stretches for each in cut(stretch)):
        if waiting and held + _nbytes(arrays) > limit:
            yield list(map(joined, zip(*waiting, strict=True)))
            waiting, held, passed = [], 0, passed + held
            if passed > max(PIECE_BYTES, nbytes // 2):  # Arrow's aligned blocks leave holes that are seldom reused.
                return_freed_memory()
                passed = 0
        waiting.append(arrays)
        held += _nbytes(arrays)
    if waiting:
        yield list(map(joined, zip(*waiting, strict=True)))


def _nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays)


def read_checked(storage: Storage, name: str, expected: int, start: int = 0, length: int | None = None) -> bytes:
    """Read bytes of a stored file, and raise CorruptionError if it is missing or their checksum is not `expected`."""
    try:
        data = storage.read(name, start, length)
    except FileNotFoundError:
        raise CorruptionError(f"{storage.describe(name)} is missing. Restore it from a backup.") from None
    if checksum(data) != expected:
        problem = "is damaged: its checksum does not match. Restore it from a backup."
        raise CorruptionError(f"{storage.describe(name)} {problem}")
    return data


class Piece(LabelTable):
    """A piece holds the labels or annotations that one file has for an axis. `fetch` returns the file's bytes.

    The file may lack the last columns of the table, which are then read as missing values.
    """

    def __init__(self, columns: Sequence[Column], length: int, nbytes: int, name: str, fetch: Callable[[], bytes]):
        self._columns, self.length, self.nbytes, self.token, self.fetch = columns, length, nbytes, name, fetch
        self._rest: Arrays | None = None  # The arrays are cached while consecutive stretches are read.

    @property
    def columns(self) -> Sequence[Column]:
        return self._columns

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.length + 1

    def _arrays(self) -> Arrays:
        arrays = load_rows(self.fetch())
        return arrays + [column.nulls(self.length) for column in self._columns[len(arrays) :]]

    def read(self, start: int, stop: int) -> Arrays:
        arrays = self._rest or self._arrays()
        self._rest = arrays if stop - start > 1 and stop < self.length else None
        return [array[start:stop] for array in arrays]

    def take(self, positions: Array) -> Arrays:
        return taken(self._arrays(), positions)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_rest": None}


def of_pieces(columns: Sequence[Column], pieces: Sequence[LabelTable]) -> ChainedTable:
    """Return one table of labels that has the rows of all the smaller tables `pieces`, in order."""
    return ChainedTable(columns, pieces, [range(len(columns))] * len(pieces))


class _SpilledPiece:
    """This callable reads the bytes of one file of an axis's labels from scratch space.

    The scratch space stays while the object is referenced. Once it has been pickled, it stays until the engine closes.
    """

    def __init__(self, file: ScratchFile) -> None:
        self._file = file
        self.owners: tuple[Engine, ScratchDir] | None = None

    def __call__(self) -> bytes:
        if self.owners and self.owners[0]._closed:
            raise UsageError(
                "These labels were kept in the scratch space of an engine that is now closed. Save the tensor before "
                "you close its engine."
            )
        return self._file.read()

    def __getstate__(self) -> dict[str, Any]:
        if self.owners and self.owners[1] not in self.owners[0]._kept:
            self.owners[0]._kept.append(self.owners[1])
        return {**vars(self), "owners": None}


class _ReservedTable(HeldTable):
    """This table is in memory, and holds a reservation so that its size counts against the budget."""

    reservation: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "reservation": None}


def keep_rows(task: Task, area: ScratchDir, columns: Sequence[Column], stretches: Iterable[Arrays]) -> list[LabelTable]:
    """Store batches of label rows, in memory while the budget has room and then in the scratch space `area`.

    Return them as a list of small tables, which `kept_table` joins into one.
    """
    pieces: list[LabelTable] = []
    spiller = Spiller(task, Lifetime.TENSOR, area)
    # Writing a piece takes about eight times its size. Under a very small budget, fewer files matter more.
    piece_bytes = max(TaskShare.SMALL_BLOCK.of(task.memory), min(task.memory, PIECE_BYTES // 8))
    for arrays in cut_rows(stretches, piece_bytes):
        task.checkpoint()
        if reservation := spiller.hold(_nbytes(arrays)):
            pieces.append(held := _ReservedTable(columns, [pa.concat_arrays([array], pool()) for array in arrays]))
            held.reservation = reservation
        else:
            # A codec would go through Arrow's own allocator, which keeps megabytes for each thread.
            file = spiller.spill(dump_rows(arrays, None))
            pieces.append(Piece(columns, len(arrays[0]), _nbytes(arrays), file.name, _SpilledPiece(file)))
    return pieces


def kept_table(engine: Engine, area: ScratchDir, columns: Sequence[Column], pieces: Sequence[LabelTable]) -> LabelTable:
    """Join the small tables of labels that `keep_rows` made into one, which keeps the scratch space `area` alive."""
    for piece in pieces:
        if isinstance(piece, Piece) and isinstance(piece.fetch, _SpilledPiece):
            piece.fetch.owners = engine, area
    return of_pieces(columns, pieces)


def spooled(engine: Engine, columns: Sequence[Column], stretches: Iterable[Arrays]) -> LabelTable:
    """Collect batches of label rows, each a list of Arrow arrays, into one table, without running any tasks.

    Rows that do not fit the engine's budget are written to scratch space.
    """
    area = ScratchDir(engine._scratch)
    task = Task(DriverShare.WORKING.of(engine.memory), area, engine._ledger, engine.memory)
    return kept_table(engine, area, columns, keep_rows(task, area, columns, stretches))
