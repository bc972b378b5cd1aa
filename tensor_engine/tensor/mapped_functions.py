"""Checks that the function given to `map_stored` computes each entry's result from that entry alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from tensor_engine.model import Array
from tensor_engine.runtime import NotFingerprintable, Watch, code_and_values, content_checksum

#: The sample has small positive numbers, because others may make a function loop for ever or read outside a table.
_SAMPLE = np.array([3, 1, 2, 7, 4, 5, 1, 6])
_RETRIED_ENTRIES = 8
#: Two results count as equal within this fraction. A function may work in single precision inside, or iterate until
#: all values have converged, and vectorised loops round a value differently by its place in the array.
_TOLERANCE = 1e-4
_PASS_AS_OPERAND = (
    "Pass it as an operand, as in t.map_stored(lambda x, scale: x * scale, scale), or call persist() on the "
    "result before you change it."
)


def _not_elementwise(values: Sequence[Any], first: Any, second: Any) -> ValueError:
    return ValueError(
        f"The function of map_stored gave both {first} and {second} for {', '.join(map(str, values))}, so it depends "
        "on the other values that it is called with, or on chance. It gets a few entries at a time, and must be "
        "elementwise. Compute totals first and pass them as operands, as in t.map_stored(np.divide, t.max()). To split "
        "entries at random, use te.split."
    )


def _tried(function: Callable[..., Any], arguments: Sequence[Array], rows: Array) -> Array | None:
    """Call a user's function on some `rows` of its arguments. Return None if it fails or gives no number per row."""
    try:
        with np.errstate(all="ignore"):
            results = np.array(function(*(argument[rows] for argument in arguments)))
    except Exception:  # The function need not take these values, and the entries will show any fault that it has.
        return None
    return results if results.shape == rows.shape and results.dtype.kind in "biufc" else None


def differing(first: Array, second: Array, arguments: Sequence[Array]) -> Array:
    """Return a boolean array of where two results of a function differ by more than rounding explains.

    The size of the function's `arguments` helps to set the tolerance. NaN counts as equal to NaN.
    """
    differs = (first != second) & ((first == first) | (second == second))
    if not differs.any() or (dtype := np.result_type(first, second)).kind not in "fc":
        return differs
    with np.errstate(all="ignore"):
        sizes = [float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in (first, second, *arguments)]
        # A result may be the small difference of numbers that are as large as the arguments.
        rounding = 16 * float(np.finfo(dtype).eps) * max(sizes)
        return differs & ~(np.abs(first.astype(dtype) - second) <= _TOLERANCE * max(sizes[:2]) + rounding)


def _groups(count: int) -> Iterator[Array]:
    """Yield subsets of `count` row numbers for testing that a function is elementwise.

    They are each half of the rows backwards, and then each row alone.
    """
    rows = np.arange(count)
    yield from (half[::-1] for half in (rows[: count // 2], rows[count // 2 :]) if len(half) > 1)
    yield from rows[:, None]


def _compare(function: Callable[..., Any], arguments: Sequence[Array], results: Array) -> None:
    """Raise ValueError if a function is not elementwise, by calling it again on parts of its `arguments`.

    It is called on each half and on each single element, and must give the matching `results`, which came from an
    earlier call. A call that fails is ignored.
    """
    for rows in _groups(len(results)):
        again = _tried(function, arguments, rows)
        if again is not None and (differs := differing(results[rows], again, [a[rows] for a in arguments])).any():
            row = rows[place := differs.argmax()]
            raise _not_elementwise([argument[row] for argument in arguments], results[row], again[place])


def try_on_sample(function: Callable[..., Any], dtypes: Sequence[np.dtype[Any]]) -> None:
    """Raise if a few small numbers show that the function is not elementwise."""
    samples = [
        np.roll(_SAMPLE % 3 > 0 if each.kind == "b" else _SAMPLE, i).astype(each) for i, each in enumerate(dtypes)
    ]
    if (results := _tried(function, samples, np.arange(len(_SAMPLE)))) is not None:
        _compare(function, samples, results)


class Checked:
    """Wraps a user's function, and raises ValueError during the work if it turns out not to be elementwise.

    The calls 1, 2, 4, 8 and so on are repeated on a few of the same entries, and the results are compared. This catches
    a function that passed `try_on_sample` because it refuses those numbers, or treats only other values differently.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._calls = function, 0

    def identity(self) -> Callable[..., Any]:
        return self._function

    def __call__(self, *arguments: Array) -> Any:
        self._calls = calls = self._calls + 1
        count = len(arguments[0])
        if count < 2 or calls.bit_count() > 1:  # The calls 1, 2, 4, 8 and so on are checked.
            return self._function(*arguments)
        spread = np.linspace(0, count - 1, min(count, _RETRIED_ENTRIES - 2)).astype(np.int64)
        rows = np.unique([*spread, arguments[0].argmin(), arguments[0].argmax()])
        picked = [argument[rows] for argument in arguments]  # The function may write to its arguments.
        results = np.asarray(self._function(*arguments))
        if results.shape == (count,) and results.dtype.kind in "biufc":
            _compare(self._function, picked, results[rows])
        return results


def _used_values(function: Any) -> dict[str, Any]:
    """Return the values that a function takes from outside its arguments, by name."""
    if isinstance(function, partial):
        return _used_values(function.func) | {"its bound arguments": (function.args, function.keywords)}
    try:
        return code_and_values(function)[1] if isinstance(function, FunctionType) else {}
    except NotFingerprintable:
        return {}


def _used_checksum(function: Any, name: str) -> str | None:
    return content_checksum(_used_values(function).get(name))


def variable_watches(function: Any, method: str = "map_stored", advice: str = _PASS_AS_OPERAND) -> list[Watch]:
    """Return a `Watch` for each outside variable that a user's function reads, to detect that it changes later.

    `method` and `advice` go into the error message.
    """
    return [
        Watch(partial(_used_checksum, function, name), f"What the function of {method} uses as {name}", advice)
        for name in _used_values(function)
    ]
