"""Keeping the kernels' machine code on disk, for later processes and for the workers of a cluster.

This replaces three parts of numba's own cache:

- numba looks only at the file that defines a kernel. It would miss a change to a helper in another file, and pip
  leaves the cache in place on an upgrade. Here the key is a hash of the source of all the kernels.
- numba lists a kernel's signatures in one index, and numbers their files. Two processes that save different signatures
  at once take the same number, and one signature may then run the other's code for good. Here each signature has one
  file, which is named after it and appears whole.
- numba does not read a folder that it cannot write to, such as one in a container image.
"""

import functools
import hashlib
import pickle
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core import caching, serialize
from numba.misc.appdirs import user_cache_dir

from tensor_engine import notes
from tensor_engine.kernels.compiler.loading import loading_context, without_empty_environments

NOTICE = "Compiling the inner loops of this job. This happens once, and later runs start at full speed."
UNSAVED = "Compiled code cannot be saved"

_config: Any = numba.config
_PACKAGE = Path(__file__).parent
_DIGEST_BYTES = hashlib.sha256().digest_size


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _sources(folder: Traversable) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            yield entry.name, hashlib.sha256(entry.read_bytes()).digest()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry)


@functools.cache
def source_key() -> str:
    """Return a hash of the names and the contents of the Python files in the `kernels` package."""
    return _hashed(list(_sources(resources.files(__name__.rpartition(".")[0]))))


def processor() -> str:
    """Return the name of the processor that kernels are compiled for."""
    return _config.CPU_NAME or llvmlite.binding.get_host_cpu_name()


@functools.cache
def _candidates() -> list[Path]:
    """Return the folders that the cache may be in, the preferred one first."""
    own = f"tensor_engine-{_hashed(str(_PACKAGE))}"  # Installations that share a folder leave each other's files alone.
    first = Path(_config.CACHE_DIR, own).absolute() if _config.CACHE_DIR else _PACKAGE / "__pycache__"
    user = Path(user_cache_dir("numba", False), own)
    return [first, user] if user.is_absolute() else [first]  # A user without a home gets a relative path.


@functools.cache
def writable_folder() -> Path | None:
    """Return the folder that new machine code is saved in, or None if none can be written."""
    for folder in _candidates():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _readable_folders() -> Iterator[Path]:
    for folder in _candidates():
        yield folder
        if folder == writable_folder():
            return


@functools.cache
def _remove_outdated(folder: Path) -> None:
    """Remove the machine code of other versions of the source."""
    for path in folder.glob("*.nb[ci]*"):
        if source_key() not in path.name:
            with suppress(OSError):  # Another process may be doing the same.
                path.unlink()


class _Files:
    """The files in which one compiled function's machine code is cached, one for each signature.

    Each begins with a checksum and is ignored if that is wrong, as damaged machine code would crash the process.
    """

    def __init__(self, function: Any) -> None:
        self._stem = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def _name(self, key: Any) -> str:
        return f"{self._stem}-{source_key()}-{_hashed(key)}.nbc"

    def load(self, key: Any) -> Any:
        for folder in _readable_folders():
            with suppress(OSError):
                data = (folder / self._name(key)).read_bytes()
                if data[:_DIGEST_BYTES] == hashlib.sha256(content := data[_DIGEST_BYTES:]).digest():
                    return pickle.loads(content)
        return None

    def save(self, key: Any, code: Any) -> None:
        if (folder := writable_folder()) is None:
            return
        _remove_outdated(folder)
        content, pending = serialize.dumps(code), folder / f"{self._name(key)}.{uuid.uuid4().hex}"
        try:
            pending.write_bytes(hashlib.sha256(content).digest() + content)
            pending.replace(folder / self._name(key))
        except OSError as error:  # A full disk must not stop the job.
            _warn_unsaved(f"{folder} ({error.strerror})")
            with suppress(OSError):
                pending.unlink()


@functools.cache
def _warn_unsaved(where: str) -> None:
    notes.warn(
        f"{UNSAVED} in {where}, so each process has to compile it again. Set NUMBA_CACHE_DIR to a folder that can "
        "be written, or run `tensor-engine compile` when you install the package."
    )


def _announce() -> None:
    if writable_folder() is None:
        _warn_unsaved(" or ".join(map(str, _candidates())))
    else:
        notes.tell(NOTICE)


class _Serializer(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """A converter between a compiled function and the data that numba's disk cache stores for it.

    It also tells numba where the cache is, because numba's own classes for that fail without a writable folder.
    """

    def __init__(self, function: Any) -> None:
        self._locator, self._filename_base = self, function.__name__
        self._py_file, self._lineno = function.__code__.co_filename, function.__code__.co_firstlineno

    def reduce(self, result: Any) -> Any:
        return without_empty_environments(super().reduce(result))

    def get_cache_path(self) -> str:
        return str(_candidates()[0])

    def get_source_stamp(self) -> str:
        return source_key()

    def ensure_cache_path(self) -> None:
        pass


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """The disk cache of one compiled function's machine code, which is valid until any file of `kernels` changes.

    It overrides private parts of numba's cache, as there is no public way to change them.
    """

    _impl_class = _Serializer
    _cache_file: Any

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(function)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Return the key under which the machine code for `signature` is cached.

        To numba's own key, which names the processor, it adds the versions of Python, numba and llvmlite, and the
        compiler's settings.
        """
        versions = sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__
        settings = _config.BOUNDSCHECK, int(_config.OPT), _config.DEBUGINFO_DEFAULT
        return super()._index_key(signature, codegen), versions, settings

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (loaded := self._load_overload(signature, loading_context(context))) is None:
            _announce()
        return loaded
