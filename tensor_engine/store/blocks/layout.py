"""How a part lies in zarr: its files, their metadata and the encoding of a block. See docs/format.md."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numcodecs import blosc

from tensor_engine.model import Array, Field, Schema
from tensor_engine.storage import checksum

INDEX_FILE = "index/c.0.0"
_LEVEL = 5
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZARR_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


def is_zarr_type(dtype: np.dtype[Any]) -> bool:
    """Whether zarr 3 has a core data type for `dtype`."""
    return dtype in _ZARR_TYPES


def _stored(field: Field) -> Field:
    """Other types, which only pass through scratch, are stored as their bytes."""
    return field if is_zarr_type(field.dtype) else Field(np.dtype(np.uint8), (field.nbytes,))


@lru_cache(64)
def _shuffled_bytes(dtype: np.dtype[Any], row: tuple[int, ...]) -> int:
    """Of a number in two words, the high one is mostly zeros, which compress only if they lie side by side.

    Readers take this size from a chunk's own header, and not from zarr.json.
    """
    field = _stored(Field(dtype, row))
    return 16 if field.nbytes == 16 and field.dtype.itemsize == 8 else field.dtype.itemsize


def encode(array: Array, length: int) -> bytes:
    """One chunk: `array`, padded with zeros to `length` rows."""
    if len(array) < length:
        array = np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)])
    width = _shuffled_bytes(array.dtype, array.shape[1:])
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return blosc.compress(data, b"lz4", _LEVEL, blosc.SHUFFLE, 0, typesize=width)


def decode(data: bytes, field: Field, length: int) -> Array:
    array = field.empty(length)
    blosc.decompress(data, array.reshape(-1).view(np.uint8))
    return array


def shard_footer(sizes: Array) -> bytes:
    """zarr's index of a shard whose chunks lie one after the other."""
    table = np.stack([sizes.cumsum() - sizes, sizes], axis=1).astype("<u8").tobytes()
    return table + checksum(table).to_bytes(4, "little")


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


@dataclass(frozen=True)
class PartLayout:
    """The arrays of a part with a given schema."""

    schema: Schema

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.schema,)

    @cached_property
    def arrays(self) -> dict[int, str]:
        """The name of the zarr array of each field, by position. A field of no bytes has none."""
        names = ["keys", "values", *(f"values{i}" for i in range(1, len(self.schema.columns)))]
        return {i: names[i] for i, field in enumerate(self.schema.fields) if field.nbytes}

    @cached_property
    def shards(self) -> dict[int, str]:
        ranks = [1 + len(_stored(field).shape) for field in self.schema.fields]
        return {i: f"{name}/c{'.0' * ranks[i]}" for i, name in self.arrays.items()}

    @property
    def index_width(self) -> int:
        """A block's row in the index: its first and last key, then a size and a checksum per array."""
        return 2 * self.schema.words + 2 * len(self.arrays)

    @property
    def files(self) -> list[str]:
        described = [f"{name}/zarr.json" for name in (*self.arrays.values(), "index")]
        return [*self.shards.values(), INDEX_FILE, *described, "zarr.json"]

    def metadata(self, count: int, block_length: int) -> dict[str, bytes]:
        """The zarr.json files. They are for other readers: the engine knows all that they say."""
        blocks = -(-count // block_length)
        index_shape = [blocks, self.index_width]
        files = {
            "zarr.json": _document({"node_type": "group"}),
            "index/zarr.json": _array(np.dtype(np.uint64), index_shape, index_shape, _BYTES),
        }
        for position, name in self.arrays.items():
            field = _stored(self.schema.fields[position])
            settings = {"cname": "lz4", "clevel": _LEVEL, "shuffle": "shuffle", "blocksize": 0}
            compressor = {"name": "blosc", "configuration": {**settings, "typesize": field.dtype.itemsize}}
            sharding = {
                "chunk_shape": [block_length, *field.shape],
                "codecs": [_BYTES, compressor],
                "index_codecs": [_BYTES, {"name": "crc32c"}],
                "index_location": "end",
            }
            files[f"{name}/zarr.json"] = _array(
                field.dtype,
                [count, *field.shape],
                [blocks * block_length, *field.shape],
                {"name": "sharding_indexed", "configuration": sharding},
            )
        return files


@lru_cache(64)
def _shared(schema: Schema) -> PartLayout:
    """Each part that a worker returns comes with a copy of its layout, and all of them become one object."""
    return PartLayout(schema)
