"""Stored orders, on skewed counts at 512 MiB: single columns beside backed anndata, and the cost to an append.

`--entries` is the size of the matrix. A run reads 200 random columns one by one, apart from the job that also has to
find each row's total, which reads one. An append adds a tenth as many rows.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import scipy.sparse

import tensor_engine as te
from benchmarks.data import Data, count_rows, counts
from benchmarks.harness import Contender, arguments, compare, reading, workspace

COLUMNS = 200
_PEER_COLUMNS = 1000  # anndata reads this many columns at once when it adds up the rows.


@cache
def _engine() -> te.Engine:
    return te.Engine(memory="512MiB", progress=False)


def _make(folder: Path, entries: int) -> Data:
    matrix = counts(entries / 5e7)
    data = Data(folder, matrix.shape, matrix.nnz)
    t = te.asarray(matrix).with_labels(dims=["cell", "gene"])
    t.save(data / "one")
    t.save(data / "two", orders=["gene"])
    anndata.AnnData(scipy.sparse.csc_matrix(matrix)).write_h5ad(data / "csc.h5ad")
    np.save(data / "totals.npy", matrix.sum(axis=1))
    rows = scipy.sparse.vstack(list(count_rows((matrix.shape[0] // 10, matrix.shape[1]), entries * 6 // 50, 1)), "csr")
    scipy.sparse.save_npz(data / "rows.npz", rows, compressed=False)
    return data


def _genes(data: Data) -> list[int]:
    return np.random.default_rng(0).integers(data.shape[1], size=COLUMNS).tolist()


def _stored(data: Data) -> te.SparseTensor:
    return te.open(data / "two", engine=_engine())


def _file(data: Data) -> te.SparseTensor:
    return te.read(data / "csc.h5ad", engine=_engine())


def _backed(data: Data) -> Any:
    """Open the matrix alone, which is faster than a whole backed AnnData and keeps its pointers in memory."""
    return anndata.io.sparse_dataset(h5py.File(data / "csc.h5ad")["X"])


def _columns(source: Callable[[Data], te.SparseTensor], data: Data) -> Iterator[np.ndarray]:
    t = source(data)
    return (t[:, gene].todense() for gene in _genes(data))


def _peer_columns(data: Data) -> Iterator[np.ndarray]:
    matrix = _backed(data)
    return (matrix[:, gene].toarray().ravel() for gene in _genes(data))


def _normalised(source: Callable[[Data], te.SparseTensor], data: Data) -> Iterator[np.ndarray]:
    t = np.log1p(source(data) / np.load(data / "totals.npy")[:, None] * 1e4)
    return (t[:, gene].todense() for gene in _genes(data))


def _peer_normalised(data: Data) -> Iterator[np.ndarray]:
    totals = np.load(data / "totals.npy")
    return (np.log1p(column / totals * 1e4) for column in _peer_columns(data))


def _with_totals(source: Callable[[Data], te.SparseTensor], data: Data) -> Iterator[np.ndarray]:
    t = source(data)
    yield np.log1p(t / t.sum(axis=1, keepdims=True) * 1e4)[:, _genes(data)[0]].todense()


def _peer_with_totals(data: Data) -> Iterator[np.ndarray]:
    matrix = _backed(data)
    starts = range(0, data.shape[1], _PEER_COLUMNS)
    totals = sum(matrix[:, start : start + _PEER_COLUMNS] @ np.ones(_PEER_COLUMNS, np.float32) for start in starts)
    yield np.log1p(matrix[:, _genes(data)[0]].toarray().ravel() / totals * 1e4)


def _as_blocks(columns: Iterator[np.ndarray], data: Data) -> Iterator[list[np.ndarray]]:
    return ([column[column != 0]] for column in columns)


@cache
def _before_append(store: str, is_sorted: bool, data: Data) -> tuple[str, Any]:
    """Return a copy of a store that shares its files, and the new rows as a CSR matrix or as shuffled entries."""
    copy = shutil.copytree(data / store, Path(tempfile.mkdtemp(dir=data.folder)) / "t", copy_function=os.link)
    rows = scipy.sparse.load_npz(data / "rows.npz")
    if is_sorted:
        return str(copy), rows
    entries, order = rows.tocoo(), np.random.default_rng(0).permutation(rows.nnz)
    return str(copy), ((entries.row[order] + data.shape[0], entries.col[order]), entries.data[order])


def _append(store: str, is_sorted: bool, data: Data) -> te.SparseTensor:
    path, batch = _before_append(store, is_sorted, data)
    t = te.open(path, engine=_engine())
    if is_sorted:
        return t.append(te.asarray(batch, engine=_engine()), axis="cell")
    return t.append(*batch, shape=(data.shape[0] + data.shape[0] // 10, data.shape[1]))


def _column_sums(t: te.SparseTensor, data: Data) -> Iterator[list[np.ndarray]]:
    yield [np.concatenate([t.sum("cell").todense(), t[:, _genes(data)[0]].todense()])]


def _readers(ours: Callable[..., Any], peer: Callable[..., Any]) -> list[Contender]:
    return [
        Contender("a store with its order", partial(ours, _stored), _as_blocks, reads=["two"]),
        Contender("te.read of the CSC file", partial(ours, _file), _as_blocks, reads=["csc.h5ad"]),
        Contender("backed anndata", peer, _as_blocks, reads=["csc.h5ad"]),
    ]


def _appenders(is_sorted: bool) -> list[Contender]:
    each = (
        Contender(name, partial(_append, store, is_sorted), _column_sums, partial(_before_append, store, is_sorted))
        for name, store in (("two orders", "two"), ("one order", "one"))
    )
    return reading(["rows.npz"], *each)


JOBS = {
    "columns": (f"{COLUMNS} columns, one by one", _readers(_columns, _peer_columns)),
    "normalised": (f"{COLUMNS} normalised columns, with known totals", _readers(_normalised, _peer_normalised)),
    "totals": ("One normalised column, with the totals", _readers(_with_totals, _peer_with_totals)),
    "append": ("An append of a CSR matrix", _appenders(is_sorted=True)),
    "append_unsorted": ("An append of unsorted entries", _appenders(is_sorted=False)),
}


def main() -> None:
    options = arguments(__doc__, 5e7, JOBS)
    with workspace(options.folder) as folder:
        warm_up, data = _make(folder / "warm-up", 10**6), _make(folder / "data", options.entries)
        for job in options.jobs:
            compare(*JOBS[job], warm_up, data, options.rounds, tolerance=1e-5)


if __name__ == "__main__":
    main()
