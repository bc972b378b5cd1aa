"""Builds a tensor by sorting entries, combining their duplicates and keeping the result."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.execute import kept_as_given, materialize, next_version, save_version
from tensor_engine.ingest import Intake, ReaderIntake, array_entries, check_value_type
from tensor_engine.labels import Axis
from tensor_engine.model import (
    Aggregator,
    KeySpace,
    check_duplicates,
    duplicates_aggregator,
    fill_of,
)
from tensor_engine.plan import Convert, Distinct, Input, Node, Read
from tensor_engine.runtime import Engine, Job, resolve_engine
from tensor_engine.storage import Location, StorageOptions, open_storage
from tensor_engine.store import (
    Orders,
    Store,
    TensorData,
)
from tensor_engine.tensor.stream import Stream

#: A store with one of these suffixes was probably meant to be a file. `formats/registry.py` adds those of its formats.
FILE_SUFFIXES = {".bz2", ".gz", ".xz", ".zst"}


class Destination:
    """The place where a new tensor is kept: a store on disk or at a URL, or else memory and scratch space.

    A store that cannot take a tensor is refused at once. `duplicates` is the rule by which values for the same cell are
    combined, which the tensor remembers. `orders` lists the leading axes of the extra sorted copies of the entries that
    a store keeps. If it is None, they are those of the stored tensor that is being copied or saved over itself.
    """

    orders: Orders | None = None

    def __init__(
        self, engine: Engine, store: Store | None = None, overwrite: bool = False, duplicates: str | None = None
    ) -> None:
        self.engine, self._store, self._overwrite, self.duplicates = engine, store, overwrite, duplicates
        self._version = next_version(engine, store, overwrite) if store else 0

    @property
    def is_stored(self) -> bool:
        return self._store is not None

    def holding(self, data: TensorData) -> Read:
        """Return a node that reads `data`, a tensor that has already been computed into memory or scratch space.

        If this destination has a rule for combining values for the same cell, such as ``"sum"``, it is recorded in
        `data`.
        """
        data.history = data.history._replace(duplicates=self.duplicates or data.history.duplicates)
        return Read(data)

    def keep(self, job: Job, node: Node, axes: Sequence[Axis] = ()) -> Read:
        """Compute a node into the store, or else into memory or scratch space, and return the node that reads it.

        A store keeps the names and labels in `axes` too.
        """
        if self._store is None:
            return self.holding(materialize(job, [node])[0])
        history = node.history._replace(duplicates=self.duplicates or node.history.duplicates)
        return Read(save_version(job, node, self._store, self._version, axes, self.orders, history, self._overwrite))


def destination(
    store: Location | None,
    storage_options: StorageOptions,
    engine: Engine | None,
    overwrite: bool = False,
    duplicates: str | None = None,
) -> Destination:
    """Return the place to keep a new tensor: the path or URL `store`, or memory and scratch space if that is None.

    Warn if the name of the store ends like that of a file in another format.
    """
    place = None if store is None else Store(open_storage(store, storage_options))
    if str(place).lower().endswith(tuple(FILE_SUFFIXES)):
        warnings.warn(f"{place} will be a stored tensor. For a file in that format, use te.write.", stacklevel=3)
    return Destination(resolve_engine(engine), place, overwrite, duplicates)


@dataclass(frozen=True)
class BuildOptions:
    """The caller's options for a new tensor: how values for the same cell are combined, its type and its fill value."""

    duplicates: str = "sum"
    dtype: Any = None
    fill_value: Any = 0

    def __post_init__(self) -> None:
        check_duplicates(self.duplicates)
        if self.dtype is not None:
            check_value_type(np.dtype(self.dtype))

    def aggregator(
        self, space: KeySpace, given: np.dtype[Any], count: int | None = None, max_magnitude: int | None = None
    ) -> Aggregator:
        check_value_type(given)
        wanted = None if self.dtype is None else np.dtype(self.dtype).newbyteorder("=")
        return duplicates_aggregator(self.duplicates, space, given, wanted, count, max_magnitude)


def from_intake(intake: Intake, options: BuildOptions, place: Destination, axes: Sequence[Axis] = ()) -> Read:
    """Build a tensor from the caller's unsorted entries, `intake`, and return the node that reads it.

    The entries are sorted, those for the same cell are combined as `options` say, and the result is kept in `place`.
    """
    assert intake.dtype is not None
    aggregator = options.aggregator(intake.space, intake.dtype, intake.count, intake.max_magnitude)
    node = Distinct(Input(intake), aggregator, fill_of(options.fill_value, aggregator.dtype), options.dtype is None)
    node.history = node.history._replace(is_built=True)
    if (
        intake.is_often_sorted
        and not place.is_stored
        and options.duplicates == "sum"
        and intake.dtype == aggregator.dtype
    ):
        with Job(place.engine, intake.need) as job:
            if data := kept_as_given(job, intake, node.fill):
                data.history = node.history
                return place.holding(data)
    with Job(place.engine) as job:
        return place.keep(job, node, axes)


def from_stream(
    stream: Stream, space: KeySpace, options: BuildOptions, place: Destination, axes: Sequence[Axis] = ()
) -> Read:
    """Use up a stream of coordinates and values to build a tensor in `place`, and return the node that reads it.

    `space` has the tensor's shape. The stream's coordinates are already sorted and distinct, so they are not sorted
    again.
    """
    form = stream._form
    if form.space is None or form.names is not None or [field.shape for field in form.schema.columns] != [()]:
        raise ValueError(
            "The stream must give coordinates with one value each, as sorted_values does for one source "
            "with all its axes indexed."
        )
    if form.space.ndim != space.ndim:
        raise CoordinateError(f"The stream's points have {form.space.ndim} axes. Give a shape with as many.")
    aggregator = options.aggregator(space, form.schema.columns[0].dtype)
    node = Convert(stream._node, space, aggregator, fill_of(options.fill_value, aggregator.dtype))
    with stream._open(place.engine) as job:
        kept = place.keep(job, node, axes)
        job.counts["entries_out"] += kept.max_entries
    return kept


def as_node(array: Any, engine: Engine, fill_value: Any = None) -> Read:
    """Copy a sparse or dense array into a tensor in memory or scratch space, and return the node that reads it.

    Of a dense array, only the cells that differ from `fill_value`, by default zero, are stored.
    """
    reader, shape, fill = array_entries(array, fill_value)
    return from_intake(ReaderIntake(reader, KeySpace(shape)), BuildOptions(fill_value=fill), Destination(engine))
