"""The processor time that first use spends on compiling.

Each run is a fresh process with an empty cache. It does the work twice, and the figure is the difference.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensor_engine as te

ENTRIES = 3_000_000


def algebra(folder: str) -> None:
    """A build, three reductions, three products and a transpose."""
    random, shape = np.random.default_rng(0), (100_000, 30_000)
    points, values = random.integers(0, shape, (ENTRIES, 2)), random.random(ENTRIES, np.float32)
    tensor = te.from_coords(points, values, shape, store=f"{folder}/built")
    for reduced in tensor.sum(axis=0), tensor.sum(axis=1), tensor.var(axis=0):
        reduced.todense()
    for matrix, row in (tensor, ()), (tensor, (50,)), (tensor.T, (50,)):
        matrix @ np.ones((matrix.shape[1], *row), np.float32)
    tensor.T.save(f"{folder}/transposed")


def sort(folder: str) -> None:
    """A sort of 64-bit keys that spills."""
    shape = (2_000_000, 500_000, 8760)
    with te.Engine(memory="64MiB", scratch=folder) as engine:
        te.sorted_coords(np.random.default_rng(0).integers(0, shape, (ENTRIES, 3)), shape, engine=engine).collect()


JOBS = {"algebra": algebra, "sort": sort}


def seconds(job: str) -> float:
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        JOBS[job](folder)
    return time.process_time() - start


def cold_seconds(job: str, checkout: Path) -> float:
    """The child runs this file, but imports the engine from its working folder."""
    program = f"import runpy; run = runpy.run_path({__file__!r})['seconds']; print(run({job!r}) - run({job!r}))"
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", program], cwd=checkout, env=environment))


def main() -> None:
    from benchmarks.harness import spread  # Not at the top, where a child would look for it in the other checkout.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="checkouts of other versions, to take turns with")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *options.others]
    for checkout in checkouts:
        if not (checkout / "tensor_engine").is_dir():  # Its child would measure the installed engine.
            parser.error(f"{checkout} has no folder tensor_engine. Give the root of a checkout.")
    for job in JOBS:
        rounds = [[cold_seconds(job, checkout) for checkout in checkouts] for _ in range(options.rounds)]
        for checkout, times in zip(checkouts, zip(*rounds, strict=True), strict=True):
            print(f"{job}, {checkout}: {spread(times)} s")


if __name__ == "__main__":
    main()
