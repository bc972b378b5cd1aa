"""Computing single chunks of a caller's dask collection, inside one of the engine's tasks."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, Self

import dask.config

_SHARED_BYTES = 2**18  # of results that several chunks depend on, kept from one chunk to the next


def _is_future(node: object) -> bool:
    distributed = sys.modules.get("distributed")
    return distributed is not None and isinstance(node, distributed.Future)


class Graph:
    """The tasks of a collection, and the key of each of its chunks."""

    def __init__(self, nodes: dict[Hashable, Any], needs: dict[Hashable, set[Any]], keys: Any) -> None:
        self.nodes, self.needs, self.keys = nodes, needs, keys
        uses = Counter(key for keys in needs.values() for key in keys)
        self.shared = {key for key, count in uses.items() if count > 1}

    @classmethod
    def of(cls, collection: Any) -> Self:
        """`keys` maps an array's chunk indices, or a frame's partition numbers in 1-tuples, to keys."""
        import numpy as np
        from dask.core import get_dependencies

        with dask.config.set({"dataframe.shuffle.method": "tasks"}):  # the others need a whole cluster
            chunks = collection.to_delayed()
        pairs = (
            [((i,), chunk) for i, chunk in enumerate(chunks)]
            if isinstance(chunks, list)
            else list(np.ndenumerate(chunks))
        )
        nodes = dict(pairs[0][1].dask) if pairs else {}
        if futures := list(filter(_is_future, nodes.values())):
            sys.modules["distributed"].wait(futures)  # a task that waited for them could starve the cluster
        needs = {key: set() if _is_future(node) else get_dependencies(nodes, key) for key, node in nodes.items()}
        return cls(nodes, needs, {index: chunk.key for index, chunk in pairs})

    def reachable(self, keys: Iterable[Hashable], known: Iterable[Hashable] = ()) -> set[Hashable]:
        """`keys` and all that they depend on, short of what `known` keys depend on."""
        found, waiting, known = set(), list(keys), set(known)
        while waiting:
            if (key := waiting.pop()) not in found:
                found.add(key)
                waiting += () if key in known else self.needs[key]
        return found

    def only(self, indices: Iterable[tuple[int, ...]]) -> "Graph":
        """A graph for some of the chunks, which is cheaper to send to a worker."""
        keys = {index: self.keys[index] for index in indices}
        used = self.reachable(keys.values())
        return Graph({key: self.nodes[key] for key in used}, {key: self.needs[key] for key in used}, keys)


class Evaluator:
    """Computes one chunk at a time. A small shared result, such as a mean, is computed once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._kept_bytes = 0

    def __call__(self, index: tuple[int, ...]) -> Any:
        from dask.local import get_sync
        from dask.task_spec import DataNode

        wanted, tasks = self._graph.keys[index], {}
        for key in self._graph.reachable([wanted], self._kept):
            node = self._graph.nodes[key]
            if key in self._kept:
                self._kept.move_to_end(key)
                node = DataNode(key, self._kept[key][0])
            elif _is_future(node):
                distributed = sys.modules["distributed"]
                future = node if node.client else distributed.Future(node.key, distributed.get_client())
                node = DataNode(key, future.result())
            tasks[key] = node
        return get_sync(tasks, wanted, callbacks=[(None, None, None, self._keep, None)])

    def _keep(self, key: Hashable, result: Any, *state: Any) -> None:
        from dask.sizeof import sizeof

        if key in self._graph.shared and (size := sizeof(result)) <= _SHARED_BYTES // 2:
            self._kept[key] = result, size
            self._kept_bytes += size
            while self._kept_bytes > _SHARED_BYTES:
                self._kept_bytes -= self._kept.popitem(last=False)[1][1]
