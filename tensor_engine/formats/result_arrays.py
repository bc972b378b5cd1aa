"""Writes a stream's blocks as zarr. A block is a list of arrays, each with a row per point."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from tensor_engine.dense_output.zarr_groups import consolidate
from tensor_engine.model import Array, Block, exact_batches
from tensor_engine.runtime import DriverShare

#: The array of coordinates has this name. In a table it becomes a column per axis.
COORDS = "coords"


def in_batches(empty: Sequence[Array], blocks: Iterable[Sequence[Array]], nbytes: int) -> Iterator[Block]:
    """Regroup blocks into batches of about `nbytes` each. `empty` has an empty array of each type and row shape."""
    length = max(1, nbytes // max(1, sum(array.itemsize * math.prod(array.shape[1:]) for array in empty)))
    return exact_batches((Block(*arrays) for arrays in blocks), length)


def is_zarr_result(path: str, names: Sequence[str]) -> bool:
    """Return whether the names in a folder are only those that `write_zarr` would create for arrays called `names`.

    The folder must have a zarr.json. The files' contents are not checked.
    """
    present = set(os.listdir(path)) if os.path.isdir(path) else set()
    return "zarr.json" in present and present <= {"zarr.json", "c", COORDS, "values", *names}


def write_zarr(
    path: str,
    names: Sequence[str],
    empty: Sequence[Array],
    blocks: Iterable[Sequence[Array]],
    memory: int,
    as_group: bool,
) -> None:
    """Write blocks of rows as one zarr array, or with several `names` or `as_group` as a group that xarray opens.

    Each block has an array for each name. `empty` has arrays without rows that give their types and other axes.
    """
    import zarr

    batches = in_batches(empty, blocks, min(DriverShare.SMALL_BLOCK.of(memory), 2**24))
    first = list(itertools.islice(batches, 1))
    length, is_group = len(first[0]) if first else 1, as_group or len(names) > 1
    targets = [
        zarr.create_array(
            path,
            name=name if is_group else None,
            dimension_names=[
                "point",
                *(["axis"] if name == COORDS else (f"{name}_dim_{axis}" for axis in range(1, array.ndim))),
            ],
            shape=array.shape,
            dtype=array.dtype,
            chunks=(length, *(max(1, size) for size in array.shape[1:])),
            config={"write_empty_chunks": True},
        )
        for name, array in zip(names, empty, strict=True)
    ]
    for block in itertools.chain(first, batches):
        for target, array in zip(targets, block.arrays, strict=True):
            target.append(array)
    if is_group:
        consolidate(path, names)
