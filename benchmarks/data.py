"""Seeded input for the benchmarks, made a block at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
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
    """Yield blocks of random points. With "zipf", each axis follows Zipf's law with exponent 1.2, wrapped around."""
    random = np.random.default_rng(0)
    for start in range(0, count, block):
        rows = min(block, count - start)
        draws = (random.integers(0, n, rows) if skew == "uniform" else (random.zipf(1.2, rows) - 1) % n for n in shape)
        yield np.stack(list(draws), axis=1)


class Popularity:
    """Draws positions on an axis, with a chance that falls with their rank to the power 0.8. Ranks are shuffled."""

    def __init__(self, size: int, random: np.random.Generator) -> None:
        self._positions, self._random = random.permutation(size), random

    def draw(self, count: int) -> np.ndarray:
        ranks = self._random.uniform(1, len(self._positions) ** 0.2, count) ** 5
        return self._positions[ranks.astype(np.int64) - 1]


def count_rows(shape: tuple[int, int], draws: int, seed: int = 0) -> Iterator[Any]:
    """Yield a matrix of small `float32` counts, with uneven rows and popular columns, as CSR arrays of some rows each.

    Draws that meet in a cell are added up, so there are fewer entries than `draws`.
    """
    random = np.random.default_rng(seed)
    depths, columns = random.lognormal(0, 0.6, shape[0]), Popularity(shape[1], random)
    lengths = random.poisson(depths * (draws / depths.sum()))
    for some in np.array_split(lengths, min(shape[0], 1 + draws // _BLOCK)):
        pointers = np.append(0, some.cumsum()).astype(np.int32)
        values = random.geometric(0.7, pointers[-1]).astype(np.float32)
        rows = scipy.sparse.csr_array(
            (values, columns.draw(len(values)).astype(np.int32), pointers), (len(some), shape[1])
        )
        rows.sum_duplicates()
        yield rows


def counts(scale: float = 1) -> Any:
    """Return a matrix like cells by genes: 100,000 x 30,000 with 5e7 entries, or `scale` times as many rows."""
    return scipy.sparse.vstack(list(count_rows((int(100_000 * scale), 30_000), int(6e7 * scale))), "csr")


def ratings(scale: float = 1) -> Any:
    """Return a matrix like users by items: 90,000 x 21,000 with 2e6 entries, or `scale` times as many rows."""
    return scipy.sparse.vstack(list(count_rows((int(90_000 * scale), 21_000), int(2.05e6 * scale), 1)), "csr")


#: This shape is like users by items by times. Its keys have 53 bits.
EVENTS_SHAPE = 2_000_003, 500_009, 8_760


def events(count: int, shape: Sequence[int] = EVENTS_SHAPE) -> Iterator[np.ndarray]:
    """Yield blocks of unsorted coordinates, with popular positions on each axis."""
    random = np.random.default_rng(2)
    axes = [Popularity(size, random) for size in shape]
    for start in range(0, count, _BLOCK):
        yield np.stack([axis.draw(min(_BLOCK, count - start)) for axis in axes], axis=1)


def write_npy(path: str, blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: str = "int64") -> None:
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        for block in blocks:
            block.astype(dtype, copy=False).tofile(file)


def write_parquet(path: str, blocks: Iterable[Sequence[np.ndarray]], names: Sequence[str]) -> None:
    """Write blocks of columns to a Parquet file, with pyarrow's default settings."""
    tables = (pa.table([np.ascontiguousarray(column) for column in columns], list(names)) for columns in blocks)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def write_source(path: str, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
    """Write a zarr array of random float32 in lz4 chunks."""
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32", compressors=codec)
    random = np.random.default_rng(1)
    for first, second in itertools.product(range(0, shape[0], chunks[0]), range(0, shape[1], chunks[1])):
        size = min(chunks[0], shape[0] - first), min(chunks[1], shape[1] - second), *shape[2:]
        array[first : first + chunks[0], second : second + chunks[1]] = random.random(size, np.float32)
