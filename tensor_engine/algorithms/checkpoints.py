"""Keeping the state of an iteration for the next process."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensor_engine.plan import Node, plan_origin
from tensor_engine.runtime import Engine, Fingerprints, Records, digest

_SHARE = 0.04  # At most this share of the time goes to writing states.
_BYTES_PER_SECOND = 5e8  # This is a guess, which is used until one state has been written.


class Checkpoints:
    """Saves the latest state of an iterative computation, so that a restarted program can go on from there.

    `records` is the folder to save it in, and `prefix` tells apart the computations that share that folder. Without
    `records`, nothing is saved, and this object is false.
    """

    def __init__(self, records: Records | None = None, prefix: str = "") -> None:
        self._records, self._prefix = records, prefix
        self._since, self._seconds = time.monotonic(), 0.0

    def __bool__(self) -> bool:
        return self._records is not None

    def of(self, *values: Any) -> "Checkpoints":
        """Return separate checkpoints for a part of the work, which `values`, plain values or arrays, identify."""
        return Checkpoints(self._records, digest([self._prefix, Fingerprints()(*values)])) if self else self

    def read(self) -> Iterator[Any]:
        """Return the values that were written last, or none if they are missing or damaged."""
        return (value for value, _ in self._records.read(f"state-{self._prefix}")) if self._records else iter(())

    def write(self, values: Iterable[Any]) -> None:
        if self._records:
            start = time.monotonic()
            self._records.write(f"state-{self._prefix}", values)
            self._since = time.monotonic()
            self._seconds = self._since - start

    def is_due(self, nbytes: int) -> bool:
        """Return whether to write a checkpoint of `nbytes` now, so that writing stays a small share of the time."""
        return bool(self) and (time.monotonic() - self._since) * _SHARE >= (self._seconds or nbytes / _BYTES_PER_SECOND)


@contextmanager
def checkpoints(engine: Engine, node: Node, random: np.random.Generator | None, *options: Any) -> Iterator[Checkpoints]:
    """Provide, as a context manager, the `Checkpoints` with which a computation on `node` can resume after a crash.

    The computation is identified by the node, the state of `random` and the `options`. If `random` is None, it may
    resume from any random start. If the engine keeps no journal, nothing is saved.
    """
    state = random and random.bit_generator.state
    if engine._journal and (found := plan_origin(Fingerprints(), [node], state, options).fingerprint):
        with engine._journal.work(engine._journal.numbered(found)) as work:
            yield Checkpoints(work.records)
    else:
        yield Checkpoints()
