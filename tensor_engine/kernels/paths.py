"""Dijkstra's algorithm on compressed rows. A *heap* has nodes, the nearest first, and each node's place in it or -1."""

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel

_MOST_EDGES = 2**24  # One call follows about this many edges at most, so that Ctrl-C is not kept waiting.


@inline
def _rise(distances: Array, nodes: Array, places: Array, node: int, place: int) -> None:
    """Put `node` at position `place` of the binary heap `nodes`, and sift it up until no parent has a greater distance.

    `places` has each node's position in the heap, and is kept up to date.
    """
    while place and distances[nodes[(place - 1) // 2]] > distances[node]:
        nodes[place] = parent = nodes[(place - 1) // 2]
        places[parent], place = place, (place - 1) // 2
    nodes[place], places[node] = node, place


@kernel
def follow_edges(
    edges: tuple[Array, Array, Array],
    distances: Array,
    changed: Array,
    heap: tuple[Array, Array],
    count: int,
    new: Array,
) -> int:
    """Run Dijkstra's algorithm for a bounded number of edges, lowering `distances`. Return how many nodes still wait.

    `heap` is the priority queue, which has `count` nodes and first gets the `new` ones. `edges` is the graph as CSR
    pointers, columns and weights. If there are no weights, all are 1. A node without edges whose distance falls is
    marked in `changed`.
    """
    (pointers, columns, weights), (nodes, places), followed = edges, heap, 0
    for node in new:
        _rise(distances, nodes, places, node, count)
        count += 1
    while count and followed < _MOST_EDGES:
        node, count, place = nodes[0], count - 1, 0
        while 2 * place + 1 < count:  # The gap at the top sinks to the bottom, where the last node fills it.
            left, right = 2 * place + 1, min(2 * place + 2, count - 1)
            child = right if distances[nodes[right]] < distances[nodes[left]] else left
            nodes[place], places[nodes[child]], place = nodes[child], place, child
        _rise(distances, nodes, places, nodes[count], place)
        places[node] = -1
        for i in range(pointers[node], pointers[node + 1]):
            other, distance = columns[i], distances[node] + (weights[i] if len(weights) else 1.0)
            if distance < distances[other]:
                distances[other] = distance
                if pointers[other] == pointers[other + 1]:
                    changed[other] = True
                else:
                    place = places[other] if places[other] >= 0 else count
                    count += places[other] < 0
                    _rise(distances, nodes, places, other, place)
        followed += pointers[node + 1] - pointers[node]
    return count
