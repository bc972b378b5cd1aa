"""Noticing that the caller has changed a value which a lazy tensor or a stream has yet to read."""

from collections.abc import Callable
from typing import Any

from tensor_engine.errors import UsageError
from tensor_engine.runtime.fingerprints import Fingerprints
from tensor_engine.runtime.function_contents import NotFingerprintable


def content_checksum(value: Any) -> str | None:
    """Return a checksum of an array, a table or a plain value, or None if its content cannot be seen."""
    try:
        return Fingerprints().checksum(value)
    except NotFingerprintable:
        return None


class Watch:
    """Notices a change to a caller's value, by comparing its checksum now with a new one before the work runs.

    For the error message, `what` names the watched value at the start of a sentence, and `advice` says how to avoid the
    error.
    """

    def __init__(self, checksum: Callable[[], object], what: str, advice: str) -> None:
        self._checksum, self._what, self._advice = checksum, what, advice
        self._first = checksum()

    def has_changed(self) -> bool:
        return self._checksum() != self._first

    def check(self) -> None:
        if self.has_changed():
            raise UsageError(
                f"{self._what} was changed after the call, and before the result had been computed. {self._advice}"
            )

    def identity(self) -> None:
        """Return None, so that a watch does not affect the hash by which a rerun recognises the same work."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Check the value, and pickle the watch so that the copy takes its own checksum.

        The old checksum would not do, because pickling may change how an array lies in memory.
        """
        self.check()
        return Watch, (self._checksum, self._what, self._advice)
