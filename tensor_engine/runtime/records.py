"""Records of finished work. They are checksummed values in a folder, and may refer to checksummed files."""

import os
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, BinaryIO

import xxhash

from tensor_engine.errors import CorruptionError
from tensor_engine.runtime.scratch import KeptDir
from tensor_engine.runtime.task import Task
from tensor_engine.storage import LocalStorage, Storage

SUFFIX = ".record"
_DIGEST_BYTES = 16
_STEP = 2**18


class _Pickler(pickle.Pickler):
    """A pickler that leaves out the locations of storages, as the folder may move and a URL may hold credentials."""

    def __init__(self, write: Callable[[Any], None], folder: Storage) -> None:
        super().__init__(SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        self._folder = folder.describe()
        #: This collects the pickled objects that refer to files, such as parts and scratch files.
        self.files: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> str | None:
        if hasattr(type(value), "check_bytes"):
            self.files[id(value)] = value
        if isinstance(value, Storage):
            return "folder" if value.describe() == self._folder else "store"
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, records: "Records") -> None:
        super().__init__(stream)
        self._records = records

    def persistent_load(self, name: str) -> Storage | None:
        return getattr(self._records, name)


class _Inspector(pickle.Pickler):
    """A pickler that raises if a value refers to files whose damage would go unnoticed.

    It allows a Storage only inside an object that can check its own files.
    """

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Storage):
            raise pickle.PicklingError("Nothing would notice damage to the files in this storage.")
        return "checked" if hasattr(type(value), "check_bytes") else None


def _can_be_recorded(result: Any) -> bool:
    """Return whether a task's result can be pickled, and refers to files only through objects that can check them."""
    try:
        _Inspector(SimpleNamespace(write=lambda data: None), pickle.HIGHEST_PROTOCOL).dump(result)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def is_intact(task: Task, file: Any) -> bool:
    """Return whether all the bytes that `file` refers to are there and match their checksums.

    `file` is any object with a `check_bytes` method, such as a ScratchFile. This raises Cancelled if the task's job has
    stopped.
    """
    task.checkpoint()
    try:
        file.check_bytes()
    except CorruptionError:
        return False
    return True


@dataclass(frozen=True)
class Records:
    """A folder of named records. Each holds pickled values and a checksum, and appears whole or not at all.

    The files that the values refer to are in `folder` or in `store`.
    """

    folder: LocalStorage
    store: Storage | None = None

    def write(self, name: str, values: Iterable[Any]) -> None:
        """Write several values to the record `name`.

        Only one is held in memory at a time, and contiguous arrays are not copied.
        """
        content, pending = xxhash.xxh3_128(name.encode()), uuid.uuid4().hex
        upload = self.folder.upload(pending)

        def write(data: Any) -> None:
            data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
            content.update(data)
            upload.write(data)

        try:
            for value in values:
                pickler = _Pickler(write, self.folder)
                pickler.dump(value)
                pickler.dump(list(pickler.files.values()))
            upload.write(content.digest())
            upload.finish()
        finally:
            upload.abandon()
        os.replace(self.folder.describe(pending), self.folder.describe(name + SUFFIX))

    def read(self, name: str) -> Iterator[tuple[Any, list[Any]]]:
        """Yield each value saved under `name`, paired with a list of the objects within it that refer to files.

        Nothing is yielded if the record is missing or damaged. The files that it refers to are not checked.
        """
        with suppress(FileNotFoundError), open(self.folder.describe(name + SUFFIX), "rb") as stream:
            content, end = xxhash.xxh3_128(name.encode()), os.fstat(stream.fileno()).st_size - _DIGEST_BYTES
            for start in range(0, end, _STEP):
                content.update(stream.read(min(_STEP, end - start)))
            if stream.read() == content.digest():
                stream.seek(0)
                while stream.tell() < end:
                    unpickler = _Unpickler(stream, self)
                    yield unpickler.load(), unpickler.load()

    def save(self, name: str, value: Any) -> None:
        self.write(name, [value])

    def load(self, name: str, default: Any = None) -> Any:
        """Return the first value of the record `name`, or else `default`. Files that it refers to are not checked."""
        return next(self.read(name), [default])[0]


@dataclass(frozen=True)
class Recorded:
    """A wrapper for a task's function, which saves the result in `records` under `name` for a later run to reuse.

    If such a result is already saved and its files are intact, it is returned and the function is not called. A result
    is not saved if it cannot be pickled, or refers to files that cannot be checked for damage.
    """

    function: Callable[[Task, Any], Any]
    records: Records
    name: str

    def __call__(self, task: Task, item: Any) -> Any:
        for (result, counts), files in self.records.read(self.name):
            if all(is_intact(task, file) for file in files):
                task.counts.update(counts, resumed=1)
                return result
        own = replace(task, scratch=KeptDir(self.records.folder), holdable=0, counts=Counter())
        result = self.function(own, item)
        if _can_be_recorded(result):
            self.records.save(self.name, (result, own.counts))
        task.counts.update(own.counts)
        return result
