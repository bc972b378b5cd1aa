"""One task's term of the Gram matrix A' A. Short rows are multiplied entry by entry, and long ones by BLAS."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.algorithms.blas import shared_blas
from tensor_engine.algorithms.lanes import aligned_zeros, lanes_of, padded
from tensor_engine.algorithms.passes import Batch
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array

_kernels = LazyModule("tensor_engine.kernels.gram")

#: The number of vectors with which the error of single precision is measured.
PROBES = 4
#: The share of a row's cells above which BLAS is faster than skipping the unstored ones, by the bytes of a number.
_DENSE = {4: 0.13, 8: 0.19}
_STRIP = 256  # One call of BLAS makes this many rows of the result.
_PANEL_BYTES = 2**14  # Each column of a panel has this many bytes.


@dataclass(frozen=True)
class GramOptions:
    """The settings of a task that computes a part of A' A, where A has `size` columns.

    `tasks` is the number of such tasks that run at once in its process. If `probes` is given, which has vectors as
    rows, BLAS works in single precision. The task's result then has a further row for each probe, with its product with
    that part of A' A in double precision, from which the rounding error can be measured.
    """

    size: int
    tasks: int
    probes: Array | None = None


def term_bytes(size: int) -> int:
    """Return the memory that a task needs to compute its part of a Gram matrix of `size` columns.

    That covers its sum, that of the task before, a strip of products, a dense buffer of rows, and a few vectors.
    """
    return 8 * size * (2 * size + min(size, _STRIP) + 6 * PROBES) + size * min(_PANEL_BYTES, 8 * size)


class _Panel:
    """A dense buffer for rows of A, which adds their A' A to the upper triangle of `out` whenever it is full.

    In single precision, the column means of the first bufferful are subtracted from all rows, and made up for at the
    end. Rounding errors are then relative to the spread of a column and not to its size.
    """

    def __init__(self, out: Array, dtype: np.dtype[Any], turn: AbstractContextManager[Any]) -> None:
        size = len(out)
        self._cells = np.empty((min(_PANEL_BYTES, 8 * size) // dtype.itemsize, size), dtype)
        self._out, self._turn, self._filled, self._rows = out, turn, 0, 0
        self._centre, self._sums = np.zeros(size, dtype), np.zeros(size)
        self._needs_centre = dtype == np.float32

    def add(self, batch: Batch, rows: Array) -> None:
        """Copy the given `rows` of a CSR batch into the buffer, which is multiplied out whenever it fills."""
        edges, columns, values = batch
        self._rows += len(rows)
        while len(rows):
            free = self._cells[self._filled :][: len(rows)]
            _kernels.fill_panel(edges, columns, values, rows, self._centre, free, self._sums)
            rows, self._filled = rows[len(free) :], self._filled + len(free)
            if self._filled == len(self._cells):
                self._multiply()

    def _multiply(self) -> None:
        cells, self._filled = self._cells[: self._filled], 0
        if self._needs_centre:
            self._centre[:], self._needs_centre = cells.mean(axis=0, dtype=np.float64), False
            cells -= self._centre
        with self._turn:
            for first in range(0, len(self._out), _STRIP):
                own, later = slice(first, first + _STRIP), slice(first + _STRIP, None)
                self._out[own, own] += cells[:, own].T @ cells[:, own]  # NumPy calls syrk for this one.
                self._out[own, later] += cells[:, own].T @ cells[:, later]

    def finish(self) -> None:
        if self._filled:
            self._multiply()
        if self._centre.any():
            centre = self._centre.astype(np.float64)
            left = np.stack([centre, self._sums], axis=1)
            right = np.stack([self._sums - self._rows * centre, centre])
            for first in range(0, len(self._out), _STRIP):
                self._out[first : first + _STRIP] += left[first : first + _STRIP] @ right


def _longest_sparse_row(lengths: Array, size: int, dtype: np.dtype[Any]) -> int:
    """Return the number of entries above which a row adds to A' A faster through dense BLAS than entry by entry.

    `lengths` has the number of entries in each row of the batch, and `size` is the number of columns.
    """
    if size < _STRIP:
        return size
    longest = int(_DENSE[dtype.itemsize] * size)
    # A few short rows among long ones take several times as long, as each finds the result out of the cache.
    return longest // 2 if lengths.mean() > longest else longest


def gram_term(options: GramOptions, batches: Iterator[Batch]) -> Array:
    """Return one task's part of A' A, for the rows of A in the CSR `batches`. Only the upper triangle is valid."""
    size, probes = options.size, None if options.probes is None else padded(options.probes.T)
    term, products = np.zeros((size + PROBES * (probes is not None), size)), aligned_zeros((size, PROBES))
    dtype = np.dtype(np.float64 if probes is None else np.float32)
    with shared_blas.for_task(options.tasks) as turn:
        panel = _Panel(term[:size], dtype, turn)
        for batch in batches:
            lengths = np.diff(batch[0])
            long_rows = np.flatnonzero(lengths > (longest := _longest_sparse_row(lengths, size, dtype)))
            if len(long_rows) < len(lengths):
                _kernels.add_gram(*batch, longest, term[:size])
            if len(long_rows):
                panel.add(batch, long_rows)
            if probes is not None:
                _kernels.add_gram_products(*batch, probes, lanes_of(PROBES), products)
        panel.finish()
    term[size:] = products.T[: len(term) - size]
    return term
