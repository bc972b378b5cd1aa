"""Sparse rows in memory, in the compressed sparse row (CSR) layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array
from tensor_engine.tensor.scipy_output import csr_of

_kernels = LazyModule("tensor_engine.kernels.csr")


def pointers_of(lengths: Array) -> Array:
    """Return the CSR row pointers for rows of these lengths."""
    pointers = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=pointers[1:])
    return pointers


@dataclass(frozen=True)
class Csr:
    """Sparse rows in CSR layout. Row i has the entries from ``pointers[i]`` up to ``pointers[i + 1]``."""

    pointers: Array
    columns: Array
    values: Array

    def __len__(self) -> int:
        return len(self.pointers) - 1

    def __getitem__(self, rows: Array) -> "Csr":
        """Return a copy of the rows at the positions `rows`, which must all be valid."""
        pointers = np.empty(len(rows) + 1, np.int64)
        _kernels.taken_pointers(self.pointers, rows, pointers)
        taken = []
        for entries in (self.columns, self.values):
            taken.append(np.empty(pointers[-1], entries.dtype))
            unit = math.gcd(8, entries.itemsize)  # Copying in these units lets a few compiled versions serve all types.
            source, out = entries.view(f"u{unit}"), taken[-1].view(f"u{unit}")
            _kernels.take_entries(self.pointers, rows, entries.itemsize // unit, source, out)
        return Csr(pointers, *taken)

    @classmethod
    def joined(cls, matrices: Sequence[Self]) -> Self:
        return cls(
            pointers_of(np.concatenate([np.diff(matrix.pointers) for matrix in matrices])),
            np.concatenate([matrix.columns for matrix in matrices]),
            np.concatenate([matrix.values for matrix in matrices]),
        )

    def to_dense(self, row_shape: tuple[int, ...], fill: np.generic) -> Array:
        shape, dtype = (len(self), math.prod(row_shape)), self.values.dtype
        dense = np.full(shape, fill, dtype) if any(fill.tobytes()) else np.zeros(shape, dtype)
        cells = np.repeat(np.arange(len(self)) * shape[1], np.diff(self.pointers))
        cells += self.columns
        dense.reshape(-1)[cells] = self.values
        return dense.reshape(len(self), *row_shape)

    def to_scipy(self, width: int) -> Any:
        return csr_of(self.pointers, self.columns, self.values, (len(self), width))
