"""Decompositions and top-k of a stored tensor, beside scanpy, scipy, sparse_dot_topn, pyttb and a bare kernel."""

import functools
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import scipy.sparse

import tensor_engine as te
from benchmarks import data as generators
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, arguments, compare, measure, workspace

COMPONENTS, CHOSEN, NEIGHBOURS, RANK, ITERATIONS = 50, 2000, 20, 16, 20
CP_SHAPE, LONG_SHAPE = (100_000, 30_000, 3_000), (5_000_000, 2_000_000, 2_000_000)
TUCKER_SIZE, TUCKER_RANKS, TUCKER_ITERATIONS = 2000, (10, 10, 10), 2


def new_engine(data: Data, memory: str = "512MiB") -> te.Engine:
    return te.Engine(memory=memory, scratch=data / "scratch", progress=False)


def stored_matrix(folder: Path, matrix: Any) -> Data:
    data = Data(folder, matrix.shape, matrix.nnz)
    te.asarray(matrix, store=data / "tensor")
    return data


def stored_events(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    blocks = ((coords, np.ones(len(coords), np.float32)) for coords in generators.events(count, shape))
    folder.mkdir(parents=True, exist_ok=True)
    return Data(folder, shape, te.from_blocks(blocks, shape, store=folder / "tensor").nnz)


def reading_floor(passes: int, data: Data) -> None:
    """Decode the tensor's entries `passes` times, and do nothing else."""
    with new_engine(data) as engine:
        for _ in range(passes):
            te.open(data / "tensor", engine=engine).with_fill_value(np.nan).prune().nnz  # noqa: B018


def whole(result: np.ndarray, data: Data) -> Iterator[tuple[np.ndarray]]:
    yield (np.ravel(result),)


@functools.cache
def in_scipy(data: Data) -> Any:
    return te.open(data / "tensor").to_scipy().tocsr()


@functools.cache
def chosen_columns(data: Data) -> np.ndarray:
    """Return the columns of the greatest variance, which are the fullest too."""
    return np.sort(np.argsort(te.open(data / "tensor").var(axis=0).todense())[-CHOSEN:])


def engine_pca(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        t = te.open(data / "tensor", engine=engine)
        logged = np.log1p(t.map_stored(np.divide, t.sum(axis=1, keepdims=True)) * 1e4)
        return te.pca(logged[:, chosen_columns(data)], COMPONENTS, seed=0).explained_variance


def scanpy_pca(solver: str, data: Data) -> np.ndarray:
    import anndata
    import scanpy

    # scanpy changes the matrix in place, which is safe as each process runs this once.
    cells = anndata.AnnData(scipy.sparse.csr_matrix(in_scipy(data)))
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    scanpy.pp.pca(chosen := cells[:, chosen_columns(data)].copy(), COMPONENTS, svd_solver=solver)
    return chosen.uns["pca"]["variance"]


def for_scanpy(data: Data) -> None:
    in_scipy(data), chosen_columns(data)


def engine_svd(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        return te.svd(te.open(data / "tensor", engine=engine), COMPONENTS, seed=0)[1]


def scipy_svd(data: Data) -> np.ndarray:
    """Return the singular values from `svds`. It passes ARPACK the square of `tol`, so it stops at 1e-4 as the engine
    does.
    """
    from scipy.sparse.linalg import svds

    return np.sort(svds(in_scipy(data), COMPONENTS, tol=1e-2, rng=0)[1])[::-1]


def engine_neighbours(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        t = te.open(data / "tensor", engine=engine)
        return te.argtopk(t.T @ t, NEIGHBOURS)[1]


def topn_neighbours(data: Data) -> Any:
    from sparse_dot_topn import sp_matmul_topn

    matrix = scipy.sparse.csr_matrix(in_scipy(data))
    return sp_matmul_topn(matrix.T.tocsr(), matrix, NEIGHBOURS, sort=True, n_threads=2)


def best_values(result: Any, data: Data) -> Iterator[tuple[np.ndarray]]:
    """Yield the best values of each row. Indices are not compared, as ties may be settled in other ways."""
    if not isinstance(result, np.ndarray):
        values = np.zeros((result.shape[0], NEIGHBOURS), result.dtype)
        values[np.arange(NEIGHBOURS) < np.diff(result.indptr)[:, None]] = result.data
        result = values
    yield (result.ravel(),)


def engine_tucker(data: Data) -> float:
    with new_engine(data) as engine:
        t = te.open(data / "tensor", engine=engine)
        return te.tucker(t, TUCKER_RANKS, seed=0, max_iter=TUCKER_ITERATIONS, tol=0).fit


@functools.cache
def in_pyttb(data: Data) -> Any:
    import pyttb

    coords, values = te.open(data / "tensor").blocks().collect()
    return pyttb.sptensor(coords, values.astype(float)[:, None], data.shape)


def pyttb_tucker(data: Data) -> float:
    import pyttb

    np.random.seed(0)
    return pyttb.tucker_als(in_pyttb(data), TUCKER_RANKS, 0, TUCKER_ITERATIONS, printitn=0)[2]["fit"]


@functools.cache
def first_factors(data: Data) -> list[np.ndarray]:
    return [np.random.default_rng(size).random((size, RANK)) for size in data.shape]


def engine_cp(data: Data) -> float:
    with new_engine(data) as engine:
        t = te.open(data / "tensor", engine=engine)
        return te.cp_als(t, RANK, init=first_factors(data), max_iter=ITERATIONS, tol=0).fit


@numba.njit(parallel=True, fastmath=True, cache=True)
def bare_mttkrp(targets: Any, lefts: Any, rights: Any, values: Any, left: Any, right: Any, out: Any) -> None:
    """Compute an MTTKRP in memory. Each thread adds its share of the entries to an array of its own."""
    for thread in numba.prange(len(out)):
        own = out[thread]
        for i in range(len(values) * thread // len(out), len(values) * (thread + 1) // len(out)):
            target, a, b, value = targets[i], lefts[i], rights[i], values[i]
            for r in range(left.shape[1]):
                own[target, r] += value * left[a, r] * right[b, r]


@functools.cache
def in_arrays(data: Data) -> tuple[np.ndarray, np.ndarray]:
    coords, values = te.open(data / "tensor").blocks().collect()
    first_factors(data)
    return np.ascontiguousarray(coords.T, np.uint32), values


def bare_cp(data: Data) -> float:
    (coords, values), factors = in_arrays(data), list(first_factors(data))
    grams, squares = [each.T @ each for each in factors], np.square(values, dtype=float).sum()
    for _ in range(ITERATIONS):
        for mode, (a, b) in enumerate([(1, 2), (0, 2), (0, 1)]):
            parts = np.zeros((numba.get_num_threads(), data.shape[mode], RANK))
            bare_mttkrp(coords[mode], coords[a], coords[b], values, factors[a], factors[b], parts)
            factor = (product := parts.sum(axis=0)) @ np.linalg.pinv(others := grams[a] * grams[b])
            inner, gram = np.vdot(product, factor), factor.T @ factor
            lengths = np.sqrt(gram.diagonal())
            factor /= lengths
            factors[mode], grams[mode] = factor, gram / np.outer(lengths, lengths)
    return 1 - np.sqrt((squares + np.vdot(gram, others) - 2 * inner) / squares)


def engine_long_cp(data: Data) -> None:
    out = data.folder / f"factors-{time.monotonic_ns()}"
    with new_engine(data, "256MiB") as engine:
        te.cp_als(te.open(data / "tensor", engine=engine), RANK, seed=0, max_iter=1, tol=0, out=out)
    shutil.rmtree(out)


def contenders(ours: Any, passes: int, *peers: Contender, answer: Any = whole, load: Any = None) -> list[Contender]:
    return [
        Contender("tensor_engine, from disk", ours, answer, load, ["tensor"]),
        *peers,
        Contender(f"floor: {passes} x reading", partial(reading_floor, passes), reads=["tensor"]),
    ]


#: The contenders, and how far their answers may differ.
JOBS = {
    "pca": (
        contenders(
            engine_pca,
            2,
            Contender("scanpy, ARPACK", partial(scanpy_pca, "arpack"), whole, for_scanpy),
            Contender("scanpy, covariance", partial(scanpy_pca, "covariance_eigh"), whole, for_scanpy),
            load=chosen_columns,
        ),
        1e-3,
    ),
    "svd": (contenders(engine_svd, 1, Contender("scipy svds", scipy_svd, whole, in_scipy)), 1e-4),
    "neighbours": (
        contenders(
            engine_neighbours,
            1,
            Contender("sparse_dot_topn", topn_neighbours, best_values, in_scipy),
            answer=best_values,
        ),
        1e-6,
    ),
    "tucker": (contenders(engine_tucker, 1, Contender("pyttb", pyttb_tucker, whole, in_pyttb)), 2e-2),
    "cp": (contenders(engine_cp, 1, Contender("bare kernel", bare_cp, whole, in_arrays), load=first_factors), 1e-6),
}


def prepare(job: str, folder: Path, scale: float) -> Data:
    if job in ("pca", "svd"):
        return stored_matrix(folder, generators.counts(scale))
    if job == "neighbours":
        return stored_matrix(folder, generators.ratings(scale))
    if job == "tucker":
        return stored_events(folder, (int(TUCKER_SIZE * scale**0.5),) * 3, int(1e6 * scale))
    return stored_events(folder, CP_SHAPE if job == "cp" or scale < 0.01 else LONG_SHAPE, int(1e7 * scale))


def main() -> None:
    options = arguments(__doc__, 5e7, [*JOBS, "long-cp"])
    for job in options.jobs:
        with workspace(options.folder) as folder:
            warm_up, data = (
                prepare(job, folder / "warm-up", 0.003),
                prepare(job, folder / "large", options.entries / 5e7),
            )
            title = f"{job}, {data.count:,} entries in {data.shape}"
            if job in JOBS:
                compare(title, JOBS[job][0], warm_up, data, options.rounds, JOBS[job][1])
            else:
                found = measure(Contender("", engine_long_cp, reads=["tensor"]), warm_up, data)
                print(f"\n{title}, in 256 MiB: {found.seconds:.1f} s, peak {found.peak / MIB:,.0f} MiB")


if __name__ == "__main__":
    main()
