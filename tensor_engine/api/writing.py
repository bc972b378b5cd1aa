"""Choosing the writer of a file, and refusing what its format cannot hold."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, BinaryIO

from tensor_engine.api import files, replacing
from tensor_engine.api.carrying import Carried
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.errors import ExistsError, FormatError, import_extra
from tensor_engine.formats import anndata, binsparse, groups, npz, sinks
from tensor_engine.labels import listed
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine, Output
from tensor_engine.storage import (
    File,
    Location,
    StorageOptions,
    as_file,
    local_path,
    partial_output,
    temporary_folder,
    whole_file,
    whole_folder,
    zarr_store,
)
from tensor_engine.storage.compression import compressed

_BY_SUFFIX = {
    **files.TEXT_SUFFIXES,
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npz": "npz",
    ".h5": "binsparse",
    ".hdf5": "binsparse",
    ".h5ad": "anndata",
    ".zarr": "anndata",
}


def format_by_name(file: File) -> str | None:
    """A name such as x.binsparse.zarr says more than its last suffix."""
    suffix = files.suffix_of(file)[0]
    inner = os.path.splitext(file.name.lower().removesuffix(suffix))[1]
    if inner in (".binsparse", ".bsp") and suffix in (".zarr", ".npz"):
        return "binsparse"
    return _BY_SUFFIX.get(suffix)


def _check_fits(tensor: SparseTensor, format: str) -> None:
    problem, advice = "", "Write .npz or binsparse, or use tensor.save"
    if tensor.fill_value != 0 and format not in ("npz", "pydata", "binsparse"):
        problem = f"has no fill value but zero, and the tensor's is {tensor.fill_value}"
    elif tensor.ndim != 2 and format in ("mtx", "anndata"):
        problem = f"holds a matrix, and the tensor has {tensor.ndim} axes"
        advice = "Write .ttx or .tns" if format == "mtx" else "Give format='binsparse', or use tensor.save"
    elif tensor.dtype.kind == "c" and format in ("tns", "sptensor"):
        problem, advice = "has no complex values", "Write .ttx, .csv or .parquet"
    elif format == "anndata" and tensor.shape[0] > anndata.MOST_ROWS:
        problem = f"takes a pointer for each row, and the tensor has {tensor.shape[0]}"
    if problem:
        raise FormatError(f"The {format} format {problem}. {advice}.")


def _check_no_labels(tensor: SparseTensor, format: str, carry: Location | None) -> None:
    if carry is not None:
        raise ValueError(f"carry= is for AnnData, and the {format} format has no layers. Write .h5ad or .anndata.zarr.")
    if dims := [axis.name for axis in tensor._axes if axis.has_tables]:
        warn(
            f"The {format} format has no place for the labels and annotations of {listed(dims)}, so it holds positions "
            "only. A stored tensor and AnnData keep them, and so does tensor.to_table().to_parquet(path)."
        )


def _members_written(tensor: SparseTensor, carried: Carried | None) -> list[str]:
    """Those of an AnnData file, besides X, as `replacing` names them."""
    names = list(carried.forms) if carried else []
    for frame, axis in zip(("obs", "var"), tensor._axes, strict=True):
        names += [f"{frame}_names"] * bool(axis.labels) + [f"{frame}/{name}" for name in axis.annotation_names]
    return names


def _write_text(format: str, codec: str, stream: BinaryIO, tensor: SparseTensor, engine: Engine) -> None:
    from tensor_engine.formats import delimited, matrix_market, sptensor

    writers: dict[str, Callable[[BinaryIO, SparseTensor, Engine], None]] = {
        "tns": delimited.write_tns,
        "csv": partial(delimited.write_table, ","),
        "tsv": partial(delimited.write_table, "\t"),
        "mtx": partial(matrix_market.write, "matrix"),
        "ttx": partial(matrix_market.write, "tensor"),
        "sptensor": sptensor.write,
    }
    with compressed(stream, codec, engine.memory) as outer:
        writers[format](outer, tensor, engine)


def _is_written_group(location: Any, path: str = "") -> bool:
    """Whether there is a zarr group of a kind that is written here."""
    import zarr

    try:
        attributes = zarr.open_group(location, path=path, mode="r", use_consolidated=False).attrs
    except (OSError, KeyError, TypeError, ValueError):
        return False
    return binsparse.NAME in attributes or attributes.get("encoding-type") == "anndata"


@contextmanager
def _zarr_group(
    location: Location, options: StorageOptions, overwrite: bool, version: Any, kept: Sequence[str] | None
) -> Iterator[Any]:
    """Only a local folder can appear whole. Elsewhere, the attributes that make it readable are written last.

    An old group may hold only the members that are `kept`, or any if that is None.
    """
    import zarr
    from zarr.core.sync import sync

    label = str(as_file(location)) if isinstance(location, str | os.PathLike) else "The store"
    if local_path(location):
        with whole_folder(as_file(location), overwrite, _is_written_group) as folder:
            if kept is not None and _is_written_group(local_path(location)):
                replacing.check_members(location, options, label, kept)
            yield zarr.create_group(folder, zarr_format=version)
        return
    store, path = zarr_store(location, options)
    has_root = any(sync(store.exists(f"{path}/{name}".lstrip("/"))) for name in groups.ZARR_ROOTS)
    if has_root or not sync(store.is_empty(path)):  # a listing may leave out what is there
        if not (overwrite and _is_written_group(store, path)):
            raise ExistsError(f"{label} is not empty. Choose another; overwrite replaces only AnnData or binsparse.")
        if kept is not None:
            replacing.check_members(location, options, label, kept)
    try:
        yield zarr.create_group(store, path=path, zarr_format=version, overwrite=True)
    except BaseException:
        sync(store.delete_dir(path))
        raise


@contextmanager
def _hdf5_group(file: File, stream: BinaryIO) -> Iterator[Any]:
    """HDF5 reads back and rewrites parts of its file, so for a URL it is made in a temporary folder."""
    h5py = import_extra("h5py", "h5py")
    with nullcontext(stream.name) if file.path else partial_output(os.path.join(temporary_folder(), "upload")) as path:
        with h5py.File(path, "w") as root:
            yield root
        if not file.path:
            with open(path, "rb") as made:
                shutil.copyfileobj(made, stream)


def write_to(
    tensor: SparseTensor,
    location: Location,
    options: StorageOptions,
    format: str | None,
    output: Output,
    engine: Engine,
    carry: Location | None = None,
) -> None:
    file = as_file(location, options) if isinstance(location, str | os.PathLike) else File("store.zarr")
    suffix, codec = files.suffix_of(file)
    is_unsaid = format is None and suffix == ".zarr" and not file.name.lower().endswith(".anndata.zarr")
    if (format := format or format_by_name(file)) is None:
        raise FormatError(
            f"The name {file.name} says no format. Give format=, or a name that ends in one of "
            f"{', '.join(_BY_SUFFIX)}. For a stored tensor, use tensor.save."
        )
    if codec and format not in files.TEXTS:
        raise FormatError(f"Only text is written with {codec}. Leave the last suffix off {file.name}.")
    _check_fits(tensor, format)
    is_group = format in ("anndata", "binsparse")
    if is_group and suffix == ".zip":
        raise FormatError(f"Zipped zarr is not written. Write {file.name.removesuffix('.zip')}, and zip that.")
    if not is_group and not isinstance(location, str | os.PathLike):
        raise TypeError(f"The {format} format needs the path or URL of a file; got {type(location).__name__}.")
    if is_unsaid and format == "anndata":
        warn(
            f"{file if isinstance(location, str | os.PathLike) else 'The store'} is written as AnnData, with the "
            "tensor as its sparse matrix X. Give format='anndata' to say so, or format='binsparse'. For a dense zarr "
            "array, use tensor.to_dask().map_blocks(lambda chunk: chunk.todense()).rechunk('auto').to_zarr(path)."
        )
    if format != "anndata":
        _check_no_labels(tensor, format, carry)
    carried, overwrite = None if carry is None else Carried(carry, options, tensor, engine), output.overwrite
    write_group: Any = (
        partial(anndata.write, more=carried.write if carried else None) if format == "anndata" else binsparse.write
    )
    kept: list[str] | None = _members_written(tensor, carried) if format == "anndata" else []
    if output.is_from_earlier_attempt:
        kept = None
    if is_group and suffix not in (".h5", ".hdf5", ".h5ad") and (suffix != ".npz" or format == "anndata"):
        if carried and not local_path(location) and carried.reads_zarr_at(location):
            raise ExistsError(
                "Zarr at a URL or in a store is emptied before it is written, so carry= cannot read from the same "
                "place. Write to another name."
            )
        # Every release of anndata reads version 2.
        with _zarr_group(location, options, overwrite, 2 if format == "anndata" else 3, kept) as root:
            write_group(sinks.TreeSink(root, engine.memory), tensor, engine)
        return
    if overwrite and kept is not None:
        replacing.check_contents(file, tensor.ndim + 1 + (tensor.dtype.kind == "c"), kept)
    if format == "parquet":
        from tensor_engine.formats import parquet

        parquet.write(file, overwrite, tensor, engine)
        return
    with whole_file(file, overwrite) as stream:
        if format in files.TEXTS:
            _write_text(format, codec, stream, tensor, engine)
        elif not is_group:
            npz.write(format == "scipy", stream, tensor, engine)
        elif suffix == ".npz":
            with (sink := sinks.NpzSink(stream)).archive:
                binsparse.write(sink, tensor, engine)
        else:
            with _hdf5_group(file, stream) as root:
                write_group(sinks.TreeSink(root, engine.memory), tensor, engine)
