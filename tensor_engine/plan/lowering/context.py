"""The steps that the lowering of every node can use."""

import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from tensor_engine.model import Aggregator, Block, Field, KeySpace, Projection, Schema, no_columns
from tensor_engine.plan.actions import Accumulate, Apply, Load, LoadSource, Segments, Sort, Spool
from tensor_engine.plan.join_costs import JoinCosts
from tensor_engine.plan.limits import Limits, accumulator_bytes
from tensor_engine.plan.nodes.base import Node
from tensor_engine.plan.nodes.elementwise import MAX_INPUTS
from tensor_engine.plan.operator import Operator
from tensor_engine.sources import Source, is_at_hand

_DEEPEST = 40  # A chain may have this many operators. Each takes up to ten of Python's thousand stack frames.


class Lowering:
    """Makes and remembers the operators that nodes share, such as sorts, during one attempt at a physical plan.

    No operand above `load_limit` bytes is held whole in memory.
    """

    def __init__(self, limits: Limits, load_limit: int) -> None:
        self.limits, self.load_limit = limits, load_limit
        self._sorted: dict[Operator, Operator] = {}
        self._spooled: dict[Operator, Operator] = {}
        self._projected: dict[tuple[Any, ...], Operator] = {}
        self._loaded: dict[tuple[Operator, bool], Operator] = {}
        #: The sorts that several tallies read, by their input and their measures.
        self.shared_sorts: dict[tuple[Any, ...], Operator] = {}

    def projected(self, entries: Operator, space: KeySpace, axes: Sequence[int]) -> Operator:
        """Return an operator that gives the entries of `space` new keys made of only `axes`, to be added up by key.

        If those axes have a single cell, the entries are returned unchanged.
        """
        if math.prod(space.shape[axis] for axis in axes) == 1:
            return entries
        if (key := (entries, space.shape, tuple(axes))) not in self._projected:
            projection = Projection(space, axes)
            action, schema = (
                Apply(projection, projection.entry_bytes, takes_tiles=True),
                Schema.of(projection.target, *entries.schema.columns),
            )
            self._projected[key] = Operator(
                action, f"key by axes {tuple(axes)}", [entries], schema=schema, is_ordered=False
            )
        return self._projected[key]

    def in_order(self, entries: Operator) -> Operator:
        if entries.is_ordered:
            return entries
        if entries not in self._sorted:
            action = Sort(None, entries.ordered_within, entries.groups)
            self._sorted[entries] = Operator(action, "sort", [entries], is_ordered=True)
            self._sorted[entries].is_exact = entries.is_exact
        return self._sorted[entries]

    def spooled(self, entries: Operator) -> Operator:
        if isinstance(entries.action, Spool):
            return entries
        if entries not in self._spooled:
            self._spooled[entries] = Operator(Spool(entries.nbytes <= self.limits.loadable), "keep", [entries])
            self._spooled[entries].is_exact = entries.is_exact
        return self._spooled[entries]

    def kept(self, entries: Operator) -> Operator:
        """Return a stage that stores an operator's entries, so that they can be read twice but are computed once.

        That is their sort if the plan has one already, and otherwise a `Spool`, which writes them as they come.
        """
        return self._sorted.get(entries) or self.spooled(entries)

    def searchable(self, entries: Operator) -> Operator:
        """Return an operator with the same entries, sorted and stored if needed to make looking keys up cheap."""
        entries = self.in_order(entries)
        return entries if entries.is_searchable else self.spooled(entries)

    def shallow(self, entries: Operator) -> Operator:
        return self.spooled(entries) if entries.depth > _DEEPEST else entries

    def narrowed(self, inputs: Sequence[Operator]) -> list[Operator]:
        """Return `inputs`, with some replaced by stored copies so that one task can read them all side by side.

        An operator's `breadth` is how many sequences of blocks a task has open to read it, and a stored copy needs only
        one. The broadest inputs are replaced until the total is at most `MAX_INPUTS`, or none is broader than one.
        """
        inputs = list(inputs)
        while sum(each.breadth for each in inputs) > MAX_INPUTS:
            if (broadest := max(inputs, key=attrgetter("breadth"))).breadth == 1:
                break
            inputs = [self.spooled(each) if each is broadest else each for each in inputs]
        return inputs

    def loaded(self, entries: Operator, node: Node, limit: int, *, as_entries: bool = False) -> Operator | None:
        """Return a stage that holds all of `entries`, the result of `node`, in memory, or None if it cannot.

        It cannot if that takes more than `limit` bytes, or if the keys have several words. The stage holds an array of
        all cells, which is faster to look up, unless only the entries fit or `as_entries` is set.
        """
        nbytes = node.space.cells * (node.dtype.itemsize + 1)
        if as_entries := as_entries or nbytes > limit:
            # Unsorted entries also take room for the order of their keys.
            nbytes = entries.nbytes + 8 * entries.max_entries * (not entries.is_ordered)
        if nbytes > limit or node.space.words > 1:
            return None
        action = Load(nbytes, node.fill, None if as_entries else node.space.cells)
        return self._loaded.setdefault((entries, as_entries), Operator(action, "hold in memory", [entries]))

    def source_bytes(self, source: Source, is_usable: bool = True) -> int:
        """Return the extra memory that it takes to hold a dense source whole.

        That is 0 if tasks can reach it in memory already, unless `is_usable` is False because it must be copied anyway.
        """
        is_free = is_usable and is_at_hand(source) and self.limits.shares_memory
        return 0 if is_free else math.prod(source.shape) * source.dtype.itemsize

    def loaded_source(self, action: LoadSource) -> Operator:
        source, schema = action.source, Schema((Field(action.source.dtype),))
        facts: Any = {"max_entries": math.prod(source.shape), "is_ordered": True, "need": source.need}
        loaded = Operator(action, f"hold {source.label} in memory", schema=schema, **facts)
        loaded.is_exact = True
        return loaded

    def join_costs(self, sources: Sequence[Source], axes: Sequence[int]) -> JoinCosts:
        if not self.limits.shares_memory:
            sources = [source.as_workers_see_it() for source in sources]
        return JoinCosts(sources, tuple(axes))

    def accumulator_bytes(self, cells: int, aggregator: Aggregator) -> int | None:
        """Return the memory of an array with a running total for each of `cells` keys, or None if it does not fit."""
        nbytes = accumulator_bytes(cells, aggregator)
        return nbytes if nbytes <= self.limits.accumulable else None

    def accumulated(self, values: Operator, space: KeySpace, aggregator: Aggregator, label: str) -> Operator:
        """Return a stage that reduces `values` by key, in an array with a row for each cell of `space`.

        The array must fit in memory. The stage gives the aggregator's totals, which must still be finished.
        """
        action = Accumulate(aggregator, space.cells, self.accumulator_bytes(space.cells, aggregator) or 0, lifts=True)
        facts: Any = {
            "schema": Schema.of(space, *aggregator.fields),
            "max_entries": min(space.cells, values.max_entries),
        }
        return Operator(action, f"accumulate the {label}", [values], is_ordered=True, **facts)

    def combined(self, lifted: Operator, cells: int, aggregator: Aggregator) -> Operator:
        """Return a stage that merges the entries of `lifted` that have equal keys. Their values are partial totals.

        It uses an array with a row for each of the `cells` if that fits in memory, and otherwise a sort.
        """
        facts: Any = {"is_ordered": True, "max_entries": min(cells, lifted.max_entries)}
        if (nbytes := self.accumulator_bytes(cells, aggregator)) is not None:
            return Operator(Accumulate(aggregator, cells, nbytes), "accumulate", [lifted], **facts)
        return Operator(Sort(aggregator.combine), "sort and combine", [lifted], **facts)


def rekeyed(entries: Operator, space: KeySpace, axes: Sequence[int]) -> tuple[Operator, KeySpace]:
    """Return the entries of `space` with their axes in the order `axes`, and the space of their new keys."""
    projection = Projection(space, axes)
    if not projection.keeps_order:
        given, action = entries, Apply(projection, projection.entry_bytes, takes_tiles=True)
        entries = Operator(action, f"transpose {tuple(axes)}", [given], is_ordered=False)
        entries.is_exact, entries.ordered_within = given.is_exact, projection.ordered_within if given.is_ordered else 1
        entries.groups = projection.target.cells // entries.ordered_within
    return entries, projection.target


def _group_keys(projection: Projection, block: Block) -> Block:
    return Block(projection.keys(block.keys))


def distinct_prefixes(entries: Operator, projection: Projection) -> Operator:
    """Return the distinct keys that `projection` makes of sorted entries. The projection must keep the order."""
    action = Apply(partial(_group_keys, projection), projection.entry_bytes)
    keys = Operator(action, "take the leading axes", [entries], schema=Schema.of(projection.target))
    count = min(entries.max_entries, projection.target.cells)
    return Operator(Segments(projection.group, no_columns), "drop repeats", [keys], max_entries=count)
