"""The parts of a floor, which is the time that a job takes only to read its inputs and write its outputs."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

CORES = len(os.sched_getaffinity(0))
_BUFFER = 2**20


def on_all_cores(function: Callable[[Any], Any], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(function, items))


def files_of(path: str | Path) -> list[Path]:
    return [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]


def _read(path: Path) -> None:
    buffer = bytearray(_BUFFER)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def read_bytes(path: str | Path) -> None:
    """Read the bytes of a file or a folder, and decode nothing."""
    on_all_cores(_read, files_of(path))


def read_parquet(path: str) -> None:
    def read(group: int) -> None:
        for _ in pq.ParquetFile(path).iter_batches(2**17, [group], use_threads=False):
            pass

    on_all_cores(read, range(pq.ParquetFile(path).num_row_groups))


def fill_coords(count: int) -> None:
    """Fill as many bytes as the coordinates of `count` points take, a block at a time."""
    for _ in range(0, count, 2**17):
        np.empty((2**17, 3), np.int64).fill(1)


def write_like(store: str | Path, path: str) -> None:
    """Write and sync one file with as many bytes as `store` has."""
    data = os.urandom(_BUFFER)
    with open(path, "wb", buffering=0) as file:
        for _ in range(0, sum(each.stat().st_size for each in files_of(store)), _BUFFER):
            file.write(data)
        os.fsync(file.fileno())
