"""Readers for the compressed layouts of scipy.sparse and pydata/sparse, whether in memory or in a file."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.ingest.levels import Dense, Level, LevelReader, Sparse
from tensor_engine.ingest.readers import ColumnReader
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array


def permuted(order: Sequence[int], columns: list[Array]) -> list[Array]:
    """Return columns of indices in the order of their axes, followed by the values, which are the last of `columns`.

    Column i holds the indices on the axis ``order[i]``.
    """
    return [*(columns[level] for level in np.argsort(order)), columns[-1]]


def compressed_matrix(
    shape: Sequence[int], by_column: bool, pointers: Vector, indices: Vector, data: Vector
) -> ColumnReader:
    """Return a reader of the coordinates and values of a CSR matrix's entries, or a CSC matrix's if `by_column`."""
    if len(shape) != 2:
        raise FormatError(f"{data.label} belongs to a matrix, but the shape is {tuple(shape)}. Write it again.")
    levels: list[Level] = [Dense(shape[by_column]), Sparse([indices], pointers)]
    reader = LevelReader(levels, data, partial(permuted, (1, 0)) if by_column else None)
    reader.transposed = LevelReader(levels, data) if by_column else None
    return reader


def _from_blocks(height: int, width: int, columns: list[Array]) -> list[Array]:
    """Return the rows, columns and values of the nonzero entries of a BSR matrix with blocks of `height` by `width`.

    `columns` has five arrays: the block's row and column, the row and column within the block, and the values.
    """
    kept = np.flatnonzero(columns[-1])
    rows, across, down, along, values = (column[kept] for column in columns)
    # Clipping keeps a wrong index from overflowing into the valid range.
    across = np.clip(across.astype(np.int64), -1, (2**63 - 1) // width)
    return [rows * height + down, across * width + along, values]


def block_matrix(
    shape: Sequence[int], block: Sequence[int], pointers: Vector, indices: Vector, data: Vector
) -> ColumnReader:
    """Return a reader of the coordinates and values of a BSR matrix's nonzero entries. `data` has been flattened."""
    levels: list[Level] = [Dense(shape[0] // block[0]), Sparse([indices], pointers), *map(Dense, block)]
    return LevelReader(levels, data, partial(_from_blocks, block[0], block[1]))


def _from_diagonals(shape: Sequence[int], columns: list[Array]) -> list[Array]:
    offsets, across, values = columns
    rows = across - offsets.astype(np.int64)
    kept = np.flatnonzero((values != 0) & (rows >= 0) & (rows < shape[0]) & (across < shape[1]))
    return [rows[kept], across[kept], values[kept]]


def diagonal_matrix(shape: Sequence[int], length: int, offsets: Vector, data: Vector) -> ColumnReader:
    """Return a reader of the coordinates and values of the nonzero entries of a matrix in scipy's DIA format.

    `offsets` says which diagonals are stored. `data` has been flattened, and has `length` items for each of them.
    """
    return LevelReader([Sparse([offsets]), Dense(length)], data, partial(_from_diagonals, shape))


def _unflattened(sizes: Sequence[int], split: int, order: Sequence[int], columns: list[Array]) -> list[Array]:
    axes: list[Array] = []
    for flat, own_sizes in (columns[0], sizes[:split]), (columns[1].astype(np.int64), sizes[split:]):
        indices = []
        for size in own_sizes[:0:-1]:
            flat, index = np.divmod(flat, max(1, size))
            indices.append(index)
        axes += [flat, *reversed(indices)]
    return permuted(order, [*axes, columns[2]])


def compressed_array(
    shape: Sequence[int], major: Sequence[int], pointers: Vector, indices: Vector, data: Vector
) -> ColumnReader:
    """Return a reader of the coordinates and values of the entries of an array in pydata/sparse's GCXS format.

    That is a CSR matrix whose rows stand for the `major` axes, and whose columns stand for the rest.
    """
    order = [*major, *(axis for axis in range(len(shape)) if axis not in major)]
    if sorted(order) != list(range(len(shape))) or not 0 < len(major) < len(shape):
        raise FormatError(f"{pointers.label} compresses the axes {major} of the shape {tuple(shape)}. Write it again.")
    sizes = [shape[axis] for axis in order]
    levels: list[Level] = [Dense(math.prod(sizes[: len(major)])), Sparse([indices], pointers)]
    return LevelReader(levels, data, partial(_unflattened, sizes, len(major), order))
