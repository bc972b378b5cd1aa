"""sorted_coords and sorted_values, beside their peers and their floors."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from benchmarks import data as make
from benchmarks import floors
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, reading, workspace

SHAPE, CHUNKS, MEMORY = (1000, 1021, 509), (64, 128, 128), "512MiB"


def prepare(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    data = Data(folder, shape, count)
    make.write_npy(data / "points.npy", make.points(shape, count), (count, 3))
    make.write_parquet(data / "points.parquet", (block.T for block in make.points(shape, count)), "ijk")
    make.write_source(data / "source.zarr", shape, CHUNKS)
    return data


def engine_sort(data: Data) -> Iterator[Any]:
    with te.Engine(memory=MEMORY, scratch=data.folder, progress=False) as engine:
        yield from te.sorted_coords(data / "points.parquet", data.shape, engine=engine)


def engine_join(data: Data) -> Iterator[Any]:
    with te.Engine(memory=MEMORY, scratch=data.folder, progress=False) as engine:
        yield from te.sorted_values(data / "source.zarr", data / "points.npy", engine=engine)


def connect(data: Data) -> Any:
    import duckdb

    return duckdb.connect(config={"memory_limit": MEMORY, "threads": floors.CORES, "temp_directory": data / "duckdb"})


def distinct(offsets: np.ndarray, previous: int = -1) -> np.ndarray:
    return offsets[np.concatenate([[int(offsets[0]) != previous], offsets[1:] != offsets[:-1]])]


# The peers of the sort stop at offsets. Turning those back into coordinates is left out of their time.


def duckdb_sort(data: Data) -> Iterator[np.ndarray]:
    offset = f"((i * {data.shape[1]} + j) * {data.shape[2]} + k)::UINTEGER"
    with connect(data) as database:
        query = database.sql(f"SELECT {offset} AS o FROM '{data / 'points.parquet'}' ORDER BY o")
        previous = -1
        for batch in query.to_arrow_reader(2**20):
            offsets = batch.column(0).to_numpy()
            yield distinct(offsets, previous)
            previous = int(offsets[-1])


def polars_sort(data: Data) -> Iterator[np.ndarray]:
    import polars as pl

    narrowest = pl.UInt32 if math.prod(data.shape) <= 2**32 else pl.UInt64
    offset = ((pl.col("i") * data.shape[1] + pl.col("j")) * data.shape[2] + pl.col("k")).cast(narrowest)
    offsets = pl.scan_parquet(data / "points.parquet").select(offset).collect(engine="streaming").to_series()
    yield distinct(offsets.sort().to_numpy())


def _numpy_offsets(axes: Any, shape: tuple[int, ...]) -> np.ndarray:
    offsets = np.ravel_multi_index(tuple(axes), shape).astype(np.uint32)
    offsets.sort()
    return distinct(offsets)


def numpy_sort(data: Data) -> Iterator[np.ndarray]:
    import pyarrow.parquet as pq

    yield _numpy_offsets((column.to_numpy() for column in pq.read_table(data / "points.parquet")), data.shape)


def tensorstore_join(data: Data) -> Iterator[Any]:
    import tensorstore

    axes = np.unravel_index(_numpy_offsets(np.load(data / "points.npy", mmap_mode="r").T, data.shape), data.shape)
    source = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{data / 'source.zarr'}"}).result()
    yield axes, source.vindex[axes].read().result()


def sort_floor(data: Data) -> None:
    floors.read_parquet(data / "points.parquet")
    floors.fill_coords(data.count)


def join_floor(data: Data) -> None:
    from numcodecs import blosc

    blosc.use_threads = False
    floors.on_all_cores(np.max, np.array_split(np.load(data / "points.npy", mmap_mode="r"), 64))
    floors.on_all_cores(lambda path: len(blosc.decompress(path.read_bytes())), floors.files_of(data / "source.zarr/c"))
    floors.fill_coords(data.count)


def from_coords(blocks: Any, data: Data) -> Iterator[tuple[np.ndarray]]:
    return ((np.ravel_multi_index(tuple(block.T), data.shape),) for block in blocks)


def from_offsets(blocks: Any, data: Data) -> Iterator[tuple[np.ndarray]]:
    return ((block.astype(np.int64),) for block in blocks)


def from_pairs(blocks: Any, data: Data) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for coords, values in blocks:
        yield np.ravel_multi_index(coords if isinstance(coords, tuple) else tuple(coords.T), data.shape), values


JOBS = {
    "sort": reading(
        ["points.parquet"],
        Contender("sorted_coords", engine_sort, from_coords),
        Contender("DuckDB, same limit", duckdb_sort, from_offsets),
        Contender("Polars, in memory", polars_sort, from_offsets),
        Contender("NumPy, in memory", numpy_sort, from_offsets),
        Contender("floor", sort_floor),
    ),
    "join": reading(
        ["points.npy", "source.zarr"],
        Contender("sorted_values", engine_join, from_pairs),
        Contender("NumPy and TensorStore, in memory", tensorstore_join, from_pairs),
        Contender("floor", join_floor),
    ),
}


def main() -> None:
    options = arguments(__doc__, 1e8, JOBS, rounds=5)
    with workspace(options.folder) as folder:
        warm_up = prepare(folder / "warm-up", (100, 150, 130), 200_000)
        data = prepare(folder / "data", SHAPE, options.entries)
        for job in options.jobs:
            compare(f"{job}, {data.count:,} points in {SHAPE}", JOBS[job], warm_up, data, options.rounds)


if __name__ == "__main__":
    main()
