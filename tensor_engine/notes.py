"""Warnings and notices for the caller."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable

_PACKAGE = os.path.dirname(__file__) + os.sep
_told: set[str] = set()

#: Workers send notices to their clients as dask events with this topic.
TOPIC = "tensor_engine-notices"
#: While progress bars are on the terminal, this holds the function that prints a line above them.
printers: list[Callable[[str], object]] = []


def in_notebook() -> bool:
    """Return whether this process is the kernel of a notebook."""
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel") if "IPython" in sys.modules else False


def is_watched() -> bool:
    """Return whether a person sees the output of this process, on a terminal or in a notebook."""
    return in_notebook() or (sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty())


def _in_worker() -> bool:
    try:
        return bool(sys.modules["distributed"].get_worker())
    except (KeyError, ValueError):
        return False


def warn(message: str) -> None:
    """Issue a UserWarning that points at the caller's own line. A worker of a cluster sends it on to the client."""
    if _in_worker():
        sys.modules["distributed"].warn(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def tell(message: str) -> None:
    """Show a notice once in each process, if a person is watching. A worker of a cluster sends it on to the client."""
    if message in _told:
        return
    _told.add(message)
    if _in_worker():
        sys.modules["distributed"].get_worker().log_event(TOPIC, message)
    elif is_watched():
        show = next(iter(printers), lambda line: print(line, file=sys.stderr, flush=True))
        show(f"tensor_engine: {message}")


def skip(message: str) -> None:
    """Keep a notice from being shown in this process."""
    _told.add(message)


def tell_event(event: tuple[float, str]) -> None:
    """Show the notice that a worker has sent to the client as a dask event."""
    tell(event[1])
