"""Computes each operand of a background once, and reads its values."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensor_engine.execute import fill_array, materialize, scalar
from tensor_engine.model import Array, Span, long_axes, operand_ranges
from tensor_engine.plan import Empty, Node, Pair, Read, select, walk
from tensor_engine.plan.nodes.regroup import Relocate
from tensor_engine.plan.nodes.shape import Broadcast, Flip, Reshape, Select, Transpose
from tensor_engine.runtime import DriverShare, Engine, Job
from tensor_engine.sources import Source
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.bounds import Regions, Summary, only_value, regions, summarise
from tensor_engine.tensor.backgrounds.formulas import Call, Evaluator, Formula, constant, leaves, with_leaves
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.elementwise import Bound

#: The label of a `Pair` that picks cells by index arrays.
PICKING = "pick by index arrays"
_SAMPLED_CELLS = 2**17
_FEW_REGIONS = 16


def _is_shared(node: Node) -> bool:
    """Return whether a node only rearranges or picks from its first input, which is then computed instead.

    Other steps are likely to need that input too. A slice that leaves out rows, or takes one position of an axis, does
    not count, as it is cheaper to compute by itself.
    """
    if isinstance(node, Select):  # A slice of rows, or one position of an axis, is cheaper to compute by itself.
        has_all_rows = node.shape[0] == node.input.shape[0] and long_axes(node.shape) == long_axes(node.input.shape)
        return has_all_rows or not all(isinstance(span, range) for span in node.spans)
    is_picked = isinstance(node, Pair) and node.label == PICKING
    return is_picked or isinstance(node, Reshape | Transpose | Flip | Broadcast | Relocate)


def spans_within(shape: Sequence[int], spans: Sequence[Span]) -> list[Span]:
    """Return the positions to read on each axis of a broadcast operand of `shape`, to cover `spans` of the result."""
    return list(operand_ranges(shape, spans))  # type: ignore[arg-type]


class Operands:
    """A cache of the broadcast operands, such as row totals, that one result needs, so that each is computed once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._computed: dict[Node | Source, Node] = {}
        self._replaced: dict[Node, Node] = {}
        self._summaries: dict[Node, Summary] = {}
        self._terms: dict[Formula, Formula] = {}

    def replaced(self, root: Node) -> Node:
        """Return the plan `root` with each node that this cache has computed replaced by a read of its result."""
        made = self._replaced
        for node in walk([root], lambda node: () if node in made else node.inputs):
            if node not in made:
                new = made[node] = node.over([made[each] for each in node.inputs])
                new.watches, new.history = node.watches, node.history
        return made[root]

    def compute(self, nodes: Iterable[Node]) -> list[Node]:
        """Compute nodes together, into memory or scratch space, and return the nodes that read them."""
        given = list(nodes)
        if lazy := [node for node in dict.fromkeys(given) if not isinstance(self.replaced(node), Read)]:
            plans = list(dict.fromkeys(map(self.replaced, lazy)))
            with Job(self.engine) as job:
                made = dict(zip(plans, map(Read, materialize(job, plans)), strict=True))
            self._computed |= {node: made[self.replaced(node)] for node in lazy}
            self._replaced = {node: read for node, read in self._computed.items() if isinstance(node, Node)}
        return list(map(self.replaced, given))

    def node_of(self, leaf: Node | Source) -> Node:
        """Return a formula's operand as a node. A dense source is read once, and its nonzero cells are stored."""
        if isinstance(leaf, Source) and leaf not in self._computed:
            self._computed[leaf] = as_node(leaf, self.engine)
        return leaf if isinstance(leaf, Node) else self._computed[leaf]

    def of_nodes(self, formula: Formula) -> Formula:
        return with_leaves(formula, self.node_of)

    def prepare(self, formulas: Iterable[Formula]) -> None:
        """Compute in one plan, and cache, the operands that several formulas for unstored cells read."""
        operands = []
        for leaf in (leaf for formula in formulas for leaf in leaves(formula) if isinstance(leaf, Node)):
            while _is_shared(leaf):
                leaf = leaf.inputs[0]
            operands += [leaf] if leaf.max_entries else []
        self.compute(operands)

    def terms(self, formula: Formula) -> Formula:
        """Compute the operands of an elementwise formula, and return an equal formula that reads the results.

        Any part of the formula whose operands all have one shape is merged into a single lazy operand, and constant
        parts are evaluated. The operands of the returned formula are called *terms*.
        """
        if formula not in self._terms:
            self.prepare([formula])
        made = self._terms
        for part in walk([formula], lambda part: part.inputs if isinstance(part, Call) and part not in made else ()):
            if part not in made:
                found = (
                    self._joined(part, [made[each] for each in part.inputs])
                    if isinstance(part, Call)
                    else self._term(part)
                )
                made[part] = made[found] = found
        return made[formula]

    def _term(self, leaf: Node | Source) -> Formula:
        node = self.replaced(self.node_of(leaf))
        if node.max_entries and node.space.cells > 1:
            return node
        return constant(scalar(node, self.engine) if node.max_entries else node.fill, node.ndim)

    def _joined(self, part: Call, inputs: list[Formula]) -> Formula:
        if len({each.shape for each in inputs if not isinstance(each, Empty)}) > 1:
            inputs = list(map(self._or_constant, inputs))  # This keeps the formula of a loop of normalisations short.
        if not (varying := [each for each in inputs if not isinstance(each, Empty)]):
            with np.errstate(all="ignore"):
                value = part.function(*(np.array([each.fill]) for each in inputs if isinstance(each, Empty)))[0]
            return constant(value, len(part.shape))
        given = [np.array(each.fill) if isinstance(each, Empty) else each for each in part.function.arguments(*inputs)]
        if all(isinstance(each, Node) and each.shape == varying[0].shape for each in varying):
            return elementwise.apply(part.function.function, given, self.engine)
        numbers = {at: each for at, each in enumerate(given) if not isinstance(each, Formula)}
        return Call(Bound(part.function.function, numbers), varying)

    def _or_constant(self, terms: Formula) -> Formula:
        value = only_value(self.regions(terms, _FEW_REGIONS))
        return terms if value is None else constant(value, len(terms.shape))

    def regions(self, terms: Formula, limit: int) -> Regions | None:
        return regions(terms, {term: self.summary(term) for term in leaves(terms)}, limit)

    def summary(self, term: Node) -> Summary:
        if term not in self._summaries:
            self._summaries[term] = summarise(term, self.engine)
        return self._summaries[term]

    def fit(self, terms: Iterable[Any]) -> bool:
        """Return whether the nodes `terms` fit in memory together as dense arrays."""
        nbytes = sum(math.prod(term.shape) * (term.dtype.itemsize + 1) for term in terms)
        return nbytes <= DriverShare.BLOCK.of(self.engine.memory)

    def array(self, node: Node) -> Array:
        """Compute a small node, and return it as a dense NumPy array."""
        cells = np.full(node.shape, node.fill)
        if node.max_entries:
            fill_array(self.replaced(node), range(node.ndim), cells, self.engine)
        return cells

    def values(self, terms: Formula, spans: Sequence[Span]) -> Array:
        """Evaluate the formula `terms` on the grid of `spans`, which has ascending positions for each axis.

        The returned array has length 1 on the axes that the formula does not vary along.
        """
        arrays = [self.array(select(term, spans_within(term.shape, spans))) for term in leaves(terms)]
        return Evaluator.of(terms)(*arrays)

    def sample(self, terms: Formula) -> Array:
        """Return the values of the elementwise formula `terms`: all if they are few, or else a fixed random grid."""
        spans, left, random = list[Span](map(range, terms.shape)), _SAMPLED_CELLS, np.random.default_rng(0)
        for number, axis in enumerate(sorted(range(len(spans)), key=terms.shape.__getitem__)):
            if terms.shape[axis] > (count := round(left ** (1 / (len(spans) - number)))):
                spans[axis] = np.sort(random.choice(terms.shape[axis], count, replace=False))
            left //= len(spans[axis])
        return self.values(terms, spans).reshape(-1)
