"""Walking the graphs of plans, which may be deeper than Python's stack."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

Vertex = TypeVar("Vertex")


def walk(roots: Iterable[Vertex], inputs: Callable[[Vertex], Iterable[Vertex]] = attrgetter("inputs")) -> list[Vertex]:
    """Return all vertices that can be reached from `roots`, each once and after its inputs."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack: list[tuple[Any, Iterator[Vertex]]] = [(None, iter(roots))]
    while stack:
        for vertex in stack[-1][1]:
            if vertex not in seen:
                seen.add(vertex)
                stack.append((vertex, iter(inputs(vertex))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]
