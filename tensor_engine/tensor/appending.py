"""Turns the arguments of `SparseTensor.append` into a change of a stored tensor."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.errors import DuplicateError
from tensor_engine.execute import commit_update, open_entries_of
from tensor_engine.ingest import Intake
from tensor_engine.labels import Axis, Extension
from tensor_engine.model import KeySpace, checked_shape, differs
from tensor_engine.plan import Convert, Distinct, Input, Node, SinkKind, relocation
from tensor_engine.runtime import Engine, Job
from tensor_engine.store import SETTLE, Change, Manifest, Scan, Snapshot, StoredCellError, Update
from tensor_engine.tensor import aligning
from tensor_engine.tensor.backgrounds.settling import refilled_with
from tensor_engine.tensor.build import BuildOptions, Destination
from tensor_engine.tensor.checksums import batch_checksum, checksum_of, selection_checksum
from tensor_engine.tensor.fill_values import refill_advice
from tensor_engine.tensor.placement import BatchPlacer, OutsideReplacedError, Placement, confined, replaced_boxes
from tensor_engine.tensor.tensor import BaseTensor

#: This maps the `duplicates` of a build to the `existing` with which appends give what one build of all rows would.
_EXISTING = {
    "sum": "sum",
    "count": "sum",
    "min": "min",
    "max": "max",
    "first": "keep",
    "last": "replace",
    "error": "error",
}
#: With these values of `existing`, appends give the same result in any order.
_COMMUTING = "sum", "min", "max", "error"


def _grown_space(old: Sequence[int], axes: Sequence[Axis], shape: Sequence[int] | None) -> KeySpace:
    new = tuple(old) if shape is None else checked_shape(shape)
    if len(new) != len(old) or any(size < minimum for size, minimum in zip(new, old, strict=True)):
        raise ValueError(f"The shape can only grow, and {new} does not contain {tuple(old)}.")
    for axis, size, minimum in zip(axes, new, old, strict=True):
        if size > minimum and axis.has_tables:
            raise ValueError(
                f"The axis {axis.name!r} has labels or annotations, which shape= cannot give to new positions. Append "
                "a labelled tensor, such as one from te.from_table."
            )
    return KeySpace(new)


@dataclass(frozen=True)
class AppendOptions:
    """The options of `append` that apply whether coordinates or a tensor are appended."""

    existing: str | None
    replace: Mapping[Any, Any] | None
    shape: Sequence[int] | None
    engine: Engine

    def __post_init__(self) -> None:
        if self.existing not in (None, *SETTLE, "error"):
            raise ValueError(f"existing must be one of {', '.join(SETTLE)}, error; got {self.existing!r}.")


class Append(Update):
    """An update that adds a batch of entries to `t`, the caller's stored tensor."""

    def __init__(self, t: BaseTensor, options: AppendOptions, is_labelled: bool) -> None:
        self._t, self._options, self._built = t, options, t._node.history.duplicates
        unknown = "error" if is_labelled or self._built == "mean" else "sum"
        self._existing = options.existing or _EXISTING.get(self._built or "", unknown)
        self.kind = "replace" if options.replace else "append"
        self.commutes_by = self._existing if self._existing in _COMMUTING and not options.replace else None
        self._axes: Sequence[Axis] = t._axes

    @property
    @abstractmethod
    def _batch(self) -> BaseTensor: ...

    @abstractmethod
    def _placed(self, base: Snapshot) -> Placement: ...

    def _checksum(self) -> str:
        return checksum_of(
            batch_checksum(self._batch, self._options.engine), selection_checksum(self._options.replace or {})
        )

    def change(self, job: Job, base: Snapshot) -> Change:
        node, self._axes, cleared, moves = self._placed(base)
        entries = open_entries_of(job, node, SinkKind.ORDERED, base.need)
        assert isinstance(entries, Scan)
        return Change(node.space, self._axes, cleared, moves, entries, self._existing)

    def means_the_same(self, old: Manifest, new: Manifest, has_moved: bool) -> bool:
        """Return whether this append, made for the stored version `old`, would still address the same cells in `new`.

        Labels always do. On an axis where the batch has none, positions do not if stored entries have moved
        (`has_moved`), or if both this append and another writer extend that axis.
        """
        sizes = self._batch.shape if self._options.shape is None else checked_shape(self._options.shape)
        return not any(
            has_moved or (before != after and size > before)
            for axis, size, before, after in zip(self._batch._axes, sizes, old.shape, new.shape, strict=True)
            if axis.labels is None
        )

    def _advice(self) -> str:
        """Return the sentences of an error message that say what to do when an appended cell is already stored."""
        settle = 'say how to settle it, such as existing="sum" or "replace"'
        if self._options.existing or self._built == "error":
            return f"Leave it out, or {settle}."
        if self._built == "mean":
            return f"It is a mean, which cannot take in more rows. Store sums and counts instead, or {settle}."
        return (
            "If the positions are new, as the cells of another sample are, give the axis that they are on, as in "
            f"axis={labels.dims_of(self._axes)[0]!r}. If it is the same cell, {settle}."
        )

    def commit(self, base: Snapshot, commit_id: str | None) -> Snapshot:
        try:
            return commit_update(self._options.engine, base, self, commit_id)
        except StoredCellError as error:
            raise DuplicateError(f"{labels.with_cell_labels(str(error), self._axes)} {self._advice()}") from None
        except OutsideReplacedError as error:
            raise ValueError(labels.with_cell_labels(str(error), self._axes)) from None
        except (OverflowError, ValueError) as error:
            problem, is_about_a_value, advice = str(error).partition(f", which {self._t.dtype} cannot hold. ")
            if not is_about_a_value:
                raise
            wider = "complex128" if "complex" in advice else "float64" if "float" in advice else "int64"
            wider = "float64" if wider == self._t.dtype else wider
            raise type(error)(
                f"{labels.with_cell_labels(problem, self._axes)}, which the stored {self._t.dtype} cannot hold. "
                f"Correct the batch, or convert the store with t.astype({wider!r}).save(path, overwrite=True)."
            ) from None


def check_are_positions(t: BaseTensor, coords: Any, values: Any) -> None:
    """Raise TypeError if `t` has labels and the arguments of `append` are a table, not arrays of positions and values.

    They count as a table if `coords` is one, or if `values` is None or a column name. A table's ids would be mistaken
    for positions.
    """
    is_table = isinstance(coords, Mapping) or any(hasattr(coords, name) for name in ("columns", "__arrow_c_stream__"))
    if t.labels and (is_table or values is None or isinstance(values, str)):
        column = values if isinstance(values, str) else "value"
        raise TypeError(
            "The stored tensor has labels, so make a tensor of the rows first, with the options of the build: "
            f"append(te.from_table(rows, {list(t.dims)!r}, {column!r})). To append by position, give arrays of "
            "coordinates and values, or a tensor from te.from_coords with the stored shape."
        )


class CoordinateAppend(Append):
    """An update that appends entries, given as integer coordinates and values, to the stored tensor `t`.

    `open_input` takes the `KeySpace` of the shape after the append and opens that input. It is called at most once.
    `duplicates` is the rule that combines values for the same cell within the input.
    """

    def __init__(
        self, t: BaseTensor, open_input: Callable[[KeySpace], Intake], duplicates: str | None, options: AppendOptions
    ) -> None:
        super().__init__(t, options, is_labelled=False)
        self._open_input, self._building = open_input, BuildOptions(duplicates or self._built or "sum", t.dtype)
        self._read: BaseTensor | None = None

    @property
    def _batch(self) -> BaseTensor:
        # In Python 3.11, a cached_property has one lock for all instances, so other threads' appends would wait.
        if self._read is None:
            self._read = self._read_input()
        return self._read

    def _read_input(self) -> BaseTensor:
        t, engine, shape = self._t, self._options.engine, self._options.shape
        # The store may have grown since a first attempt, so the shape is checked in full only if the batch is new.
        is_plausible = shape is not None and len(checked_shape(shape)) == t.ndim
        space = (
            KeySpace(map(max, checked_shape(shape), t.shape))
            if is_plausible
            else _grown_space(t.shape, (Axis(),) * t.ndim, shape)
        )
        node = Distinct(Input(self._open_input(space)), self._building.aggregator(space, t.dtype), t.fill_value)
        with Job(engine) as job:
            return t._like(Destination(engine).keep(job, node), labels.unnamed(t.ndim))

    def prepare(self) -> None:
        _ = self._batch  # The input may be a generator, so it is kept for another attempt.

    def _placed(self, base: Snapshot) -> Placement:
        shape = tuple(map(max, _grown_space(self._t.shape, self._t._axes, self._options.shape).shape, base.space.shape))
        extensions, node = list(map(Extension, base.axes, shape)), relocation(self._batch._node, {}, shape)
        box, cleared = replaced_boxes(base, extensions, self._options.replace, self._options.engine.memory)
        return Placement(confined(node, box), list(base.axes), dict(cleared), {})


class TensorAppend(Append):
    """An append of a tensor, which is matched by label or concatenated along an axis."""

    def __init__(
        self,
        t: BaseTensor,
        batch: BaseTensor,
        axis: int | str | None,
        join: str | None,
        key: Any,
        options: AppendOptions,
    ) -> None:
        super().__init__(t, options, is_labelled=any(each.labels for each in batch._axes))
        aligning.check_join(join)
        if axis is None and (key is not None or join in ("inner", "left")):
            raise TypeError(
                f"{'key=' if join not in ('inner', 'left') else f'join={join!r}'} is for a tensor whose positions on "
                f"one axis are all new. Name that axis, as in axis={t.dims[0]!r}."
            )
        self._given, self._join, self._key = self._checked_batch(batch), join, key
        self._along = None if axis is None else (t if labels.has_names(t._axes) else self._given)._axis(axis)
        # Which positions come first, whose annotations count, and what was read from the store depend on the order.
        own = {source.store_id for source in t._node.history.sources}
        is_from_store = any(source.store_id in own for source in batch._lazy.history.sources)
        if axis is not None or is_from_store or any(each.annotations for each in batch._axes):
            self.commutes_by = None

    def _checked_batch(self, batch: BaseTensor) -> BaseTensor:
        """Return the batch with its axes in the stored tensor's order, after checking that it can be appended."""
        t = self._t
        if batch.ndim != t.ndim:
            raise ValueError(
                f"The stored tensor has the axes {labels.listed(t.dims)}, and the new one {labels.listed(batch.dims)}. "
                "Give the new one as many axes, for example with expand_dims."
            )
        if batch._lazy.is_deferred and (batch.dtype.kind in "fc" or t.fill_value == 0):
            batch = batch._like(refilled_with(batch._lazy, t.fill_value, self._options.engine))
        if differs(np.asarray(batch.fill_value), t.fill_value):
            raise ValueError(
                f"The stored tensor's fill value is {t.fill_value}, and the new one's {batch.fill_value}. "
                f"Give the new one, t, the stored fill value. {refill_advice(t.fill_value)}"
            )
        ours, theirs = self._built, batch._node.history.duplicates
        # A batch that was built with "error" has one row for each cell, so any rule gives the same values.
        are_alike = ours == theirs or theirs == "error" or {ours, theirs} == {"sum", "count"}
        if ours and theirs and not (are_alike or self._options.existing):
            raise ValueError(
                f"The stored tensor was built with duplicates={ours!r}, and the new one with {theirs!r}, so their "
                f"values mean different things. Build it with duplicates={ours!r}, or say with existing= how its "
                "values settle against stored ones."
            )
        return aligning.in_same_order([t, batch])[1]

    @property
    def _batch(self) -> BaseTensor:
        return self._given

    def _converted(self, node: Node) -> Node:
        """Return the node in the stored type. Computing it raises for a value which that type cannot hold."""
        if node.dtype == self._t.dtype:
            return node
        aggregator = BuildOptions("first", self._t.dtype).aggregator(node.space, node.dtype)
        return Convert(node, node.space, aggregator, self._t.fill_value)

    def _checksum(self) -> str:
        # The entries are read twice, so they are persisted. They are hashed in the type in which they will be stored.
        self._axes = self._given._axes
        self._given = self._given._like(self._converted(self._given._node)).persist(engine=self._options.engine)
        return checksum_of(super()._checksum(), self._key)

    def _batch_with_key(self, base: Snapshot) -> BaseTensor:
        """Return the tensor to append, with the caller's ``key=``, if any, recorded along the axis that it extends.

        The key goes in an annotation named ``source``. Raise ValueError if the stored version `base` has that key
        already, unless ``replace=`` was given.
        """
        batch, along = self._given, self._along
        if self._key is None or along is None:
            return batch
        stored = base.axes[along]
        if not self._options.replace and labels.has_annotation_value(stored, "source", self._key, batch._engine.memory):
            raise ValueError(
                f"The stored tensor has the source {self._key!r} already. Give another key=, or put the new tensor in "
                f"its place with replace={{'source': {self._key!r}}}."
            )
        axes = list(batch._axes)
        (axes[along],) = aligning.sources([self._key], [axes[along]], [batch.shape[along]])
        return batch._like(batch._node, axes)

    def _placed(self, base: Snapshot) -> Placement:
        options = self._options
        has_rule = bool(options.existing or options.replace or self._built)
        placer = BatchPlacer(base, self._batch_with_key(base), self._along, options.engine.memory)
        if self._key is not None and placer.concatenated is None:
            raise ValueError(
                f"The axis {labels.dims_of(base.axes)[self._along or 0]!r} has bins or shared labels, so the new "
                "tensor's positions are matched with stored ones, and key= could not tell them apart. Leave it out, "
                "and give a commit_id to name the batch."
            )
        placed = placer.placed(self._join, options.replace, has_rule)
        space = _grown_space(placed.node.shape, placed.axes, options.shape)
        return placed._replace(node=self._converted(relocation(placed.node, {}, space.shape)))
