"""Keeping finished work, so that the next process can resume from it.

An engine that resumes has one locked folder, its *run*, with a folder in it for each piece of work. A run whose lock
can be taken has lost its process. Another run takes over work from it by renaming that work's folder. Only one run can
do that, and it also shuts out any task of the dead process that is still going on a cluster.
"""

import atexit
import fcntl
import os
import re
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from tensor_engine.errors import UsageError
from tensor_engine.runtime.fingerprints import code_version, digest
from tensor_engine.runtime.records import SUFFIX, Records
from tensor_engine.runtime.scratch import KeptDir, locked_folder
from tensor_engine.storage import LocalStorage
from tensor_engine.storage.locked import LOCK, remove_folder, remove_owned

_PREFIX = "tensor-engine-kept-"
_RUN = re.compile(_PREFIX + "([0-9a-f]{32})-[0-9a-f]{32}")
_OUTPUT = "output-"
#: A dead run keeps an empty folder with this prefix for each output that was taken from it.
_TAKEN = "taken-"
_EXPIRY_SECONDS = 30 * 86400
#: These environment variables tell apart the members of a job array, which all have one command line.
_ARRAY_INDICES = [
    "SLURM_ARRAY_TASK_ID",
    "PBS_ARRAY_INDEX",
    "SGE_TASK_ID",
    "LSB_JOBINDEX",
    "AWS_BATCH_JOB_ARRAY_INDEX",
    "JOB_COMPLETION_INDEX",
]

_open: set["Journal"] = set()
_finished = 0  # This counts the journals of this process that have finished cleanly.


@dataclass(eq=False)
class Work:
    """The folder that holds the saved results and files of one piece of work, from which a program can resume."""

    records: Records
    #: This is true once the present run has finished this work.
    is_repeated: bool = False
    _results: set[str] = field(default_factory=set)

    @property
    def scratch(self) -> KeptDir:
        return KeptDir(self.records.folder)

    def finish(self, results: Iterable[str]) -> None:
        """Mark the work as finished, and delete from its folder every file and saved record that is not a result.

        The results are the names in `results`, together with those given to earlier calls.
        """
        self._results.update(results)
        self.is_repeated, folder = True, self.records.folder
        folder.delete_all(name for name in folder.children() if name.removesuffix(SUFFIX) not in self._results)


class Journal:
    """The results that one engine keeps on disk, so that a later run of the program can resume from them.

    They lie in a locked folder below `parent`.
    """

    def __init__(self, parent: str) -> None:
        code_version()  # The version is computed now, while the source files are still those that were imported.
        self._parent, self._lock, self._is_closed = parent, threading.RLock(), False
        self._command = digest([sys.orig_argv[1:], os.getcwd(), _finished, list(map(os.getenv, _ARRAY_INDICES))])
        self._run: tuple[str, int] | None = None
        #: This token tells what this engine records from what earlier attempts at the same work did.
        self.attempt = uuid.uuid4().hex
        self._works: dict[str, Work] = {}
        self._busy: set[str] = set()
        self._calls = Counter[str]()
        #: These are the names of the caller's files that this run has taken as inputs.
        self.files_read: set[str] = set()
        #: This is true if the latest job ended with an exception. If the program then calls `sys.exit`, there is no
        #: other sign of the failure.
        self.was_interrupted = False

    def _dead_runs(self) -> Iterator[str]:
        """Yield the folders that earlier runs of a program left when their process died, the newest first.

        Records are pickles, so only this user's runs are ever read.
        """
        found = []
        with suppress(OSError):
            for name in filter(_RUN.fullmatch, os.listdir(self._parent)):
                path = os.path.join(self._parent, name)
                with suppress(OSError):
                    if (facts := os.lstat(path)).st_uid == os.getuid() and not (self._run and self._run[0] == path):
                        found.append((facts.st_mtime, path))
        for _, path in sorted(found, reverse=True):
            try:
                with open(os.path.join(path, LOCK), "rb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except FileNotFoundError:  # A run without a lock file is being made or removed, unless it has work in it.
                if not LocalStorage(path).children() or os.path.exists(os.path.join(path, "claim")):
                    continue
            except OSError:
                continue
            yield path

    def _take(self, name: str) -> Work:
        """Return the folder of saved results for the work `name`, taken over from a dead process or else newly made."""
        if self._is_closed:
            raise UsageError("The engine is closed. Make a new te.Engine.")
        if self._run is None:
            path = os.path.join(self._parent, f"{_PREFIX}{self._command}-{uuid.uuid4().hex}")
            self._run = path, locked_folder(path)
            _open.add(self)
        folder = os.path.join(self._run[0], name)
        for run in self._dead_runs():
            with suppress(OSError):
                if name.startswith(_OUTPUT) and name in os.listdir(run):
                    # This attempt may die too. The one that finishes must still know that the run wrote there.
                    with suppress(OSError):
                        os.mkdir(os.path.join(run, _TAKEN + name))
                os.rename(os.path.join(run, name), folder)
                if [each for each in os.listdir(run) if not each.startswith(_TAKEN)] == [LOCK]:
                    remove_owned(run)
                break
        (storage := LocalStorage(folder)).prepare()
        return Work(Records(storage))

    @contextmanager
    def work(self, name: str) -> Iterator[Work]:
        """Yield the folder of saved results for the work with the fingerprint `name`, as any earlier run left it.

        Only one caller has it at a time. Another that asks meanwhile gets a new, empty folder.
        """
        with self._lock:
            name = uuid.uuid4().hex if name in self._busy else name
            work = self._works[name] = self._works.get(name) or self._take(name)
            self._busy.add(name)
        try:
            yield work
        finally:
            self._busy.remove(name)

    def output(self, location: str) -> AbstractContextManager[Work]:
        """Return a context manager that gives the folder of records about the output at `location`.

        Every run of the program gets the same records, whatever it writes there.
        """
        return self.work(_OUTPUT + digest(location))

    def count(self, name: str) -> int:
        """Count one more use of `name`, and return how many this run of the program has made, starting at 1."""
        with self._lock:
            self._calls[name] += 1
            return self._calls[name]

    def numbered(self, name: str) -> str:
        """Return a fingerprint made of `name` and the number of times that this run has used that name.

        It identifies work that may come out differently each time. The nth call gives the same result in every run.
        """
        return digest([name, self.count(name)])

    def _remove_outdated(self) -> None:
        """Remove the folders of saved results that dead processes left, if superseded or untouched for 30 days.

        A folder is superseded if its process had the same command line as this one or wrote to one of the same outputs,
        and it holds no records about an output that this process has not opened.
        """
        for run in self._dead_runs():
            with suppress(OSError):
                names = set(os.listdir(run))
                shares_an_output = any(_TAKEN + name in names for name in self._works)
                is_same = shares_an_output or os.path.basename(run).startswith(_PREFIX + self._command)
                outputs = {name for name in names if name.startswith(_OUTPUT)}
                if (is_same and outputs <= self._works.keys()) or time.time() - os.stat(run).st_mtime > _EXPIRY_SECONDS:
                    remove_owned(run)

    def close(self, is_clean: bool) -> None:
        """Close the journal and release the lock on its folder of saved results.

        If `is_clean`, the program has succeeded, so that folder is removed, as are the outdated ones of dead processes.
        Otherwise it is left for the next run to resume from.
        """
        global _finished
        with self._lock:
            if self._is_closed:
                return
            self._is_closed, run = True, self._run
            _open.discard(self)
            if is_clean:
                _finished += 1
                self._remove_outdated()
            if run and is_clean:
                remove_owned(run[0])
            if run:
                os.close(run[1])
            if run and is_clean:
                remove_folder(run[0])  # NFS keeps an open file's name until it is closed.


def is_failure(error: BaseException | None) -> bool:
    """Return whether `error` is an exception other than a `sys.exit` that reports success."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


@atexit.register
def _close_all() -> None:
    """Close the journals of the engines that were never closed, keeping their work if the program has failed.

    Python sets `sys.last_value` if an exception ended the program.
    """
    for journal in list(_open):
        journal.close(not (journal.was_interrupted or hasattr(sys, "last_value")))


def _after_fork() -> None:
    """Let go of all journals in a forked child, which must not remove its parent's work or keep it locked."""
    for journal in _open:
        assert journal._run
        os.close(journal._run[1])
        journal._is_closed = True
    _open.clear()


os.register_at_fork(after_in_child=_after_fork)
