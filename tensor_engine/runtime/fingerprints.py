"""Fingerprints, which are hashes that identify a piece of work. Work has none unless it is certain to be the same.

An object of this package is identified by its class and its attributes, or by what its method ``identity`` returns. So
a class that refers to data outside the process must do it through a `File` or a `Storage`, and not by a bare path.
"""

import datetime
import functools
import math
import mmap
import operator
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib import metadata
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import xxhash

from tensor_engine.model import Array
from tensor_engine.runtime.function_contents import (
    PACKAGE,
    NotFingerprintable,
    captured,
    code_and_values,
    is_ours,
    pure_name,
)
from tensor_engine.runtime.table_contents import STRETCH_ROWS, arrow_content, pandas_content, polars_content
from tensor_engine.storage import File, Storage

_PLAIN = {type(None), bool, int, float, complex, str, range, type(...), Fraction, Decimal}
_PLAIN |= {datetime.date, datetime.timedelta, datetime.timezone}
#: A subclass of one of these built-in types has content that is not among its attributes.
_CONTAINERS: tuple[Any, ...] = tuple, list, dict, set, frozenset, str, bytes
_ZONE_LIBRARIES = "zoneinfo", "pytz", "dateutil"
_GETTERS = operator.attrgetter, operator.itemgetter, operator.methodcaller
_STRETCH_BYTES = 2**18
_FOREIGN = {"zarr": "a zarr array, whose chunks may have changed unseen", "dask": "a dask collection"}


def digest(value: Any) -> str:
    """Return a hash of the `repr` of a value, which must consist of plain values such as numbers, strings and lists."""
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


@functools.cache
def code_version() -> str:
    """Return a hash of this package's source, and of the versions of Python and the libraries that affect results."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = [metadata.version(name) for name in ("numpy", "numba", "pandas", "pyarrow")]
    return digest([sys.version, libraries, [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in sources]])


def _stretches(array: Array) -> Iterator[Array]:
    """Yield the bytes of an array as contiguous arrays. One that is not contiguous is copied a little at a time."""
    if array.flags.c_contiguous or array.nbytes <= _STRETCH_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif step := _STRETCH_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), step):
            yield from _stretches(array[start : start + step])
    else:
        for row in range(len(array)):
            yield from _stretches(array[row : row + 1][0, ...] if array.ndim > 1 else array[row : row + 1].copy())


def cells_checksum(array: Array) -> tuple[Any, ...]:
    """Return a tuple that identifies an array's bytes: its broadcast axes, whether it is in Fortran order, and a hash.

    An axis that is broadcast is read only once. Equal arrays that are laid out differently may give different tuples.
    """
    repeated = tuple(not stride for stride in array.strides)
    array = array[(*(slice(1 if each else None) for each in repeated), ...)]
    is_turned, content = array.flags.f_contiguous and not array.flags.c_contiguous, xxhash.xxh3_128()
    for stretch in _stretches(array.T if is_turned else array) if array.nbytes else ():
        content.update(stretch.data)
    return repeated, is_turned, content.hexdigest()


def _mapping(array: Array) -> Any:
    """Return the `np.memmap` that an array is a view of, or None if there is none or it is copy-on-write."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c" else None


def _is_removed(address: int) -> bool:
    """Return whether the file that is mapped at an address has been removed or replaced. Only Linux tells that."""
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            low, high = (int(each, 16) for each in line.split(maxsplit=1)[0].split(b"-"))
            if low <= address < high:
                return line.endswith(b" (deleted)\n") or b"/.nfs" in line  # NFS renames a file that is still in use.
    return False


@functools.cache
def _attribute_names(kind: type) -> tuple[list[str], set[str]]:
    """Return the names of a class's slots, and those of its cached properties."""
    members = [(name, member) for each in kind.__mro__ for name, member in vars(each).items()]
    slots = {name for each in kind.__mro__ for name in vars(each).get("__slots__", ()) if name != "__weakref__"}
    return sorted(slots), {name for name, member in members if isinstance(member, functools.cached_property)}


def attributes(value: Any, *without: str) -> list[tuple[str, Any]]:
    """Return an object's attributes as sorted (name, value) pairs, leaving out cached properties and `without`."""
    slots, derived = _attribute_names(value.__class__)
    found = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return [(name, found[name]) for name in sorted(found) if name not in derived and name not in without]


@dataclass(frozen=True)
class Origin:
    """The fingerprint of some work, or else the reason why it has none.

    Computed data carries its origin, which stands for that data in the fingerprints of later work.
    """

    fingerprint: str | None = None
    reason: str = "data that an engine without resume=True computed"

    def identity(self) -> str:
        if self.fingerprint is None:
            raise NotFingerprintable(self.reason)
        return self.fingerprint


#: This is the origin of all work under an engine that does not resume.
NO_ORIGIN = Origin()


class Fingerprints:
    """Computes fingerprints, which are hashes by which a resumed program recognises work that it has done before.

    One object serves one piece of work. It reads each file and array only once, so they must not change meanwhile. The
    name of each file that it meets is added to `files`.
    """

    def __init__(self, files: set[str] | None = None) -> None:
        self._files = set() if files is None else files
        self._known: dict[int, tuple[weakref.ref[Any], str | NotFingerprintable]] = {}
        self._stamps: dict[str, Any] = {}
        self._removed: dict[tuple[str, int], bool] = {}
        self._open: list[int] = []
        self._cycles = 0

    def __call__(self, *values: Any) -> str:
        """Return a fingerprint of the values that is the same in every process, or raise NotFingerprintable."""
        return digest([code_version(), self.checksum(values)])

    def checksum(self, value: Any) -> str:
        """Return a fingerprint of a value that leaves out the version of this package, or raise NotFingerprintable."""
        try:
            return digest(self._describe(value))
        except RecursionError:
            raise NotFingerprintable("something that is nested too deeply") from None

    def assume(self, value: Any, name: str) -> None:
        """Use `name` as the fingerprint of an object, whatever that object holds."""
        self._known[id(value)] = weakref.ref(value), name

    def origin(self, *values: Any) -> Origin:
        """Return an Origin that holds the fingerprint of `values`, or else the reason why they have none."""
        try:
            return Origin(self(*values))
        except NotFingerprintable as error:
            return Origin(reason=str(error))

    def _describe(self, value: Any) -> Any:
        """Convert a value into plain values whose `repr` identifies it."""
        kind = type(value)
        if kind in _PLAIN:
            return [b"nan", math.copysign(1, value)] if kind is float and value != value else value
        if kind is tuple or kind is list:
            return kind(map(self._describe, value))
        return self._object(value)

    def _object(self, value: Any) -> Any:
        """Return the digest of an object's content, and cache it. The object may refer to itself."""
        if (known := self._known.get(identity := id(value))) and known[0]() is value:
            if isinstance(known[1], NotFingerprintable):
                raise NotFingerprintable(*known[1].args)
            return known[1]
        if identity in self._open:
            self._cycles += 1
            return "again", len(self._open) - self._open.index(identity)
        self._open.append(identity)
        found: str | NotFingerprintable | None = None
        cycles = self._cycles
        try:
            return (found := digest([type(value).__qualname__, self._content(value)]))
        except NotFingerprintable as error:
            found = NotFingerprintable(*error.args)
            raise
        finally:
            self._open.pop()
            if found and cycles == self._cycles and type(value).__weakrefoffset__:
                known_ones = self._known
                known_ones[identity] = weakref.ref(value, lambda _: known_ones.pop(identity, None)), found

    def _content(self, value: Any) -> Any:
        kind, describe = type(value), self._describe
        library = kind.__module__.partition(".")[0]
        if library == "numpy" and isinstance(value, (np.number, np.bool_)):
            return value.dtype.str, value.tobytes()
        if library == PACKAGE and not isinstance(value, (np.ndarray, File, Storage)):
            return kind.__module__, self._our_object(value)
        if isinstance(value, np.dtype):
            if value.kind in "biufc" and value.type.__module__ == "numpy" and not value.metadata:
                return value.str
            fields = [value.fields[name][0] for name in value.names] if value.fields and value.names else []
            return repr(value), describe((dict(value.metadata or {}), fields, value.subdtype))
        if callable(value):
            return self._function(value)
        if isinstance(value, np.generic | np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            if library not in ("numpy", "ml_dtypes", PACKAGE):
                raise NotFingerprintable(f"a {kind.__name__}, which may hold more than its cells")
            return self._array(np.asarray(value))
        if kind in (datetime.datetime, datetime.time):
            return repr(value.replace(tzinfo=None)), describe(value.tzinfo)
        if isinstance(value, datetime.tzinfo) and library in _ZONE_LIBRARIES:
            return repr(value)
        if kind in (bytes, bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if kind is dict:
            return describe(list(value.items()))
        if kind in (set, frozenset):
            return sorted(repr(describe(each)) for each in value)
        if isinstance(value, File):
            return describe(value.folders), self._stamp(str(value), value)
        if isinstance(value, Storage):
            raise NotFingerprintable(f"the files in {value.describe()}")
        if kind is slice:
            return describe((value.start, value.stop, value.step))
        if kind is np.ma.MaskedArray:
            return describe((value.data, value.mask, value.fill_value, value.hardmask))
        return self._foreign(value)

    def _our_object(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return value.name
        if hasattr(type(value), "identity"):
            own = self._describe(value.identity())
        else:
            own = {name: self._describe(each) for name, each in attributes(value)}
        if isinstance(value, _CONTAINERS):
            return own, self._describe([base(value) for base in _CONTAINERS if isinstance(value, base)])
        return own

    def _stamp(self, name: str, file: File) -> tuple[str, Any]:
        if name not in self._stamps:
            self._files.add(name)
            self._stamps[name] = file.stamp()
        if self._stamps[name] is None:
            raise NotFingerprintable(f"{name}, which has no ETag or is not a plain file")
        return name, self._stamps[name]

    def _array(self, array: Array) -> Any:
        form = self._describe(array.dtype), array.shape
        if array.dtype.hasobject:
            stretches = (
                array.flat[start : start + STRETCH_ROWS].tolist() for start in range(0, array.size, STRETCH_ROWS)
            )
            return form, [digest(self._describe(stretch)) for stretch in stretches]
        if (mapping := _mapping(array)) is None:
            return form, cells_checksum(array)
        if mapping.mode != "r" or not mapping.filename:
            raise NotFingerprintable("a mapped file that is open for writing")
        if (key := (str(mapping.filename), mapping.ctypes.data)) not in self._removed:
            self._removed[key] = _is_removed(mapping.ctypes.data)
        if self._removed[key]:
            raise NotFingerprintable(f"{mapping.filename}, which was replaced after it was mapped")
        # Only Linux reports a replaced file. Elsewhere, the first and last bytes of the mapping are all that tell it
        # from the file that now has its name.
        place = mapping.offset + array.ctypes.data - mapping.ctypes.data, array.strides
        ends = mapping.base[: 2**12], mapping.base[-(2**12) :]
        return form, place, self._describe((File(str(mapping.filename)), ends))

    def _function(self, function: Any) -> Any:
        kind, describe = type(function), self._describe
        if kind is functools.partial:
            inner = function.func
            given = describe if is_ours(inner) or pure_name(inner) else self._callers._describe
            return describe(inner), given((function.args, function.keywords, vars(function)))
        if kind is MethodType:
            return describe((function.__func__, function.__self__))
        if kind in _GETTERS:
            return describe(function.__reduce__())
        if is_ours(function) and kind is FunctionType:
            own = captured(function), function.__defaults__, function.__kwdefaults__
            return function.__module__, function.__qualname__, function.__code__.co_firstlineno, describe(own)
        if is_ours(function) and isinstance(function, type):
            return function.__module__, function.__qualname__
        if name := pure_name(function):
            return name
        if kind is BuiltinMethodType and isinstance(function.__self__, np.ufunc | np.ndarray | np.generic):
            return function.__name__, describe(function.__self__)
        if kind is not FunctionType:
            raise NotFingerprintable(f"the function {getattr(function, '__name__', kind.__name__)}")
        code, used = code_and_values(function)
        found = {}
        for label, value in used.items():
            try:
                found[label] = self._callers._describe(value)
            except NotFingerprintable:
                raise NotFingerprintable(f"the function {function.__name__}, which uses {label}") from None
        return describe(code), found

    @functools.cached_property
    def _callers(self) -> "Fingerprints":
        return _CallersValues()

    def _foreign(self, value: Any) -> Any:
        kind, library = type(value), type(value).__module__.partition(".")[0]
        if library == "pyarrow":
            return self._describe(arrow_content(value))
        if library == "pandas":
            return self._describe(pandas_content(value))
        if library == "polars":
            return self._describe(polars_content(value))
        raise NotFingerprintable(
            _FOREIGN.get(library) or f"a {kind.__name__}" + f" of {library}" * (library != "builtins")
        )


class _CallersValues(Fingerprints):
    """Computes the fingerprints of the values that a caller's function uses.

    It refuses this package's functions and objects, because the caller's function could open any file with them.
    """

    @property
    def _callers(self) -> Fingerprints:  # type: ignore[override]
        return self

    def _content(self, value: Any) -> Any:
        if is_ours(value) and not isinstance(value, np.ndarray):
            raise NotFingerprintable("a function or object of tensor_engine that is passed to your function")
        return super()._content(value)
