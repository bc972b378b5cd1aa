"""Peak resident memory of the three jobs, beside the promise of 1.1 times the budget."""

import argparse
import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

import tensor_engine as te
from benchmarks import data as make
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, measure, workspace
from benchmarks.main_job import CHUNKS, SHAPE
from tensor_engine.runtime.machine import return_freed_memory

#: Each chunk holds the whole first axis, as when maps are stored for reading time series.
SERIES_CHUNKS = (SHAPE[0], 16, 16)
PROMISE = 1.1
_CORNER, _WARM_UP_POINTS = (SHAPE[0], 60, 60), 1_500_000

#: The function, the source and the file of points.
JOBS = {
    "sort": (te.sorted_coords, None, "points.npy"),
    "sort-parquet": (te.sorted_coords, None, "points.parquet"),
    "join": (te.sorted_values, "source.zarr", "points.npy"),
    "gather": (te.gather, "source.zarr", "points.npy"),
    "join-series": (te.sorted_values, "series.zarr", "points.npy"),
}


def run(job: str, budget: int, data: Data) -> Iterator[Any]:
    """Run a job under a budget in MiB.

    The warm-up uses the least budget, so that it spills and loads every kernel. Each run gives its memory back.
    """
    function, source, points = JOBS[job]
    arguments = (data.folder.parent / source, data / points) if source else (data / points, SHAPE)
    memory = 16 if data.folder.name == "warm-up" else budget
    with te.Engine(memory=memory * MIB, scratch=data.folder, progress=False) as engine:
        yield from function(*arguments, engine=engine)
    pa.default_memory_pool().release_unused()
    return_freed_memory()


def prepare_points(folder: Path, shape: tuple[int, ...], count: int, skew: str) -> Data:
    data = Data(folder, SHAPE, count)
    make.write_npy(data / "points.npy", make.points(shape, count, skew), (count, 3))
    make.write_parquet(data / "points.parquet", (block.T for block in make.points(shape, count, skew)), "ijk")
    return data


def report(warm_up: Data, data: Data, jobs: list[str], budgets: list[int]) -> bool:
    """Print a row for each job, and say whether all kept the promise."""
    kept = True
    for job in jobs:
        runs = [measure(Contender(job, partial(run, job, budget)), warm_up, data) for budget in budgets]
        shares = [each.peak / MIB / budget for each, budget in zip(runs, budgets, strict=True)]
        cells = (f"{each.peak / MIB:.1f} ({share:.2f})" for each, share in zip(runs, shares, strict=True))
        print(f"| {job} | {data.folder.name} | {' | '.join(cells)} |", flush=True)
        kept &= max(shares) <= PROMISE
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", nargs="+", type=lambda text: int(float(text)), default=[10**7, 10**8])
    parser.add_argument("--budgets", nargs="+", type=int, default=[128, 512], metavar="MIB")
    parser.add_argument("--skews", nargs="+", choices=["uniform", "zipf"], default=["uniform", "zipf"])
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--folder", help="where the data is made, and removed from afterwards")
    options = parser.parse_args()
    kept = True
    with workspace(options.folder) as folder:
        for name, chunks in {"source.zarr": CHUNKS, "series.zarr": SERIES_CHUNKS}.items():
            if any(JOBS[job][1] == name for job in options.jobs):
                make.write_source(str(folder / name), SHAPE, chunks)
        warm_up = prepare_points(folder / "warm-up", _CORNER, _WARM_UP_POINTS, "uniform")
        print(f"Peak MiB beyond the idle process, and its share of the budget, on {os.cpu_count()} cores\n")
        print(f"| job | points | {' | '.join(f'{budget} MiB' for budget in options.budgets)} |")
        print("|---" * (2 + len(options.budgets)) + "|")
        for count, skew in itertools.product(options.entries, options.skews):
            data = prepare_points(folder / f"{count:,} {skew}", SHAPE, count, skew)
            kept &= report(warm_up, data, options.jobs, options.budgets)
            for file in data.folder.iterdir():
                file.unlink()
    if not kept:
        raise SystemExit(f"A peak is above {PROMISE} times its budget.")


if __name__ == "__main__":
    main()
