"""Skewed data from a store, beside peers that hold it in memory: counts, ratings and events.

`--entries` is about the number in the counts matrix, and the other inputs are scaled with it.
"""

import functools
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import tensor_engine as te
from benchmarks import data as make
from benchmarks import floors
from benchmarks.algebra import dense, whole
from benchmarks.data import Data
from benchmarks.harness import Contender, arguments, compare, reading, workspace
from benchmarks.main_job import distinct, from_coords, from_offsets
from benchmarks.stored import new_engine, new_store, seconds, write_floor

COLUMNS = 50
ENTRIES = 5e7
CELLS = 10_000  # This many cells are looked up one by one.


def prepare(folder: Path, matrix: Any) -> Data:
    data = Data(folder, matrix.shape, matrix.nnz)
    scipy.sparse.save_npz(data / "matrix.npz", matrix, compressed=False)
    te.asarray(matrix).save(data / "tensor")
    return data


def prepare_events(folder: Path, count: int) -> Data:
    data = Data(folder, make.EVENTS_SHAPE, count)
    make.write_npy(data / "points.npy", make.events(count), (count, 3), "int32")
    return data


@functools.cache
def in_scipy(data: Data) -> Any:
    operands(data)
    return scipy.sparse.load_npz(data / "matrix.npz")


def operands(data: Data) -> None:
    for rows in data.shape:
        dense((rows, COLUMNS), "float32")


def engine_does(operation: Callable[[Any], Any], data: Data) -> Any:
    with new_engine(data) as engine:
        result = operation(te.open(data / "tensor", engine=engine))
        return result.todense() if isinstance(result, te.SparseTensor) else result


def engine_saves(operation: Callable[[Any], Any], data: Data) -> str:
    with new_engine(data) as engine:
        operation(te.open(data / "tensor", engine=engine)).save(store := new_store(data))
    return store


def scipy_does(operation: Callable[[Any], Any], data: Data) -> Any:
    return operation(in_scipy(data))


def reading_floor(data: Data) -> None:
    floors.read_bytes(data / "tensor")


def saving_floor(data: Data) -> None:
    reading_floor(data)
    write_floor(data)


def store_entries(store: str, data: Data) -> Iterator[Any]:
    return ((*coords.T, values) for coords, values in te.open(store).blocks())


def csr_entries(matrix: Any, data: Data) -> Iterator[Any]:
    matrix.sort_indices()
    entries = matrix.tocoo()
    yield entries.row.astype(np.int64), entries.col.astype(np.int64), entries.data


def beside_scipy(operation: Callable[[Any], Any], peer: Callable[[Any], Any] | None = None) -> list[Contender]:
    return [
        Contender("tensor_engine", partial(engine_does, operation), whole, operands, ["tensor"]),
        Contender("peer, in memory", partial(scipy_does, peer or operation), whole, in_scipy),
        Contender("floor", reading_floor, reads=["tensor"]),
    ]


def saved_beside_scipy(operation: Callable[[Any], Any], peer: Callable[[Any], Any]) -> list[Contender]:
    return [
        Contender("tensor_engine, saved", partial(engine_saves, operation), store_entries, reads=["tensor"]),
        Contender("scipy, in memory", partial(scipy_does, peer), csr_entries, in_scipy),
        Contender("floor", saving_floor, reads=["tensor"]),
    ]


def total(axis: int, matrix: Any) -> Any:
    return matrix.sum(axis=axis)


def times(row: tuple[int, ...], matrix: Any) -> Any:
    return matrix @ dense((matrix.shape[1], *row), "float32")


def transposed_times(matrix: Any) -> Any:
    return times((COLUMNS,), matrix.T)


def engine_moments(counts: Any) -> np.ndarray:
    logged = np.log1p(counts.map_stored(np.multiply, 1e4 / counts.sum(axis=1, keepdims=True)))
    return np.concatenate([each.todense() for each in te.persist(logged.mean(axis=0), logged.var(axis=0))])


def usual_moments(counts: Any) -> np.ndarray:
    from sklearn.preprocessing import normalize
    from sklearn.utils.sparsefuncs import mean_variance_axis

    return np.concatenate(mean_variance_axis((normalize(counts, "l1") * 1e4).log1p(), 0))


def sklearn_moments(counts: Any) -> np.ndarray:
    """Return the columns' means and variances after normalising. Only the values are copied, and the rest is
    in place.
    """
    from sklearn.utils.sparsefuncs import mean_variance_axis

    values = np.repeat(1e4 / counts.sum(axis=1), np.diff(counts.indptr))
    np.log1p(np.multiply(values, counts.data, out=values), out=values)
    return np.concatenate(
        mean_variance_axis(scipy.sparse.csr_array((values, counts.indices, counts.indptr), counts.shape), 0)
    )


def scipy_transpose(matrix: Any) -> Any:
    return matrix.tocsc().T


def copied(matrix: Any) -> Any:
    return matrix.copy()


def to_csr(tensor: Any) -> Any:
    return tensor.tocsr()


@functools.cache
def some_cells(data: Data) -> list[tuple[int, int]]:
    """Return random points, every other one of which is stored."""
    matrix, random = in_scipy(data), np.random.default_rng(0)
    points, entries = random.integers(0, data.shape, (CELLS, 2)), random.integers(0, matrix.nnz, CELLS // 2)
    points[::2, 0], points[::2, 1] = matrix.indptr.searchsorted(entries, "right") - 1, matrix.indices[entries]
    return list(map(tuple, points.tolist()))


def cells_of(data: Data, matrix: Any) -> np.ndarray:
    return np.array([matrix[point] for point in some_cells(data)])


def looks_up(does: Callable[[Any, Data], Any], data: Data) -> Any:
    return does(partial(cells_of, data), data)


def gram(matrix: Any) -> Any:
    return matrix.T @ matrix


def scipy_gram(matrix: Any) -> Any:
    """Return ``matrix.T @ matrix`` by rows. scipy gives it by columns, but it is symmetric. Indices stay unsorted."""
    return gram(matrix).T


def engine_sort(data: Data) -> Iterator[np.ndarray]:
    with new_engine(data) as engine:
        yield from te.sorted_coords(data / "points.npy", data.shape, engine=engine)


@functools.cache
def in_polars(data: Data) -> Any:
    import polars as pl

    return pl.from_numpy(np.load(data / "points.npy"), list("ijk")).rechunk()


def polars_sort(data: Data) -> Iterator[np.ndarray]:
    """Yield the sorted, distinct offsets. Dropping repeats after the sort is Polars' fastest way."""
    import polars as pl

    i, j, k = (pl.col(name).cast(pl.Int64) for name in "ijk")
    offsets = in_polars(data).lazy().select((i * data.shape[1] + j) * data.shape[2] + k).collect(engine="streaming")
    yield distinct(offsets.to_series().sort().to_numpy())


def sort_floor(data: Data) -> None:
    floors.read_bytes(data / "points.npy")
    floors.fill_coords(data.count)


#: Each job's input, contenders and tolerance. The peers add up in single precision.
JOBS = {
    "column-sums": ("counts", beside_scipy(partial(total, 0)), 1e-6),
    "row-sums": ("counts", beside_scipy(partial(total, 1)), 1e-6),
    "vector": ("counts", beside_scipy(partial(times, ())), 1e-4),
    "moments": (
        "counts",
        [
            *beside_scipy(engine_moments, sklearn_moments),
            Contender("peer, by the usual calls", partial(scipy_does, usual_moments), whole, in_scipy),
        ],
        1e-3,
    ),
    "dense": ("counts", beside_scipy(partial(times, (COLUMNS,))), 1e-4),
    "transposed-dense": ("counts", beside_scipy(transposed_times), 1e-3),
    "transpose": ("counts", saved_beside_scipy(np.transpose, scipy_transpose), 0),
    "tocsr": (
        "counts",
        [
            Contender("tensor_engine", partial(engine_does, to_csr), csr_entries, reads=["tensor"]),
            Contender("a copy of the CSR matrix", partial(scipy_does, copied), csr_entries, in_scipy),
        ],
        0,
    ),
    "cell": (
        "counts",
        [
            Contender("tensor_engine", partial(looks_up, engine_does), whole, some_cells, ["tensor"]),
            Contender("scipy, in memory", partial(looks_up, scipy_does), whole, some_cells),
        ],
        0,
    ),
    "product": ("ratings", saved_beside_scipy(gram, scipy_gram), 0),
    "events": (
        "events",
        reading(
            ["points.npy"],
            Contender("sorted_coords", engine_sort, from_coords),
            Contender("Polars, in memory", polars_sort, from_offsets, in_polars),
            Contender("floor", sort_floor),
        ),
        0,
    ),
}
INPUTS: dict[str, Callable[[Path, float], Data]] = {
    "counts": lambda folder, scale: prepare(folder, make.counts(scale)),
    "ratings": lambda folder, scale: prepare(folder, make.ratings(scale)),
    "events": lambda folder, scale: prepare_events(folder, int(1e8 * scale)),
}


def slices(data: Data, rounds: int) -> None:
    """Time reading one column and 100 single rows in this process, and print the size of the store."""
    matrix, rows = in_scipy(data), np.random.default_rng(0).integers(0, data.shape[0], 100).tolist()
    with new_engine(data) as engine:
        tensor = te.open(data / "tensor", engine=engine)
        cases = {
            "one column": (lambda: tensor[:, 7].todense(), matrix[:, [7]].toarray()[:, 0]),
            "100 single rows": (lambda: [tensor[row].todense() for row in rows], matrix[rows].toarray()),
        }
        for name, (read, expected) in cases.items():
            np.testing.assert_array_equal(read(), expected)
            print(f"{name}: {statistics.median(seconds(read) for _ in range(rounds)):.3f} s")
        tensor.astype(np.uint32).save(data / "integers", overwrite=True)
    for name in "tensor", "integers":
        print(
            f"{name}: {sum(file.stat().st_size for file in floors.files_of(data / name)) / data.count:.2f} B an entry"
        )


def main() -> None:
    options = arguments(__doc__, ENTRIES, [*JOBS, "slices"])
    with workspace(options.folder) as folder:

        @functools.cache
        def made(name: str, scale: float) -> Data:
            return INPUTS[name](folder / f"{name}-{scale}", scale)

        for job in options.jobs:
            if job == "slices":
                slices(made("counts", options.entries / ENTRIES), options.rounds)
                continue
            name, contenders, tolerance = JOBS[job]
            warm_up, data = made(name, 0.02), made(name, options.entries / ENTRIES)
            compare(
                f"{job}, {data.count:,} entries in {data.shape}", contenders, warm_up, data, options.rounds, tolerance
            )
            for output in data.folder.glob("out-*"):
                shutil.rmtree(output) if output.is_dir() else output.unlink()


if __name__ == "__main__":
    main()
