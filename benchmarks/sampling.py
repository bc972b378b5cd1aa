"""Sampling a weather grid at observations, gathering points and windows, binning, and writing Parquet."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
import zarr
from scipy.spatial import cKDTree

import tensor_engine as te
from benchmarks import data as make
from benchmarks import floors, main_job
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, arguments, compare, measure, reading, workspace

SHAPE, CHUNKS, WINDOW = (259, 721, 1440), (24, 181, 240), (3, 5, 5)
DIMS, VARIABLES, START = ("time", "lat", "lon"), ("heat", "wind"), np.datetime64("2026-01-01", "ns")
CURVED_SHAPE, CURVED_CHUNKS = (269, 1000, 1000), (24, 250, 250)
PLACES = 2000


def write_grid(path: str, shape: tuple[int, ...]) -> None:
    """Write a grid of hourly float32 fields in lz4 chunks, with latitudes that descend."""
    hours = START + np.arange(shape[0]).astype("m8[h]")
    coords = hours, np.linspace(90, -90, shape[1]), np.linspace(0, 360, shape[2], endpoint=False)
    xr.Dataset(coords=dict(zip(DIMS, coords, strict=True))).to_zarr(path, consolidated=False)
    write_fields(path, shape, CHUNKS, DIMS)


def write_fields(path: str, shape: tuple[int, ...], chunks: tuple[int, ...], dims: tuple[str, ...]) -> None:
    random, codec = np.random.default_rng(1), zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    for name in VARIABLES:
        array = zarr.create_array(
            path, name=name, shape=shape, chunks=chunks, dtype="f4", compressors=codec, dimension_names=dims
        )
        for start in range(0, shape[0], chunks[0]):
            array[start : start + chunks[0]] = 280 + random.random((min(chunks[0], shape[0] - start), *shape[1:]), "f4")


def observations(shape: tuple[int, ...], count: int) -> Iterator[list[np.ndarray]]:
    """Yield unsorted observations at random times, scattered by a degree around places that follow Zipf's law."""
    random = np.random.default_rng(0)
    lats, lons, shares = random.uniform(-60, 70, PLACES), random.uniform(10, 350, PLACES), 1 / np.arange(1, PLACES + 1)
    for start in range(0, count, 2**20):
        rows = min(2**20, count - start)
        places = random.choice(PLACES, rows, p=shares / shares.sum())
        times = START + random.integers(0, (shape[0] - 1) * 3600, rows).astype("m8[s]")
        yield [
            start + np.arange(rows),
            times,
            random.normal(lats[places]),
            random.normal(lons[places]),
            random.random(rows, "f4"),
        ]


def write_points(data: Data, name: str, count: int) -> None:
    make.write_parquet(data / name, observations(data.shape, count), ["id", *DIMS, "reading"])


def prepare(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    data = Data(folder, shape, count)
    write_grid(data / "grid.zarr", shape)
    write_points(data, "points.parquet", count)
    _, times, lats, lons, _ = next(observations(shape, max(100, count // 200)))
    cells = (times - START) / np.timedelta64(1, "h"), (90 - lats) / 180 * shape[1], lons / 360 * shape[2]
    np.save(data / "corners.npy", np.stack(cells, axis=1).astype(np.int64).clip(0, np.subtract(shape, WINDOW)))
    return data


def curved_degrees(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places at positions from 0 to 1 on a rotated grid, which is 50 degrees wide and spans the dateline."""
    x, y, z = unit_vectors(50 * rows - 25, 50 * columns - 25).T
    x, z = (x - z) / np.sqrt(2), (x + z) / np.sqrt(2)
    return np.degrees(np.arcsin(z)), np.degrees(np.arctan2(-y, -x))


def unit_vectors(lats: np.ndarray, lons: np.ndarray) -> np.ndarray:
    lats, lons = np.radians(lats), np.radians(lons)
    radii = np.cos(lats)
    return np.stack([radii * np.cos(lons), radii * np.sin(lons), np.sin(lats)], axis=1)


def prepare_curved(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    """Write a curvilinear grid, and points that are spread evenly over it in no order."""
    data, random = Data(folder, shape, count), np.random.default_rng(2)
    positions = np.meshgrid(*(np.linspace(0, 1, size) for size in shape[1:]), indexing="ij")
    places = zip(DIMS[1:], curved_degrees(*map(np.ravel, positions)), strict=True)
    coords = {name: (("y", "x"), each.reshape(shape[1:])) for name, each in places}
    hours = START + np.arange(shape[0]).astype("m8[h]")
    xr.Dataset(coords={"time": hours, **coords}).to_zarr(data / "grid.zarr", consolidated=False)
    write_fields(data / "grid.zarr", shape, CURVED_CHUNKS, ("time", "y", "x"))
    blocks = (
        [ids, times, *curved_degrees(*random.random((2, len(ids)))), readings]
        for ids, times, _, _, readings in observations(shape, count)
    )
    make.write_parquet(data / "points.parquet", blocks, ["id", *DIMS, "reading"])
    return data


def engine_of(data: Data) -> te.Engine:
    return te.Engine(memory=main_job.MEMORY, scratch=data.folder, progress=False)


def remove_output(data: Data) -> None:
    Path(data / "out.parquet").unlink(missing_ok=True)


def engine_sample(method: str, points: str, data: Data) -> None:
    with engine_of(data) as engine:
        te.sample(data / "grid.zarr", data / points, method=method, engine=engine).to_parquet(
            data / "out.parquet", overwrite=True
        )


def xarray_sample(method: str, points: str, data: Data, is_lazy: bool = False) -> None:
    table = pq.read_table(data / points)
    grid = xr.open_zarr(data / "grid.zarr", consolidated=False, chunks={} if is_lazy else None)
    grid, places = grid if is_lazy else grid.load(), {dim: xr.Variable("row", table[dim].to_numpy()) for dim in DIMS}
    found = (grid.sel(places, method="nearest") if method == "nearest" else grid.interp(places)).compute()
    write_sampled(table, found, data)


def tree_sample(data: Data) -> None:
    table, grid = (
        pq.read_table(data / "points.parquet"),
        xr.open_zarr(data / "grid.zarr", consolidated=False, chunks=None).load(),
    )
    tree = cKDTree(unit_vectors(grid.lat.values.ravel(), grid.lon.values.ravel()), balanced_tree=False)
    cells = tree.query(unit_vectors(table["lat"].to_numpy(), table["lon"].to_numpy()), workers=-1)[1]
    hours = grid.indexes["time"].get_indexer(table["time"].to_numpy(), method="nearest")
    places = zip(("time", "y", "x"), (hours, *np.divmod(cells, grid.sizes["x"])), strict=True)
    fields = grid[list(VARIABLES)].drop_vars(DIMS, errors="ignore")
    write_sampled(table, fields.isel({dim: xr.Variable("row", each) for dim, each in places}), data)


def write_sampled(table: pa.Table, found: xr.Dataset, data: Data) -> None:
    for name in VARIABLES:
        table = table.append_column(name, pa.array(found[name].values))
    pq.write_table(table, data / "out.parquet", use_dictionary=False)


def sampled(result: None, data: Data) -> Iterator[list[np.ndarray]]:
    """Yield every 16th row of the output."""
    for batch in pq.ParquetFile(data / "out.parquet").iter_batches(columns=["id", *VARIABLES]):
        rows = np.stack([column.to_numpy() for column in batch.columns], axis=1)
        yield [rows[rows[:, 0] % 16 == 0]]


def _decode_chunks(folder: str) -> None:
    from numcodecs import blosc

    blosc.use_threads = False
    floors.on_all_cores(lambda path: len(blosc.decompress(path.read_bytes())), floors.files_of(folder))


def sample_floor(data: Data) -> None:
    floors.read_parquet(data / "points.parquet")
    for name in VARIABLES:
        _decode_chunks(data / f"grid.zarr/{name}/c")
    floors.write_like(data / "points.parquet", data / "out.parquet")


def engine_windows(data: Data) -> Iterator[np.ndarray]:
    with engine_of(data) as engine:
        yield from te.gather(data / "grid.zarr/heat", data / "corners.npy", window=WINDOW, engine=engine)


def tensorstore_windows(data: Data) -> Iterator[np.ndarray]:
    import tensorstore

    source = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{data / 'grid.zarr/heat'}"}).result()
    corners, offsets = np.load(data / "corners.npy").T, np.ogrid[tuple(map(slice, WINDOW))]
    yield (
        source.vindex[tuple(own[:, None, None, None] + each for own, each in zip(corners, offsets, strict=True))]
        .read()
        .result()
    )


def prepare_gather(folder: Path, shape: tuple[int, ...], count: int) -> Data:
    data = Data(folder, shape, count)
    make.write_npy(data / "points.npy", make.points(shape, count), (count, 3))
    make.write_source(data / "source.zarr", shape, main_job.CHUNKS)
    return data


def engine_gather(data: Data) -> Iterator[np.ndarray]:
    with engine_of(data) as engine:
        yield from te.gather(data / "source.zarr", data / "points.npy", engine=engine)


def numpy_gather(data: Data) -> Iterator[np.ndarray]:
    cells = zarr.open_array(data / "source.zarr")[...].reshape(-1)
    for points in np.array_split(np.load(data / "points.npy", mmap_mode="r"), max(1, data.count // 2**18)):
        yield cells.take(points @ [data.shape[1] * data.shape[2], data.shape[2], 1])


def gather_floor(data: Data) -> None:
    floors.read_bytes(data / "points.npy")
    _decode_chunks(data / "source.zarr/c")


def engine_bins(data: Data) -> tuple[np.ndarray, np.ndarray]:
    bins = {"lat": np.linspace(-90, 90, 721), "lon": np.linspace(0, 360, 1441)}
    with engine_of(data) as engine:
        values = {"mean": ("reading", "mean"), "count": ("reading", "count")}
        maps = te.from_table(data / "points.parquet", ["lat", "lon"], values, bins=bins, engine=engine)
        return maps["mean"].todense(), maps["count"].todense()


def duckdb_bins(data: Data) -> tuple[np.ndarray, np.ndarray]:
    cell = "(floor(lat * 4)::INTEGER + 360) * 1440 + floor(lon * 4)::INTEGER"
    with main_job.connect(data) as database:
        query = (
            f"SELECT {cell} AS cell, avg(reading) AS mean, count(*) AS n FROM '{data / 'points.parquet'}' GROUP BY 1"
        )
        found = database.sql(query).fetchnumpy()
    means, counts = np.zeros((720, 1440), "f4"), np.zeros((720, 1440), np.int64)
    means.flat[found["cell"]], counts.flat[found["cell"]] = found["mean"], found["n"]
    return means, counts


def engine_writes(workers: int | None, data: Data) -> None:
    with te.Engine(memory=main_job.MEMORY, scratch=data.folder, workers=workers, progress=False) as engine:
        te.write(te.open(data / "tensor", engine=engine), data / "out.parquet", overwrite=True)


def written(result: None, data: Data) -> Iterator[list[np.ndarray]]:
    for batch in pq.ParquetFile(data / "out.parquet").iter_batches():
        yield [column.to_numpy() for column in batch.columns]


def prepare_tensor(folder: Path, scale: float) -> Data:
    data = Data(folder, (matrix := make.counts(scale)).shape, matrix.nnz)
    te.asarray(matrix, store=data / "tensor")
    return data


def blocks(result: Any, data: Data) -> Iterator[list[np.ndarray]]:
    return ([block] for block in result)


def sampling(method: str, points: str, is_lazy: bool) -> list[Contender]:
    peer = f"xarray {'sel' if method == 'nearest' else 'interp'}, {'on dask' if is_lazy else 'in memory'}"
    return reading(
        ["grid.zarr", points],
        Contender("sample", partial(engine_sample, method, points), sampled, remove_output),
        Contender(peer, partial(xarray_sample, method, points, is_lazy=is_lazy), sampled, remove_output),
        *[Contender("floor", sample_floor, load=remove_output)] * (method == "nearest" and not is_lazy),
    )


JOBS = {
    "nearest": sampling("nearest", "points.parquet", False),
    "linear": sampling("linear", "points.parquet", False),
    "lazy-nearest": sampling("nearest", "points.parquet", True),
    "lazy-linear": sampling("linear", "points.parquet", True),
    "curvilinear": reading(
        ["grid.zarr", "points.parquet"],
        Contender("sample", partial(engine_sample, "nearest", "points.parquet"), sampled, remove_output),
        Contender("cKDTree, then xarray isel, in memory", tree_sample, sampled, remove_output),
        Contender("floor", sample_floor, load=remove_output),
    ),
    "windows": reading(
        ["grid.zarr/heat"],
        Contender("gather", engine_windows, blocks),
        Contender("TensorStore", tensorstore_windows, blocks),
    ),
    "bins": reading(
        ["points.parquet"],
        Contender("from_table", engine_bins, blocks),
        Contender("DuckDB, same limit", duckdb_bins, blocks),
    ),
    "parquet": reading(
        ["tensor"],
        Contender("te.write, all threads", partial(engine_writes, None), written, remove_output),
        Contender("te.write, one thread", partial(engine_writes, 1), written, remove_output),
    ),
    "gather": reading(
        ["points.npy", "source.zarr"],
        Contender("gather", engine_gather, blocks),
        Contender("zarr and NumPy, in memory", numpy_gather, blocks),
        Contender("floor", gather_floor),
    ),
}


def ten_times(warm_up: Data, data: Data) -> None:
    for each in (warm_up, data):
        write_points(each, "many.parquet", 10 * each.count)
    print(f"\n{10 * data.count:,} points\n\n| | s | peak |\n|---|---|---|")
    for method in ("nearest", "linear"):
        run = measure(
            Contender(method, partial(engine_sample, method, "many.parquet"), load=remove_output), warm_up, data
        )
        print(f"| {method} | {run.seconds:.1f} | {run.peak / MIB:,.0f} |", flush=True)


def main() -> None:
    options = arguments(__doc__, 2e7, [*JOBS, "ten-times"])
    with workspace(options.folder) as folder:
        if set(options.jobs) - {"curvilinear", "gather", "parquet"}:
            grids = (
                prepare(folder / "warm-up", (30, 200, 300), 100_000),
                prepare(folder / "data", SHAPE, options.entries),
            )
        for job in options.jobs:
            if job == "ten-times":
                ten_times(*grids)
            elif job == "curvilinear":
                warm_up = prepare_curved(folder / "curved-warm-up", (30, 200, 300), 100_000)
                data = prepare_curved(folder / "curved", CURVED_SHAPE, options.entries // 2)
                compare(job, JOBS[job], warm_up, data, options.rounds, tolerance=1e-6)
            elif job == "parquet":
                tensors = (
                    prepare_tensor(folder / "tensor-warm-up", 0.02),
                    prepare_tensor(folder / "tensor-data", options.entries / 2e7),
                )
                compare(job, JOBS[job], *tensors, options.rounds)
            elif job == "gather":
                warm_up = prepare_gather(folder / "warm-up", (100, 150, 130), 4 * 10**6)
                data = prepare_gather(folder / "data", main_job.SHAPE, 5 * options.entries)
                compare(job, JOBS[job], warm_up, data, options.rounds)
            else:
                compare(job, JOBS[job], *grids, options.rounds, tolerance=1e-6)


if __name__ == "__main__":
    main()
