"""What resuming costs a run that is not interrupted, and what is left to do after SIGKILL at 80% of a run."""

import os
import shutil
import signal
import statistics
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import xarray as xr

import tensor_engine as te
from benchmarks import data as generators
from benchmarks.harness import arguments, in_process, spread, workspace

MEMORY = "512MiB"
GRID = 400, 360, 720


def _make_counts(folder: Path, count: int) -> None:
    shape = max(100, count // 500), 30_000

    def blocks() -> Any:
        top = 0
        for rows in generators.count_rows(shape, count * 6 // 5):
            entries = rows.tocoo()
            yield (entries.row + top, entries.col), entries.data
            top += rows.shape[0]

    if not (folder / "counts").exists():
        te.from_blocks(blocks(), shape, store=folder / "counts")


def _make_events(folder: Path, count: int) -> None:
    generators.write_npy(str(folder / "events.npy"), generators.events(count), (count, 3))


def _make_text(folder: Path, count: int) -> None:
    _make_counts(folder, count)
    counts = te.open(folder / "counts")
    te.write(counts[: len(counts) // 3], folder / "counts.mtx")


def _make_points(folder: Path, count: int) -> None:
    random, dims = np.random.default_rng(0), ("time", "lat", "lon")
    grid = xr.DataArray(random.random(GRID, np.float32), {dim: np.arange(n) for dim, n in zip(dims, GRID, strict=True)})
    encoding = {"heat": {"chunksizes": (20, 90, 180)}}
    grid.to_dataset(name="heat").to_netcdf(folder / "grid.nc", engine="h5netcdf", encoding=encoding)
    blocks = (
        list(random.random((3, min(count, 2**20))) * (np.array(GRID)[:, None] - 1)) for _ in range(0, count // 3, 2**20)
    )
    generators.write_parquet(str(folder / "points.parquet"), blocks, dims)


def _build(folder: Path, out: Path, engine: te.Engine) -> None:
    te.from_coords(folder / "events.npy", 1, generators.EVENTS_SHAPE, store=out, engine=engine)


def _transpose(folder: Path, out: Path, engine: te.Engine) -> None:
    te.open(folder / "counts", engine=engine).T.save(out)


def _convert(folder: Path, out: Path, engine: te.Engine) -> None:
    te.read(folder / "counts.mtx", store=out, engine=engine)


def _export(folder: Path, out: Path, engine: te.Engine) -> None:
    counts = te.open(folder / "counts", engine=engine)
    te.write(counts[: len(counts) // 3], out, format="mtx")


def _sample(folder: Path, out: Path, engine: te.Engine) -> None:
    te.sample(folder / "grid.nc", folder / "points.parquet", engine=engine).to_parquet(out)


def _cp(folder: Path, out: Path, engine: te.Engine) -> None:
    counts = te.open(folder / "counts", engine=engine)
    found = te.cp_als(counts[: len(counts) // 3].reshape(-1, 100, 300), 16, seed=0, max_iter=15, tol=0)
    out.write_bytes(found.weights.astype(float).tobytes())


def _svd(folder: Path, out: Path, engine: te.Engine) -> None:
    counts = te.open(folder / "counts", engine=engine)
    out.write_bytes(te.svd(counts[: len(counts) // 4], 10, seed=0)[1].astype(float).tobytes())


JOBS: dict[str, tuple[Callable[[Path, int], None], Callable[[Path, Path, te.Engine], None]]] = {
    "build": (_make_events, _build),
    "transpose": (_make_counts, _transpose),
    "convert": (_make_text, _convert),
    "export": (_make_counts, _export),
    "sample": (_make_points, _sample),
    "cp": (_make_counts, _cp),
    "svd": (_make_counts, _svd),
}


def _answer(name: str, out: Path) -> list[Any]:
    """Return a checksum of each column of a job's output, or the values of a decomposition."""
    if name in ("cp", "svd"):
        return np.fromfile(out).tolist()
    rows: Any
    if name == "sample":
        rows = ([column.to_numpy() for column in batch.columns] for batch in pq.ParquetFile(out).iter_batches())
    else:
        rows = te.open(out).blocks() if out.is_dir() else [[np.fromfile(out, np.uint8)]]
    sums = [0] * 4
    for arrays in rows:
        sums = [zlib.crc32(np.ascontiguousarray(array), own) for array, own in zip(arrays, sums, strict=False)]
    return sums


def _timed(name: str, folder: Path, resume: bool, limit: float | None = None) -> float:
    """Return the seconds that a job takes in a forked child, which has the kernels loaded. Kill it after `limit`."""
    os.sync()
    start = time.perf_counter()
    if not (child := os.fork()):
        if limit:
            threading.Timer(limit, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with te.Engine(memory=MEMORY, scratch=folder / "scratch", resume=resume) as engine:
            JOBS[name][1](folder, folder / "out", engine)
            seconds = time.perf_counter() - start
            time.sleep(max(0, limit + 1 - seconds) if limit else 0)
        os._exit(0)
    if os.waitpid(child, 0)[1] != (signal.SIGKILL if limit else 0):
        raise RuntimeError(f"{name} failed.")
    return time.perf_counter() - start


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _row(name: str, small: Path, folder: Path, rounds: int) -> str:
    with te.Engine(memory="64MiB", scratch=small / "scratch", resume=True) as engine:
        JOBS[name][1](small, small / "out", engine)
    _remove(small / "out")
    times: dict[str, list[float]] = {"plain": [], "whole": [], "rerun": []}
    answers = []
    for number in range(rounds):
        for kind, own in times.items():
            if kind == "rerun":
                _timed(name, folder, True, 0.8 * statistics.median(times["whole"]))
            own.append(_timed(name, folder, kind != "plain"))
            answers += [] if number else [in_process(_answer, name, folder / "out")]
            _remove(folder / "out")
    # Without resuming, a tensor may stay in memory. It is then cut elsewhere, and sums are rounded differently.
    if answers[1] != answers[2] or not np.allclose(answers[0], answers[1], 1e-4 * (name in ("cp", "svd")), 0):
        raise RuntimeError(f"{name}: the answers differ: {answers}")
    plain, whole, rerun = map(statistics.median, times.values())
    cells = [name, *map(spread, times.values()), f"{whole / plain - 1:+.0%}", f"{rerun / whole:.0%}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    options = arguments(__doc__, 6e7, JOBS)
    print("| job | without | with | after a kill | cost | rerun |\n|---|---|---|---|---|---|")
    with workspace(options.folder) as folder:
        (small := folder / "small").mkdir()
        for name in options.jobs:
            in_process(JOBS[name][0], small, 2 * 10**6)
            in_process(JOBS[name][0], folder, options.entries)
            print(in_process(_row, name, small, folder, options.rounds), flush=True)


if __name__ == "__main__":
    main()
