"""Writes a tensor's cells to a caller's dense array, or to a new zarr group with its coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.dense_output.targets import DenseTarget
from tensor_engine.dense_output.zarr_groups import balanced_chunks, consolidate, new_group
from tensor_engine.errors import import_extra
from tensor_engine.execute.scatter import write_dense
from tensor_engine.ingest import is_location
from tensor_engine.labels import Axis
from tensor_engine.model import Array, checked_cast
from tensor_engine.plan import Node
from tensor_engine.runtime import DriverShare, Engine, Job, kept_output
from tensor_engine.sources import is_instance
from tensor_engine.storage import StorageOptions, zarr_store

_CHUNK_BYTES = 2**22


def _storable(column: Any) -> Array:
    """Convert labels or an annotation to a NumPy array of a type that zarr and the CF conventions support.

    A period or an interval of time becomes its start, and any other interval its middle.
    """
    pandas = import_extra("pandas", "xarray")
    index = pandas.Index(column)
    if isinstance(index, pandas.CategoricalIndex):
        index = pandas.Index(index.to_numpy()) if index.hasnans else index.categories.take(index.codes)
    if isinstance(index, pandas.IntervalIndex):
        index = index.left if index.left.dtype.kind == "M" else index.mid
    if isinstance(index, pandas.PeriodIndex):
        index = index.to_timestamp()
    if index.inferred_type == "date":
        index = pandas.DatetimeIndex(index)
    if index.dtype.kind in "mM":
        return np.asarray(index.values)  # Times with a zone come out in UTC.
    if index.dtype.kind in "biufc":
        return (
            index.to_numpy(float, na_value=np.nan)
            if index.hasnans
            else index.to_numpy(getattr(index.dtype, "numpy_dtype", None))
        )
    return np.where(index.isna(), "", index.astype(str)).astype(object)


def _coordinates(axes: Sequence[Axis]) -> dict[str, Any]:
    """Return the labels and annotations as xarray coordinates.

    A name that is already taken is prefixed with the name of its axis.
    """
    dims, found = labels.dims_of(axes), dict[str, Any]()

    def free(dim: str, name: Any) -> str:
        name = str(name).replace("/", "_")
        return free(dim, f"{dim}_{name}") if name in (*dims, *found, "value", "") else name

    for dim, index in labels.Labels(axes).items():
        if index.nlevels > 1:
            for level, name in enumerate(index.names):
                found[free(dim, level if name is None else name)] = dim, _storable(index.get_level_values(level))
        elif is_instance(index, "pandas", "IntervalIndex"):
            ends = np.stack([_storable(index.left), _storable(index.right)], axis=1)
            found[bounds := free(dim, f"{dim}_bounds")] = (dim, free(dim, "bound")), ends
            found[dim] = dim, _storable(index), {"bounds": bounds}
            if ends.dtype.kind == "M":  # CF needs the labels and their bounds in the same unit.
                unit = "seconds" if (ends.astype("M8[s]") == ends).all() else "nanoseconds"
                found[dim] += ({"units": f"{unit} since 1970-01-01", "dtype": "int64"},)
        else:
            found[dim] = dim, _storable(index)
    for dim, frame in labels.Annotations(axes).items():
        for name, column in frame.items():
            found[free(dim, name)] = dim, _storable(column)
    return found


def _write(node: Node, array: Any, engine: Engine, is_filled: bool) -> None:
    target = DenseTarget(array, "out")
    if target.shape != node.shape:
        raise ValueError(f"out has the shape {target.shape}, and the tensor {node.shape}. Give an array of that shape.")
    if target.dtype.kind not in "biufc" or not np.can_cast(node.dtype, target.dtype, "same_kind"):
        raise TypeError(f"out holds {target.dtype}, and the tensor {node.dtype}. Convert the tensor with astype first.")
    fill = checked_cast(np.array([node.fill]), target.dtype, lambda _: "The fill value")[0]
    with Job(engine) as job:
        write_dense(job, node, target, fill, is_filled)


def write_out(
    node: Node, axes: Sequence[Axis], out: Any, overwrite: bool, options: StorageOptions, engine: Engine
) -> Any:
    """Write all cells of a node to `out`, an array or the path of a new zarr group, and return the array."""
    if not is_location(out):
        _write(node, out, engine, False)
        return out
    if str(out).lower().endswith((".npy", ".npz", ".nc", ".h5", ".hdf5", ".csv", ".parquet")):
        raise ValueError(
            f"A path as out= is written as zarr, but {out} names another format. Give an open array, or a .zarr path."
        )
    import zarr

    dims = labels.dims_of(axes)
    if wrong := [dim for dim in dims if "/" in dim or dim.strip(".") == "" or dim == "zarr.json"]:
        raise ValueError(f"zarr cannot name an array {wrong[0]!r}. Rename that axis with with_labels(dims=...).")
    name, coordinates = (
        next(each for each in ("value", "values", "_".join(dims) + "_value") if each not in dims),
        _coordinates(axes),
    )
    chunks = balanced_chunks(node.shape, min(_CHUNK_BYTES, DriverShare.CHUNK.of(engine.memory)) // node.dtype.itemsize)
    with kept_output(engine, out, options, overwrite) as output, new_group(out, options, output.overwrite) as group:
        if coordinates:
            dataset = import_extra("xarray", "xarray").Dataset(coords=coordinates, attrs=dict(group.attrs))
            dataset.to_zarr(group.store, group=group.path or None, mode="a", consolidated=False)
        array = group.create_array(
            name, shape=node.shape, chunks=chunks, dtype=node.dtype, fill_value=node.fill, dimension_names=dims
        )
        _write(node, array, engine, True)
        consolidate(group.store_path, [name, *coordinates])
    store, path = zarr_store(out, options)
    return zarr.open_array(store, path=f"{path}/{name}".lstrip("/"), mode="r+")
