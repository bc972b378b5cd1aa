"""Describing the work that a lazy tensor stands for."""

from tensor_engine.runtime import format_size
from tensor_engine.sparse.node import Node


def explain(root: Node) -> str:
    lines: list[str] = []
    seen: set[str] = set()
    sorts: list[int] = []
    spools: list[int] = []
    waiting = [(root, True, 0)]
    while waiting:
        node, ordered, depth = waiting.pop()
        outline = node.outline(ordered)
        count = f"{node.nnz:,}" if node.nnz is not None else f"up to {node.most:,}"
        again = ordered and node.token in seen and bool(outline.inputs)
        work = ", as above" if again else ", then sort" * len(outline.sorts) + ", then spool" * len(outline.spools)
        lines.append(f"{'  ' * depth}{outline.label}{work}  [{count} entries]")
        if not again:
            seen.update([node.token] * ordered)
            sorts.extend(outline.sorts)
            spools.extend(outline.spools)
            waiting += [(child, in_order, depth + 1) for child, in_order in reversed(outline.inputs)]
    summary = f"passes: {1 + len(sorts) + len(spools)}, sorts: {len(sorts)}, scratch: "
    return "\n".join([*lines, summary + (f"up to {format_size(sum(sorts + spools))}" if sorts or spools else "none")])
