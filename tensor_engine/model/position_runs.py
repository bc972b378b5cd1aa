"""Ascending positions that are held as runs of consecutive ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.kernels import Array


@dataclass(frozen=True, eq=False)
class Runs:
    """Ascending positions that act like an int64 array, but take only 16 bytes for each run of consecutive ones.

    This suits all but a few positions of a long axis, such as those left after a label is dropped.
    """

    #: The first position of each run.
    starts: Array
    #: The number of positions before each run, followed by the number of all positions.
    offsets: Array

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            wanted = range(len(self))[key]
            if wanted.step != 1 or not wanted:
                return self[np.arange(wanted.start, wanted.stop, wanted.step)]
            first, last = self.offsets.searchsorted([wanted[0], wanted[-1]], "right") - 1
            offsets = self.offsets[first : last + 2].clip(wanted.start, wanted.stop)
            return Runs(self[offsets[:-1]], offsets - wanted.start)
        run = self.offsets[:-1].searchsorted(key, "right") - 1
        return self.starts[run] + (key - self.offsets[run])

    def searchsorted(self, positions: Any) -> Any:
        """Return how many of the positions that this object holds are smaller than each of the given ones."""
        run = np.maximum(self.starts.searchsorted(positions, "right") - 1, 0)
        return np.minimum(self.offsets[run] + np.maximum(positions - self.starts[run], 0), self.offsets[run + 1])


def complement(positions: range | Array, size: int) -> range | Runs:
    """Return the positions of an axis of this `size` that are not among some distinct, ascending ones."""
    if isinstance(positions, range) and positions.step == 1 and positions:
        starts, stops = np.array([0, positions.stop]), np.array([positions.start, size])
    else:
        gaps = np.asarray(positions, np.int64)
        starts, stops = np.append(0, gaps + 1), np.append(gaps, size)
    starts, stops = starts[starts < stops], stops[starts < stops]
    if len(starts) < 2:
        return range(int(starts[0]), int(stops[0])) if len(starts) else range(0)
    return Runs(starts, np.append(0, (stops - starts).cumsum()))
