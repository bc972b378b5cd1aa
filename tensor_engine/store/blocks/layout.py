"""The files of a part, and the zarr metadata that describes them. See docs/format.md."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tensor_engine.model import Array, Field, Schema
from tensor_engine.storage import checksum
from tensor_engine.store.blocks.codec import BLOSC_LEVEL

#: A part in scratch space has this format number. It is one file, with the chunks of each block side by side and then
#: the index.
SCRATCH = 0
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def shard_footer(sizes: Array) -> bytes:
    """Return the index that ends a zarr shard whose chunks have these sizes in bytes and lie one after the other.

    The files of keys and values end with it in version 1 of the store's format.
    """
    shard_index = np.stack([sizes.cumsum() - sizes, sizes], axis=1).astype("<u8").tobytes()
    return shard_index + checksum(shard_index).to_bytes(4, "little")


def _document(content: dict[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, **content}, separators=(",", ":")).encode()


def _array(dtype: np.dtype[Any], shape: list[int], chunks: list[int], codec: dict[str, Any]) -> bytes:
    return _document(
        {
            "node_type": "array",
            "shape": shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
            "codecs": [codec],
        }
    )


def _sharded(field: Field, count: int, block_length: int) -> bytes:
    """Return the zarr.json for `count` rows of `field`, kept as one shard with a blosc chunk per `block_length` rows.

    Version 1 of the store's format keeps keys and values in this way.
    """
    settings = {"cname": "lz4", "clevel": BLOSC_LEVEL, "shuffle": "shuffle", "blocksize": 0}
    compressor = {"name": "blosc", "configuration": {**settings, "typesize": field.dtype.itemsize}}
    sharding = {
        "chunk_shape": [block_length, *field.shape],
        "codecs": [_BYTES, compressor],
        "index_codecs": [_BYTES, {"name": "crc32c"}],
        "index_location": "end",
    }
    shard = [count + -count % block_length, *field.shape]
    return _array(field.dtype, [count, *field.shape], shard, {"name": "sharding_indexed", "configuration": sharding})


@dataclass(frozen=True)
class PartLayout:
    """The names and arrangement of the files that hold one *part*, which is a stretch of a tensor's entries.

    `schema` gives the types of the entries, and `format` is the version of the store's format, or SCRATCH for a
    temporary file. Each file name is a suffix to the name of the part.
    """

    schema: Schema
    format: int = SCRATCH

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.schema, self.format)

    @cached_property
    def chunk_files(self) -> dict[int, str]:
        """Return the suffix of the file that holds each column's compressed blocks, by the column's position.

        The keys are column 0. In scratch space all columns share one file, and one that takes no bytes is left out.
        """
        if self.format == SCRATCH:
            return {i: "" for i, field in enumerate(self.schema.fields) if field.nbytes}
        return {0: "/keys/c.0" + ".0" * (self.format == 1 and self.schema.words > 1), 1: "/values/c.0"}

    @property
    def index_file(self) -> str:
        return "" if self.format == SCRATCH else "/index/c.0.0"

    @property
    def index_width(self) -> int:
        """Return how many 64-bit numbers the index of these files holds for each block of entries.

        They are the block's first and last key, and then the compressed size and the checksum of each of its columns.
        """
        return 2 * self.schema.words + 2 * len(self.chunk_files)

    def starts(self, sizes: Array) -> Array:
        """Return the byte offset of each compressed column of each block within its file.

        `sizes` has their sizes in bytes, with a row for each block, and the result has the same shape.
        """
        return sizes.cumsum(axis=None if self.format == SCRATCH else 0).reshape(sizes.shape) - sizes

    @property
    def files(self) -> list[str]:
        if self.format == SCRATCH:
            return [""]
        described = [f"{name}/zarr.json" for name in ("/keys", "/values", "/index", "")]
        return [*self.chunk_files.values(), self.index_file, *described]

    def metadata(self, count: int, block_length: int, nbytes: Sequence[int]) -> dict[str, bytes]:
        """Return, by name, the zarr.json files that let other zarr readers open the files of `count` stored entries.

        `block_length` is the number of entries in a block. `nbytes` has the compressed size of all the keys and that of
        all the values.
        """
        blocks = -(-count // block_length)
        index_shape = [blocks, self.index_width]
        files = {
            "/zarr.json": _document({"node_type": "group"}),
            "/index/zarr.json": _array(np.dtype(np.uint64), index_shape, index_shape, _BYTES),
        }
        for name, field, size in zip(("keys", "values"), self.schema.fields, nbytes, strict=True):
            files[f"/{name}/zarr.json"] = (
                _sharded(field, count, block_length)
                if self.format == 1
                else _array(np.dtype(np.uint64), [size // 8], [size // 8], _BYTES)
            )
        return files


@lru_cache(64)
def _shared(schema: Schema, format: int) -> PartLayout:
    """Return one layout object for equal arguments, so that parts that come from workers do not each keep a copy."""
    return PartLayout(schema, format)
