"""Multiplying entries by rows of a dense matrix of floats, with the sums of up to 52 columns in vector registers."""

import functools
from typing import Any

from numba.core import cgutils

from tensor_engine.kernels.loops import Loop, Pointer, after
from tensor_engine.kernels.vectors import FLOAT64, INT64, Memory, Variable, fixed, vector_code

_AHEAD = 16  # Rows lie anywhere in memory, so they are prefetched this many entries ahead.
_LINE = 64  # This is the size of a cache line in bytes.


@vector_code
def _add_stretch(
    quads: int, start: Any, stop: Any, last: Any, sources: Memory, values: Memory, matrix: Memory, *rest: Any
) -> None:
    stride, columns, out = rest
    builder = out.builder
    # The last four columns may overlap those before. Both start from the old sums, so they store the same.
    spans = [(INT64(first), min(8, 4 * quads - 4 - first)) for first in range(0, 4 * quads - 4, 8)]
    spans.append((builder.sub(columns, INT64(4)), 4))
    sums = [Variable(out.after(first).load(lanes)) for first, lanes in spans]

    def row(entry: Any) -> Memory:
        return matrix.after(builder.mul(builder.zext(sources[entry], INT64), stride))

    with cgutils.for_range(builder, stop, start) as loop:
        later = builder.add(loop.index, INT64(_AHEAD))
        ahead = row(builder.select(builder.icmp_signed("<", later, last), later, last))
        for first in range(0, 4 * quads, 8 * _LINE // matrix.size):
            ahead.after(first).fetch()
        ahead.after(spans[-1][0]).fetch()
        cells, value = row(loop.index), builder.fpext(values[loop.index], FLOAT64)
        for total, (first, lanes) in zip(sums, spans, strict=True):
            total.set(cells.after(first).load(lanes).converted("fpext", FLOAT64).times_plus(value, total.get()))
    for total, (first, _) in zip(sums, spans, strict=True):
        out.after(first).store(total.get())


@functools.cache
def stretch_adder(quads: int) -> Loop:
    """Return a compiled loop that adds the product of CSR rows and some columns of a dense matrix to an output.

    It handles at most ``4 * quads`` columns, and at least ``max(4, 4 * quads - 4)``.
    """
    size = fixed(quads)

    def add_stretches(
        count: int,
        edges: Pointer,
        sources: Pointer,
        values: Pointer,
        matrix: Pointer,
        width: int,
        columns: int,
        out: Pointer,
    ) -> None:
        """Add ``values[j] * matrix[sources[j]]`` to ``out[i]``, for each j from ``edges[i]`` up to the next edge."""
        for i in range(count):
            if edges[i] < edges[i + 1]:
                _add_stretch(
                    (
                        size,
                        edges[i],
                        edges[i + 1],
                        edges[count] - 1,
                        sources,
                        values,
                        matrix,
                        width,
                        columns,
                        after(out, i * width),
                    )
                )

    return Loop(add_stretches, name=f"add_stretches_of_{quads}")
