"""Converting labels that stand for the same things in different types, as the batches of one table may have them.

A CSV file that holds only 12 gives integers, and one that also holds 007 gives text. One file has 0.1 as a float32 and
another as a float64, which are different numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis
from tensor_engine.labels.columns import Column, as_printed, column_of_type
from tensor_engine.labels.libraries import pa, pc
from tensor_engine.labels.matching import Coder, hits
from tensor_engine.labels.tables import Arrays, LabelTable, token_of
from tensor_engine.runtime import DriverShare


class _Converted(LabelTable):
    """This table converts the values of a one-column table to another type as they are read."""

    def __init__(self, inner: LabelTable, kind: Any, convert: Callable[[Any, Any], Any]) -> None:
        self._inner, self._convert = inner, convert
        self._columns = [column_of_type(inner.columns[0].name, kind)]
        self.length, self.token = inner.length, token_of(inner.token, convert.__name__, str(kind))

    @property
    def columns(self) -> Sequence[Column]:
        return self._columns

    @property
    def row_bytes(self) -> int:
        return self._inner.row_bytes + 28  # An integer has up to 20 digits, and text has an offset.

    def _converted(self, arrays: Arrays) -> Arrays:
        return [self._convert(self._inner.columns[0].plain(arrays[0])[1], self._columns[0].type)]

    def read(self, start: int, stop: int) -> Arrays:
        return self._converted(self._inner.read(start, stop))

    def take(self, positions: Array) -> Arrays:
        return self._converted(self._inner.take(positions))


class _Suffixed(_Converted):
    """This table converts the values of a one-column table to text, and adds a suffix to each, as they are read."""

    def __init__(self, inner: LabelTable, suffix: str) -> None:
        super().__init__(inner, pa.large_string(), _by_value)
        self._suffix, self.token = suffix, token_of(self.token, suffix)

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + len(self._suffix.encode())

    def _converted(self, arrays: Arrays) -> Arrays:
        suffix, separator = (pa.scalar(text, pa.large_string()) for text in (self._suffix, ""))
        return [pc.binary_join_element_wise(*super()._converted(arrays), suffix, separator)]


def _by_value(array: Any, kind: Any) -> Any:
    return pc.cast(array, kind)


def _by_digits(array: Any, kind: Any) -> Any:
    """Convert an array through its decimal text, so that the float32 0.1 becomes the float64 0.1."""
    return pc.cast(pc.cast(array, pa.large_string()), kind)


def _type_of(axis: Axis) -> Any:
    """Return the Arrow type of an axis's labels, or of their categories if they are categorical.

    Return the null type if the labels are absent or empty, are pandas periods, or have several levels.
    """
    if not (axis.labels and axis.labels.length) or len(axis.labels.columns) > 1:
        return pa.null()
    column = axis.labels.columns[0].categories or axis.labels.columns[0]
    return pa.null() if column.dtype.startswith("period") else column.type


def _converted(axis: Axis, kind: Any, convert: Callable[[Any, Any], Any] = _by_value) -> Axis:
    assert axis.labels
    return replace(axis, labels=_Converted(axis.labels, kind, convert))


def suffixed(axis: Axis, suffix: str, where: str) -> Axis:
    """Return the axis with a suffix on each label. `where` names the axis in errors."""
    if not axis.labels:
        raise ValueError(f"index_unique= extends labels, but {where} has none. Add them with with_labels.")
    if not (pa.types.is_integer(kind := _type_of(axis)) or kind == pa.large_string()):
        found = " x ".join(name for _, name in axis.labels.summary)
        raise TypeError(
            f"index_unique= extends text or integers, but {where} has {found} labels. Make them text with with_labels."
        )
    return replace(axis, labels=_Suffixed(axis.labels, suffix), bins=None, shared=None)


def _holds_for_all(test: Callable[[Any], bool], axis: Axis, memory: int) -> bool:
    assert axis.labels
    return all(test(axis.labels.columns[0].plain(array)[1]) for _, (array,) in axis.labels.stretches(memory))


def _are_decimal(texts: Any) -> bool:
    """Return whether each text is an int64 as Python prints it."""
    try:
        return bool(_by_value(_by_value(texts, pa.int64()), texts.type).equals(texts))
    except pa.ArrowInvalid:
        return False


def _fit_float32(array: Any) -> bool:
    numbers = as_printed(array.to_numpy(zero_copy_only=False), np.dtype(np.float32))
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True)


def _was_widened(narrow: Axis, wide: Axis, memory: int) -> bool:
    """Return whether the float64 labels of `wide` seem to have been cast from the float32 labels of `narrow`.

    The sign is a label such as 0.10000000149011612 in `wide` where `narrow` has 0.1.
    """
    exact, printed = (_converted(narrow, pa.float64(), convert).labels for convert in (_by_value, _by_digits))
    others = _converted(wide, pa.float64()).labels
    assert exact and printed and others
    for start, (array,) in exact.stretches(memory, share=DriverShare.WORKING):
        (coder := Coder()).add([pc.filter(array, pc.not_equal(array, printed.read(start, start + len(array))[0]))])
        if len(coder) and any(len(positions) for positions, _ in hits(coder, others, memory)):
            return True
    return False


def comparable(axes: Sequence[Axis], memory: int) -> list[Axis]:
    """Return the axes with their labels converted so that, for example, 12 in one matches "12" in another.

    If one axis has text, integer labels that were collected from the rows of a table become decimal text. If one axis
    has float64 labels, float32 labels become the float64 that prints the same, unless those float64 labels seem to have
    been cast from the float32 ones. All other labels stay as they are.
    """
    if sum(1 for axis in axes if axis.labels) < 2:
        return list(axes)
    kinds, result = list(map(_type_of, axes)), list(axes)
    has_text = pa.large_string() in kinds
    wide = [axis for axis, kind in zip(axes, kinds, strict=True) if kind == pa.float64()]
    narrow = [axis for axis, kind in zip(axes, kinds, strict=True) if kind == pa.float32()]
    is_exact = not wide or any(_was_widened(ours, theirs, memory) for ours in narrow for theirs in wide)
    for number, (axis, kind) in enumerate(zip(axes, kinds, strict=True)):
        if axis.is_found and pa.types.is_integer(kind) and has_text:
            result[number] = _converted(axis, pa.large_string())
        elif kind == pa.float32() and not is_exact:
            result[number] = _converted(axis, pa.float64(), _by_digits)
    return result


def comparable_to_stored(old: Axis, new: Axis, memory: int) -> list[Axis]:
    """Return a stored axis `old` and the axis `new` of an appended tensor, with labels that match by equality.

    The stored labels keep their type in two cases: decimal text that was collected from a table's rows is converted to
    match stored integers, and float64 that prints the same in float32 is converted to match stored float32. Otherwise
    both axes go through `comparable`.
    """
    stored, given = _type_of(old), _type_of(new)
    is_text = pa.types.is_integer(stored) and given == pa.large_string() and new.is_found
    if is_text and _holds_for_all(_are_decimal, new, memory):
        return [old, _converted(new, pa.int64())]
    if (stored, given) == (pa.float32(), pa.float64()) and _holds_for_all(_fit_float32, new, memory):
        return [old, _converted(new, pa.float32())]
    return comparable([old, new], memory)
