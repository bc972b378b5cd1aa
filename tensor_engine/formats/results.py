"""Writing a stream's blocks as Parquet, CSV or zarr. A block is a list of arrays, each with a row per point."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.blocks import Block, exact_batches
from tensor_engine.keys import Array

#: The name of the array that holds coordinates. In a table it becomes a column per axis.
COORDS = "coords"


def _batches(empty: Sequence[Array], blocks: Iterable[Sequence[Array]], nbytes: int) -> Iterator[Block]:
    length = max(1, nbytes // max(1, sum(array.itemsize * math.prod(array.shape[1:]) for array in empty)))
    return exact_batches((Block(*arrays) for arrays in blocks), length)


def _columns(name: str, array: Array, nested: bool) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    if name == COORDS:
        yield from ((f"dim_{axis}", pa.array(column)) for axis, column in enumerate(array.T))
    elif array.dtype.kind == "c":
        yield from _columns(f"{name}_real", array.real, nested)
        yield from _columns(f"{name}_imag", array.imag, nested)
    elif nested:
        column = pa.array(array.reshape(-1))
        for size in array.shape[:0:-1]:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        yield name, column
    else:
        array = array.astype(np.float32) if array.dtype == np.float16 else array
        for index in np.ndindex(array.shape[1:]):
            yield "_".join([name, *map(str, index)]), pa.array(array[(slice(None), *index)])  # type: ignore[arg-type]


def _table(names: Sequence[str], arrays: Sequence[Array], nested: bool) -> Any:
    import pyarrow as pa

    columns = [column for name, array in zip(names, arrays, strict=True) for column in _columns(name, array, nested)]
    headings = [name for name, _ in columns]
    if len(set(headings)) < len(headings):
        raise ValueError(f"Two columns would be named {Counter(headings).most_common(1)[0][0]}. Rename a source.")
    return pa.table([column for _, column in columns], headings)


def write_parquet(
    stream: BinaryIO, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """Rows of values become fixed-size lists. `empty` is a block of no rows, and `memory` is the engine's."""
    import pyarrow.parquet as pq

    with pq.ParquetWriter(stream, _table(names, empty, True).schema, use_dictionary=False) as writer:
        for block in _batches(empty, blocks, memory // 32):
            writer.write_table(_table(names, block.arrays, True))


def write_csv(
    stream: BinaryIO, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """With a header. Rows of values become a column for each cell."""
    from pyarrow import csv

    schema = _table(names, empty, False).schema
    header = ('"' + name.replace('"', '""') + '"' if set(name) & set(',"\r\n') else name for name in schema.names)
    rest = iter(blocks)
    first = list(itertools.islice(rest, 1))  # most failures come before it, and then nothing is written
    stream.write(",".join(header).encode() + b"\n")
    for arrays in itertools.chain(first, rest):
        csv.write_csv(_table(names, arrays, False), stream, csv.WriteOptions(include_header=False))


def is_zarr_result(path: str, names: Sequence[str]) -> bool:
    """Whether a folder holds only what `write_zarr` would write."""
    present = set(os.listdir(path)) if os.path.isdir(path) else set()
    return "zarr.json" in present and present <= {"zarr.json", "c", COORDS, "values", *names}


def write_zarr(
    path: str, names: Sequence[str], empty: Sequence[Array], blocks: Iterable[Sequence[Array]], memory: int
) -> None:
    """One array, or a group if there are several."""
    import zarr

    batches = _batches(empty, blocks, min(memory // 32, 2**24))
    first = list(itertools.islice(batches, 1))
    length = len(first[0]) if first else 1
    targets = [
        zarr.create_array(
            path,
            name=name if len(names) > 1 else None,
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
