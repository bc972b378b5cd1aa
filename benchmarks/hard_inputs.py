"""The main job on hard inputs, beside the uniform one, and the cost of starting at all."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import tensor_engine as te
from benchmarks import checks
from benchmarks import data as make
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, spread, workspace
from benchmarks.main_job import CHUNKS, SHAPE
from benchmarks.stored import new_engine, seconds

WIDE = (2**25 - 39, 2**25 - 49, 2**25 - 61)
UNIFORM, ZIPF, REPEATED, SORTED, SMALL, WIDE_KEYS = INPUTS = (
    "uniform",
    "Zipf",
    "99% duplicates",
    "already sorted",
    "blocks of 1,000 rows",
    "75-bit keys",
)
SOURCES = {"uniform": "source.zarr", "chunked as whole time series": "series.zarr"}


def points(name: str, data: Data) -> Iterator[np.ndarray]:
    if name == REPEATED:
        pool = np.concatenate(list(make.points(data.shape, data.count // 100)))
        return (pool[rows[:, 0]] for rows in make.points([len(pool)], data.count))
    if name == SORTED:
        offsets = np.sort(
            np.concatenate([np.ravel_multi_index(tuple(block.T), data.shape) for block in points(UNIFORM, data)])
        )
        return (np.stack(np.unravel_index(part, data.shape), axis=1) for part in np.array_split(offsets, 100))
    return make.points(WIDE if name == WIDE_KEYS else data.shape, data.count, "zipf" if name == ZIPF else "uniform")


def file_of(name: str) -> str:
    return f"{INPUTS.index(UNIFORM if name == SMALL else name)}.npy"


def path_of(name: str, data: Data) -> str:
    return data / file_of(name)


def prepare(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    data = Data(folder, shape, count)
    for name in set(INPUTS) - {SMALL}:
        make.write_npy(path_of(name, data), points(name, data), (count, 3))
    for file, chunks in zip(SOURCES.values(), (CHUNKS, (shape[0], 32, 32)), strict=True):
        make.write_source(data / file, shape, chunks)
    return data


@functools.cache
def in_memory(data: Data) -> np.ndarray:
    return np.load(path_of(UNIFORM, data))


def sort(name: str, data: Data) -> Iterator[Any]:
    coords = iter(in_memory(data).reshape(-1, 1000, 3)) if name == SMALL else path_of(name, data)
    shape = WIDE if name == WIDE_KEYS else data.shape
    with new_engine(data) as engine:
        yield from te.sorted_coords(coords, shape, engine=engine)


def join(file: str, data: Data) -> Iterator[Any]:
    with new_engine(data) as engine:
        yield from te.sorted_values(data / file, path_of(UNIFORM, data), engine=engine)


def axes_of(name: str, data: Data) -> Iterator[np.ndarray]:
    return (block.T for block in np.array_split(np.load(path_of(name, data), mmap_mode="r"), 100))


def check(data: Data) -> None:
    for name in INPUTS:
        axes = axes_of(name, data)  # The wide space is so large that its points are all distinct.
        expected = sum(map(checks.checksum, axes)) if name == WIDE_KEYS else checks.distinct_checksum(axes, data.shape)
        checks.require_equal(name, checks.ordered_checksum((block, None) for block in sort(name, data)), expected)
    for name, file in SOURCES.items():
        actual = checks.ordered_checksum((coords, values.view(np.uint32)) for coords, values in join(file, data))
        checks.require_equal(
            name, actual, checks.distinct_checksum(axes_of(UNIFORM, data), data.shape, zarr.open(data / file))
        )


def overheads() -> None:
    program = "import time; start = time.perf_counter(); import tensor_engine; print(time.perf_counter() - start)"
    imports = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    print(f"import tensor_engine: {spread(imports)} s")
    shape = (100, 110, 120)
    coords, source = next(make.points(shape, 1000)), np.ones(shape)
    for function, given in (
        (te.sorted_coords, (coords, shape)),
        (te.sorted_values, (source, coords)),
        (te.gather, (source, coords)),
    ):
        times = [seconds(lambda function=function, given=given: function(*given).collect()) for _ in range(51)]
        print(f"{function.__name__} of 1,000 points in memory: {spread([1e3 * each for each in times[1:]])} ms")


def main() -> None:
    options = arguments(__doc__, 1e8, rounds=5)
    with workspace(options.folder) as folder:
        overheads()
        warm_up, data = (
            prepare(folder / "warm-up", (100, 150, 130), 300_000),
            prepare(folder / "data", SHAPE, options.entries),
        )
        check(data)
        in_memory.cache_clear()
        sorts = [
            Contender(name, partial(sort, name), load=in_memory if name == SMALL else None, reads=[file_of(name)])
            for name in INPUTS
        ]
        compare(f"sorted_coords, {data.count:,} points", sorts, warm_up, data, options.rounds)
        joins = [Contender(name, partial(join, file), reads=[file, file_of(UNIFORM)]) for name, file in SOURCES.items()]
        compare(f"sorted_values, {data.count:,} points", joins, warm_up, data, options.rounds)


if __name__ == "__main__":
    main()
