"""Compiled loops that move requests into buckets, and their answers back. Both are matrices with a row for each."""

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel, prefetch

# This is the size of a cache line. There are too many buckets for the processor to prefetch each one's next line by
# itself.
_LINE = 64


@kernel
def count_buckets(requests: Array, base: uint64, shift: uint64, buckets: Array, counts: Array) -> None:
    """Write the bucket of each row of `requests` to `buckets`, and count each bucket's rows in `counts`.

    A row's bucket is ``(row[0] - base) >> shift``.
    """
    keys, width = requests.reshape(-1), uint64(requests.shape[1])
    if width == 1:
        for i in range(len(buckets)):
            buckets[i] = (uint64(keys[i]) - base) >> shift
    else:
        for i in range(len(buckets)):
            buckets[i] = (uint64(keys[uint64(i) * width]) - base) >> shift
    for i in range(len(buckets)):
        counts[buckets[i]] += 1


@kernel
def distribute(rows: Array, buckets: Array, cursors: Array, out: Array) -> None:
    """Copy `rows` to `out`, grouped by their `buckets`.

    `cursors` has the next free row of `out` for each bucket, and is advanced.
    """
    source, target, width = rows.reshape(-1), out.reshape(-1), uint64(rows.shape[1])
    ahead = uint64(_LINE // rows.itemsize)
    for i in range(len(buckets)):
        place = uint64(cursors[buckets[i]]) * width
        cursors[buckets[i]] += 1
        prefetch(target, place + ahead)
        target[place] = source[uint64(i) * width]
        for k in range(uint64(1), width):
            target[place + k] = source[uint64(i) * width + k]


@kernel
def collect(rows: Array, buckets: Array, cursors: Array, out: Array) -> None:
    """Copy `rows` that are grouped by bucket back into their first order, in `out`. This undoes `distribute`.

    `buckets` has the bucket of each row of `out`. `cursors` has each bucket's next row in `rows`, and is advanced.
    """
    source, target, width = rows.reshape(-1), out.reshape(-1), uint64(rows.shape[1])
    ahead = uint64(_LINE // rows.itemsize)
    for i in range(len(buckets)):
        place = uint64(cursors[buckets[i]]) * width
        cursors[buckets[i]] += 1
        prefetch(source, place + ahead)
        target[uint64(i) * width] = source[place]
        for k in range(uint64(1), width):
            target[uint64(i) * width + k] = source[place + k]


@kernel
def find_stretches(requests: Array, shift: uint64, starts: Array) -> int:
    """Find the runs of neighbouring rows in `requests` that ask one chunk for cells, and return their number.

    A row's chunk is ``row[0] >> shift``. `starts` gets the row at which each run begins, followed by the number of
    rows.
    """
    keys, width, count = requests.reshape(-1), uint64(requests.shape[1]), 1
    starts[0] = 0
    last = uint64(keys[0]) >> shift
    for i in range(len(requests)):
        chunk = uint64(keys[uint64(i) * width]) >> shift
        if chunk != last:
            starts[count] = i
            last = chunk
            count += 1
    starts[count] = len(requests)
    return count


@kernel
def add_rows(rows: Array, owners: Array) -> None:
    """Add each of the last ``len(owners)`` rows of a matrix to an earlier row, in place. `owners` has those rows."""
    first = len(rows) - len(owners)
    for i in range(len(owners)):
        for k in range(rows.shape[1]):
            rows[owners[i], k] += rows[first + i, k]
