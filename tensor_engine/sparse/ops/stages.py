"""Cutting a long chain of operations into stages, so that no call recurses through all of it."""

from tensor_engine.blocks import Scan
from tensor_engine.runtime import Job
from tensor_engine.sparse.node import Node
from tensor_engine.sparse.ops.base import Spooled
from tensor_engine.sparse.ops.broadcast import Broadcast

_DEEPEST = 40  # nodes, each of which takes up to ten of Python's thousand frames


class _Stage(Spooled):
    def __init__(self, node: Node) -> None:
        # This is the first attribute, so that pickle too meets the stages from the earliest on.
        self.earlier = _stages_under(node)
        super().__init__(node)
        self.depth = 1

    def make_scan(self, job: Job) -> Scan:
        for stage in self.earlier:
            stage.scan(job)
        return super().make_scan(job)


def _stages_under(root: Node) -> list[Node]:
    """Each comes after those that it reads."""
    stages: dict[Node, None] = {}
    waiting, seen = [root], {root}
    while waiting:
        node = waiting.pop()
        if isinstance(node, _Stage):
            stages |= dict.fromkeys([*node.earlier, node])
        else:
            new = [each for each, _ in node.outline(True).inputs if each not in seen]
            waiting += new
            seen.update(new)
    return list(stages)


def staged(node: Node) -> Node:
    """The same entries. A broadcast is left for the next step, which may never have to spread it."""
    return _Stage(node) if node.depth > _DEEPEST and not isinstance(node, Broadcast) else node
