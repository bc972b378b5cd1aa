"""sorted_values on a source that is chunked as whole time series, and on input that comes in small blocks."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from benchmarks import data as make
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, workspace
from benchmarks.main_job import CHUNKS, MEMORY, SHAPE, from_pairs
from benchmarks.memory import SERIES_CHUNKS


def prepare(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    import zarr

    data = Data(folder, shape, count)
    make.write_npy(data / "points.npy", make.points(shape, count), (count, 3))
    make.write_source(data / "source.zarr", shape, CHUNKS)
    source = zarr.open_array(data / "source.zarr")
    series = zarr.from_array(data / "series.zarr", data=source, chunks=SERIES_CHUNKS, write_data=False)
    for start in range(0, shape[1], CHUNKS[1]):
        series[:, start : start + CHUNKS[1]] = source[:, start : start + CHUNKS[1]]
    return data


def join(source: str, block: int | None, data: Data) -> Iterator[Any]:
    points: Any = data / "points.npy"
    if block:
        rows = np.asarray(np.load(points, mmap_mode="r"))
        points = (rows[start : start + block] for start in range(0, len(rows), block))
    with te.Engine(memory=MEMORY, scratch=data.folder, progress=False) as engine:
        yield from te.sorted_values(data / source, points, engine=engine)


def join_drawn(block: int, data: Data) -> Iterator[Any]:
    """The blocks are arrays of their own, as a generator that computes or receives them would give."""

    def blocks() -> Iterator[np.ndarray]:
        with open(data / "points.npy", "rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            while rows := file.read(24 * block):
                yield np.frombuffer(rows, np.int64).reshape(-1, 3)

    with te.Engine(memory=MEMORY, scratch=data.folder, progress=False) as engine:
        yield from te.sorted_values(data / "source.zarr", blocks(), engine=engine)


CONTENDERS = [
    Contender(f"chunks of {CHUNKS}", partial(join, "source.zarr", None), from_pairs),
    Contender(f"chunks of {SERIES_CHUNKS}", partial(join, "series.zarr", None), from_pairs),
    Contender("a generator of 1,000 rows at a time", partial(join_drawn, 1000), from_pairs),
    Contender("slices of a memory map, 1,000 rows each", partial(join, "source.zarr", 1000), from_pairs),
]


def main() -> None:
    options = arguments(__doc__, 1e8)
    with workspace(options.folder) as folder:
        warm_up = prepare(folder / "warm-up", (1000, 60, 60), 2_000_000)
        data = prepare(folder / "data", SHAPE, options.entries)
        os.sync()
        compare(f"join, {data.count:,} points in {SHAPE}", CONTENDERS, warm_up, data, options.rounds)


if __name__ == "__main__":
    main()
