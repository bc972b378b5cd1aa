"""Warnings for the caller."""

import inspect
import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


def _in_worker() -> bool:
    try:
        return bool(sys.modules["distributed"].get_worker())
    except (KeyError, ValueError):
        return False


def warn(message: str) -> None:
    """A UserWarning that points at the caller's own line. A worker of a cluster sends it on to the client."""
    if _in_worker():
        sys.modules["distributed"].warn(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
