"""Find masks: a product that is only multiplied by a sparse tensor is needed only at the cells which that stores.

The multiplication stays, so an infinity or NaN in the tensor still gives NaN where the product stores nothing. One in
the product gives NaN outside the mask, so for floats the mask is only a hint, which the executor follows if it is safe.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import PLUS_TIMES, cast_values, inverse
from tensor_engine.plan.graph import walk
from tensor_engine.plan.nodes.base import Node
from tensor_engine.plan.nodes.contract import Masking, Pair
from tensor_engine.plan.nodes.elementwise import Elementwise, StepKind
from tensor_engine.plan.nodes.shape import Broadcast, Transpose


def _only_function(node: Node, count: int) -> Any:
    """Return f if `node` is simply an elementwise ``f(*inputs)`` of `count` inputs of its own shape, or else None."""
    if not isinstance(node, Elementwise):
        return None
    is_plain = [step.kind for step in node.steps] == [*[StepKind.ALIGNED] * count, StepKind.APPLY]
    return node.steps[-1].function if is_plain and len(node.steps[-1].arguments) == count else None


def _is_cast(node: Node) -> bool:
    return isinstance(function := _only_function(node, 1), partial) and function.func is cast_values


def _masked(node: Node, mask: Node, uses: Counter[Node]) -> Node | None:
    """Return `node` rewritten so that its sparse product can skip the cells that `mask` does not store, or else None.

    The node must be an ordinary sum of products without a mask, at most converted and transposed, and nothing else may
    use it. `uses` counts the users of each node. A product of integers that is converted to float16 is refused, as it
    may overflow.
    """
    path, axes = [node], list(mask.row_major)
    while isinstance(last := path[-1], Transpose) or _is_cast(last):
        axes = [axes[axis] for axis in inverse(last.axes)] if isinstance(last, Transpose) else axes
        path.append(last.inputs[0])
    if not (isinstance(last, Pair) and last.is_summed and last.semiring == PLUS_TIMES and not last.masking):
        return None
    if any(uses[each] > 1 for each in path):
        return None
    floats = [each.dtype for each in path if each.dtype.kind in "fc"]
    if floats and last.dtype.kind not in "fc" and any(dtype == np.float16 for dtype in floats):
        return None  # An integer may be too large for that type.
    finite_in = min(floats, key=lambda dtype: np.finfo(dtype).bits) if last.dtype.kind in "fc" else None
    made: Node = last.masked(mask, Masking(axes, finite_in))
    for each in reversed(path[:-1]):
        made = each.over([made])
    return made


def _with_mask(node: Node, uses: Counter[Node]) -> Node:
    if getattr(_only_function(node, 2), "function", None) is not np.multiply:
        return node
    for side in 0, 1:
        mask = node.inputs[1 - side]
        if mask.fill == 0 and not isinstance(mask, Broadcast) and (product := _masked(node.inputs[side], mask, uses)):
            return node.over([mask, product] if side else [product, mask])
    return node


def find_masks(roots: Sequence[Node]) -> Sequence[Node]:
    """Rewrite a plan so that in ``(a @ b) * mask`` the sparse product skips the cells that `mask` does not store.

    Return the new roots. The mask must have the fill value 0 and not be broadcast, and the product must have no other
    use. Floats are skipped only where they are sure to be finite. This must run before elementwise nodes are fused.
    """
    nodes = walk(roots)
    if not any(isinstance(node, Pair) for node in nodes):
        return roots
    uses = Counter([*roots, *(each for node in nodes for each in node.inputs)])
    made: dict[Node, Node] = {}
    for old in nodes:
        made[old] = _with_mask(old.over([made[each] for each in old.inputs]), uses)
        uses[made[old]] = uses[old]
    return [made[root] for root in roots]
