"""Labelled tensors beside DuckDB, scanpy and anndata: building from a table, sums by group, and concatenating files.

`--entries` is the number of rows of the table, and the other inputs are scaled with it.
"""

import functools
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse

import tensor_engine as te
from benchmarks import data as make
from benchmarks.algebra import whole
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, arguments, compare, measure, reading, spread, workspace
from benchmarks.main_job import connect
from benchmarks.skewed import csr_entries, store_entries
from benchmarks.stored import new_engine, new_store

ENTRIES = 5e7
KEYS = ["user", "item", "day"]
GROUPS, FILES = 200, 20
SMALL_MEMORY, MIN_MEMORY = 256 * MIB, 64 * MIB


def identifiers(prefix: str, numbers: np.ndarray) -> Any:
    digits = pc.utf8_lpad(pc.cast(pa.array(numbers), pa.string()), 8, "0")
    return pc.binary_join_element_wise(prefix, digits, "")


def write_table(path: str, tables: Iterable[dict[str, Any]]) -> None:
    """Write tables to one Parquet file, with pyarrow's default settings."""
    rest = map(pa.table, tables)
    with pq.ParquetWriter(path, (first := next(rest)).schema) as writer:
        writer.write_table(first)
        for table in rest:
            writer.write_table(table)


def prepare_table(folder: Path, scale: float) -> Data:
    """Write the events as a table, with their users and items as text, and their hours as dates."""
    data, random = Data(folder, make.EVENTS_SHAPE, int(ENTRIES * scale)), np.random.default_rng(1)
    tables = (
        {
            "user": identifiers("user-", users),
            "item": identifiers("item-", items),
            "day": np.datetime64("2026-01-01") + hours // 24,
            "units": random.geometric(0.7, len(users)),
        }
        for users, items, hours in (block.T for block in make.events(data.count))
    )
    write_table(data / "table.parquet", tables)
    return data


def prepare_csv(folder: Path, scale: float) -> Data:
    data = prepare_table(folder, scale)
    with connect(data) as database:
        database.read_parquet(data / "table.parquet").write_csv(data / "table.csv")
    return data


def engine_builds(data: Data, name: str = "table.parquet") -> str:
    with new_engine(data) as engine:
        te.from_table(data / name, KEYS, "units", store=(store := new_store(data)), engine=engine)
    return store


def duckdb_builds(data: Data, name: str = "table.parquet") -> str:
    """Write the labels of each key, and the sorted entries, as Parquet files. Return their folder."""
    Path(folder := new_store(data)).mkdir()
    with connect(data) as database:
        (database.read_csv if name.endswith(".csv") else database.read_parquet)(data / name).create_view("events")
        for key in KEYS:
            numbers = f"(row_number() OVER (ORDER BY label) - 1)::INTEGER AS {key}_number"
            distinct = f"SELECT DISTINCT {key} AS label FROM events"
            database.execute(f"CREATE TEMP TABLE {key}s AS SELECT label, {numbers} FROM ({distinct})")
            database.table(f"{key}s").write_parquet(f"{folder}/{key}.parquet")
        joins = " ".join(f"JOIN {key}s ON events.{key} = {key}s.label" for key in KEYS)
        columns = ", ".join(f"{key}_number" for key in KEYS)
        query = f"SELECT {columns}, sum(units)::BIGINT FROM events {joins} GROUP BY ALL ORDER BY {columns}"
        database.sql(query).write_parquet(f"{folder}/entries.parquet")
    return folder


def parquet_entries(folder: str, data: Data) -> Iterator[Any]:
    for batch in pq.ParquetFile(f"{folder}/entries.parquet").iter_batches():
        yield [column.to_numpy().astype(np.int64) for column in batch.columns]


def prepare_groups(folder: Path, scale: float) -> Data:
    matrix = make.counts(scale)
    data = Data(folder, matrix.shape, matrix.nnz)
    groups = np.random.default_rng(1).integers(0, GROUPS, matrix.shape[0])
    obs = pd.DataFrame({"group": pd.Categorical([f"group {group:03}" for group in groups])})
    cells = anndata.AnnData(scipy.sparse.csr_matrix(matrix), obs.set_axis(obs.index.astype(str)))
    cells.write_h5ad(data / "cells.h5ad")
    te.asarray(cells, store=data / "tensor")
    return data


@functools.cache
def in_anndata(data: Data) -> Any:
    return anndata.read_h5ad(data / "cells.h5ad")


def engine_groups(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        return te.open(data / "tensor", engine=engine).groupby("obs", "group").sum().todense()


def scanpy_groups(data: Data) -> np.ndarray:
    import scanpy

    return scanpy.get.aggregate(in_anndata(data), "group", "sum").layers["sum"]


def prepare_files(folder: Path, scale: float) -> Data:
    """Write the counts' rows in equal parts, each with nine tenths of the genes, which are not sorted by name."""
    matrix, random = make.counts(scale), np.random.default_rng(1)
    names, count = np.array([f"gene{number}" for number in random.permutation(matrix.shape[1])], object), 0
    folder.mkdir(parents=True)
    for number, rows in enumerate(np.array_split(np.arange(matrix.shape[0]), FILES)):
        genes = np.flatnonzero(random.random(len(names)) < 0.9)
        obs = pd.DataFrame({"depth": random.random(len(rows))}, [f"cell{row}" for row in rows])
        part = anndata.AnnData(scipy.sparse.csr_matrix(matrix[rows][:, genes]), obs, pd.DataFrame(index=names[genes]))
        part.write_h5ad(folder / f"{number}.h5ad")
        count += part.X.nnz
    return Data(folder, matrix.shape, count)


PARTS = [f"{number}.h5ad" for number in range(FILES)]


def engine_joins(suffix: str, data: Data) -> str:
    with new_engine(data) as engine:
        joined = te.concatenate(
            [te.read(data / name, labels=True, engine=engine) for name in PARTS], "obs", join="outer", keys=PARTS
        )
        (partial(te.write, joined) if suffix else joined.save)(path := new_store(data) + suffix)
    return path


def anndata_joins(data: Data) -> str:
    files, path = {name: data / name for name in PARTS}, new_store(data) + ".h5ad"
    anndata.experimental.concat_on_disk(files, path, join="outer", label="source", max_loaded_elems=2**24)
    return path


def file_entries(path: str, data: Data) -> Iterator[Any]:
    return csr_entries(anndata.read_h5ad(path).X, data)


def prepare_ids(folder: Path, scale: float) -> Data:
    """Write a table in which each id comes five times, far apart."""
    data, random = Data(folder, (int(2e7 * scale), 100), int(1e8 * scale)), np.random.default_rng(1)
    blocks = (np.arange(start, min(start + 2**20, data.count)) for start in range(0, data.count, 2**20))
    tables = (
        {"user": identifiers("user-", rows * 7_368_787 % data.shape[0]), "item": random.integers(0, 100, len(rows))}
        for rows in blocks
    )
    write_table(data / "table.parquet", tables)
    return data


def engine_numbers(data: Data) -> None:
    with te.Engine(memory=SMALL_MEMORY, scratch=data.folder, progress=False) as engine:
        made = te.from_table(data / "table.parquet", KEYS[:2], store=new_store(data), engine=engine)
        assert made.shape == data.shape and made.sel(user="user-00000007").sum() == 5


def least_engine(data: Data) -> te.Engine:
    return te.Engine(memory=MIN_MEMORY, scratch=data.folder, progress=False)


def prepare_names(folder: Path, scale: float) -> Data:
    """Store a tensor of users by items, in which each user has one entry, at a random item."""
    data = Data(folder, (count := int(3e6 * scale), 100), count)
    users = identifiers("user-", np.arange(count))
    table = pa.table({"user": users, "item": np.random.default_rng(1).integers(0, 100, count)})
    te.from_table(table, KEYS[:2], store=data / "tensor")
    return data


def engine_lists(is_transposed: bool, data: Data) -> None:
    with least_engine(data) as engine:
        t = te.open(data / "tensor", engine=engine)
        assert sum(map(len, (t.T if is_transposed else t).to_table())) == data.count


def prepare_long(folder: Path, scale: float) -> Data:
    """Write a table with distinct labels of 5,000 random letters, in row groups of 1,000 and pages of about 1 MB."""
    data, random = Data(folder, (count := int(30_000 * scale), 100), count), np.random.default_rng(1)
    texts = random.integers(ord("a"), ord("z") + 1, (count, 5000), np.uint8).view("S5000")[:, 0]
    table = pa.table({"user": pa.array(texts).cast(pa.string()), "item": np.arange(count) % 100})
    pq.write_table(table, data / "table.parquet", row_group_size=1000, write_batch_size=100)
    return data


def engine_numbers_long(data: Data) -> None:
    with least_engine(data) as engine:
        made = te.from_table(data / "table.parquet", KEYS[:2], store=new_store(data), engine=engine)
        assert made.shape == data.shape


def within_least_memory(folder: Path, job: str, scale: float, rounds: int) -> None:
    """Run a job at a tenth of its size and at its whole size, to show how the time and the peak grow."""
    prepare, contenders = LEAST_JOBS[job]
    warm_up = prepare(folder / "warm-up", 0.01)
    print(f"\n{job}, at {MIN_MEMORY // MIB} MiB\n\n| | labels | s | peak |\n|---|---|---|---|")
    for share in (0.1, 1):
        data = prepare(folder / "data", scale * share)
        for each in contenders:
            runs = [measure(each, warm_up, data) for _ in range(rounds)]
            times, peak = spread([run.seconds for run in runs]), max(run.peak for run in runs) / MIB
            print(f"| {each.name} | {data.count:,} | {times} | {peak:.0f} |", flush=True)
        shutil.rmtree(data.folder)
    shutil.rmtree(warm_up.folder)


LEAST_JOBS: dict[str, tuple[Any, list[Contender]]] = {
    "to-table": (
        prepare_names,
        reading(
            ["tensor"],
            Contender("t.to_table()", partial(engine_lists, False)),
            Contender("t.T.to_table()", partial(engine_lists, True)),
        ),
    ),
    "long-labels": (prepare_long, [Contender("from_table", engine_numbers_long, reads=["table.parquet"])]),
}
JOBS: dict[str, tuple[Any, list[Contender], float]] = {
    "table": (
        prepare_table,
        reading(
            ["table.parquet"],
            Contender("tensor_engine", engine_builds, store_entries),
            Contender("DuckDB", duckdb_builds, parquet_entries),
        ),
        0,
    ),
    "csv": (
        prepare_csv,
        reading(
            ["table.csv"],
            Contender("tensor_engine", partial(engine_builds, name="table.csv"), store_entries),
            Contender("DuckDB", partial(duckdb_builds, name="table.csv"), parquet_entries),
        ),
        0,
    ),
    "groups": (
        prepare_groups,
        [
            Contender("tensor_engine", engine_groups, whole, reads=["tensor"]),
            Contender("scanpy, in memory", scanpy_groups, whole, in_anndata),
        ],
        1e-6,
    ),
    "files": (
        prepare_files,
        reading(
            PARTS,
            Contender("tensor_engine, to a store", partial(engine_joins, ""), store_entries),
            Contender("tensor_engine, to .h5ad", partial(engine_joins, ".h5ad"), file_entries),
            Contender("anndata, to .h5ad", anndata_joins, file_entries),
        ),
        0,
    ),
    "ids": (prepare_ids, [Contender("tensor_engine", engine_numbers, reads=["table.parquet"])], 0),
}


def main() -> None:
    options = arguments(__doc__, ENTRIES, [*JOBS, *LEAST_JOBS])
    with workspace(options.folder) as folder:
        for job in options.jobs:
            if job in LEAST_JOBS:
                within_least_memory(folder, job, options.entries / ENTRIES, options.rounds)
                continue
            prepare, contenders, tolerance = JOBS[job]
            warm_up, data = prepare(folder / "warm-up", 0.02), prepare(folder / "data", options.entries / ENTRIES)
            title = f"{job}, {data.count:,} entries in {data.shape}"
            if len(contenders) > 1:
                compare(title, contenders, warm_up, data, options.rounds, tolerance)
            else:
                run = measure(contenders[0], warm_up, data)
                print(f"\n{title}: {run.seconds:.1f} s, peak {run.peak / MIB:.0f} of {SMALL_MEMORY // MIB} MiB")
            for each in (warm_up, data):
                shutil.rmtree(each.folder)


if __name__ == "__main__":
    main()
