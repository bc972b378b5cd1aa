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
        The number of local threads. The default is the number of cores that this process may use. Sorts and other
        jobs that gain more from memory then take only some: 6 with 1 GiB, and twice as many with four times as much.
        Whatever the number, fewer run if the budget is too small for them.
    progress
        Whether to show progress bars. By default they are shown on a terminal or in a notebook. A function is called
        with ``(phase, done, total)`` instead, where ``total`` is ``None`` while it is unknown.
    storage_options
        The endpoint, credentials and other settings to use if `scratch` is a URL.
    resume
        Keep finished work in `scratch`, which must be a folder, so that a program that was killed or failed skips it
        when it is run again, unless its input, options or functions have changed. A clean finish removes it.

    Notes
    -----
    **Memory.** Half of the budget is for running tasks, in equal shares, and most of the rest holds data between tasks.
    With several streams open, or jobs in several threads, less is held and blocks are shorter. An engine covers one
    open stream or job for each 128 KiB of its budget, and raises `BudgetError` for more. Pages that the engine reads
    through your memory map count toward the budget, but not those behind blocks of up to 256 KiB that you slice from
    one.

    **Scratch space.** Scratch files are checksummed, and sorted ones are compressed. They are removed when their stream
    ends, fails or is left, and also when the disk fills. Those behind ``to_dask()`` stay until the engine closes or the
    process ends. The files of another live process are never removed.

    **Clusters.** The default budget is 1 GiB, or 40% of the smallest worker's memory limit if that is less. More than
    60% of that limit raises `BudgetError` before any work. An adaptive cluster without workers is asked for one, and
    workers that join later are given tasks too. If such a worker cannot see the files, the job fails; its result is
    never shortened. In-memory stores are refused. On the dashboard, tasks carry the name of their phase, such as
    ``sort``, ``merge`` or ``join``. While the engine's tasks run in a worker, they let glibc reuse freed memory despite
    dask's ``MALLOC_TRIM_THRESHOLD_``, and afterwards restore that setting. Data reaches the workers as follows:

    - Workers read files, zarr arrays, memory maps and stored tensors themselves.
    - The tasks that read a dask array or frame join its graph, which dask runs once for each pass. A frame with a p2p
      shuffle can run only on a cluster, so an engine on threads refuses it.
    - Of coordinates in the client's memory, each task is sent its own slice. A source or an operand is sent once,
      through scratch space. An iterator passes through scratch space too, and is advanced only as tasks finish.
    - Workers write the results of ``store=``, ``save``, ``append``, ``persist`` and ``to_dask``. The client reads any
      other result from scratch space, a few tasks ahead.

    The client keeps a small descriptor for each part of up to 16 million entries. A sort of known size whose
    descriptors would take more than a quarter of `memory`, or 64 MiB if that is more, raises `BudgetError`.

    **Object storage.** Every function that has `storage_options` takes these for ``s3://`` URLs:

    - ``endpoint``, ``region``, ``access_key_id``, ``secret_access_key``, ``session_token``, ``skip_signature`` and the
      other settings of obstore's ``S3Store``. An ``http://`` endpoint allows plain HTTP.
    - s3fs's names for those: ``key``, ``secret``, ``token``, ``anon``, ``endpoint_url`` and ``client_kwargs``.
    - ``retry_config``, ``client_options`` and ``credential_provider``, which are passed to obstore. It retries 5xx
      replies with growing pauses.
    - ``single_writer=True``, which allows commits on any storage that cannot create a file atomically, such as a folder
      without hard links. Two writers could then lose an append.

    A ``zarr.storage.ObjectStore`` around any obstore store works in place of a URL. Readers request up to 4 MiB of
    blocks at once, stay one request ahead, and split longer reads into concurrent ranges. Output files, and other files
    of more than 5 MiB, are written to the local temporary folder first and uploaded in pieces.

    obstore cannot work in a forked child, such as a worker of torch's ``DataLoader``. Each child that uses a bucket
    therefore starts a small process that makes its requests, and a ``credential_provider`` must be importable there.
    The ``spawn`` and ``forkserver`` start methods need no such process.

    Without the right to list a bucket, S3 answers 403 for a missing object. A refused zarr metadata file then counts as
    missing. A refused chunk counts as fill values only if the reply names ``s3:ListBucket`` as the reason, or a listing
    of its folder shows that it is missing, and otherwise raises ``StorageError``.

    **What a resumed program skips.** Builds, `read`, `from_table`, `sample`, transposes, products, ``save``,
    ``persist`` and ``to_parquet`` continue from each finished partition of each stage. `write` continues from the
    finished row groups of Parquet, from the lines of text, which are copied or compressed again, or else from the
    sorted entries. `cp_als`, `svd`, `pca` and the iterations of `graph` continue from the latest state that they wrote,
    and spend about 4% of their time writing it. Streams, ``todense`` and `tucker` skip only the stages before their
    last. Work on less than a 256th of the budget is done again, and compressed text is decompressed again unless all of
    it had been parsed. Sums may be cut at other places than without `resume`, so a decomposition can differ by
    rounding.

    An append, a deletion, a change of orders or a save of a store over itself counts once, even without a
    ``commit_id``. If the next run builds the same store and then updates it in another way, that raises
    `ConflictError`; remove the store to start again. A `scatter` that adds to an array in a file adds only if the cells
    are as the earlier attempt found them, and raises `ConflictError` if that attempt was cut off while writing them. So
    does a call that would replace the program's own input file a second time.

    **What counts as the same work.** Work is identified by its plan, its options, its inputs, this package's source,
    and the versions of Python, NumPy, numba, pandas and pyarrow. Inputs are identified as follows:

    - A stored tensor is identified by its version.
    - A file is identified by its path, size, inode, and times of modification and change, also when it is mapped or
      open in h5py for reading. At a URL, its ETag is used.
    - Arrays, tables and labels in memory are identified by their content, with indexes, names, ``attrs`` and types.
    - Your function is identified by its code and all the values that it uses: defaults, closures, globals and other
      functions. It may use only plain values, arrays, other such functions, and those of ``numpy``, ``numpy.linalg``,
      ``scipy.special``, ``math`` and ``operator``.
    - With ``seed=None``, a fit continues from the random start of the earlier attempt.

    Work is always done again if it depends on any other function, an iterable (as `random` does), a zarr array, a dask
    collection, a lazy xarray or netCDF4 variable, a file that is open for writing, or a URL without an ETag.

    **How long kept work stays.** It is removed when the engine closes without an exception, together with what earlier
    attempts of the same command or at the same outputs left unused. If the engine is never closed, it is removed at
    exit, unless an exception ended the program or its last job. Until then, the runs of all stages of a save or
    ``persist`` stay until that call ends, and persisted tensors, parsed text and the stages of streams stay throughout.
    A save keeps its finished parts in the store, and writes them again if they were vacuumed. A task whose kept file is
    damaged or missing runs again. Processes that share a folder keep their work apart, and take over only that of a
    dead process.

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
        self._given_workers = workers
        self._workers = min(workers or machine.usable_cores(), budget.max_threads(self._memory))
        self._progress = progress
        self._closed = False
        self._id = uuid.uuid4().hex
        self._start()
        _engines[self._id] = self

    def _start(self) -> None:
        """Create the engine's memory ledger, scratch space and thread pools. A forked process needs new ones."""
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
        return _restore, (self._id, memory, scratch, scheduler, self._given_workers)


_engines: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
_default: Engine | None = None
_lock = threading.Lock()


def _restore(identity: str, memory: int | str, scratch: Location, scheduler: Any, workers: int | None) -> Engine:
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
    """Give every engine new thread pools, scratch space and memory accounts in a forked child, and turn
    resuming off.
    """
    global _lock
    _lock = threading.Lock()
    for engine in set(_engines.values()):
        engine._journal = None
        engine._start()


os.register_at_fork(after_in_child=_after_fork)
