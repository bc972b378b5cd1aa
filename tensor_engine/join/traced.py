"""Requests to a view whose cells are traced back to the chunks of another array, as after most reshapes."""

from typing import Self

import numpy as np

from tensor_engine.join.footprint import Footprint
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Job
from tensor_engine.sources.source import Index, Source
from tensor_engine.sources.views.remapped import select


class TracedFootprint(Footprint):
    """A `Footprint` for reading a view, such as a reshape, whose cells must be traced back to another array.

    Each point of the view stands for some points of that array, and those make the requests to its chunks.
    """

    def __init__(self, view: Source, axes: Index) -> None:
        self._selection = select(view, axes)
        super().__init__([self._selection.inner.source], self._selection.inner.axes)
        self.requests_per_point *= self._selection.spread

    def for_job(self, job: Job) -> Self:
        return type(self)(self._selection.source.for_job(job), self._selection.axes)

    @property
    def point_bytes(self) -> int:
        return self._selection.spread * super().point_bytes

    def ask_by_keys(self, points: KeySpace, keys: Array) -> tuple[Array, Array]:
        selection = self._selection
        traced = selection.inner_points(points.decode(keys, by_axis=True), range(selection.spread))
        return super().ask_by_keys(selection.inner.space, selection.inner.space.encode(*traced))

    def values(self, answers: Array, owners: Array, count: int, off: Array | None = None) -> list[Array]:
        return super().values(answers, owners, count * self._selection.spread, np.empty(0, np.int32))

    def _finished(self, source: Source, rows: Array) -> Array:
        return self._selection.source.finish(self._selection.arranged(rows))
