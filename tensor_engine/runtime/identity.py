"""Fingerprints that hold from one process to the next. What cannot be known to be the same has none.

An object of this package is known by its class and its attributes, or by what its method ``identity`` gives. So a
class that refers to data outside the process must do it through a `File` or a `Storage`, and not by a bare path.
"""

import datetime
import functools
import mmap
import operator
import sys
import weakref
from collections.abc import Iterator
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
from tensor_engine.runtime.functions import Unsure, captured, is_ours, parts_of, pure_name
from tensor_engine.storage import File, Storage

_PLAIN = {type(None), bool, int, float, complex, str, range, type(...), Fraction, Decimal}
_PLAIN |= {datetime.date, datetime.datetime, datetime.timedelta}
_GETTERS = operator.attrgetter, operator.itemgetter, operator.methodcaller
_PIECE_BYTES = 2**18
_PIECE_ROWS = 2**14
_FOREIGN = {"zarr": "a zarr array, whose chunks may have changed unseen", "dask": "a dask collection"}


def digest(value: Any) -> str:
    """Of plain values."""
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


@functools.cache
def code_version() -> str:
    """That of this package's source, and of the libraries that compute its results."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = [metadata.version(name) for name in ("numpy", "numba", "pyarrow")]
    return digest([sys.version, libraries, [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in sources]])


def _pieces(array: Array) -> Iterator[Array]:
    """Contiguous, and copied a little at a time."""
    if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif step := _PIECE_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), step):
            yield from _pieces(array[start : start + step])
    else:
        for row in range(len(array)):
            yield from _pieces(array[row : row + 1][0, ...] if array.ndim > 1 else array[row : row + 1].copy())


def _cells(array: Array) -> tuple[Any, ...]:
    repeated = tuple(not stride for stride in array.strides)
    array = array[(*(slice(1 if each else None) for each in repeated), ...)]
    is_turned, content = array.flags.f_contiguous and not array.flags.c_contiguous, xxhash.xxh3_128()
    for piece in _pieces(array.T if is_turned else array) if array.nbytes else ():
        content.update(piece.data)
    return repeated, is_turned, content.hexdigest()


def _mapping(array: Array) -> Any:
    """The whole of the mapped file that an array lies in, unless it has private copies of pages."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c" else None


@functools.cache
def _attribute_names(kind: type) -> tuple[list[str], set[str]]:
    """A class's slots, and the attributes that only remember what follows from the others."""
    members = [(name, member) for each in kind.__mro__ for name, member in vars(each).items()]
    slots = {name for each in kind.__mro__ for name in vars(each).get("__slots__", ()) if name != "__weakref__"}
    return sorted(slots), {name for name, member in members if isinstance(member, functools.cached_property)}


def attributes(value: Any, *without: str) -> list[tuple[str, Any]]:
    slots, derived = _attribute_names(value.__class__)
    found = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return [(name, found[name]) for name in sorted(found) if name not in derived and name not in without]


class Fingerprints:
    """Gives fingerprints for one piece of work. Each file and array is looked at once, so they must not change."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str | Unsure]] = {}
        self._stamps: dict[str, Any] = {}
        self._open: list[int] = []
        self._cycles = 0

    def __call__(self, *values: Any) -> str:
        """Raises Unsure."""
        try:
            return digest([code_version(), self._describe(values)])
        except RecursionError:
            raise Unsure("something that is nested too deeply") from None

    def or_none(self, *values: Any) -> str | None:
        try:
            return self(*values)
        except Unsure:
            return None

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple or kind is list:
            return kind(map(self._describe, value))
        if (known := self._known.get(identity := id(value))) and known[0]() is value:
            if isinstance(known[1], Unsure):
                raise Unsure(*known[1].args)
            return known[1]
        if identity in self._open:
            self._cycles += 1
            return "again", len(self._open) - self._open.index(identity)
        self._open.append(identity)
        found: str | Unsure | None = None
        cycles = self._cycles
        try:
            return (found := digest([kind.__qualname__, self._content(value)]))
        except Unsure as error:
            found = Unsure(*error.args)
            raise
        finally:
            self._open.pop()
            if found and cycles == self._cycles and kind.__weakrefoffset__:
                known_ones = self._known
                known_ones[identity] = weakref.ref(value, lambda _: known_ones.pop(identity, None)), found

    def _content(self, value: Any) -> Any:
        kind, describe = type(value), self._describe
        if isinstance(value, np.dtype | Enum):
            return repr(value)
        if isinstance(value, np.generic) or kind in (np.ndarray, np.memmap, np.matrix):
            return self._array(np.asarray(value))
        if kind in (bytes, bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if kind is dict:
            return describe(list(value.items()))
        if kind in (set, frozenset):
            return sorted(repr(describe(each)) for each in value)
        if isinstance(value, File):
            return describe(value.folders), self._stamp(str(value), value)
        if isinstance(value, Storage):
            raise Unsure(f"the files in {value.describe()}")
        if is_ours(kind):
            own = value.identity() if hasattr(kind, "identity") else attributes(value)
            return kind.__module__, describe(own), describe(tuple(value)) if isinstance(value, tuple) else None
        if kind is slice:
            return describe((value.start, value.stop, value.step))
        if kind is np.ma.MaskedArray:
            return describe((value.data, value.mask))
        if callable(value):
            return self._function(value)
        return self._foreign(value)

    def _stamp(self, name: str, file: File) -> tuple[str, Any]:
        if name not in self._stamps:
            self._stamps[name] = file.stamp()
        if self._stamps[name] is None:
            raise Unsure(f"{name}, which has no modification time or ETag")
        return name, self._stamps[name]

    def _array(self, array: Array) -> Any:
        form = repr(array.dtype), array.shape
        if array.dtype.hasobject:
            return form, self._describe(array.tolist())
        if (mapping := _mapping(array)) is None:
            return form, _cells(array)
        if mapping.mode != "r" or not mapping.filename:
            raise Unsure("a mapped file that is open for writing")
        # The ends tell a file that was replaced after it was mapped from the one that now has its name.
        place = mapping.offset + array.ctypes.data - mapping.ctypes.data, array.strides
        ends = mapping.base[: 2**12], mapping.base[-(2**12) :]
        return form, place, self._describe((File(str(mapping.filename)), ends))

    def _function(self, function: Any) -> Any:
        kind, describe = type(function), self._describe
        if kind is functools.partial:
            return describe((function.func, function.args, function.keywords))
        if kind is MethodType:
            return describe((function.__func__, function.__self__))
        if kind in _GETTERS:
            return describe(function.__reduce__()[1]), repr(function)
        if name := pure_name(function):
            return name
        if kind is BuiltinMethodType and isinstance(function.__self__, np.ufunc | np.ndarray | np.generic):
            return function.__name__, describe(function.__self__)
        if is_ours(function) and kind is FunctionType:
            own = captured(function), function.__defaults__, function.__kwdefaults__
            return function.__module__, function.__qualname__, function.__code__.co_firstlineno, describe(own)
        if is_ours(function) and isinstance(function, type):
            return function.__module__, function.__qualname__
        if kind is not FunctionType:
            raise Unsure(f"the function {getattr(function, '__name__', kind.__name__)}")
        code, used = parts_of(function)
        found = {}
        for label, value in used.items():
            try:
                if is_ours(value):  # It could open anything.
                    raise Unsure
                found[label] = describe(value)
            except Unsure:
                raise Unsure(f"the function {function.__name__}, which uses {label}") from None
        return describe(code), found

    def _foreign(self, value: Any) -> Any:
        kind, library = type(value), type(value).__module__.partition(".")[0]
        if library == "pyarrow":
            return self._arrow(value)
        if library == "polars" and kind.__name__ == "DataFrame":
            return self._arrow(value.to_arrow(compat_level=sys.modules["polars"].CompatLevel.oldest()))
        if library == "pandas" and (
            kind.__name__ in ("Timedelta", "Timestamp", "RangeIndex") or "offsets" in kind.__module__
        ):
            return repr(value)
        if library == "pandas" and kind.__name__ == "DataFrame":
            return self._describe([value.index, *value.items()])
        if library == "pandas" and kind.__name__ == "MultiIndex":
            return self._describe([list(value.names), list(value.levels), list(value.codes)])
        if library == "pandas" and kind.__name__.endswith(("Series", "Index")):
            return self._describe(value.name), str(value.dtype), self._column(value)
        raise Unsure(_FOREIGN.get(library) or f"a {kind.__name__}" + f" of {library}" * (library != "builtins"))

    def _column(self, column: Any) -> Any:
        import pyarrow as pa

        if isinstance(column.dtype, np.dtype) and not column.dtype.hasobject:
            return self._array(column.to_numpy())
        if column.dtype == "category":
            return self._describe((column.array.codes, column.array.categories, bool(column.array.ordered)))
        try:
            starts = range(0, len(column), _PIECE_ROWS)
            return [digest(self._arrow(pa.array(column.array[start : start + _PIECE_ROWS]))) for start in starts]
        except (pa.ArrowException, OverflowError):
            raise Unsure(f"the column {column.name!r}, which holds Python objects") from None

    def _arrow(self, value: Any) -> Any:
        import pyarrow as pa

        if isinstance(value, pa.DataType | pa.Field):
            value = pa.schema([value if isinstance(value, pa.Field) else ("", value)])
        if isinstance(value, pa.Schema):
            return xxhash.xxh3_128_hexdigest(value.serialize())
        if isinstance(value, pa.Scalar):
            return self._describe((value.type, repr(value)))
        if isinstance(value, pa.Table | pa.RecordBatch):
            return self._describe((value.schema, value.columns))
        if isinstance(value, pa.ChunkedArray):
            return self._describe((value.type, value.chunks))
        if isinstance(value, pa.DictionaryArray):
            return self._describe((value.type, value.indices, value.dictionary))
        if isinstance(value, pa.Array) and "dictionary" not in str(value.type):  # Those would be left out.
            pieces = (pa.record_batch([value.slice(i, _PIECE_ROWS)], [""]) for i in range(0, len(value), _PIECE_ROWS))
            return self._describe(value.type), [xxhash.xxh3_128_hexdigest(piece.serialize()) for piece in pieces]
        raise Unsure(f"a {type(value).__name__} of pyarrow")
