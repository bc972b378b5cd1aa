"""Seeded input for the benchmarks, made a block at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

_BLOCK = 2**20


@dataclass(frozen=True)
class Data:
    """The files of one input, in a folder of their own."""

    folder: Path
    shape: tuple[int, ...]
    count: int

    def __post_init__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name: str) -> str:
        return str(self.folder / name)


def points(shape: Sequence[int], count: int, skew: str = "uniform", block: int = _BLOCK) -> Iterator[np.ndarray]:
    """With "zipf", each coordinate follows Zipf's law with exponent 1.2, wrapped around its axis."""
    random = np.random.default_rng(0)
    for start in range(0, count, block):
        rows = min(block, count - start)
        draws = (random.integers(0, n, rows) if skew == "uniform" else (random.zipf(1.2, rows) - 1) % n for n in shape)
        yield np.stack(list(draws), axis=1)


def write_npy(path: str, blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: str = "int64") -> None:
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        for block in blocks:
            block.astype(dtype, copy=False).tofile(file)


def write_parquet(path: str, blocks: Iterable[Sequence[np.ndarray]], names: Sequence[str]) -> None:
    """With pyarrow's default settings."""
    tables = (pa.table([np.ascontiguousarray(column) for column in columns], list(names)) for columns in blocks)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def write_source(path: str, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
    """Random float32 in lz4 chunks."""
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32", compressors=codec)
    random = np.random.default_rng(1)
    for first, second in itertools.product(range(0, shape[0], chunks[0]), range(0, shape[1], chunks[1])):
        size = min(chunks[0], shape[0] - first), min(chunks[1], shape[1] - second), *shape[2:]
        array[first : first + chunks[0], second : second + chunks[1]] = random.random(size, np.float32)
