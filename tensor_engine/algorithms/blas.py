"""Calling BLAS from several tasks at once. It has threads of its own, which spin while they wait for a core."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any


class _SharedBlas:
    """Keeps the tasks of a process and the threads of BLAS from outnumbering the cores together."""

    def __init__(self) -> None:
        self._state, self._turn = threading.Lock(), threading.Lock()
        self._users, self._limits = 0, ExitStack()

    def _limit(self, tasks: int) -> bool:
        from threadpoolctl import ThreadpoolController

        blas = ThreadpoolController().select(user_api="blas")
        if is_limited := 0 < max((library["num_threads"] for library in blas.info()), default=0) <= tasks:
            self._limits.enter_context(blas.limit(limits=1))
        return is_limited

    @contextmanager
    def for_task(self, tasks: int) -> Iterator[AbstractContextManager[Any]]:
        """Provide, for the life of one of `tasks` parallel tasks, a context manager to enter around each call of BLAS.

        If the tasks are at least as many as the threads of BLAS, then BLAS is limited to one thread until the last of
        them ends, and they call it side by side. Otherwise the context manager is a lock, so that they take turns.
        """
        with self._state:
            is_limited = self._users > 0 or self._limit(tasks)
            self._users += is_limited
        try:
            yield nullcontext() if is_limited else self._turn
        finally:
            with self._state:
                self._users -= is_limited
                if not self._users:
                    self._limits.close()


shared_blas = _SharedBlas()
