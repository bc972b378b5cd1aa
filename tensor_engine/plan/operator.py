"""Operators, which are the vertices of a physical plan."""

import heapq
from collections.abc import Sequence

from tensor_engine.model import Schema
from tensor_engine.plan.actions import (
    Accumulate,
    Action,
    AppendInputs,
    Evaluate,
    Interleave,
    Load,
    LoadPanel,
    LoadSource,
    MapFibres,
    Nothing,
    PanelProduct,
    Route,
    RowByRow,
    Sort,
    Spool,
    Stage,
)
from tensor_engine.runtime import MinMemory


class Operator:
    """A vertex of a physical plan: an `action`, and the operators whose results it takes as `inputs`.

    `label` is its text in `explain`. `schema`, `max_entries` and `is_ordered` default to those of the first input.
    """

    def __init__(
        self,
        action: Action,
        label: str,
        inputs: Sequence["Operator"] = (),
        *,
        schema: Schema | None = None,
        max_entries: int | None = None,
        is_ordered: bool | None = None,
        need: MinMemory | None = None,
    ) -> None:
        self.action, self.label, self.inputs = action, label, list(inputs)
        self.is_stage = isinstance(action, Stage)
        self.schema: Schema = schema or inputs[0].schema
        self.max_entries: int = inputs[0].max_entries if max_entries is None else max_entries
        #: Whether `max_entries` is the number of entries.
        self.is_exact = False
        #: Whether its keys ascend.
        self.is_ordered: bool = inputs[0].is_ordered if is_ordered is None else is_ordered
        #: The keys ascend within each aligned group of this many consecutive keys. The sort relies on that, and is
        #: faster for it.
        self.ordered_within = 1
        #: The number of those groups.
        self.groups = 0
        #: The memory that a task needs for this operator alone.
        self.need = need or MinMemory()
        streamed = () if self.is_stage else inputs
        #: How deep the calls go when a task draws its blocks.
        self.depth: int = 1 + max((each.depth for each in streamed), default=0)
        #: How many lists a task has open when it draws its blocks.
        self.breadth: int = sum(self.at_once([each.breadth for each in streamed])) or int(not self.is_loaded)
        #: Whether short key ranges can be read again and again: without merging runs or calling a caller's function.
        self.is_searchable: bool = (
            not isinstance(action, Sort | Route | Accumulate | RowByRow | PanelProduct | MapFibres)
            and not (isinstance(action, Evaluate) and any(step.is_foreign for step in action.steps))
            and all(each.is_searchable for each in streamed)
        )

    def identity(self) -> tuple[object, ...]:
        return self.inputs, self.action, self.schema, self.is_ordered

    @property
    def is_loaded(self) -> bool:
        return isinstance(self.action, Load | LoadSource | LoadPanel)

    @property
    def is_small(self) -> bool:
        """Whether the result is known to fit in memory. Reading such a result is not counted as a pass."""
        action = self.action
        return (
            self.is_loaded
            or isinstance(action, Accumulate | Nothing)
            or (isinstance(action, Spool) and action.is_small)
        )

    @property
    def nbytes(self) -> int:
        return self.max_entries * self.schema.entry_bytes

    def at_once(self, amounts: Sequence[int]) -> Sequence[int]:
        """Given an amount, such as memory, for each input, return the amounts that can be in use at once.

        That is all of them, unless the operator reads only a few inputs at once. It is then the largest few.
        """
        if isinstance(self.action, Interleave | AppendInputs):
            return heapq.nlargest(self.action.overlap if isinstance(self.action, Interleave) else 1, amounts)
        return amounts
