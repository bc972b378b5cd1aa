"""How jobs speed up with more threads, within one memory budget.

The counts are repeated downwards until they have `--entries` entries. The build and the sort get a quarter as many.
All runs of a job share one process, in which the numbers of threads take turns. Their answers are compared.
A number of 0 leaves the choice to the engine.
"""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from benchmarks import data as make
from benchmarks import floors, skewed, stored
from benchmarks.data import Data
from benchmarks.harness import argument_parser, in_process, workspace


def counts(folder: Path, entries: int) -> Data:
    matrix = make.counts(min(1, entries / skewed.ENTRIES))
    te.asarray(matrix).save(folder / "once")
    tensor = te.concatenate([te.open(folder / "once")] * max(1, round(entries / matrix.nnz)))
    tensor.save((data := Data(folder, tensor.shape, tensor.nnz)) / "tensor")
    return data


def points(folder: Path, entries: int) -> Data:
    return stored.prepare(folder, entries // 4)


def scan(operation: Callable[[Any], Any], data: Data, engine: te.Engine) -> np.ndarray:
    result = operation(te.open(data / "tensor", engine=engine))
    return result.todense() if isinstance(result, te.SparseTensor) else result


def transpose(data: Data, engine: te.Engine) -> str:
    np.transpose(te.open(data / "tensor", engine=engine)).save(store := stored.new_store(data))
    return store


def build(data: Data, engine: te.Engine) -> str:
    te.from_coords(data / "entries.parquet", "v", data.shape, store=(store := stored.new_store(data)), engine=engine)
    return store


def sort(data: Data, engine: te.Engine) -> int:
    return sum(map(len, te.sorted_coords(data / "entries.parquet", data.shape, columns=list("ijk"), engine=engine)))


#: For each job, the function that makes its input and the one that runs it.
JOBS = {
    "column-sums": (counts, partial(scan, partial(skewed.total, 0))),
    "vector": (counts, partial(scan, partial(skewed.times, ()))),
    "moments": (counts, partial(scan, skewed.engine_moments)),
    "dense": (counts, partial(scan, partial(skewed.times, (skewed.COLUMNS,)))),
    "transposed-dense": (counts, partial(scan, skewed.transposed_times)),
    "transpose": (counts, transpose),
    "build": (points, build),
    "sort": (points, sort),
}


def timed(job: str, data: Data, memory: str, threads: int) -> tuple[float, Any]:
    """Return the seconds of one run, and its answer. That of a store is its sums along the last axis."""
    with te.Engine(memory=memory, workers=threads or None, scratch=data.folder, progress=False) as engine:
        start = time.perf_counter()
        result = JOBS[job][1](data, engine)
        seconds = time.perf_counter() - start
    if not isinstance(result, str):
        return seconds, result
    tensor = te.open(result)
    sums = tensor.sum(axis=tuple(range(1, tensor.ndim))).todense()
    shutil.rmtree(result)
    os.sync()  # This keeps a run from paying for another's writes.
    return seconds, sums


def measure(job: str, data: Data, memory: str, threads: list[int], rounds: int) -> list[float]:
    """Return the median seconds for each number of threads. A first run, which loads the kernels, is not timed."""
    expected, times = timed(job, data, memory, threads[-1])[1], []
    for count in threads * rounds:
        seconds, answer = timed(job, data, memory, count)
        if not np.allclose(answer, expected, 1e-6, 0):
            raise SystemExit(f"{job}: the answer with {count} threads differs from that with {threads[-1]}.")
        times.append(seconds)
    return [statistics.median(times[i :: len(threads)]) for i in range(len(threads))]


def main() -> None:
    parser = argument_parser(__doc__, 4e8, JOBS)
    parser.add_argument(
        "--threads", type=int, nargs="+", default=[*(2**i for i in range(floors.CORES.bit_length())), 0]
    )
    parser.add_argument("--memory", nargs="+", default=["1GiB"])
    options = parser.parse_args()
    with workspace(options.folder) as folder:
        inputs: dict[Any, Data] = {}
        print(f"| job | budget | s with {options.threads[0]} |", *(f"gain with {n} |" for n in options.threads[1:]))
        print("|---" * (2 + len(options.threads)) + "|")
        for job in options.jobs:
            if (prepare := JOBS[job][0]) not in inputs:
                inputs[prepare] = prepare(folder / job, options.entries)
            for memory in options.memory:
                first, *rest = in_process(measure, job, inputs[prepare], memory, options.threads, options.rounds)
                print(f"| {job} | {memory} | {first:.2f} |", *(f"{first / each:.1f} |" for each in rest), flush=True)


if __name__ == "__main__":
    main()
