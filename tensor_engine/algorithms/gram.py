"""The Gram matrix A' A, whole or times some vectors. The rows of A are a tensor's fibres along its last axis."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tensor_engine.algorithms.checkpoints import Checkpoints
from tensor_engine.algorithms.gram_matrix import GramOptions, gram_term, term_bytes
from tensor_engine.algorithms.lanes import aligned_zeros, lanes_of, padded, padded_width
from tensor_engine.algorithms.passes import Batch, Passes, exact_floats
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, KeySpace, batches, fibre_edges, fibre_indices, whole_fibres
from tensor_engine.runtime import Job, Task
from tensor_engine.store import Scan

_kernels = LazyModule("tensor_engine.kernels.gram")

#: The memory for each entry of a batch: as it is read, joined and decoded, with the kernel's index of it.
ENTRY_BYTES = 64


def _decode(space: KeySpace, task: Task, blocks: Iterator[Block]) -> Iterator[Batch]:
    maximum = task.batch(ENTRY_BYTES)
    for block in whole_fibres(batches(blocks, maximum, maximum // 2), space.shape[-1]):
        edges = fibre_edges(space, block.keys)
        yield edges, fibre_indices(space, block.keys, edges), exact_floats(block.values)


def _products(vectors: Array, found: Iterator[Batch]) -> Array:
    out = aligned_zeros(vectors.shape)
    for batch in found:
        _kernels.add_gram_products(*batch, vectors, lanes_of(vectors.shape[1]), out)
    return out


def _cross_products(limit: float, vectors: Array, found: Iterator[Batch]) -> Array:
    out, diagonal = aligned_zeros(vectors.shape), np.zeros(len(vectors))
    for edges, columns, values in found:
        values = values.clip(-limit, limit)
        _kernels.add_gram_products(edges, columns, values, vectors, lanes_of(vectors.shape[1]), out)
        np.add.at(diagonal, columns, np.square(values, dtype=np.float64))
    for totals, vector in zip(out.T, vectors.T, strict=True):
        totals -= diagonal * vector
    return out


def orthonormalise(matrix: Array) -> None:
    """Make a matrix's columns orthonormal, in place. Columns that are nearly orthogonal hardly change direction."""
    lengths = np.sqrt((gram := matrix.T @ matrix).diagonal())
    if lengths.all() and np.linalg.eigvalsh(gram := gram / lengths / lengths[:, None])[0] > 0.01:
        matrix[:] = matrix @ (np.linalg.inv(np.linalg.cholesky(gram)) / lengths).T
    else:
        matrix[:] = np.linalg.qr(matrix)[0]


def approach_bytes(size: int, count: int) -> tuple[int, int]:
    """Return the bytes that power iterations on A' A take with `count` vectors of length `size`.

    The first number is for each task, and the second for the calling process. `Gram.approach` runs the iterations.
    """
    return size * (16 * padded_width(count) + ENTRY_BYTES), size * 24 * padded_width(count)


def matrix_bytes(size: int) -> int:
    """Return the memory that a task needs to compute the Gram matrix of `size` columns, and to read a whole row."""
    return term_bytes(size) + ENTRY_BYTES * size


class Gram:
    def __init__(self, job: Job, scan: Scan, space: KeySpace, *, keeps: bool) -> None:
        self._size, self._tasks = space.shape[-1], job.shares.threads
        self._passes = Passes(job, scan, partial(_decode, space), self._size, keeps=keeps)

    def matrix(self, kept: Checkpoints | None = None) -> Array:
        """Return the Gram matrix A' A as a dense float64 array, saving progress in the checkpoints `kept`."""
        return self._whole("multiply", None, kept)

    def rounded_matrix(self, probes: Array, kept: Checkpoints | None = None) -> tuple[Array, Array]:
        """Return A' A computed partly in single precision, and a sample of its rounding error.

        Single precision is used for the rows of A that have enough entries to be multiplied as dense. The sample is
        `probes`, which has vectors as rows, times the difference from the exact A' A. Progress is saved in `kept`, if
        given.
        """
        total = self._whole("multiply in single precision", probes, kept)
        gram, exact = total[: self._size], total[self._size :]
        with np.errstate(all="ignore"):
            return gram, probes @ gram - exact

    def _whole(self, phase: str, probes: Array | None, kept: Checkpoints | None) -> Array:
        size, options = self._size, GramOptions(self._size, min(self._tasks, self._passes.tasks), probes)
        if kept:
            total = self._passes.kept_total(phase, gram_term, options, size**2, kept)
        else:
            total = self._passes.total(phase, gram_term, options)
        for row in range(1, size):
            total[row, :row] = total[:row, row]
        return total

    def times(self, vectors: Array, phase: str) -> Array:
        """Return A' A times the matrix `vectors`, in one pass over the entries of A and without forming A' A.

        `phase` names the pass in progress reports.
        """
        return self._passes.total(phase, _products, padded(vectors))[:, : vectors.shape[1]]

    def approach(self, vectors: Array, steps: int, limit: float | None = None) -> None:
        """Move the columns of `vectors` toward the leading eigenvectors of A' A, in place, by `steps` power iterations.

        A `limit` is for entries that are a sample of the cells. The largest of those, and the diagonal, say more about
        the sample than about the tensor, so values are clipped to it and the diagonal is left out.
        """
        function = _products if limit is None else partial(_cross_products, limit)
        for _ in range(steps):
            vectors[:] = self._passes.total("start", function, padded(vectors))[:, : vectors.shape[1]]
            vectors /= np.abs(vectors).max() or 1
            orthonormalise(vectors)
