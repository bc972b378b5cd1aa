"""The share of a job's time in which the GIL is held, with one worker. It limits what more threads can gain.

py-spy samples each job twice: once only the thread that holds the GIL, and once every thread that is not waiting. It
attaches to a running process, which on many systems takes root.
"""

import multiprocessing
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tensor_engine as te
from benchmarks import data as make
from benchmarks import skewed, stored
from benchmarks.data import Data
from benchmarks.harness import arguments, workspace
from benchmarks.main_job import MEMORY
from benchmarks.threads import JOBS

RATE = 250  # py-spy takes this many samples a second.
SECONDS = 3  # A short job is repeated for this long.


def counts(folder: Path, entries: int) -> Data:
    return skewed.prepare(folder, make.counts(entries / skewed.ENTRIES))


#: For each job, the function that makes its input.
INPUTS = {**dict.fromkeys(["column-sums", "moments", "vector", "transpose"], counts), "build": stored.prepare}


def serve(job: str, data: Data, connection: Connection) -> None:
    """Run a job as often as each message says, and answer with the seconds that this took."""
    with te.Engine(memory=MEMORY, workers=1, scratch=data.folder, progress=False) as engine:
        while repeats := connection.recv():
            start = time.perf_counter()
            for _ in range(repeats):
                JOBS[job][1](data, engine)
            connection.send(time.perf_counter() - start)


def count_samples(process: int | None, run: Callable[[], Any], path: str, *options: str) -> int:
    """Return the number of samples that py-spy takes of a process while `run` runs."""
    command = ["py-spy", "record", "--pid", str(process), "--rate", str(RATE), "--format", "raw", "--output", path]
    # A process that is stopped for each sample hardly moves on while py-spy catches up, and so gets too many of them
    # wherever it holds the GIL.
    with subprocess.Popen([*command, "--nonblocking", *options], stdout=subprocess.PIPE, text=True) as spy:
        if "Sampling" not in spy.stdout.readline():
            raise SystemExit("py-spy could not attach to the job. Run this benchmark as root.")
        run()
        spy.send_signal(signal.SIGINT)
        spy.communicate()
    return sum(int(line.rpartition(" ")[2]) for line in Path(path).read_text().splitlines())


def measure(job: str, data: Data, rounds: int) -> tuple[int, int]:
    """Return the number of samples with the GIL held, and of all samples, in a process of the job's own."""
    context = multiprocessing.get_context("spawn")
    connection, other_end = context.Pipe()
    process = context.Process(target=serve, args=(job, data, other_end), daemon=True)
    process.start()
    other_end.close()

    def run(repeats: int) -> float:
        connection.send(repeats)
        return connection.recv()

    run(1)  # The first run does the imports and loads the kernels.
    sample = partial(count_samples, process.pid, partial(run, max(1, round(SECONDS / run(1)))), data / "samples")
    held, total = map(sum, zip(*((sample("--gil"), sample()) for _ in range(rounds)), strict=True))
    connection.send(0)
    process.join()
    return held, total


def main() -> None:
    options = arguments(__doc__, skewed.ENTRIES, INPUTS, rounds=1)
    with workspace(options.folder) as folder:
        inputs: dict[Any, Data] = {}
        print("| job | GIL held | samples |\n|---|---|---|")
        for job in options.jobs:
            if (prepare := INPUTS[job]) not in inputs:
                inputs[prepare] = prepare(folder / job, options.entries)
            held, total = measure(job, inputs[prepare], options.rounds)
            print(f"| {job} | {held / total:.1%} | {total:,} |", flush=True)


if __name__ == "__main__":
    main()
