"""Statistics along a fibre, from a store: a rank test beside scanpy, and medians and rolling sums beside DuckDB.

scanpy holds the matrix in memory. DuckDB has the engine's memory limit, and reads a table in its own file format that
is sorted as the tensor is. `--entries` is about the number of counts, and of events.
"""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

import tensor_engine as te
from benchmarks import data as make
from benchmarks import floors
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, workspace
from benchmarks.stored import MEMORY, new_engine

ENTRIES = 5e7
WARM_UP = 200_000
QUERIED = 5_000_000  # DuckDB takes about this many entries in one query.
GROUPS = 20
DAYS = 365
EVENTS_PER_USER = 25

WEEK = "sum(value) over (partition by i order by j range between 6 preceding and current row)"


def connect(data: Data, read_only: bool = True) -> Any:
    import duckdb

    return duckdb.connect(
        data / "entries.duckdb",
        read_only,
        {"memory_limit": MEMORY, "threads": floors.CORES, "temp_directory": data / "spill"},
    )


def write_table(data: Data) -> None:
    """Copy the tensor's entries into DuckDB as the columns i, j and value."""
    schema = pa.schema({"i": pa.int32(), "j": pa.int32(), "value": pa.float32()})
    blocks = te.open(data / "tensor").blocks()
    batches = (pa.record_batch([*coords.T.astype(np.int32, "C"), values], schema) for coords, values in blocks)
    with connect(data, False) as connection:
        connection.from_arrow(pa.RecordBatchReader.from_batches(schema, batches)).create("entries")


def prepare_counts(folder: Path, entries: int) -> Data:
    matrix = make.counts(entries / ENTRIES)
    if entries <= WARM_UP:  # scanpy takes its time for each gene, however few the cells are.
        matrix = matrix[:, :300]
    data = Data(folder, matrix.shape, matrix.nnz)
    scipy.sparse.save_npz(data / "matrix.npz", matrix, compressed=False)
    te.asarray(matrix).save(data / "tensor")
    write_table(data)
    return data


def prepare_events(folder: Path, entries: int) -> Data:
    """Store how often each user did something on each day of a year. Some users and days are far busier than others."""
    shape = entries // EVENTS_PER_USER, DAYS
    matrix = scipy.sparse.vstack(list(make.count_rows(shape, int(1.23 * entries))), "csr")
    data, days = Data(folder, shape, matrix.nnz), np.datetime64("2026-01-01") + np.arange(DAYS)
    te.asarray(matrix).with_labels({"day": days}, dims=["user", "day"]).save(data / "tensor")
    write_table(data)
    return data


def engine_does(operation: Callable[[Any], Any], data: Data) -> Any:
    with new_engine(data) as engine:
        return operation(te.open(data / "tensor", engine=engine))


def duckdb_by_row(query: str, missing: float, data: Data) -> np.ndarray:
    """Run a query that gives a result for each i, and return the results as a vector.

    DuckDB cannot spill the values of a median, so it gets a range of i at a time, which it finds without a scan.
    """
    results, step = np.full(data.shape[0], missing, np.float32), data.shape[0] * QUERIED // data.count + 1
    with connect(data) as connection:
        for start in range(0, data.shape[0], step):
            some = query.replace("from entries", f"from entries where i >= {start} and i < {start + step}")
            rows, values = connection.sql(some).fetchnumpy().values()
            results[rows] = values
    return results


def whole(result: np.ndarray, data: Data) -> Iterator[Any]:
    yield (np.nan_to_num(result.ravel()),)


def clusters(count: int) -> np.ndarray:
    return np.random.default_rng(3).integers(0, GROUPS, count)


def engine_tests(t: Any) -> np.ndarray:
    return te.rank_test(t, 0, clusters(len(t))).statistic


@functools.cache
def in_anndata(data: Data) -> Any:
    import anndata
    import pandas as pd

    cells = anndata.AnnData(scipy.sparse.csc_matrix(scipy.sparse.load_npz(data / "matrix.npz")))
    cells.obs["cluster"] = pd.Categorical(clusters(len(cells)).astype(str), np.arange(GROUPS).astype(str))
    return cells


def scanpy_tests(data: Data) -> Any:
    """Run scanpy's test at its fastest: on columns, and without its correction for ties, which takes far longer."""
    import scanpy

    scanpy.settings.n_jobs, scanpy.settings.verbosity = floors.CORES, "error"
    scanpy.tl.rank_genes_groups(cells := in_anndata(data), "cluster", method="wilcoxon")
    return cells.uns["rank_genes_groups"]


def scanpy_scores(result: Any, data: Data) -> Iterator[Any]:
    """Give scanpy's scores the correction for ties that the engine's have."""
    matrix, cells = in_anndata(data).X, data.shape[0]
    columns = np.split(matrix.data, matrix.indptr[1:-1])
    ties = (np.append(np.unique_counts(values).counts, cells - len(values)).astype(float) for values in columns)
    factors = np.sqrt([1 - (each**3 - each).sum() / (cells**3 - cells) or 1 for each in ties])
    for group in result["names"].dtype.names:
        yield (result["scores"][group][result["names"][group].astype(int).argsort()] / factors,)


def stored_medians(t: Any) -> np.ndarray:
    return np.nanmedian(t.with_fill_value(np.nan), axis=1).todense()


def busiest_weeks(t: Any) -> np.ndarray:
    return t.rolling(day="7D").sum().max("day").todense()


def engine_weeks(data: Data) -> Iterator[Any]:
    """Stream the sums of all days. They are several times as many as those of SQL, which has one for each event."""
    with new_engine(data) as engine:
        yield from te.open(data / "tensor", engine=engine).rolling(day="7D").sum().blocks()


def duckdb_weeks(data: Data) -> Iterator[Any]:
    with connect(data) as connection:
        yield from connection.sql(f"select i, j, {WEEK} as total from entries").to_arrow_reader(2**17)


def totals_by_user(blocks: Iterator[Any], data: Data) -> Iterator[Any]:
    """Add up the sums on the days that have an event, weighted by their day. DuckDB gives them in no order."""
    totals, has_event = np.zeros(data.shape[0]), te.open(data / "tensor").astype(bool).todense()
    for block in blocks:
        users, days, sums = (*block[0].T, block[1]) if isinstance(block, tuple) else map(np.asarray, block.columns)
        np.add.at(totals, users, sums * (days + 1.0) * has_event[users, days])
    yield (totals,)


def ours(operation: Callable[[Any], Any]) -> Contender:
    return Contender("tensor_engine", partial(engine_does, operation), whole, reads=["tensor"])


def by_row(query: str, missing: float) -> Contender:
    return Contender("DuckDB", partial(duckdb_by_row, query, missing), whole, reads=["entries.duckdb"])


#: For each job: its title, its input, its contenders and the tolerance of their answers.
JOBS = {
    "rank_test": (
        f"rank_test, {GROUPS} groups, all genes",
        prepare_counts,
        [ours(engine_tests), Contender("scanpy, in memory", scanpy_tests, scanpy_scores, in_anndata)],
        1e-4,
    ),
    "median": (
        "each row's median of stored values",
        prepare_counts,
        [ours(stored_medians), by_row("select i, median(value) from entries group by i", np.nan)],
        0,
    ),
    "rolling": (
        "7-day rolling sums, streamed",
        prepare_events,
        [
            Contender("tensor_engine", engine_weeks, totals_by_user, reads=["tensor"]),
            Contender("DuckDB", duckdb_weeks, totals_by_user, reads=["entries.duckdb"]),
        ],
        0,
    ),
    "busiest_week": (
        "7-day rolling sums, and each user's greatest",
        prepare_events,
        [
            ours(busiest_weeks),
            by_row(f"select i, max(total) from (select i, {WEEK} as total from entries) group by i", 0),
        ],
        0,
    ),
}


def main() -> None:
    options = arguments(__doc__, ENTRIES, JOBS)
    with workspace(options.folder) as folder:

        @functools.cache
        def inputs(prepare: Callable[[Path, int], Data]) -> list[Data]:
            sizes = {"small": WARM_UP, "full": options.entries}
            return [prepare(folder / prepare.__name__ / name, entries) for name, entries in sizes.items()]

        for title, prepare, contenders, tolerance in map(JOBS.get, options.jobs):
            compare(title, contenders, *inputs(prepare), options.rounds, tolerance)


if __name__ == "__main__":
    main()
