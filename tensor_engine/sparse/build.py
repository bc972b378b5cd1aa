"""Making a tensor: sorting entries, settling their duplicates, and keeping the result."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.blocks import (
    Block,
    BlockList,
    Field,
    Mapped,
    Piece,
    Scan,
    Schema,
    Target,
    batches,
    cut,
    write_pieces,
)
from tensor_engine.errors import CoordinateError
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Area, Engine, Job, Stay, Task, resolve_engine
from tensor_engine.sort import Policy, Sorter, check_policy, checked_cast, make_policy
from tensor_engine.sparse.node import Held, Node
from tensor_engine.sparse.store import Store, part_length, publish
from tensor_engine.storage import Location, StorageOptions, open_storage
from tensor_engine.streams import Intake, Stream, check_value_type, encode

_FILE_NAME = re.compile(r"\.(bz2|csv|gz|h5|h5ad|hdf5|mm|mtx|npy|npz|parquet|pq|sptensor|tns|tsv|ttx|xz|zst)$", re.I)


class Destination:
    """A store, or else memory and scratch space. A store that cannot take a tensor is refused at once."""

    def __init__(self, engine: Engine, store: Store | None = None, overwrite: bool = False) -> None:
        self.engine, self._store = engine, store
        self._version = store.next_version(overwrite) if store else 0

    def check(self, job: Job) -> None:
        """Before any work, that the workers will be able to write."""
        if self._store and not job.is_local:
            job.require_shared(self._store.prepare(), "store")

    def keep_scan(self, job: Job, scan: Scan, space: KeySpace, fill: np.generic) -> Node:
        return self.keep(job, cut(scan, part_length(job, scan.count)), space, fill, scan.count)

    def keep(self, job: Job, pieces: Iterable[Piece], space: KeySpace, fill: np.generic, total: int) -> Node:
        """The pieces are in order, and have about `total` entries."""
        if self._store:
            return publish(job, self._store, self._version, pieces, space, fill, total)
        area, schema = Area(self.engine._scratch), Schema.of(space, Field(fill.dtype))
        try:
            lists = list(write_pieces(job, "write", pieces, schema, Target(Stay.TENSOR, area), total))
        except BaseException:
            job.stop()
            area.close()
            raise
        return Held(space, fill, BlockList(schema, (part for each in lists for part in each.parts)), area, self.engine)


def destination(
    store: Location | None, storage_options: StorageOptions, engine: Engine | None, overwrite: bool = False
) -> Destination:
    """For the arguments of a public function."""
    place = None if store is None else Store(open_storage(store, storage_options))
    if _FILE_NAME.search(str(place)):
        warnings.warn(f"{place} will be a stored tensor. For a file in that format, use te.write.", stacklevel=3)
    return Destination(resolve_engine(engine), place, overwrite)


def fill_of(value: Any, dtype: np.dtype[Any]) -> np.generic:
    given = np.asarray(value)
    if given.ndim or given.dtype.kind not in "biufc":
        raise TypeError(f"fill_value must be one number; got {value!r}.")
    if dtype.kind == "b" and given not in (0, 1):
        raise ValueError(f"fill_value is {value}, which bool cannot hold. Store the values as numbers, with dtype=.")
    return checked_cast(given.reshape(1), dtype, lambda _: "fill_value")[0]


@dataclass(frozen=True)
class Recipe:
    """The caller's options for a new tensor."""

    duplicates: str = "sum"
    dtype: Any = None
    fill_value: Any = 0

    def __post_init__(self) -> None:
        check_policy(self.duplicates)
        if self.dtype is not None:
            check_value_type(np.dtype(self.dtype))

    def policy(
        self, space: KeySpace, given: np.dtype[Any], count: int | None = None, reach: int | None = None
    ) -> Policy:
        check_value_type(given)
        wanted = None if self.dtype is None else np.dtype(self.dtype).newbyteorder("=")
        return make_policy(self.duplicates, space, given, wanted, count, reach)


def _lift_unrounded(policy: Policy, block: Block) -> Block:
    """For a type that was only guessed from the first block."""
    values = block.values
    if not np.can_cast(values.dtype, policy.dtype) and policy.dtype.kind in "bfc":
        with np.errstate(all="ignore"):
            real = values.real if policy.dtype.kind != "c" else values
            if ((real.astype(policy.dtype) != values) & (values == values)).any():
                raise ValueError(
                    f"The first values are {policy.dtype}, which cannot hold later ones of {values.dtype}. "
                    "Say which type to store, with dtype=."
                )
    return policy.lift(block)


def _finish(policy: Policy, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return map(policy.finish, blocks)


def finished(policy: Policy, accumulators: Scan) -> Scan:
    return Mapped(accumulators, partial(_finish, policy), Schema.of(policy.space, Field(policy.dtype)))


def sorted_entries(job: Job, intake: Intake, policy: Policy, type_is_guessed: bool = False) -> Scan:
    sorter = Sorter(job, policy.schema, policy.combine, intake.count, plain=intake.is_plain)
    lift = partial(_lift_unrounded, policy) if type_is_guessed else policy.lift
    return finished(policy, sorter.sort(intake.pieces(job, policy.schema, sorter.run_length, lift)))


def from_intake(intake: Intake, recipe: Recipe, place: Destination) -> Node:
    assert intake.dtype is not None
    policy = recipe.policy(intake.space, intake.dtype, intake.count, intake.reach)
    fill = fill_of(recipe.fill_value, policy.dtype)
    with Job(place.engine, intake.need) as job:
        place.check(job)
        return place.keep_scan(job, sorted_entries(job, intake, policy, recipe.dtype is None), intake.space, fill)


def _take_over(old: KeySpace, policy: Policy, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in batches(blocks, task.batch(8 * old.ndim + 64)):
        task.counts["entries_out"] += len(block)
        if old.shape != policy.space.shape:
            coords = old.decode(block.keys)
            block = Block(encode(policy.space, [coords], partial(_name_point, coords)), block.values)
        yield policy.finish(policy.lift(block))


def _name_point(coords: Array, row: int) -> str:
    return f"The stream's point {tuple(coords[row].tolist())}"


def from_stream(stream: Stream, space: KeySpace, recipe: Recipe, place: Destination) -> Node:
    """A stream's points are sorted and distinct, so its last tasks write the tensor themselves."""
    plan = stream._plan
    if plan.space is None or plan.names is not None or [field.shape for field in plan.schema.columns] != [()]:
        raise ValueError(
            "The stream must give coordinates with one value each, as sorted_values does for one source "
            "with all its axes indexed."
        )
    if plan.space.ndim != space.ndim:
        raise CoordinateError(f"The stream's points have {plan.space.ndim} axes. Give a shape with as many.")
    policy = recipe.policy(space, plan.schema.columns[0].dtype)
    fill = fill_of(recipe.fill_value, policy.dtype)
    with stream._running(place.check) as (job, work):
        pieces = (piece.then(partial(_take_over, plan.space, policy)) for piece in work.pieces)
        return place.keep(job, pieces, space, fill, work.total or 0)
