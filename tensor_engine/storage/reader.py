"""Reading a remote file as a seekable stream.

The readers of obstore and fsspec are each slow at one of the two ways in which we read. The table gives the seconds for
a 24 MiB file, with 3 MiB of buffers and 20 ms for each request:

                                  from front to back    three Parquet columns, page by page
    this reader                   0.4                   1.1
    obstore.open_reader           0.2                   7.1 (a seek empties its buffer)
    fsspec, "readahead" cache     0.2                   2.2
    fsspec, "background" cache    1.1                   0.7

obstore's reader also hangs after a fork.
"""

import io
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tensor_engine.errors import StorageError
from tensor_engine.storage.base import Storage

_WINDOW = 2**19  # One request fetches a window of this many bytes.
_WINDOWS_AHEAD = 2  # This many windows are requested early once reading is seen to be sequential.
# Reading counts as sequential after this many bytes without a seek. Parquet's reader seeks between pages of about half
# that size.
_SEQUENTIAL_BYTES = 2**21
_WINDOWS_KEPT = 6


class RangeReader(io.RawIOBase):
    """A seekable stream that fetches a file in windows, keeps the latest few, and requests the next ones early."""

    def __init__(self, storage: Storage, name: str, size: int) -> None:
        self._storage, self._name, self._size = storage, name, size
        self._position = self._last_jump = 0
        self._windows: OrderedDict[int, Callable[[], bytes]] = OrderedDict()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"Cannot seek to before the start of {self._storage.describe(self._name)}.")
        if position != self._position:
            self._position = self._last_jump = position
        return position

    def _request(self, number: int) -> None:
        if number * _WINDOW < self._size:
            if number not in self._windows:
                self._windows[number] = self._storage.start_read(self._name, number * _WINDOW, _WINDOW)
            self._windows.move_to_end(number)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, _WINDOW)
        is_sequential = self._position - self._last_jump >= _SEQUENTIAL_BYTES
        ahead = _WINDOWS_AHEAD if is_sequential else min(_WINDOWS_AHEAD, (start + len(buffer) - 1) // _WINDOW)
        for each in range(number, number + 1 + ahead):
            self._request(each)
        while len(self._windows) > _WINDOWS_KEPT:
            self._windows.popitem(last=False)
        data = memoryview(self._windows[number]())[start : start + min(len(buffer), self._size - self._position)]
        if not data and len(buffer):
            raise StorageError(f"{self._storage.describe(self._name)} shrank while it was read. Try again.")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._windows = OrderedDict()  # Python also closes a reader whose __init__ was interrupted.
        super().close()
