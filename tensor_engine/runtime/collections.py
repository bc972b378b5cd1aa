"""Using the chunks of a caller's dask collection as the inputs of the engine's tasks. Only dask computes them."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.config
from dask.typing import Key

from tensor_engine.errors import UsageError
from tensor_engine.runtime.function_contents import NotFingerprintable

_supplied: ContextVar[Mapping[Key, Any]] = ContextVar("chunks")


@contextmanager
def portable_shuffles() -> Iterator[None]:
    """Make dask use the shuffle that every scheduler can run, while a frame is turned into tasks.

    dask picks a shuffle for the default scheduler, which need not be the engine's: its "disk" needs one host, and its
    "p2p" needs a cluster. The choice can be made only through dask's settings, as `to_delayed` has no argument for it.
    """
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        yield


class Collection:
    """A wrapper for a dask array or frame, which leaves the collection and its graph out when it is pickled."""

    def __init__(self, data: Any, name: str | None = None) -> None:
        self._data, self._requests, self.is_sent = data, 0, data is None
        #: The keys of an array's chunks start with this name. A frame has no such name until it is optimised.
        self._name = data.name if hasattr(data, "numblocks") else name
        self._is_array = self._name is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Collection, (None, self._name)

    def identity(self) -> None:
        raise NotFingerprintable("a dask collection")

    @cached_property
    def _whole(self) -> tuple[dict[Key, Any], list[Key]]:
        """Return the optimised graph for all chunks and, for a frame, the keys of its partitions."""
        if self._is_array:
            return self._optimised(self._data.__dask_keys__()), []
        with portable_shuffles():
            partitions = self._data.to_delayed()
        keys = [partition.key for partition in partitions]
        return self._with_futures(dict(partitions[0].dask), keys), keys

    def _optimised(self, keys: list[Any]) -> dict[Key, Any]:
        from dask.core import flatten

        return self._with_futures(dict(self._data.__dask_optimize__(self._data.__dask_graph__(), keys)), flatten(keys))

    def _with_futures(self, graph: dict[Key, Any], keys: Iterable[Key]) -> dict[Key, Any]:
        """Return an optimised `graph` for `keys`, with the futures that it needs from a persisted collection added.

        dask drops those futures when it optimises a graph.
        """
        wanted = {*keys, *(key for task in graph.values() for key in getattr(task, "dependencies", ()))}
        if (missing := wanted - graph.keys()) and (distributed := sys.modules.get("distributed")):
            graph |= {future.key: future for future in distributed.futures_of(self._data) if future.key in missing}
        return graph

    def chunk(self, index: Sequence[int]) -> "Chunk":
        return Chunk(self, (self._name, *map(int, index)) if self._name else self._whole[1][index[0]])

    def partitions(self) -> int:
        """Return the number of chunks on the first axis. A frame is optimised first, as that can change the number."""
        return self._data.numblocks[0] if self._is_array else len(self._whole[1])

    def tasks(self, keys: list[Key]) -> dict[Key, Any]:
        """Return the dask graph that computes the chunks with the given keys."""
        from dask.optimization import cull

        # Optimising for a few chunks is quick once, but takes time in proportion to all chunks if it is repeated.
        self._requests += 1
        if self._is_array and self._requests == 1:
            return self._optimised(keys)
        return cull(self._whole[0], keys)[0]


@dataclass(frozen=True)
class Chunk:
    """One chunk of a dask collection. dask computes it before it starts any task that lists it among its `inputs`."""

    collection: Collection
    key: Key

    def value(self) -> Any:
        """Return the chunk's data. dask computes it now, unless this thread was given it, as a task is its inputs."""
        if self.key in (supplied := _supplied.get({})):
            return supplied[self.key]
        return _compute([self])[self.key]


def graph_of(chunks: Iterable[Chunk]) -> dict[Key, Any]:
    """Return one dask graph that computes all the given chunks."""
    keys: dict[Collection, dict[Key, None]] = {}
    for chunk in chunks:
        keys.setdefault(chunk.collection, {})[chunk.key] = None
    return {key: task for collection, own in keys.items() for key, task in collection.tasks(list(own)).items()}


def with_futures_fetched(graph: dict[Key, Any]) -> dict[Key, Any]:
    """Prepare a graph for a scheduler in this process, by replacing each future with a task that fetches its result.

    A graph with a p2p shuffle is refused, because only a cluster can run it.
    """
    from dask.task_spec import Task

    if any(isinstance(key, str) and key.startswith("shuffle-barrier-") for key in graph):
        raise UsageError(
            "The dask input has a p2p shuffle, which only a cluster can run, and the engine's scheduler is not one. "
            "Give the engine scheduler=client, or persist() the input first."
        )
    future = getattr(sys.modules.get("distributed"), "Future", ())
    return {key: Task(key, task.result) if isinstance(task, future) else task for key, task in graph.items()}


def _compute(chunks: Sequence[Chunk]) -> dict[Key, Any]:
    """Compute chunks on the scheduler that the caller's own `compute` would use, and return their values by key."""
    from dask.base import get_scheduler
    from dask.local import get_sync

    keys, graph, run = list({chunk.key: None for chunk in chunks}), graph_of(chunks), get_scheduler()
    values = run(graph, keys) if hasattr(run, "__self__") else (run or get_sync)(with_futures_fetched(graph), keys)
    return dict(zip(keys, values, strict=True))


@contextmanager
def supplying(values: Mapping[Key, Any]) -> Iterator[None]:
    """Make `Chunk.value` return the given values of chunks in this thread, during the block."""
    token = _supplied.set({**_supplied.get({}), **values})
    try:
        yield
    finally:
        _supplied.reset(token)


def computed(chunks: Sequence[Chunk]) -> AbstractContextManager[None]:
    """Compute chunks together, and return a context in which `Chunk.value` returns them at once.

    Chunks that are already supplied, such as a task's own inputs, are not computed again.
    """
    missing = [chunk for chunk in chunks if chunk.key not in _supplied.get({})]
    return supplying(_compute(missing)) if missing else nullcontext()
