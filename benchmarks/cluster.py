"""The main job on `dask scheduler` and two `dask worker` processes, beside threads and dask.dataframe.

All listen on 127.0.0.1. Results become dask collections, which stay with the workers. The workers stay up between
runs, as a cluster's do, so each contender is warmed up on little data and then timed in this process.
"""

import json
import re
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
from distributed import Client, wait

import tensor_engine as te
from benchmarks.data import Data
from benchmarks.floors import read_bytes
from benchmarks.harness import MIB, arguments, spread, workspace
from benchmarks.main_job import MEMORY, SHAPE, prepare

PEER = "dask.dataframe, cluster"  # This peer is so slow that it runs in the first round only.
WORKERS, WORKER_LIMIT = 2, "3GiB"  # dask.dataframe needs this much room.
INPUTS = {"sort": ["points.parquet"], "join": ["points.npy", "source.zarr"]}


@contextmanager
def cluster(folder: Path) -> Iterator[Client]:
    contact = folder / "scheduler.json"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", "--nthreads", "1", "--memory-limit", WORKER_LIMIT, "--local-directory", str(folder)]
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "cluster.log", "w"))
        for command in (["scheduler", "--port", "0"], *[worker] * WORKERS):
            line = [sys.executable, "-m", "dask", *command, *loopback, "--scheduler-file", str(contact)]
            stack.callback(stack.enter_context(subprocess.Popen(line, stdout=log, stderr=log)).terminate)
        client = stack.enter_context(Client(scheduler_file=str(contact), set_as_default=False))
        client.wait_for_workers(WORKERS, timeout=120)
        yield client


class Traffic:
    """Counts the bytes that this process moves through files and through dask's connections."""

    def __init__(self) -> None:
        from tornado.iostream import IOStream

        self._sockets = 0
        for name in ("read_from_fd", "write_to_fd"):
            setattr(IOStream, name, self._counting(getattr(IOStream, name)))

    def _counting(self, method: Callable[..., int | None]) -> Callable[..., int | None]:
        def counted(*given: Any) -> int | None:
            self._sockets += (moved := method(*given)) or 0
            return moved

        return counted

    def total(self) -> int:
        return self._sockets + sum(map(int, re.findall(r"[rw]char: (\d+)", Path("/proc/self/io").read_text())))


def _offsets(coords: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.ravel_multi_index(tuple(coords.T), shape)


@contextmanager
def engine_sort(scheduler: Any, data: Data) -> Iterator[Iterator[np.ndarray]]:
    with te.Engine(memory=MEMORY, scratch=data.folder, scheduler=scheduler, progress=False) as engine:
        coords = te.sorted_coords(data / "points.parquet", data.shape, engine=engine).to_dask()
        yield (_offsets(block.compute(scheduler="sync"), data.shape) for block in coords.blocks)


@contextmanager
def engine_join(scheduler: Any, data: Data) -> Iterator[Iterator[np.ndarray]]:
    with te.Engine(memory=MEMORY, scratch=data.folder, scheduler=scheduler, progress=False) as engine:
        _, values = te.sorted_values(data / "source.zarr", data / "points.npy", engine=engine).to_dask()
        yield (block.compute(scheduler="sync") for block in values.blocks)


def _drop_neighbours(frame: Any) -> Any:
    return frame[frame.o != frame.o.shift(fill_value=2**32 - 1)]


@contextmanager
def dataframe_sort(client: Client, shuffle: str, data: Data) -> Iterator[Iterator[np.ndarray]]:
    """Sort one 32-bit column. Equal keys end in one partition, so duplicates go without a second shuffle."""
    with client.as_current(), dask.config.set({"scheduler": client, "dataframe.shuffle.method": shuffle}):
        frame = dd.read_parquet(data / "points.parquet", blocksize="24MiB")
        offsets = ((frame.i * data.shape[1] + frame.j) * data.shape[2] + frame.k).astype("uint32").to_frame("o")
        result = client.persist(offsets.sort_values("o").map_partitions(_drop_neighbours))
        wait(result)
        yield (part.compute().o.to_numpy().astype(np.int64) for part in result.partitions)


def compare(title: str, contenders: dict[str, Any], warm_up: Data, data: Data, rounds: int, traffic: Traffic) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    moved, digests = {}, {}
    for number in range(rounds):
        for name, run in contenders.items():
            if number and name.startswith(PEER):
                continue
            for _ in range(0 if number else 2 * WORKERS):  # With several warm-ups, each worker has likely had its turn.
                with run(warm_up):
                    pass
            for file in INPUTS[title]:
                read_bytes(data / file)
            before, start = traffic.total(), time.perf_counter()
            with run(data) as answer:
                seconds[name].append(time.perf_counter() - start)
                moved[name] = traffic.total() - before
                for block in () if number else answer:
                    digests[name] = zlib.crc32(np.ascontiguousarray(block), digests.get(name, 0))
    if len(set(digests.values())) > 1:
        raise SystemExit(f"{title}: the answers differ: {json.dumps(digests)}")
    print(f"\n{title}, {data.count:,} points in {data.shape} (the answers agree)\n")
    print("| | s | relative | MiB through the client |\n|---|---|---|---|")
    base = statistics.median(next(iter(seconds.values())))
    for name, times in seconds.items():
        relative = statistics.median(times) / base
        print(f"| {name} | {spread(times)} | {relative:.2f} | {moved[name] / MIB:.2f} |", flush=True)


def measure(folder: Path, warm_up: Data, data: Data, jobs: list[str], rounds: int) -> None:
    traffic = Traffic()
    with cluster(folder) as client:
        for job in jobs:
            run = {"sort": engine_sort, "join": engine_join}[job]
            contenders = {"engine, cluster": partial(run, client), "engine, threads": partial(run, "threads")}
            if job == "sort":
                contenders |= {
                    f"{PEER}, {way} shuffle": partial(dataframe_sort, client, way) for way in ("p2p", "tasks")
                }
            compare(job, contenders, warm_up, data, rounds, traffic)
    log = (folder / "cluster.log").read_text()
    print(
        f"\nWorkers paused {log.count('Pausing worker')} times, and restarted {log.count('Restarting worker')} times."
    )


def main() -> None:
    options = arguments(__doc__, 1e8, INPUTS)
    with workspace(options.folder) as folder:
        warm_up = prepare(folder / "warm-up", (100, 150, 130), 200_000)
        measure(folder, warm_up, prepare(folder / "data", SHAPE, options.entries), options.jobs, options.rounds)


if __name__ == "__main__":
    main()
