"""Timing contenders side by side, each run in a fresh process."""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.floors import read_bytes

MIB = 2**20


@dataclass(frozen=True)
class Contender:
    """One way to do a job. ``run(data)`` does the job, or returns an iterator that does it when it is drained.

    ``answer(result, data)`` turns the result into blocks, each a tuple of arrays, that are the same for all contenders
    however they are cut. It is not timed, and a floor has none. ``load(data)`` is not timed either: it is for a peer
    that works in memory. The files of `data` that are named in `reads` are brought into the page cache before each run.
    """

    name: str
    run: Callable[[Any], Any]
    answer: Callable[[Any, Any], Iterable[Sequence[np.ndarray]]] | None = None
    load: Callable[[Any], Any] | None = None
    reads: Sequence[str] = ()


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak: int  # This counts the resident bytes beyond those of the idle process.
    digest: Any = None


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def _drain(result: Any) -> None:
    if isinstance(result, Iterator):
        for _ in result:
            pass


def _measure(contender: Contender, warm_up: Any, data: Any, tolerance: float | None = None) -> Measurement:
    """Time one run of a contender in this process, and measure its peak memory.

    The warm-up is the same job on little data, which does the imports and loads the kernels. With a `tolerance`, the
    answer is digested afterwards, which takes another run if the result is an iterator.
    """
    _drain(contender.run(warm_up))
    os.sync()  # This keeps a run from paying for another's writes.
    for name in contender.reads:
        read_bytes(data / name)
    if contender.load:
        contender.load(data)
    idle = _status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    start = time.perf_counter()
    _drain(result := contender.run(data))
    seconds, peak = time.perf_counter() - start, _status("VmHWM") - idle
    if tolerance is None or not contender.answer:
        return Measurement(seconds, peak)
    result = contender.run(data) if isinstance(result, Iterator) else result
    return Measurement(seconds, peak, _digest(contender.answer(result, data), tolerance))


def _digest(answer: Iterable[Sequence[np.ndarray]], tolerance: float) -> tuple[int, Any]:
    """Return the number of rows and a checksum of each column, or with a tolerance the values in place of checksums."""
    if tolerance:
        values = np.concatenate([arrays[0] for arrays in answer])
        return len(values), values
    count, sums = 0, []
    for arrays in answer:
        count += len(arrays[0])
        sums = [zlib.crc32(np.ascontiguousarray(array), sums[i] if sums else 0) for i, array in enumerate(arrays)]
    return count, sums


def in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(contender: Contender, warm_up: Any, data: Any) -> Measurement:
    return in_process(_measure, contender, warm_up, data)


def spread(times: Sequence[float]) -> str:
    """Format the median and the range of some times, as docs/performance.md gives them."""
    digits = 1 if min(times) >= 10 else 2 if min(times) >= 0.2 else 3
    return "{:.{n}f} ({:.{n}f}-{:.{n}f})".format(statistics.median(times), min(times), max(times), n=digits)


def reading(names: Sequence[str], *contenders: Contender) -> list[Contender]:
    return [replace(each, reads=names) for each in contenders]


def compare(
    title: str, contenders: Sequence[Contender], warm_up: Any, data: Any, rounds: int, tolerance: float = 0
) -> None:
    """Time the contenders in turn, and check that the first round's answers agree. Times are relative to the first."""
    runs = [[in_process(_measure, each, warm_up, data, tolerance) for each in contenders]]
    digests = {each.name: run.digest for each, run in zip(contenders, runs[0], strict=True) if each.answer}
    for count, digest in digests.values():
        expected = digests[contenders[0].name]
        if count != expected[0] or not np.allclose(digest, expected[1], tolerance, 0):
            raise SystemExit(f"{title}: the answers differ: {digests}")
    runs += [[measure(each, warm_up, data) for each in contenders] for _ in range(rounds - 1)]
    agreement = f"{digests[contenders[0].name][0]:,} entries; the answers agree" if digests else "checked apart"
    print(f"\n{title} ({agreement})\n\n| | s | relative | peak |\n|---|---|---|---|")
    base = statistics.median(run[0].seconds for run in runs)
    for each, measured in zip(contenders, zip(*runs, strict=True), strict=True):
        times = [run.seconds for run in measured]
        relative, peak = statistics.median(times) / base, max(run.peak for run in measured) / MIB
        print(f"| {each.name} | {spread(times)} | {relative:.2f} | {peak:,.0f} |")
    print(flush=True)


def argument_parser(
    description: str | None, entries: float, jobs: Iterable[str] = (), rounds: int = 3
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--entries", type=lambda text: int(float(text)), default=int(entries))
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--folder", help="where the data is made, and removed from afterwards")
    if jobs := list(jobs):
        parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    return parser


def arguments(description: str | None, entries: float, jobs: Iterable[str] = (), rounds: int = 3) -> argparse.Namespace:
    return argument_parser(description, entries, jobs, rounds).parse_args()


@contextmanager
def workspace(parent: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tensor-engine-bench-", dir=parent) as folder:
        yield Path(folder)
