"""What a stream runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensor_engine.blocks import Block, Piece, Schema
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Job, Need


@dataclass
class Work:
    """The last phase of a job."""

    phase: str
    pieces: Iterable[Piece]  # in the order of their keys
    total: int | None = None
    #: The lengths that dask arrays are to be chunked in, if the keys are row numbers.
    chunks: Sequence[int] | None = None


@dataclass(frozen=True)
class Plan:
    """What a stream will do, and the form of its items."""

    #: Runs all phases but the last.
    start: Callable[[Job], Work]
    schema: Schema
    need: Need
    #: The space of the keys, if the items have coordinates.
    space: KeySpace | None
    #: The names of the columns, if the values are a dict.
    names: Sequence[Any] | None = None

    @property
    def item_bytes(self) -> int:
        """Those of an entry and of its coordinates."""
        return self.schema.entry_bytes + (8 * self.space.ndim if self.space else 0)

    def arrays(self, block: Block) -> list[Array]:
        """New arrays of the coordinates and of each column."""
        coords = [self.space.decode(block.keys)] if self.space else []
        return coords + [column.copy() for column in block.columns]

    def item(self, arrays: Sequence[Any]) -> Any:
        if not self.schema.columns:
            return arrays[0]
        columns = arrays[1:] if self.space else arrays
        values = columns[0] if self.names is None else dict(zip(self.names, columns, strict=True))
        return (arrays[0], values) if self.space else values
