"""Checking that a format can hold a tensor, and running its writer on a file that is published when complete."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial

from tensor_engine.api import replacing
from tensor_engine.api.anndata_members import MemberWriter, write_members
from tensor_engine.api.carrying import CarriedMembers
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.errors import ExistsError, FormatError, import_extra
from tensor_engine.formats import registry, signatures, vector_sinks
from tensor_engine.formats.format import GENERAL_ADVICE, Container, Format
from tensor_engine.labels import listed
from tensor_engine.notes import warn
from tensor_engine.runtime import Engine, Output
from tensor_engine.storage import (
    File,
    Location,
    StorageOptions,
    as_file,
    local_path,
    new_zarr_group,
    published,
    whole_file,
)
from tensor_engine.storage.compression import compressed


def is_plain_zarr(file: File) -> bool:
    """Return whether a file's name ends in .zarr but not in a suffix that names a format, such as .anndata.zarr."""
    name = file.name.lower()
    doubles = (suffix for format in registry.writable() for suffix in format.suffixes if suffix != ".zarr")
    return signatures.suffix_of(file)[0] == ".zarr" and not name.endswith(tuple(doubles))


def _format_by_name(file: File) -> Format:
    if format := registry.by_suffix(file, registry.writable()):
        return format
    suffixes = ", ".join(suffix for format in registry.writable() for suffix in format.suffixes)
    raise FormatError(
        f"The format cannot be told from the name {file.name}. Give format=, or a name that ends in one of {suffixes}. "
        "For a stored tensor, use tensor.save."
    )


def _container_for(format: Format, file: File) -> Container:
    suffix, codec = signatures.suffix_of(file)
    if codec and "text" not in format.containers:
        raise FormatError(f"Only text is written with {codec}. Leave the last suffix off {file.name}.")
    if suffix == ".zip" and "zarr" in format.containers:
        raise FormatError(f"Zipped zarr is not written. Write {file.name.removesuffix('.zip')}, and zip that.")
    named = signatures.CONTAINER_SUFFIXES.get(suffix)
    return named if named and named in format.containers else format.containers[0]


def _check_fits(tensor: SparseTensor, format: Format) -> None:
    problem, advice = "", GENERAL_ADVICE
    if tensor.fill_value != 0 and not format.holds_fill_value:
        problem = f"has no fill value but zero, and the tensor's is {tensor.fill_value}"
    elif tensor.ndim != 2 and format.holds_only_matrices:
        problem, advice = f"holds a matrix, and the tensor has {tensor.ndim} axes", format.rank_advice
    elif tensor.dtype.kind == "c" and not format.holds_complex:
        problem, advice = "has no complex values", "Write .ttx, .csv or .parquet"
    elif format.max_rows is not None and tensor.shape[0] > format.max_rows:
        problem = f"takes a pointer for each row, and the tensor has {tensor.shape[0]}"
    if problem:
        raise FormatError(f"The {format.name} format {problem}. {advice}.")


def _warn_of_lost_labels(tensor: SparseTensor, format: Format) -> None:
    if not format.holds_labels and (dims := [axis.name for axis in tensor._axes if axis.has_tables]):
        warn(
            f"The {format.name} format has no place for the labels and annotations of {listed(dims)}, so it holds "
            "positions only. A stored tensor and AnnData keep them, and so does tensor.to_table().to_parquet(path)."
        )


def _carried_members(
    carry: Location, target: Location, options: StorageOptions, tensor: SparseTensor, engine: Engine
) -> CarriedMembers:
    """Return the elements, such as layers and obsm, to copy from the AnnData file `carry` into the new file `target`.

    Raise ExistsError if both are the same zarr group at a URL or in a store, as that is emptied before it is written.
    """
    carried = CarriedMembers(carry, options, tensor, engine)
    if not local_path(target) and carried.reads_zarr_at(target):
        raise ExistsError(
            "Zarr at a URL or in a store is emptied before it is written, so carry= cannot read from the same "
            "place. Write to another name."
        )
    return carried


def _write_file(
    container: Container, file: File, overwrite: bool, write: Callable[..., None], tensor: SparseTensor, engine: Engine
) -> None:
    match container:
        case "parquet":
            write(file, overwrite, tensor, engine)
        case "hdf5":
            with published(file, overwrite) as path, import_extra("h5py", "h5py").File(path, "w") as root:
                write(vector_sinks.TreeSink(root, engine.memory), tensor, engine)
        case "zip":
            with whole_file(file, overwrite) as stream, (sink := vector_sinks.NpzSink(stream)).archive:
                write(sink, tensor, engine)
        case _:
            codec = signatures.suffix_of(file)[1]
            with whole_file(file, overwrite) as stream, compressed(stream, codec, engine.memory) as outer:
                write(outer, tensor, engine)


def write_to(
    tensor: SparseTensor,
    location: Location,
    options: StorageOptions,
    asked: Format | None,
    output: Output,
    engine: Engine,
    carry: Location | None = None,
    members: Mapping[str, MemberWriter] | None = None,
) -> None:
    """Write a tensor to `location` in the `asked` format, or else in the one that its suffix names.

    `output` says whether an existing file may be replaced. For AnnData, `members` has functions that write further
    elements, by path, and `carry` is an AnnData file whose other elements are copied too.
    """
    is_path = isinstance(location, str | os.PathLike)
    file, label = (as_file(location, options),) * 2 if is_path else (File("store.zarr"), "The store")
    format = asked or _format_by_name(file)
    container = _container_for(format, file)
    tensor = tensor._like(tensor._node_under(engine)) if format.holds_fill_value else tensor._zero_filled(engine)
    _check_fits(tensor, format)
    if container != "zarr" and not is_path:
        raise TypeError(f"The {format.name} format needs the path or URL of a file; got {type(location).__name__}.")
    if asked is None and is_plain_zarr(file):
        warn(
            f"{label} is written as AnnData, with the tensor as its sparse matrix X. Give format='anndata' to say so, "
            "or format='binsparse'. For a dense zarr array, use "
            "tensor.to_dask().map_blocks(lambda chunk: chunk.todense()).rechunk('auto').to_zarr(path)."
        )
    assert format.write
    write = format.write
    # `kept` names what an old file may hold besides its tensor, as it is written again. None allows anything.
    kept: Collection[str] | None = format.extras_written(tensor) if format.extras_written else []
    if carry is not None or members:
        if format.name != "anndata":
            option = next(iter(members or ["carry"])).partition("/")[0]
            raise ValueError(
                f"{option}= is for AnnData, and the {format.name} format has no layers. Write .h5ad or .anndata.zarr."
            )
        writers = dict(members or {})
        if carry is not None:
            carried = _carried_members(carry, location, options, tensor, engine)
            writers = carried.writers | writers
            if left := [path for path in carried.left if path not in writers]:
                warn(f"These parts of {carried.label} are not carried along: {', '.join(left)}.")
        write, kept = partial(write, more=partial(write_members, writers)), [*(kept or ()), *writers]
    _warn_of_lost_labels(tensor, format)
    if output.is_from_earlier_attempt:
        kept = None
    if container == "zarr":
        if output.overwrite and kept is not None:
            replacing.check_members(location, options, str(label), kept)
        is_replaceable = replacing.is_written_group
        with new_zarr_group(
            location, options, output.overwrite, is_replaceable, "AnnData or binsparse", zarr_format=format.zarr_version
        ) as root:
            write(vector_sinks.TreeSink(root, engine.memory), tensor, engine)
        return
    if output.overwrite and kept is not None:
        replacing.check_contents(file, tensor.ndim + 1 + (tensor.dtype.kind == "c"), kept)
    _write_file(container, file, output.overwrite, write, tensor, engine)
