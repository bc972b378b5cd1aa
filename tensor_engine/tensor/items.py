"""The form of a stream's items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensor_engine.model import Array, Block, KeySpace, Schema


@dataclass(frozen=True)
class ItemForm:
    schema: Schema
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
