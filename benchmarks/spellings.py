"""Counts that are normalised, weighted and scaled as in NumPy, beside `map_stored` by hand and beside scanpy."""

import functools
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from benchmarks import data as make
from benchmarks.algebra import whole
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, reading, workspace
from benchmarks.skewed import ENTRIES, engine_does, engine_saves, in_scipy, prepare
from benchmarks.stored import new_engine

GENES, COMPONENTS, LIMIT = 2_000, 50, 10
THETA = 100  # the overdispersion that scanpy assumes for Pearson residuals


def normalised(t: Any) -> Any:
    return np.log1p(t / t.sum(axis=1, keepdims=True) * 1e4)


def normalised_by_hand(t: Any) -> Any:
    return np.log1p(t.map_stored(np.divide, t.sum(axis=1, keepdims=True)) * 1e4)


def _idf(t: Any) -> Any:
    return np.log1p(len(t) / (1 + t.count_nonzero(axis=0)))


def tf_idf(t: Any) -> Any:
    return t * _idf(t)


def tf_idf_by_hand(t: Any) -> Any:
    return t.map_stored(np.multiply, _idf(t))


def _damping(t: Any) -> Any:
    lengths = t.sum(axis=1, keepdims=True).persist()
    return 1.2 * (0.25 + 0.75 * lengths / lengths.mean())


def bm25(t: Any) -> Any:
    return _idf(t) * t * 2.2 / (t + _damping(t))


def bm25_by_hand(t: Any) -> Any:
    return (t.map_stored(np.multiply, _idf(t)) * 2.2).map_stored(np.divide, t.map_stored(np.add, _damping(t)))


def _bm25_weights(counts: np.ndarray, idf: np.ndarray, damping: np.ndarray) -> np.ndarray:
    return idf * counts * 2.2 / (counts + damping)


def bm25_in_one_function(t: Any) -> Any:
    return t.map_stored(_bm25_weights, _idf(t), _damping(t))


def column_means(spelling: Callable[[Any], Any], t: Any) -> Any:
    return spelling(t).mean(axis=0)


def stored_sums(store: str, data: Data) -> Iterator[Any]:
    saved = te.open(store)
    yield (np.r_[saved.nnz, saved.sum(axis=0).todense(), saved.sum(axis=1).todense()],)


def weighing(saves: bool, *spellings: Callable[[Any], Any]) -> list[Contender]:
    names = "as in NumPy", "with map_stored", "with one function in map_stored"
    run, answer = (engine_saves, stored_sums) if saves else (engine_does, whole)
    return reading(
        ["tensor"],
        *(
            Contender(name, partial(run, spelling if saves else partial(column_means, spelling)), answer)
            for name, spelling in zip(names, spellings, strict=False)
        ),
    )


def prepare_logged(folder: Path, scale: float) -> Data:
    """Store the counts, their normalised logarithms, and the genes that vary most in those."""
    data = prepare(folder, make.counts(scale))
    logged = normalised(te.open(data / "tensor")).save(data / "logged")
    np.save(data / "genes.npy", np.sort(np.argsort(logged.var(axis=0).todense())[-GENES:]))
    return data


@functools.cache
def counts_in_anndata(data: Data) -> Any:
    import anndata
    import scipy.sparse

    return anndata.AnnData(scipy.sparse.csr_matrix(in_scipy(data)))


@functools.cache
def logged_in_anndata(data: Data) -> Any:
    return te.open(data / "logged").to_anndata()


def engine_components(data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        x = te.open(data / "logged", engine=engine)[:, np.load(data / "genes.npy")]
        scaled = ((x - x.mean(axis=0)) / x.std(axis=0, ddof=1)).clip(-LIMIT, LIMIT)
        return te.pca(scaled, COMPONENTS, seed=0).explained_variance


def scanpy_components(solver: str | None, data: Data) -> np.ndarray:
    import scanpy

    chosen = logged_in_anndata(data)[:, np.load(data / "genes.npy")].copy()
    scanpy.pp.scale(chosen, max_value=LIMIT)
    scanpy.pp.pca(chosen, COMPONENTS, svd_solver=solver)
    return chosen.uns["pca"]["variance"]


def residual_variances(t: Any) -> np.ndarray:
    """Return them for all genes. scanpy gives zero for a gene without counts, where the formula gives NaN."""
    cells, genes = t.sum(axis=1, keepdims=True), t.sum(axis=0, keepdims=True)
    expected = cells * genes / genes.sum(keepdims=True)
    residuals = ((t - expected) / np.sqrt(expected + expected**2 / THETA)).clip(-(len(t) ** 0.5), len(t) ** 0.5)
    return np.nan_to_num(residuals.var(axis=0).todense())


def scanpy_residual_variances(data: Data) -> np.ndarray:
    import scanpy

    options = {"flavor": "pearson_residuals", "n_top_genes": GENES, "check_values": False, "inplace": False}
    found = scanpy.experimental.pp.highly_variable_genes(counts_in_anndata(data), theta=THETA, **options)
    return found["residual_variances"].to_numpy()


SPELLINGS = {
    "normalise": (normalised, normalised_by_hand),
    "tf-idf": (tf_idf, tf_idf_by_hand),
    "bm25": (bm25, bm25_by_hand, bm25_in_one_function),
}
#: Each job's contenders, and the tolerance of their answers.
JOBS = {
    **{f"{name}-means": (weighing(False, *each), 1e-5) for name, each in SPELLINGS.items()},
    **{f"{name}-saved": (weighing(True, *each), 1e-5) for name, each in SPELLINGS.items()},
    "components": (
        [
            Contender("tensor_engine", engine_components, whole, reads=["logged"]),
            Contender("scanpy, in memory", partial(scanpy_components, None), whole, logged_in_anndata),
            Contender(
                "scanpy, covariance_eigh", partial(scanpy_components, "covariance_eigh"), whole, logged_in_anndata
            ),
        ],
        1e-3,
    ),
    "residuals": (
        [
            Contender("tensor_engine", partial(engine_does, residual_variances), whole, reads=["tensor"]),
            Contender("scanpy, in memory", scanpy_residual_variances, whole, counts_in_anndata),
        ],
        1e-4,
    ),
}


def main() -> None:
    options = arguments(__doc__, ENTRIES, JOBS)
    with workspace(options.folder) as folder:
        warm_up, data = (
            prepare_logged(folder / "warm-up", 0.02),
            prepare_logged(folder / "data", options.entries / ENTRIES),
        )
        for job in options.jobs:
            contenders, tolerance = JOBS[job]
            compare(
                f"{job}, {data.count:,} entries in {data.shape}", contenders, warm_up, data, options.rounds, tolerance
            )
            for output in data.folder.glob("out-*"):
                shutil.rmtree(output)


if __name__ == "__main__":
    main()
