"""Reading a .tns file into a stored tensor, against pyarrow only parsing it; and the other formats, in and out.

The other formats get a 25th of the entries, and one round.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import tensor_engine as te
from benchmarks import floors, harness
from benchmarks.data import Data, points
from benchmarks.harness import Contender
from benchmarks.stored import new_store, write_floor

SHAPE = (12_092, 9_184, 28_818)  # This is the shape of FROSTT's nell-2.
MATRIX = (1_000_000, 30_000)
MEMORY = {"counts": "512MiB", "floats": "512MiB", "formats": "512MiB", "tight": "32MiB"}
NAMES = ["i", "j", "k", "value"]
SUFFIXES = ".tns", ".tns.gz", ".tns.zst", ".csv", ".mtx", ".parquet", ".npz", ".zarr", ".h5"


def make_tns(folder: Path, count: int, job: str) -> Data:
    """Write a .tns file of unsorted lines. The values are counts below 100, or floats with all their digits."""
    data, random = Data(folder, SHAPE, count), np.random.default_rng(1)
    with open(data / "input.tns", "wb") as file:
        for coords in points(SHAPE, count):
            values = random.integers(1, 100, len(coords)) if job == "counts" else random.random(len(coords))
            table = pa.table([*(axis + 1 for axis in coords.T), values], NAMES)
            csv.write_csv(table, file, csv.WriteOptions(include_header=False, delimiter=" "))
    return data


def _arrow_options(job: str, threads: bool) -> tuple[csv.ReadOptions, csv.ParseOptions, csv.ConvertOptions]:
    types = dict.fromkeys(NAMES, pa.int64()) | {"value": pa.int64() if job == "counts" else pa.float64()}
    return (
        csv.ReadOptions(column_names=NAMES, use_threads=threads),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=types, null_values=[]),
    )


def arrow_whole(job: str, data: Data) -> pa.Table:
    return csv.read_csv(data / "input.tns", *_arrow_options(job, True))


def arrow_streamed(job: str, data: Data) -> Iterator[pa.RecordBatch]:
    return iter(csv.open_csv(data / "input.tns", *_arrow_options(job, True)))


def arrow_answer(table: pa.Table, data: Data) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the entries that pyarrow parsed, sorted and added up with NumPy."""
    keys = np.zeros(len(table), np.int64)
    for name, size in zip(NAMES, SHAPE, strict=False):
        keys = keys * size + (table[name].to_numpy() - 1)
    order = keys.argsort()
    keys, values = keys[order], table["value"].to_numpy()[order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    yield keys[starts], np.add.reduceat(values, starts)


def to_store(name: str, memory: str, data: Data) -> te.SparseTensor:
    """Read a file into a stored tensor. No shape is given, so the engine has to find it."""
    return te.read(data / name, store=new_store(data), engine=te.Engine(memory=memory, progress=False))


def stored_answer(tensor: te.SparseTensor, data: Data) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((np.ravel_multi_index(coords.T, data.shape), values) for coords, values in tensor.blocks())


def floor(data: Data) -> None:
    floors.read_bytes(data / "input.tns")
    write_floor(data)


def make_matrix(folder: Path, count: int) -> Data:
    data, random = Data(folder, MATRIX, count), np.random.default_rng(1)
    blocks = ((coords, random.random(len(coords))) for coords in points(MATRIX, count))
    te.from_blocks(blocks, MATRIX, store=data / "input.tensor")
    return data


def to_file(name: str, memory: str, data: Data) -> None:
    tensor = te.open(data / "input.tensor", engine=te.Engine(memory=memory, progress=False))
    te.write(tensor, data / name, format="anndata" if name.endswith(".zarr") else None, overwrite=True)


def compare_formats(memory: str, folder: Path, entries: int, rounds: int) -> None:
    inputs = make_matrix(folder / "small", 10**5), make_matrix(folder / "large", entries)
    writers = [Contender(suffix, partial(to_file, f"x{suffix}", memory)) for suffix in SUFFIXES]
    harness.compare(f"te.write of {entries:,} entries at {memory}", writers, *inputs, rounds)
    readers = [Contender(suffix, partial(to_store, f"x{suffix}", memory), stored_answer) for suffix in SUFFIXES]
    harness.compare(f"te.read to a stored tensor at {memory}", readers, *inputs, rounds)


def compare_with_arrow(job: str, folder: Path, entries: int, rounds: int) -> None:
    inputs = make_tns(folder / "small", 10**5, job), make_tns(folder / "large", entries, job)
    ours = partial(to_store, "input.tns", MEMORY[job])
    contenders = harness.reading(
        ["input.tns"],
        Contender("pyarrow read_csv on all cores, parsing only", partial(arrow_whole, job), arrow_answer),
        Contender("pyarrow open_csv, streaming, parsing only", partial(arrow_streamed, job)),
        Contender(f"te.read to a stored tensor at {MEMORY[job]}", ours, stored_answer),
        Contender("floor", floor),
    )
    harness.compare(f"{entries:,} lines of {job}", contenders, *inputs, rounds)


def main() -> None:
    options = harness.arguments(__doc__, 5e7, MEMORY)
    for job in options.jobs:
        with harness.workspace(options.folder) as folder:
            if job in ("counts", "floats"):
                compare_with_arrow(job, folder, options.entries, options.rounds)
            else:
                compare_formats(MEMORY[job], folder, options.entries // 25, 1)


if __name__ == "__main__":
    main()
