"""Building, opening and appending to a stored tensor."""

import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from benchmarks import data as make
from benchmarks import floors
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, reading, workspace
from benchmarks.main_job import MEMORY, connect

SHAPE = (100003, 50021, 1009)


def entries(shape: tuple[int, ...], count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    random = np.random.default_rng(2)
    return ((block, random.random(len(block), np.float32)) for block in make.points(shape, count))


def prepare(folder: Path, count: int) -> Data:
    data = Data(folder, SHAPE, count)
    make.write_parquet(
        data / "entries.parquet", ((*block.T, values) for block, values in entries(SHAPE, count)), "ijkv"
    )
    return data


def new_engine(data: Data) -> te.Engine:
    return te.Engine(memory=MEMORY, scratch=data.folder, progress=False)


def new_store(data: Data) -> str:
    """Return a path that no run has used, so that none pays for removing another's output."""
    return data / f"out-{time.time_ns()}"


def engine_build(data: Data) -> str:
    with new_engine(data) as engine:
        te.from_coords(data / "entries.parquet", "v", data.shape, store=(store := new_store(data)), engine=engine)
    return store


def duckdb_copy(data: Data, query: str) -> str:
    with connect(data) as database:
        database.execute(f"COPY ({query}) TO '{(path := new_store(data))}' (FORMAT parquet)")
    return path


def duckdb_build(data: Data) -> str:
    columns = "i::INTEGER AS i, j::INTEGER AS j, k::INTEGER AS k, sum(v)::FLOAT AS v"
    return duckdb_copy(data, f"SELECT {columns} FROM '{data / 'entries.parquet'}' GROUP BY ALL ORDER BY i, j, k")


def write_floor(data: Data) -> None:
    """Write as many bytes as the engine's first output has."""
    floors.write_like(min(data.folder.glob("out-*")), new_store(data))


def build_floor(data: Data) -> None:
    floors.read_parquet(data / "entries.parquet")
    write_floor(data)


def from_store(store: str, data: Data) -> Iterator[Any]:
    return ((*coords.T, values) for coords, values in te.open(store).blocks())


def from_parquet(path: str, data: Data) -> Iterator[Any]:
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(path).iter_batches():
        *axes, values = (column.to_numpy() for column in batch.columns)
        yield *(axis.astype(np.int64) for axis in axes), values


def build(folder: Path, count: int, rounds: int) -> None:
    warm_up, data = prepare(folder / "warm-up", 200_000), prepare(folder / "build", count)
    contenders = reading(
        ["entries.parquet"],
        Contender("from_coords", engine_build, from_store),
        Contender("DuckDB, same limit", duckdb_build, from_parquet),
        Contender("floor", build_floor),
    )
    compare(f"build, {count:,} float32 entries in {SHAPE}", contenders, warm_up, data, rounds)
    store, parquet = sorted(data.folder.glob("out-*"))[:2]
    files = floors.files_of(store)
    print(f"store: {sum(file.stat().st_size for file in files) / count:.2f} bytes an entry, in {len(files)} files")
    print(f"DuckDB's Parquet file: {parquet.stat().st_size / count:.2f} bytes an entry")
    shutil.rmtree(data.folder)


def seconds(function: Any, *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def _scan(store: str, version: int | None) -> None:
    for _ in te.open(store, version=version).blocks():
        pass


def open_and_append(folder: Path, count: int, rounds: int) -> None:
    print(
        "\n| entries | open ms | append of 1,000, median ms | scan s | scan after 1,000 appends s |\n"
        "|---|---|---|---|---|"
    )
    for size in (count // 50, count * 2):
        store = str(folder / f"append-{size}")
        te.from_blocks(entries(SHAPE, size), SHAPE, store=store)
        opening = statistics.median(seconds(te.open, store) for _ in range(100))
        random = np.random.default_rng(3)
        appends = [seconds(te.open(store).append, random.integers(0, SHAPE, (1000, 3)), 1.0) for _ in range(1000)]
        scans = [[seconds(_scan, store, version) for version in (1, None)] for _ in range(3 * rounds)]
        before, after = map(statistics.median, zip(*scans, strict=True))
        print(
            f"| {size:,} | {opening * 1e3:.2f} | {statistics.median(appends) * 1e3:.0f} | {before:.2f} | {after:.2f} |"
        )


JOBS = {"build": build, "append": open_and_append}


def main() -> None:
    options = arguments(__doc__, 5e7, JOBS)
    with workspace(options.folder) as folder:
        for job in options.jobs:
            JOBS[job](folder, options.entries, options.rounds)


if __name__ == "__main__":
    main()
