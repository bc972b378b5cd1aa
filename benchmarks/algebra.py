"""Operations on a stored tensor, beside DuckDB, pyttb and scipy."""

import functools
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from benchmarks import floors, stored
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, workspace
from benchmarks.stored import SHAPE, duckdb_copy, from_parquet, from_store, new_engine, new_store

RANK, COLUMNS = 16, 32


def prepare(folder: Path, count: int) -> Data:
    """Store the tensor, the same entries as sorted Parquet, and the tensor summed over its last axis."""
    data = stored.prepare(folder, count)
    os.rename(stored.engine_build(data), data / "tensor")
    os.rename(stored.duckdb_build(data), data / "sorted.parquet")
    os.unlink(data / "entries.parquet")
    te.open(data / "tensor").sum(axis=2).save(data / "matrix")
    return data


def engine_saves(operation: Any, data: Data) -> str:
    with new_engine(data) as engine:
        operation(te.open(data / "tensor", engine=engine)).save(store := new_store(data))
    return store


def duckdb_saves(query: str, data: Data) -> str:
    return duckdb_copy(data, query.format(f"'{data / 'sorted.parquet'}'"))


def saving_floor(data: Data) -> None:
    floors.read_bytes(data / "tensor")
    stored.write_floor(data)


def dense_floor(name: str, shape: tuple[int, int], dtype: str, data: Data) -> None:
    floors.read_bytes(data / name)
    np.ones(shape, dtype)


def against_duckdb(operation: Any, query: str) -> list[Contender]:
    return [
        Contender("tensor_engine", partial(engine_saves, operation), from_store, reads=["tensor"]),
        Contender("DuckDB, same limit", partial(duckdb_saves, query), from_parquet, reads=["sorted.parquet"]),
        Contender("floor", saving_floor, reads=["tensor"]),
    ]


@functools.cache
def dense(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, dtype)


def factors(data: Data) -> list[np.ndarray]:
    return [dense((size, RANK), "float64") for size in data.shape]


def engine_mttkrp(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        return te.mttkrp(te.open(data / "tensor", engine=engine), factors(data), 0)


@functools.cache
def in_pyttb(data: Data) -> Any:
    import pyttb

    coords, values = te.open(data / "tensor").blocks().collect()
    return pyttb.sptensor(coords, values[:, None], data.shape)


def pyttb_mttkrp(data: Data) -> np.ndarray:
    return in_pyttb(data).mttkrp(factors(data), 0)


def engine_product(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        return te.open(data / "matrix", engine=engine) @ dense((data.shape[1], COLUMNS), "float32")


@functools.cache
def in_scipy(data: Data) -> Any:
    matrix = te.open(data / "matrix").to_scipy().tocsr()
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return matrix


def scipy_product(data: Data) -> np.ndarray:
    return in_scipy(data) @ dense((data.shape[1], COLUMNS), "float32")


def whole(result: np.ndarray, data: Data) -> Iterator[tuple[np.ndarray]]:
    yield (result,)


JOBS = {
    "transpose": against_duckdb(partial(np.transpose, axes=(2, 0, 1)), "SELECT k, i, j, v FROM {} ORDER BY k, i, j"),
    "sum0": against_duckdb(partial(np.sum, axis=0), "SELECT j, k, sum(v)::FLOAT FROM {} GROUP BY ALL ORDER BY j, k"),
    "sum2": against_duckdb(partial(np.sum, axis=2), "SELECT i, j, sum(v)::FLOAT FROM {} GROUP BY ALL ORDER BY i, j"),
    "mttkrp": [
        Contender("tensor_engine, from disk", engine_mttkrp, whole, reads=["tensor"]),
        Contender("pyttb, in memory", pyttb_mttkrp, whole, load=in_pyttb),
        Contender("floor", partial(dense_floor, "tensor", (SHAPE[0], RANK), "float64"), reads=["tensor"]),
    ],
    "matmul": [
        Contender("tensor_engine, from disk", engine_product, whole, reads=["matrix"]),
        Contender("scipy CSR, in memory", scipy_product, whole, load=in_scipy),
        Contender("floor", partial(dense_floor, "matrix", (SHAPE[0], COLUMNS), "float32"), reads=["matrix"]),
    ],
}


def main() -> None:
    options = arguments(__doc__, 5e7, JOBS)
    with workspace(options.folder) as folder:
        warm_up, large = prepare(folder / "warm-up", 300_000), prepare(folder / "large", options.entries)
        for job in options.jobs:
            data = prepare(folder / "small", options.entries // 10) if job == "mttkrp" else large
            tolerance = {"mttkrp": 1e-9, "matmul": 1e-4}.get(job, 0)
            compare(f"{job}, {data.count:,} entries in {SHAPE}", JOBS[job], warm_up, data, options.rounds, tolerance)
            for output in data.folder.glob("out-*"):
                shutil.rmtree(output) if output.is_dir() else output.unlink()


if __name__ == "__main__":
    main()
