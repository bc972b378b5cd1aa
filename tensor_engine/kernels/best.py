"""The compiled loop of a top-k."""

from typing import Any

from numpy import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel


@inline
def _is_worse(values: Array, first: Any, second: Any) -> bool:
    """For positions. NaN is worse than any number, and of two equals the later one is worse."""
    a, b = values[first], values[second]
    if a < b or a > b:
        return a < b
    return first > second if (a != a) == (b != b) else a != a


@inline
def _sink(values: Array, heap: Array, place: int, position: Any) -> None:
    """Put a position at a place of a heap whose first is its worst, or as far below that as it belongs."""
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and _is_worse(values, heap[child + 1], heap[child]):
            child += 1
        if not _is_worse(values, heap[child], position):
            break
        heap[place], place = heap[child], child
    heap[place] = position


@kernel
def mark_greatest(values: Array, edges: Array, heap: Array, kept: Array) -> None:
    """In each stretch between two edges, mark as many of the greatest values as `heap` is long."""
    for number in range(len(edges) - 1):
        start, stop = edges[number], edges[number + 1]
        if stop - start <= len(heap):
            kept[start:stop] = True
            continue
        for place in range(len(heap) - 1, -1, -1):
            _sink(values, heap, place, start + place)
        worst = values[heap[0]]
        for position in range(uint64(start + len(heap)), uint64(stop)):
            if not values[position] <= worst and values[position] == values[position]:
                _sink(values, heap, 0, int64(position))
                worst = values[heap[0]]
        for best in heap:
            kept[best] = True
