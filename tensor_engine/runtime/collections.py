"""Chunks of a caller's dask collection as the inputs of the engine's tasks. Only dask computes them."""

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
    """While a frame is turned into tasks, choose the shuffle that every scheduler can run.

    dask picks one for the default scheduler, which need not be the engine's: its "disk" needs one host, and its "p2p"
    needs a cluster. It takes that choice from no argument of `to_delayed`, only from its settings.
    """
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        yield


class Collection:
    """A dask array or frame. A worker is sent none of it."""

    def __init__(self, data: Any, name: str | None = None) -> None:
        self._data, self._requests, self.is_sent = data, 0, data is None
        #: What the keys of an array's chunks start with. A frame has no such name until it is optimised.
        self._name = data.name if hasattr(data, "numblocks") else name
        self._is_array = self._name is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Collection, (None, self._name)

    def identity(self) -> None:
        raise NotFingerprintable("a dask collection")

    @cached_property
    def _whole(self) -> tuple[dict[Key, Any], list[Key]]:
        """The optimised tasks of all chunks, and the keys of a frame's partitions."""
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
        """Optimising drops the futures of a persisted collection, and leaves their keys dangling."""
        wanted = {*keys, *(key for task in graph.values() for key in getattr(task, "dependencies", ()))}
        if (missing := wanted - graph.keys()) and (distributed := sys.modules.get("distributed")):
            graph |= {future.key: future for future in distributed.futures_of(self._data) if future.key in missing}
        return graph

    def chunk(self, index: Sequence[int]) -> "Chunk":
        return Chunk(self, (self._name, *map(int, index)) if self._name else self._whole[1][index[0]])

    def partitions(self) -> int:
        """The number of chunks on the first axis. Optimising a frame can change it."""
        return self._data.numblocks[0] if self._is_array else len(self._whole[1])

    def tasks(self, keys: list[Key]) -> dict[Key, Any]:
        from dask.optimization import cull

        # Optimising for a few chunks is quick once, but takes time in proportion to all chunks if it is repeated.
        self._requests += 1
        if self._is_array and self._requests == 1:
            return self._optimised(keys)
        return cull(self._whole[0], keys)[0]


@dataclass(frozen=True)
class Chunk:
    """A task that lists this among its `inputs` is started by dask once the chunk is computed."""

    collection: Collection
    key: Key

    def value(self) -> Any:
        """Outside such a task, dask computes it now."""
        if self.key in (supplied := _supplied.get({})):
            return supplied[self.key]
        return _compute([self])[self.key]


def graph_of(chunks: Iterable[Chunk]) -> dict[Key, Any]:
    keys: dict[Collection, dict[Key, None]] = {}
    for chunk in chunks:
        keys.setdefault(chunk.collection, {})[chunk.key] = None
    return {key: task for collection, own in keys.items() for key, task in collection.tasks(list(own)).items()}


def with_futures_fetched(graph: dict[Key, Any]) -> dict[Key, Any]:
    """For a scheduler in this process, which has to ask a persisted collection's cluster for each chunk."""
    from dask.task_spec import Task

    if any(isinstance(key, str) and key.startswith("shuffle-barrier-") for key in graph):
        raise UsageError(
            "The dask input has a p2p shuffle, which only a cluster can run, and the engine's scheduler is not one. "
            "Give the engine scheduler=client, or persist() the input first."
        )
    future = getattr(sys.modules.get("distributed"), "Future", ())
    return {key: Task(key, task.result) if isinstance(task, future) else task for key, task in graph.items()}


def _compute(chunks: Sequence[Chunk]) -> dict[Key, Any]:
    """The values of some chunks by key, from the scheduler that the caller's own `compute` would use."""
    from dask.base import get_scheduler
    from dask.local import get_sync

    keys, graph, run = list({chunk.key: None for chunk in chunks}), graph_of(chunks), get_scheduler()
    values = run(graph, keys) if hasattr(run, "__self__") else (run or get_sync)(with_futures_fetched(graph), keys)
    return dict(zip(keys, values, strict=True))


@contextmanager
def supplying(values: Mapping[Key, Any]) -> Iterator[None]:
    """Let `Chunk.value` find these in this thread."""
    token = _supplied.set({**_supplied.get({}), **values})
    try:
        yield
    finally:
        _supplied.reset(token)


def computed(chunks: Sequence[Chunk]) -> AbstractContextManager[None]:
    """Have dask compute chunks together, for `Chunk.value` to find. A task's own inputs are there already."""
    missing = [chunk for chunk in chunks if chunk.key not in _supplied.get({})]
    return supplying(_compute(missing)) if missing else nullcontext()
