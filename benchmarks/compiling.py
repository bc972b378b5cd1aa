"""How long a small job takes in a fresh process: the first time after an install, and from then on.

Each figure is the processor time of a whole process, also as a multiple of that of a process which only imports the
libraries that the job needs. The first run has an empty cache, and the later ones have what it left.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import spread, workspace

IMPORTS = "import numpy, numba, pandas, pyarrow.parquet, dask"
LATER_RUNS = 3

# A daily job on an event log. It prints its neighbours, so that runs can be compared.
EVENTS = """
import tensor_engine as te

dims, bins = ["time", "user", "item"], {"time": "1D"}
events = te.from_table("../history.parquet", dims, bins=bins, store="log.tensor")
events = events.append(te.from_table("../new-day.parquet", dims, bins=bins), commit_id="2026-03-29")
used = events.sum("time")
neighbours, shared = te.argtopk(used.T @ used, 10, exclude="diagonal")
factors = te.cp_als(events, 3, nonnegative=True).factors
print(neighbours.sum(), shared.sum())
"""
# A build, three reductions, three products and a transpose.
ALGEBRA = """
import numpy as np
import tensor_engine as te

random, shape = np.random.default_rng(0), (100_000, 30_000)
tensor = te.from_coords(random.integers(0, shape, (20_000, 2)), np.ones(20_000, np.float32), shape, store="built")
for reduced in tensor.sum(axis=0), tensor.sum(axis=1), tensor.var(axis=0):
    reduced.todense()
for matrix, row in (tensor, ()), (tensor, (50,)), (tensor.T, (50,)):
    print((matrix @ np.ones((matrix.shape[1], *row), np.float32)).sum())
tensor.T.save("transposed")
"""
JOBS = {"events": EVENTS, "algebra": ALGEBRA}


def write_events(path: Path, rows: int, start: str, days: int) -> None:
    random = np.random.default_rng(rows)
    times = np.datetime64(start, "s") + np.sort(random.integers(0, days * 86_400, rows))
    users, items = ([f"{name}-{n % 2000}" for n in random.zipf(1.3, rows)] for name in ("user", "item"))
    pd.DataFrame({"time": times, "user": users, "item": items}).to_parquet(path)


def run(program: str, checkout: Path, folder: Path, cache: str) -> tuple[float, bytes]:
    """Return the processor time and the output of a program, which runs in a new folder inside `folder`."""
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "PYTHONPATH": str(checkout)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tempfile.mkdtemp(dir=folder), env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def one_round(program: str, checkout: Path, folder: Path) -> tuple[float, float, float]:
    """Return the times of the imports alone, of the first run and of a later run."""
    cache = tempfile.mkdtemp(dir=folder)
    first, expected = run(program, checkout, folder, cache)
    imports, later = [], []
    for _ in range(LATER_RUNS):
        imports.append(run(IMPORTS, checkout, folder, cache)[0])
        seconds, output = run(program, checkout, folder, cache)
        if output != expected:
            raise SystemExit(f"The answers differ: {expected!r} in the first run, and {output!r} in a later one.")
        later.append(seconds)
    return statistics.median(imports), first, statistics.median(later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="checkouts of other versions, to take turns with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    options = parser.parse_args()
    checkouts = [path.resolve() for path in (Path(__file__).parents[1], *options.others)]
    for checkout in checkouts:
        if not (checkout / "tensor_engine").is_dir():  # Its child would measure the installed engine.
            parser.error(f"{checkout} has no folder tensor_engine. Give the root of a checkout.")
    print("| job | imports: s | first run: s | times the imports | later runs: s | times the imports |")
    print("|---|---|---|---|---|---|")
    with workspace(None) as folder:
        write_events(folder / "history.parquet", 20_000, "2026-03-01", 28)
        write_events(folder / "new-day.parquet", 700, "2026-03-29", 1)
        for checkout in checkouts:  # pip leaves bytecode behind too.
            subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "tensor_engine"], check=True)
        for job in options.jobs:
            rounds = [[one_round(JOBS[job], each, folder) for each in checkouts] for _ in range(options.rounds)]
            for checkout, times in zip(checkouts, zip(*rounds, strict=True), strict=True):
                imports, first, later = np.transpose(times)
                cells = map(spread, [imports, first, first / imports, later, later / imports])
                print(f"| {job}{f', {checkout}' if options.others else ''} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
