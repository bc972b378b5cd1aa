"""The form of a stream's items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensor_engine.model import Array, Block, KeySpace, Schema


@dataclass(frozen=True)
class ItemForm:
    """Describes what a stream yields at each step: coordinates, values or both."""

    schema: Schema
    #: The space of the keys, if the items have coordinates.
    space: KeySpace | None
    #: The names of the columns, if the values are a dict.
    names: Sequence[Any] | None = None

    @property
    def item_bytes(self) -> int:
        """The number of bytes that one entry takes together with its decoded coordinates."""
        return self.schema.entry_bytes + (8 * self.space.ndim if self.space else 0)

    def arrays(self, block: Block) -> list[Array]:
        """Return new arrays for a block of entries: their coordinates, if the stream has any, and each column."""
        coords = [self.space.decode(block.keys)] if self.space else []
        return coords + [column.copy() for column in block.columns]

    def item(self, arrays: Sequence[Any]) -> Any:
        """Arrange a block's coordinate and value arrays as a stream yields them: coordinates, values or a pair of both.

        If the columns have names, the values are a dict.
        """
        if not self.schema.columns:
            return arrays[0]
        columns = arrays[1:] if self.space else arrays
        values = columns[0] if self.names is None else dict(zip(self.names, columns, strict=True))
        return (arrays[0], values) if self.space else values
