"""Numbering more distinct labels than fit in memory, in their sorted order.

A task codes its labels in a dictionary, and writes that as a sorted *run* whenever it is full. The runs are then cut
into ranges of labels that each fit one dictionary. A task for each range sorts its labels, keeps them, and records the
rank of each label of each run. So the rows are coded once, and only distinct labels are sorted.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.kernels import Array
from tensor_engine.labels.columns import Column
from tensor_engine.labels.dictionary import KEY_BYTES, Dictionary, Keys, values_of
from tensor_engine.labels.pieces import keep_rows, kept_table
from tensor_engine.labels.tables import LabelTable
from tensor_engine.runtime import (
    DriverShare,
    Job,
    KeptBytes,
    Lifetime,
    ScratchDir,
    Spiller,
    Task,
    TaskShare,
    format_size,
)

_MIN_SEGMENT_BYTES = 2**9
_SHORT_SEPARATOR = 64  # A separator of up to this many bytes is not cut shorter.
_BYTES_PER_SEPARATOR_BYTE = 32  # The driver holds the separators, so the segments are at least this many times as long.
_SMALL_BYTES = 2**16  # An array of up to this many bytes stays in memory, if there is room.
_DRIVER_BYTES = 2**26  # Under any budget, the driver may use this much to keep track of runs and ranges.


def _keep(task: Task, area: ScratchDir, array: Array, edges: Array | None = None) -> KeptBytes:
    """Keep an array in the scratch space `area`, or in memory if it is small and there is room, and return a handle.

    `edges` has the positions that cut the array into segments which can be read separately. A small array is copied, as
    it may be a view of a larger one.
    """
    is_small = array.nbytes <= _SMALL_BYTES
    return Spiller(task, Lifetime.JOB if is_small else None, area).keep(array.copy() if is_small else array, edges)


class _Stretch(NamedTuple):
    """A stretch holds some consecutive sorted labels, encoded as bytes, in segments that can be read separately."""

    lengths: KeptBytes
    data: KeptBytes
    #: Each segment has a separator: a prefix of its first key that sorts after all earlier keys.
    separators: list[bytes]

    def around(self, low: bytes, high: bytes | None) -> "_Stretch":
        """Return only those segments of these sorted labels that may hold labels from `low` up to `high`, unread.

        The bounds are labels encoded as bytes. A `high` of None means that there is no upper limit.
        """
        start = max(0, bisect.bisect(self.separators, low) - 1)
        stop = len(self.separators) if high is None else bisect.bisect_left(self.separators, high)
        return _Stretch(
            self.lengths.segments(start, stop), self.data.segments(start, stop), self.separators[start:stop]
        )

    def between(self, low: bytes, high: bytes | None) -> Keys:
        """Read these sorted labels, encoded as bytes, and return those from `low` up to, but not including, `high`.

        A `high` of None means that there is no upper limit.
        """
        offsets = np.concatenate([[0], np.frombuffer(self.lengths.read(), np.uint32)]).cumsum()
        keys = Keys(offsets, np.frombuffer(self.data.read(), np.uint8))
        find = partial(bisect.bisect_left, range(keys.length), key=keys.at)
        return keys.between(find(low), keys.length if high is None else find(high))


def _separator(before: bytes, key: bytes) -> bytes:
    """Return a short prefix of `key` that sorts after the key `before` it."""
    if key[:_SHORT_SEPARATOR] > before:
        return key[:_SHORT_SEPARATOR]
    differ = np.frombuffer(before, np.uint8) != np.frombuffer(key.ljust(len(before)), np.uint8, len(before))
    return key[: int(np.append(differ, True).argmax()) + 1]


def _segments(keys: Keys, before: bytes, nbytes: int) -> tuple[Array, list[bytes]]:
    """Cut sorted keys into segments of about `nbytes`. `before` is the key that precedes them all.

    Return the position at which each segment starts, followed by the number of keys, and a separator for each segment:
    a prefix of its first key that sorts after all earlier keys.
    """
    starts = range(0, keys.length, max(1, nbytes // (keys.nbytes // keys.length + 8)))
    separators = [_separator(keys.at(start - 1) if start else before, keys.at(start)) for start in starts]
    step = 1 + _BYTES_PER_SEPARATOR_BYTE * sum(map(len, separators)) // (keys.nbytes + 8 * keys.length)
    return np.append(starts[::step], keys.length), separators[::step]


class LabelRun(NamedTuple):
    """Holds the distinct labels that a task collected until its hash table was full, sorted and encoded as bytes.

    `codes` has the temporary integer id that the hash table gave each label.
    """

    stretches: list[_Stretch]
    codes: list[KeptBytes]

    @classmethod
    def of(cls, dictionary: Dictionary, task: Task, area: ScratchDir) -> Self:
        run, last = cls([], []), b""
        for codes, keys in dictionary.in_order(TaskShare.BLOCK.of(task.memory)):
            task.checkpoint()
            edges, separators = _segments(keys, last, max(_MIN_SEGMENT_BYTES, TaskShare.LABEL_SEGMENT.of(task.memory)))
            last = keys.at(keys.length - 1)
            lengths = _keep(task, area, np.diff(keys.offsets).astype(np.uint32), edges)
            data = _keep(task, area, keys.data, keys.offsets[edges])
            run.stretches.append(_Stretch(lengths, data, separators))
            run.codes.append(_keep(task, area, codes))
        return run

    def around(self, low: bytes, high: bytes | None) -> list[_Stretch]:
        """Return the stored pieces of these sorted labels that may hold those from `low` up to `high`, unread."""
        start = max(0, bisect.bisect(self.stretches, low, key=lambda each: each.separators[0]) - 1)
        return [each.around(low, high) for each in self.stretches[start:] if high is None or each.separators[0] < high]


class _Range(NamedTuple):
    low: bytes
    high: bytes | None
    runs: list[list[_Stretch]]


def _rank(column: Column, area: ScratchDir, kept: ScratchDir, task: Task, span: _Range) -> tuple[list[LabelTable], Any]:
    """Merge the labels that all sorted runs have in the range `span`, and number the distinct ones in order from 0.

    Return those labels as small tables, which spill to the scratch space `kept`. Also return an array that spills to
    `area`, and has the number of every label that was read, with a segment for each run.
    """
    dictionary, codes, edges = Dictionary(task.memory), [np.empty(0, np.int32)], [0]
    for stretches in span.runs:
        task.checkpoint()
        found = [dictionary.add(stretch.between(span.low, span.high)) for stretch in stretches]
        codes += found
        edges.append(edges[-1] + sum(map(len, found)))
    ranks = np.empty(len(dictionary), np.int32)

    def values() -> Iterator[list[Any]]:
        done = 0
        for some, keys in dictionary.in_order(TaskShare.BLOCK.of(task.memory)):
            ranks[some] = np.arange(done, done := done + len(some))
            yield [values_of(keys, column.type)]

    pieces = keep_rows(task, kept, [column], values())
    return pieces, _keep(task, area, ranks[np.concatenate(codes)], np.array(edges))


def _splitters(job: Job, runs: Sequence[LabelRun], dim: str) -> list[bytes]:
    """Divide the labels of several sorted lists, `runs`, into ranges of values that one task can merge in memory.

    Return the lower bound of each range, encoded as bytes. The ranges are sized as if no two lists shared a label.
    Raise BudgetError if keeping track of them would take too much memory.
    """
    segments = sorted(
        (separator, cost)
        for run in runs
        for each in run.stretches
        for separator, cost in zip(
            each.separators,
            (np.diff(each.lengths.edges) // 4 * (KEY_BYTES + 12) + np.diff(each.data.edges)).tolist(),
            strict=True,
        )
    )
    total, maximum = sum(cost for _, cost in segments), TaskShare.DICTIONARIES.of(job.memory)
    limit, found, filled = min(maximum, max(2**22, total // job.parallel + 1)), [b""], 0
    for separator, cost in segments:
        if filled + cost > limit and separator > found[-1]:
            found.append(separator)
            filled = 0
        filled += cost
    nbytes = 12 * len(runs) * len(found) + sum(180 + len(separator) for separator, _ in segments)
    if nbytes > max(_DRIVER_BYTES, DriverShare.BOOKKEEPING.of(job.budget)):
        raise BudgetError(
            f"Numbering the labels of {dim!r} under a budget of {format_size(job.budget)} makes {len(runs):,} runs, "
            f"and keeping track of them takes {format_size(nbytes)}. Give a memory= that is several times as large."
        )
    return found


class Positions(NamedTuple):
    """Maps the temporary integer ids that a task gave to labels to the labels' final positions on the axis.

    The ids are those of one `LabelRun`, a sorted list of labels. `number` is its place among all that were merged.
    """

    codes: list[KeptBytes]
    #: Each range has its first position on the axis, and a file of ranks with a segment for each run.
    ranges: list[tuple[int, KeptBytes]]
    number: int

    def load(self) -> Array:
        """Return an array that maps each label's temporary integer code to its position on the axis."""

        def numbers(file: KeptBytes) -> Array:
            return np.frombuffer(file.read(), np.int32)

        ranks = [numbers(file.segments(self.number, self.number + 1)) + np.int64(first) for first, file in self.ranges]
        positions = np.empty(sum(map(len, ranks)), np.int64)
        if len(positions):
            positions[np.concatenate(list(map(numbers, self.codes)))] = np.concatenate(ranks)
        return positions

    def alone(self) -> "Positions":
        """Return an equivalent map from label ids to positions that is smaller to send to a task.

        It leaves out what it shares with the maps of the other sorted lists of labels that were merged.
        """
        return Positions(
            self.codes, [(first, file.segments(self.number, self.number + 1)) for first, file in self.ranges], 0
        )


def numbered(
    job: Job, area: ScratchDir, runs: Sequence[LabelRun], column: Column
) -> tuple[LabelTable, list[Positions]]:
    """Merge sorted runs of labels into the distinct labels of an axis, whose name and type `column` gives.

    Return the sorted labels and, for each run, the map from its temporary codes to positions on the axis. The labels
    outlive the job. The maps last only as long as the scratch space `area`.
    """
    lows, kept = _splitters(job, runs, str(column.name)), job.new_scratch()
    spans = (_Range(*ends, [run.around(*ends) for run in runs]) for ends in itertools.pairwise([*lows, None]))  # type: ignore[arg-type, call-arg]
    pieces: list[LabelTable] = []
    ranges, count = [], 0
    for some, file in job.map("number the labels", partial(_rank, column, area, kept), spans, keep=False):
        ranges.append((count, file))
        pieces += some
        count += sum(piece.length for piece in some)
    job.hand_over(kept)
    return kept_table(job.engine, kept, [column], pieces), [
        Positions(run.codes, ranges, i) for i, run in enumerate(runs)
    ]
