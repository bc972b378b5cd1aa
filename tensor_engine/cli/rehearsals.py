"""Small jobs that between them call the kernels that real jobs call, so that running them fills the cache.

A kernel is compiled for each combination of types that it is given, and only a real call knows those. To cover a new
kernel, add a call that reaches it to one of these functions, or add a function to `REHEARSALS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import tensor_engine as te
from tensor_engine.model import Array

#: The keys of the first matrix take 32 bits, and those of the second take 64.
SHAPES = (20_000, 2_000), (150_000, 30_000)
#: The rehearsals fit in the first budget. The second is so small that sorts of `_MANY` entries spill and merge.
BUDGETS = "512MiB", "16MiB"
_MANY, _FEW = 600_000, 20_000


@dataclass(frozen=True)
class Case:
    """A case holds the settings for small jobs that are run only so that their kernels get compiled.

    It has the shape and the value type of their data, a folder for it, and two engines, of which `tight` has a small
    budget.
    """

    shape: tuple[int, int]
    dtype: str
    folder: Path
    engine: te.Engine
    tight: te.Engine

    def points(self, shape: tuple[int, ...], count: int) -> Array:
        """Return random points that crowd toward the origin, so that some rows are long and others short."""
        return (np.random.default_rng(count).random((count, len(shape))) ** 4 * shape).astype(np.int64)

    def tensor(self, name: str, shape: tuple[int, ...], count: int) -> te.SparseTensor:
        """Build a tensor of this `shape` from `count` random points with values from 1 to 7, and return it.

        It is stored under `name` in this case's folder. The values of a point that comes twice are added.
        """
        values = (np.arange(count) % 7 + 1).astype(self.dtype)
        return te.from_coords(self.points(shape, count), values, shape, store=self.folder / name, engine=self.engine)

    @cached_property
    def matrix(self) -> te.SparseTensor:
        return self.tensor("matrix", self.shape, _MANY)

    @cached_property
    def small(self) -> te.SparseTensor:
        """Return a matrix with few entries, for jobs whose work grows faster than their input."""
        return self.tensor("small", self.shape, _FEW)

    @cached_property
    def cube(self) -> te.SparseTensor:
        return self.tensor("cube", (self.shape[0] // 10, self.shape[1] // 10, 200), _FEW)


def _sorts(case: Case) -> None:
    shape = (*case.shape, 50)
    points = case.points(shape, 2 * _MANY)
    for number, engine in enumerate([case.engine, case.tight]):
        te.sorted_coords(points, shape, engine=engine).collect()
        te.from_coords(points, np.ones(len(points), case.dtype), shape, engine=engine).persist()
        case.matrix.T.save(case.folder / f"transposed-{number}", engine=engine)
    case.cube.transpose(2, 0, 1).persist()
    case.small[:, case.points(case.shape, 500)[:, 1]].persist()
    case.matrix[:, np.arange(case.shape[1]) * 7 % case.shape[1]].persist()
    te.concatenate([case.small, case.small]).persist()
    case.matrix[5, 5], case.matrix[5].todense()


def _reductions(case: Case) -> None:
    matrix = case.matrix
    logged = np.log1p(matrix.map_stored(np.divide, matrix.sum(axis=1, keepdims=True)) * 1e4)
    for axis in 0, 1:
        te.persist(matrix.sum(axis), matrix.max(axis), matrix.var(axis), logged.mean(axis), logged.var(axis))
    matrix.sum()
    matrix.groupby(0, np.arange(case.shape[0]) % 10).sum().persist()
    (matrix * (matrix > 2) + matrix).persist()


def _products(case: Case) -> None:
    dtype = "float32" if case.dtype == "float32" else "float64"
    for matrix in case.matrix, case.matrix.T:
        for columns in (), (3,), (50,):
            matrix @ np.ones((matrix.shape[1], *columns), dtype)
    similar = case.small.T @ case.small
    similar.persist()
    te.argtopk(similar, 5, exclude="diagonal")
    te.topk(case.small, 5)
    te.matmul(np.ones((case.shape[0], 3), dtype), np.ones((3, case.shape[1]), dtype), mask=case.small).persist()


def _factors(case: Case) -> None:
    te.pca(case.matrix[:, :200], 3, seed=0)
    te.pca(case.matrix[:40, :40], 3, seed=0)
    te.svd(case.small, 2, seed=0, tol=0.1)
    te.cp_als(case.cube, 3, seed=0, max_iter=2, nonnegative=True)
    te.cp_als(case.cube, 3, seed=0, max_iter=2, missing="unstored", l2=1.0)
    te.tucker(case.cube, (2, 2, 2), seed=0, max_iter=2)


def _fibres(case: Case) -> None:
    for axis in 0, 1:
        te.median(case.small, axis).persist()
    narrow = case.small[:, :50]
    te.rank_test(narrow, 0, np.arange(case.shape[0]) % 3)
    te.persist(narrow.cumsum(1), (windows := narrow.rolling({1: 3}, min_periods=1)).sum(), windows.max())


def _graphs(case: Case) -> None:
    edges = case.tensor("edges", (case.shape[0], case.shape[0]), _FEW)
    te.graph.pagerank(edges, tol=0.1)
    te.graph.connected_components(edges)
    te.graph.shortest_paths(edges, 0)
    te.graph.triangles(edges)


def _tables(case: Case) -> None:
    import pandas as pd

    users, items = case.points(case.shape, 5 * _FEW).T.astype(str)
    times = np.datetime64("2026-01-01", "s") + 25 * np.arange(len(users))
    table = pd.DataFrame({"time": times, "user": users, "item": items, "value": np.ones(len(users), case.dtype)})
    table.to_parquet(path := case.folder / "table.parquet")
    options: dict[str, Any] = {"dims": ["time", "user", "item"], "bins": {"time": "1D"}, "engine": case.engine}
    for value in None, "value":
        events = te.from_table(path, values=value, store=case.folder / f"events-{value}", **options)
        events = events.append(te.from_table(table[-1000:], values=value, **options))
        events.sum("time").sel(user=users[:5]).persist()
    te.from_table(table, ["value"], bins={"value": [0.0, 1.0, 2.0]}, engine=case.engine)


def _files(case: Case) -> None:
    for name in "matrix.mtx", "matrix.npz":
        te.write(case.small, case.folder / name)
        te.read(case.folder / name, engine=case.engine).persist()
    if find_spec("h5py"):
        labels = {dim: np.arange(size).astype(str) for dim, size in zip(("obs", "var"), case.shape, strict=True)}
        te.write(case.small.with_labels(labels, dims=list(labels)), case.folder / "matrix.h5ad")
        te.read(case.folder / "matrix.h5ad", labels=True, engine=case.engine).persist()
    for sparse_format in "csr", "dense":
        next(iter(te.JointLoader([case.small], batch_size=256, sparse_format=sparse_format, engine=case.engine)))
    if find_spec("scipy"):
        case.small.tocsr()


def _grids(case: Case) -> None:
    import zarr

    group, shape = zarr.create_group(case.folder / "grid.zarr"), (60, 80)
    y, x = np.indices(shape)
    arrays = {"y": y[:, 0] / 2, "x": x[0] ** 1.1, "lat": y / 2 + x / 10, "lon": x / 2, "field": y.astype(case.dtype)}
    for name, data in arrays.items():
        dims = ["y", "x"] if data.ndim == 2 else [name]
        group.create_array(name, data=data, chunks=(20,) * data.ndim, dimension_names=dims)
    points = case.points((50, 70), _MANY)
    for source, engine in (group["field"], case.engine), (group["field"], case.tight), (arrays["field"], case.engine):
        te.sorted_values(source, points, engine=engine).collect()
        te.gather(source, points, engine=engine).collect()
        te.gather(source, points[:_FEW], window=(3, 3), engine=engine).collect()
    for names in [("y", "x"), ("lat", "lon")][: 2 if find_spec("scipy") else 1]:
        rows = dict(zip(names, points[:_FEW].T / 4 + 10, strict=True))
        for method in "nearest", "linear":
            options: dict[str, Any] = {"variables": ["field"], "on": dict(zip(names, names, strict=True))}
            te.sample(group, rows, method=method, outside="drop", engine=case.engine, **options).collect()


REHEARSALS: dict[str, Callable[[Case], None]] = {
    "sorts": _sorts,
    "reductions": _reductions,
    "products": _products,
    "factors": _factors,
    "fibres": _fibres,
    "graphs": _graphs,
    "tables": _tables,
    "files": _files,
    "grids": _grids,
}
