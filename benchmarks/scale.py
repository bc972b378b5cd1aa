"""The main job, a build and a transpose on a billion entries, beside the same on a tenth of them."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import tensor_engine as te
from benchmarks import checks, main_job, stored
from benchmarks import data as make
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, arguments, measure, workspace

MEMORY = "1GiB"
_BLOCK = 2**18
_DISK_BYTES = 24  # An entry takes this much disk space in two stores and the runs of one sort.


def axes(shape: tuple[int, ...], count: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield blocks of random coordinates by axis. Making them is part of each measured time."""
    random = np.random.default_rng(0)
    for start in range(0, count, _BLOCK):
        yield tuple(random.integers(0, size, min(_BLOCK, count - start)) for size in shape)


def entries(data: Data) -> Iterator[Any]:
    """Return blocks of random entries. The values take 20 bits, and are whole so that sums are exact."""
    random = np.random.default_rng(1)
    return (
        (block, random.integers(1, 2**20, len(block[0])).astype("float32")) for block in axes(data.shape, data.count)
    )


def new_engine(data: Data) -> te.Engine:
    return te.Engine(memory=MEMORY, scratch=data.folder, progress=False)


def source_of(data: Data) -> Any:
    return zarr.open_array(data.folder.parent / "source.zarr")


def join(data: Data) -> Iterator[Any]:
    with new_engine(data) as engine:
        yield from te.sorted_values(source_of(data), axes(main_job.SHAPE, data.count), engine=engine)


def build(data: Data) -> None:
    with new_engine(data) as engine:
        te.from_blocks(entries(data), data.shape, store=data / "built", engine=engine)


def transpose(data: Data) -> None:
    with new_engine(data) as engine:
        te.open(data / "built", engine=engine).transpose(2, 0, 1).save(data / "transposed")


def check(job: str, data: Data) -> None:
    if job == "join":
        actual = checks.ordered_checksum((coords, values.view(np.uint32)) for coords, values in join(data))
        expected = checks.distinct_checksum(axes(main_job.SHAPE, data.count), main_job.SHAPE, source_of(data))
    else:
        name, order = ("built", (0, 1, 2)) if job == "build" else ("transposed", (1, 2, 0))
        actual = checks.ordered_checksum(te.open(data / name).blocks(), order)
        expected = sum(checks.checksum(*block) for block in entries(data))
    checks.require_equal(job, actual, expected)


JOBS = {"join": join, "build": build, "transpose": transpose}


def run(folder: Path, count: int) -> None:
    warm_up, data = (
        Data(folder / f"warm-up-{count}", stored.SHAPE, 300_000),
        Data(folder / str(count), stored.SHAPE, count),
    )
    for job, function in JOBS.items():
        result = measure(Contender(job, function, reads=["../source.zarr"] * (job == "join")), warm_up, data)
        check(job, data)
        per_entry, peak = result.seconds / count * 1e9, result.peak / MIB
        print(f"| {job} | {count:,} | {result.seconds:.1f} | {per_entry:.0f} | {peak:.0f} |", flush=True)
    print(f"The built store has {sum(path.is_file() for path in Path(data / 'built').rglob('*'))} files.")
    shutil.rmtree(data.folder)


def main() -> None:
    options = arguments(__doc__, 1e9)
    with workspace(options.folder) as folder:
        if (free := shutil.disk_usage(folder).free) < (needed := options.entries * _DISK_BYTES + 2**31):
            raise SystemExit(
                f"This needs {needed >> 30} GiB in {folder}, which has {free >> 30}. Give another --folder."
            )
        make.write_source(str(folder / "source.zarr"), main_job.SHAPE, main_job.CHUNKS)
        print(f"At {MEMORY}, one run each; checksums and order are right.\n")
        print("| job | entries | s | ns an entry | peak MiB |\n|---|---|---|---|---|")
        for count in (options.entries // 10, options.entries):
            run(folder, count)


if __name__ == "__main__":
    main()
