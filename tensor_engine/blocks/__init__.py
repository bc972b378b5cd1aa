"""Block lists on zarr: writing them, and scanning a key range of one or several."""

from tensor_engine.blocks.align import Interleaved, aligned, mingled
from tensor_engine.blocks.block import Block, Field, Schema, batches, concatenate, exact_batches
from tensor_engine.blocks.layout import Layout
from tensor_engine.blocks.lists import BlockList
from tensor_engine.blocks.parts import MemoryPart, Part, StoredPart
from tensor_engine.blocks.scan import Mapped, Piece, Scan, Transform, Wrapper, cut, grouped, key_ranges
from tensor_engine.blocks.writer import Target, block_bytes, deliver, write_list, write_pieces

__all__ = [
    "Block",
    "BlockList",
    "Field",
    "Interleaved",
    "Layout",
    "Mapped",
    "MemoryPart",
    "Part",
    "Piece",
    "Scan",
    "Schema",
    "StoredPart",
    "Target",
    "Transform",
    "Wrapper",
    "aligned",
    "batches",
    "block_bytes",
    "concatenate",
    "cut",
    "deliver",
    "exact_batches",
    "grouped",
    "key_ranges",
    "mingled",
    "write_list",
    "write_pieces",
]
