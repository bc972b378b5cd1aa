"""Keeping the state of an iteration for the next process."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensor_engine.plan import Node, plan_origin
from tensor_engine.runtime import Engine, Fingerprints, Records, digest

_SHARE = 0.04  # of the time, at most, goes to writing states
_BYTES_PER_SECOND = 5e8  # a guess, until one has been written


class Checkpoints:
    """The latest state of some work. Without `records`, nothing is kept."""

    def __init__(self, records: Records | None = None, prefix: str = "") -> None:
        self._records, self._prefix = records, prefix
        self._since, self._seconds = time.monotonic(), 0.0

    def __bool__(self) -> bool:
        return self._records is not None

    def of(self, *values: Any) -> "Checkpoints":
        """Those of a part of the work, which plain values and arrays name."""
        return Checkpoints(self._records, digest([self._prefix, Fingerprints()(*values)])) if self else self

    def read(self) -> Iterator[Any]:
        """The values that were written last, or none if they are missing or damaged."""
        return (value for value, _ in self._records.read(f"state-{self._prefix}")) if self._records else iter(())

    def write(self, values: Iterable[Any]) -> None:
        if self._records:
            start = time.monotonic()
            self._records.write(f"state-{self._prefix}", values)
            self._since = time.monotonic()
            self._seconds = self._since - start

    def is_due(self, nbytes: int) -> bool:
        """Whether enough has been done since the last state to write one of this size."""
        return bool(self) and (time.monotonic() - self._since) * _SHARE >= (self._seconds or nbytes / _BYTES_PER_SECOND)


@contextmanager
def checkpoints(engine: Engine, node: Node, random: np.random.Generator | None, *options: Any) -> Iterator[Checkpoints]:
    """For work that a tensor, a generator's state and `options` decide. With no generator, any random start will do."""
    state = random and random.bit_generator.state
    if engine._journal and (found := plan_origin(Fingerprints(), [node], state, options).fingerprint):
        with engine._journal.work(engine._journal.numbered(found)) as work:
            yield Checkpoints(work.records)
    else:
        yield Checkpoints()
