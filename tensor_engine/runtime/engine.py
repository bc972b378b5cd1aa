"""The Engine: the settings and resources that jobs share."""

import operator
import os
import sys
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Self

from tensor_engine.errors import UsageError
from tensor_engine.runtime import budget, machine
from tensor_engine.runtime.journal import Journal, is_failure
from tensor_engine.runtime.progress import ProgressCallback
from tensor_engine.runtime.scratch import RemoteScratch, Scratch, ScratchDir
from tensor_engine.runtime.shares import MachineShare
from tensor_engine.storage import LocalStorage, Location, StorageOptions, open_storage

THREAD_PREFIX = "tensor-engine"


def is_client(scheduler: object) -> bool:
    distributed = sys.modules.get("distributed")
    return distributed is not None and isinstance(scheduler, distributed.Client)


class _DefaultMemory(str):
    """A string that marks the default budget, which may shrink, as distinct from the same size given by the caller."""


_DEFAULT_MEMORY = _DefaultMemory("1GiB")


class _Closable(Protocol):
    def close(self) -> None: ...


class Engine:
    """The memory budget, scratch space and scheduler that work runs under.

    Parameters
    ----------
    memory
        The working memory of all this engine's jobs and threads in one process, as a number of bytes or a string such
        as ``"512MiB"``. It must be at least 16 MiB. On a cluster, each worker gets this much. The default shrinks to
        fit the limit of a container (cgroup) or a worker.
    scratch
        The folder, URL or zarr store for temporary data that does not fit in memory. The default is dask's temporary
        directory, or a real disk if that is a tmpfs. On a cluster, the client and every worker must see it.
    scheduler
        Where tasks run: ``"threads"``, ``"synchronous"`` or a ``distributed.Client``. The default is the active
        client if there is one, and otherwise threads.
    workers
        The number of local threads. The default is the number of cores that this process may use. Fewer run if the
        budget is too small for them.
    progress
        Whether to show progress bars. By default they are shown on a terminal or in a notebook. A function is called
        with ``(phase, done, total)`` instead, where ``total`` is ``None`` while it is unknown.
    storage_options
        The endpoint, credentials and other settings to use if `scratch` is a URL.
    resume
        Keep finished work in `scratch`, which must be a folder, so that a program that was killed or failed skips it
        when it is run again, unless its input, options or functions have changed. A clean finish removes it.

    Examples
    --------
    >>> with te.Engine(memory="64MiB") as engine:
    ...     te.sorted_coords([[1, 0], [0, 1]], (2, 2), engine=engine).collect().tolist()
    [[0, 1], [1, 0]]
    """

    def __init__(
        self,
        *,
        memory: int | str = _DEFAULT_MEMORY,
        scratch: Location | None = None,
        scheduler: Any = None,
        workers: int | None = None,
        progress: bool | ProgressCallback | None = None,
        storage_options: StorageOptions = None,
        resume: bool = False,
    ) -> None:
        self._memory = budget.parse_memory(memory)
        self._memory_is_default = isinstance(memory, _DefaultMemory)
        if self._memory_is_default and (limit := machine.memory_limit()):
            self._memory = max(budget.MIN_MEMORY, min(self._memory, MachineShare.DEFAULT_BUDGET.of(limit)))
        if not (scheduler in (None, "threads", "synchronous") or is_client(scheduler)):
            raise ValueError(
                f"scheduler must be None, 'threads', 'synchronous' or a distributed.Client; got {scheduler!r}."
            )
        if workers is not None and operator.index(workers) < 1:
            raise ValueError(f"workers must be at least 1; got {workers}.")
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"progress must be None, True, False or a function; got {progress!r}.")
        self._scratch_root = None if scratch is None else open_storage(scratch, storage_options)
        if not isinstance(resume, bool):
            raise TypeError(f"resume must be True or False; got {resume!r}. The folder for kept work is scratch=.")
        if resume and not isinstance(self._scratch_root, LocalStorage):
            raise ValueError(
                "resume=True needs a folder to keep finished work in, and cannot use a URL or the default scratch "
                "space. Set scratch= to a folder that the next run will see too."
            )
        self._journal = Journal(self._scratch_root.describe()) if resume and self._scratch_root else None
        self._scheduler = scheduler
        self._workers = min(workers or machine.usable_cores(), budget.max_threads(self._memory))
        self._progress = progress
        self._closed = False
        self._id = uuid.uuid4().hex
        self._start()
        _engines[self._id] = self

    def _start(self) -> None:
        """Create the ledger, scratch space and thread pools, which belong to one process and are made again after a
        fork.
        """
        self._ledger = budget.Ledger(self._memory)
        root = self._scratch_root
        is_folder = root is None or isinstance(root, LocalStorage)
        self._scratch = RemoteScratch(root) if root and not is_folder else Scratch(root.describe() if root else None)
        self._pool = ThreadPoolExecutor(self._workers, THREAD_PREFIX)
        self._waiters = ThreadPoolExecutor(self._workers + 1, f"{THREAD_PREFIX}-wait")
        self._jobs: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._kept: list[ScratchDir] = []  # This scratch space stays until the engine closes.

    @property
    def memory(self) -> int:
        """The budget in bytes."""
        return self._memory

    def close(self) -> None:
        """Stop this engine's jobs and remove its scratch space. Stored tensors are not affected.

        With ``resume=True``, kept work stays if this is called while an exception is being raised or handled, as in a
        ``finally`` clause.
        """
        self._close(sys.exception())

    def _close(self, error: BaseException | None) -> None:
        self._closed = True
        for job in list(self._jobs):
            job.close()
        self._pool.shutdown(wait=False)
        self._waiters.shutdown(wait=False)
        self._kept.clear()
        self._scratch.close()
        if self._journal:
            self._journal.close(not is_failure(error))

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(
                "The engine is closed. Finish with its streams and tensors before it closes. "
                "A stored tensor can be opened again, with te.open."
            )

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._close(exception[1] if exception else None)

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<Engine memory={budget.format_size(self._memory)}, workers={self._workers}{state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        scheduler = self._scheduler if isinstance(self._scheduler, str) else None
        memory = _DEFAULT_MEMORY if self._memory_is_default else self._memory
        scratch = self._scratch_root if self._scratch_root and self._scratch_root.shareable else None
        return _restore, (self._id, memory, scratch, scheduler, self._workers)


_engines: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
_default: Engine | None = None
_lock = threading.Lock()


def _restore(identity: str, memory: int | str, scratch: Location, scheduler: Any, workers: int) -> Engine:
    """Unpickle an engine. All its copies in one process become one object, so they share one budget."""
    with _lock:
        engine = _engines.get(identity)
        if engine is None or engine._closed:
            engine = Engine(memory=memory, scratch=scratch, scheduler=scheduler, workers=workers, progress=False)
            _engines[identity] = engine
        return engine


def resolve_engine(engine: Engine | None) -> Engine:
    """Return `engine`, or if that is None, the default engine that all calls without an engine share."""
    global _default
    if engine is None:
        with _lock:
            if _default is None or _default._closed:
                _default = Engine()
            return _default
    if not isinstance(engine, Engine):
        raise TypeError(f"engine must be a te.Engine; got {type(engine).__name__}.")
    return engine


def _after_fork() -> None:
    """Restart every engine in a forked child, which has none of its parent's threads and does not own its scratch
    space.
    """
    global _lock
    _lock = threading.Lock()
    for engine in set(_engines.values()):
        engine._journal = None
        engine._start()


os.register_at_fork(after_in_child=_after_fork)
