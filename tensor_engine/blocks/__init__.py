"""Block lists on zarr: writing them, and scanning a key range of one or several."""

from tensor_engine.blocks.align import aligned
from tensor_engine.blocks.block import Block, Field, Schema, batches, concatenate, exact_batches
from tensor_engine.blocks.lists import BlockList
from tensor_engine.blocks.parts import MemoryPart, Part, StoredPart
from tensor_engine.blocks.scan import Mapped, Piece, Scan, Transform, cut, key_ranges
from tensor_engine.blocks.writer import Target, deliver, write_list, write_pieces

__all__ = [
    "Block",
    "BlockList",
    "Field",
    "Mapped",
    "MemoryPart",
    "Part",
    "Piece",
    "Scan",
    "Schema",
    "StoredPart",
    "Target",
    "Transform",
    "aligned",
    "batches",
    "concatenate",
    "cut",
    "deliver",
    "exact_batches",
    "key_ranges",
    "write_list",
    "write_pieces",
]
