"""Making requests through obstore in a way that also works after a fork.

obstore has one runtime for a process, which cannot be started again. A forked child has that runtime's sockets but not
its threads, so a request would hang the child and upset the parent. The child therefore hands its requests to a new
process. That one runs this file as a script, and imports nothing of the engine.

No library offers a way around this. obstore 0.12 has no call that restarts its runtime, and its maintainer says that it
is not safe to fork (developmentseed/obstore#441). The same holds for the runtime itself (tokio-rs/tokio#4301). The
caller decides how processes start, and PyTorch's DataLoader forks them. The pools of `multiprocessing` and
`concurrent.futures` cannot take the place of `Relay`: they refuse to start in a daemonic process, which such a worker
is, and their spawned processes run the caller's main module again.
"""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection, Pipe
from typing import Any

#: A process has up to this many requests in flight on behalf of waiting threads.
REQUESTS = 32


def perform(store: Any, function: str, *arguments: Any, pages: int | None = None, **options: Any) -> Any:
    """Call the obstore function with the name `function` on `store`, and return its result.

    The result of "get" is the object's bytes. That of "list" is an iterator over the pages of the listing, which ends
    after `pages` of them if that is given.
    """
    import obstore

    result = getattr(obstore, function)(store, *arguments, **options)
    if function == "list":
        return itertools.islice(result, pages)
    return bytes(result.bytes()) if function == "get" else result


@lru_cache(16)
def connect(pickled: bytes) -> Any:
    """Unpickle an obstore store once for all the tasks of a process, so that they share its connections."""
    return pickle.loads(pickled)


class Relay:
    """A helper process that makes obstore requests on behalf of this process, and ends when this process does."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._sending, self._numbers = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        threading.Thread(target=self._receive, name="object-relay", daemon=True).start()

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, *reply = self.connection.recv()
                self._waiting.pop(number).set_result(reply)
        with self._sending:
            self.connection.close()
        for future in list(self._waiting.values()):
            future.set_result(("GenericError", "the helper process that makes requests after a fork has ended"))

    def perform(self, pickled: bytes, *arguments: Any, **options: Any) -> Any:
        """Have the helper process call an obstore function on the `pickled` store, and return the result."""
        from obstore import exceptions

        with self._sending:
            future = self._waiting[number := next(self._numbers)] = Future()
            self.connection.send((number, pickled, arguments, options))
        failure, result = future.result()
        if failure is None:
            return result
        known = {"FileNotFoundError": FileNotFoundError, **vars(exceptions)}
        raise known.get(failure, exceptions.GenericError)(result)


class _State:
    def __init__(self, is_forked: bool) -> None:
        self.is_forked, self.lock = is_forked, threading.Lock()
        self.relay: Relay | None = None


_state = _State(False)


def relay() -> Relay | None:
    """Return the helper process that makes obstore's requests after a fork, and start it if necessary.

    obstore hangs in a process that was forked from one that had imported it. In any other process obstore can be called
    directly, and this returns None.
    """
    if not _state.is_forked:
        return None
    with _state.lock:
        if _state.relay is None or _state.relay.connection.closed:
            _state.relay = Relay()
        return _state.relay


def _after_fork() -> None:
    global _state
    if _state.relay:
        _state.relay.connection.close()
    _state = _State("obstore" in sys.modules)


os.register_at_fork(after_in_child=_after_fork)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, who may need requests to clean up.
    sending = threading.Lock()

    def answer(number: int, pickled: bytes, arguments: Any, options: Any) -> None:
        try:
            result = perform(connect(pickled), *arguments, **options)
            reply = pickle.dumps((number, None, list(result) if arguments[0] == "list" else result))
        # obstore's errors cannot be pickled, and its panics do not derive from Exception.
        except BaseException as error:
            reply = pickle.dumps((number, type(error).__name__, str(error)))
        with sending:
            connection.send_bytes(reply)

    pool = ThreadPoolExecutor(REQUESTS)
    with suppress(EOFError, OSError):
        while True:
            pool.submit(answer, *connection.recv())
    os._exit(0)  # Nobody waits for the requests that are still in flight.


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
