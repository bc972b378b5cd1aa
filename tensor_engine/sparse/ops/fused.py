"""The node of a chain of elementwise operations, which reads each of its inputs once."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.blocks import Mapped, Scan, Schema
from tensor_engine.runtime import Job, Need
from tensor_engine.sort import Merged
from tensor_engine.sparse.node import Flow, Node, Outline
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.base import Blockwise, Derived, Spooled, lean_scan
from tensor_engine.sparse.ops.lookup import Operand, keys_only
from tensor_engine.sparse.ops.program import Kind, Program, Step, Zipped

_MOST_INPUTS = 8  # that are read in step; a longer chain is cut, and its first part is written to scratch


def _breadth(*arguments: Node | Operand) -> int:
    inputs = (each.data if isinstance(each, Operand) else each for each in arguments)
    return sum(each.breadth if isinstance(each, Node) else 1 for each in inputs)


def _spooled(argument: Any) -> Any:
    """A node or an operand with the same cells and a breadth of one."""
    if _breadth(argument) == 1:
        return argument
    return Operand(_spooled(argument.data), argument.space) if isinstance(argument, Operand) else Spooled(argument)


class Fused(Derived):
    """`names` tell which steps of two chains are the same. The last step is the result."""

    def __init__(
        self, leaves: Sequence[Node], operands: Sequence[Operand], steps: Sequence[Step], names: Sequence[object]
    ) -> None:
        super().__init__(leaves[0].space, steps[-1].fill, leaves, sum(leaf.most for leaf in leaves))
        self.operands, self.steps, self.names = operands, steps, names
        self._reading += sum(operand.data.reading for operand in operands if isinstance(operand.data, Node))
        self.require(*(Need(self._reading + operand.need.nbytes, operand.need.what) for operand in operands))
        self.breadth = _breadth(*leaves, *operands)
        self._passes_on = len(leaves) == 1 and all(operand.is_resident for operand in operands)
        self.is_ordered = leaves[0].is_ordered or not self._passes_on
        if len(leaves) == 1 and not any(step.kind in (Kind.PRUNE, Kind.SPARSE) for step in steps):
            self.nnz = leaves[0].nnz

    def make_scan(self, job: Job) -> Scan:
        among = len(self.inputs) + len(self.operands)
        scans = [lean_scan(job, leaf, among) if among > 1 else leaf.scan(job) for leaf in self.inputs]
        schema = Schema.of(self.space)
        points = Merged(schema, [Mapped(scan, Blockwise(keys_only, 1), schema) for scan in scans], None)
        program = Program(
            self.steps, [each.loaded(job, among) or each.at(job, points, among) for each in self.operands]
        )
        if len(scans) == 1:
            return Mapped(scans[0], program, self.schema)
        return Zipped(scans, [leaf.fill for leaf in self.inputs], program, self.schema)

    def flow(self, job: Job) -> Flow:
        if self._passes_on and self.most:
            finders = [find for operand in self.operands if (find := operand.loaded(job, len(self.operands)))]
            if len(finders) == len(self.operands):
                return self.inputs[0].flow(job).then(Program(self.steps, finders))
        return super().flow(job)

    def pushed(self, ranges: Sequence[range]) -> Node | None:
        if not all(ranges):
            return None
        leaves = [shapes.sliced(leaf, ranges) for leaf in self.inputs]
        operands = [operand.sliced(ranges) for operand in self.operands]
        if _breadth(*leaves, *operands) > _MOST_INPUTS:  # a thin slice may need none of a leaf's sorts
            leaves, operands = list(map(_spooled, leaves)), list(map(_spooled, operands))
        names = [leaves[step.number].token if step.kind is Kind.LEAF else new_name() for step in self.steps]
        return Fused(leaves, operands, self.steps, names)

    def outline(self, ordered: bool) -> Outline:
        inputs = [(leaf, ordered or not self._passes_on) for leaf in self.inputs]
        inputs += [(operand.data, True) for operand in self.operands if isinstance(operand.data, Node)]
        count = sum(step.kind in (Kind.APPLY, Kind.STORED, Kind.PRUNE) for step in self.steps)
        large = [operand for operand in self.operands if operand.is_large]
        nbytes = self.most * self.schema.entry_bytes
        sorts = [nbytes, nbytes] * sum(not operand.keeps_order for operand in large)
        spools = [nbytes] * sum(not (operand.keeps_order and isinstance(operand.data, Node)) for operand in large)
        return Outline(f"{count} elementwise step{'s' * (count != 1)}", inputs, sorts, spools)


def new_name() -> str:
    return uuid.uuid4().hex


class _Chain:
    def __init__(self) -> None:
        self.leaves: list[Node] = []
        self.operands: list[Operand] = []
        self.steps: list[Step] = []
        self.positions: dict[object, int] = {}

    def add(self, name: object, step: Step, data: Any = None) -> int:
        if name not in self.positions:
            if data is not None:
                kept: list[Any] = self.leaves if step.kind is Kind.LEAF else self.operands
                step = replace(step, number=len(kept))
                kept.append(data)
            self.positions[name] = len(self.steps)
            self.steps.append(step)
        return self.positions[name]

    def include(self, argument: Node | Operand) -> int:
        if isinstance(argument, Operand):
            kind = Kind.SPARSE if isinstance(argument.data, Node) else Kind.DENSE
            return self.add(new_name(), Step(kind, argument.fill), argument)
        if not isinstance(argument, Fused):
            return self.add(argument.token, Step(Kind.LEAF, argument.fill), argument)
        places: list[int] = []
        for name, step in zip(argument.names, argument.steps, strict=True):
            kept = argument.inputs if step.kind is Kind.LEAF else () if step.arguments else argument.operands
            if (arguments := tuple(places[earlier] for earlier in step.arguments)) != step.arguments:
                step = replace(step, arguments=arguments)
            places.append(self.add(name, step, kept[step.number] if kept else None))
        return places[-1]


def fuse(
    kind: Kind,
    function: Callable[..., Any] | None,
    arguments: Sequence[Node | Operand],
    fill: np.generic,
    visiting: Sequence[Node] = (),
) -> Node:
    """One more step. Its nodes have one shape. It is also tried at the cells that the `visiting` nodes store."""
    given = [*arguments, *visiting]
    while True:
        chain = _Chain()
        places = [chain.include(argument) for argument in given]
        broadest = max(given, key=_breadth)
        if _breadth(*chain.leaves, *chain.operands) <= _MOST_INPUTS or _breadth(broadest) == 1:
            break
        spooled = _spooled(broadest)
        given = [spooled if each is broadest else each for each in given]
    chain.add(new_name(), Step(kind, fill, tuple(places[: len(arguments)]), function))
    return Fused(chain.leaves, chain.operands, chain.steps, list(chain.positions))
