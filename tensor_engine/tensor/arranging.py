"""NumPy's functions that pick, repeat or shift cells along an axis. All are lazy, and labels move with their cells."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.labels import check_diagonal, check_no_gaps
from tensor_engine.model import MAX_AXIS_SIZE, Array, checked_shape, differs, in_band
from tensor_engine.plan import Empty, Filter, broadcast, concatenation
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.choosing import checked_tensor
from tensor_engine.tensor.fill_values import require_zero_fill
from tensor_engine.tensor.functions import concatenate
from tensor_engine.tensor.tensor import BaseTensor, TensorT


def _check_positions(count: float, work: str) -> None:
    check_fits_machine(8 * int(count), f"The {int(count):,} positions to {work}", "Work on a part at a time")


def _along(t: BaseTensor, axis: int, key: Any) -> Any:
    return t[(*[slice(None)] * axis, key)]


def _tensor_and_axis(t: TensorT, axis: int | str | None) -> tuple[TensorT, int]:
    return (checked_tensor(t).flatten(), 0) if axis is None else (checked_tensor(t), t._axis(axis))


def _resized(t: BaseTensor, axis: int, size: int) -> tuple[int, ...]:
    return checked_shape((*t.shape[:axis], size, *t.shape[axis + 1 :]))


def _unlabelled(t: TensorT, axis: int) -> TensorT:
    return t._like(t._lazy, [each.bare if place == axis else each for place, each in enumerate(t._axes)])


def take(a: BaseTensor, indices: Any, axis: int | str | None = None, *, mode: str = "raise") -> Any:
    """Return the cells at `indices` along an axis, or of the flattened tensor, as ``np.take`` does.

    `mode` says what an index out of bounds does: ``"raise"``, ``"wrap"`` or ``"clip"``.

    Examples
    --------
    >>> te.take(te.asarray([[1, 0, 2]]), [2, 2], axis=1).todense()
    array([[2, 2]])
    """
    t, place = _tensor_and_axis(a, axis)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'mode must be "raise", "wrap" or "clip"; got {mode!r}.')
    if isinstance(indices, BaseTensor):
        raise TypeError("The indices cannot be a SparseTensor. Call its todense() first.")
    if isinstance(indices, range):
        _check_positions(len(indices), "take")
        indices = np.arange(indices.start, indices.stop, indices.step)
    indices = indices if hasattr(indices, "dtype") or not np.size(indices) else np.asarray(indices)
    if getattr(indices, "dtype", None) == np.dtype(bool):  # np.take reads booleans as 0 and 1, not as a mask.
        indices = np.asarray(indices, np.intp)
    if mode != "raise" and (size := t.shape[place]) and np.size(indices):
        indices = np.asarray(indices).astype(np.int64, casting="same_kind")
        indices = indices % size if mode == "wrap" else indices.clip(0, size - 1)
    return _along(t, place, indices)


def unstack(x: BaseTensor, *, axis: int | str = 0) -> tuple[Any, ...]:
    """Split a tensor into its slices along an axis. The slices of a vector are scalars.

    Examples
    --------
    >>> [row.todense() for row in te.unstack(te.asarray([[1, 0], [0, 2]]))]
    [array([1, 0]), array([0, 2])]
    """
    place = checked_tensor(x)._axis(axis)
    return tuple(x.todense() if x.ndim == 1 else (_along(x, place, index) for index in range(x.shape[place])))


def roll(a: TensorT, shift: Any, axis: Any = None) -> TensorT:
    """Shift the cells along some axes, or along the flattened tensor. Cells that pass the end return at the start.

    Examples
    --------
    >>> te.roll(te.asarray([1, 0, 2]), 1).todense()
    array([2, 1, 0])
    """
    if axis is None and checked_tensor(a).ndim > 1:
        return roll(a.flatten(), shift, 0).reshape(a.shape)
    t, shifts = checked_tensor(a), [0] * a.ndim
    if (pairs := np.broadcast(np.array(shift, object), np.array(0 if axis is None else axis, object))).ndim > 1:
        raise ValueError(f"shift and axis must be numbers or flat lists; got {shift} and {axis}.")
    for amount, place in pairs:
        shifts[t._axis(place)] += operator.index(amount)
    for place, size in enumerate(t.shape):
        if size and (cut := -shifts[place] % size):
            t = concatenate([_along(t, place, slice(cut, None)), _along(t, place, slice(cut))], place, join="exact")
    return t


def repeat(a: TensorT, repeats: Any, axis: int | str | None = None) -> TensorT:
    """Repeat each position of an axis, or of the flattened tensor. `repeats` is one count, or one for each position.

    Examples
    --------
    >>> te.repeat(te.asarray([1, 0]), 2).todense()
    array([1, 1, 0, 0])
    """
    (t, place), counts = _tensor_and_axis(a, axis), np.asarray(repeats)
    if counts.size and counts.dtype.kind not in "biu":
        raise TypeError(f"repeats must be integers; got {counts.dtype}.")
    if counts.shape not in ((), (1,), (size := t.shape[place],)) or (counts < 0).any():
        raise ValueError(f"repeats must be one count, or one for each of {t.shape[place]} positions, and not negative.")
    if counts.size != 1:
        _check_positions(counts.sum(dtype=float), "repeat")
        return _along(t, place, np.arange(size).repeat(counts.astype(np.intp)))
    times, axes = int(counts.item()), list(t._axes)
    copies = t.expand_dims(place + 1).broadcast_to((*t.shape[: place + 1], times, *t.shape[place + 1 :]))
    if axes[place].has_tables:
        _check_positions(size * times, "repeat with their labels")
        axes[place] = axes[place].taken(np.arange(t.shape[place]).repeat(times))
    return t._like(copies.reshape(_resized(t, place, t.shape[place] * times))._lazy, axes)


def _constant(t: TensorT, value: Array, shape: Sequence[int]) -> TensorT:
    """Return a tensor of `shape` whose cells all equal `value`, with the fill value of `t` so the two can be joined."""
    if not differs(value, t.fill_value):
        return t._like(Empty(shape, value.dtype.type(t.fill_value)), [each.bare for each in t._axes])
    return t._like(broadcast(as_node(value.reshape(1), t._engine, t.fill_value), shape), [e.bare for e in t._axes])


def _padding_positions(positions: Array, size: int, mode: str) -> Array:
    """Map positions beyond the ends of an axis to the positions that the padding `mode` copies them from."""
    if mode == "edge" or size == 1:
        return positions.clip(0, size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode]
    positions %= period
    return np.where(positions < size, positions, period - (mode == "symmetric") - positions)


def pad(array: TensorT, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> TensorT:
    """Add cells before and after each axis, or each axis in a dict `pad_width`. A padded axis loses its labels.

    `mode` is ``"constant"``, ``"edge"``, ``"wrap"``, ``"reflect"`` or ``"symmetric"``. A constant other than the fill
    value is stored in every new cell.

    Examples
    --------
    >>> te.pad(te.asarray([1, 2]), (1, 2)).todense()
    array([0, 1, 2, 0, 0])
    """
    t = checked_tensor(array)
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise ValueError(f'mode must be "constant", "edge", "wrap", "reflect" or "symmetric"; got {mode!r}.')
    if isinstance(pad_width, dict):
        given = {t._axis(axis): np.broadcast_to(widths, 2) for axis, widths in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(t.ndim)]
    if (widths := np.broadcast_to(pad_width, (t.ndim, 2))).dtype.kind not in "iu":
        raise TypeError(f"pad_width must be integers; got {pad_width!r}.")
    if (widths < 0).any():
        raise ValueError(f"pad_width must not be negative; got {pad_width!r}.")
    values = np.broadcast_to(np.array(constant_values, t.dtype), (t.ndim, 2))
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        t, size, (before, after) = _unlabelled(t, axis), t.shape[axis], widths[axis].tolist()
        if mode == "constant":
            ends = [_constant(t, values[axis, i, ...], _resized(t, axis, n)) for i, n in enumerate((before, after))]
        elif size:
            _check_positions(before + after, f"pad with mode={mode!r}")
            spans = np.arange(-before, 0), np.arange(size, size + after)
            ends = [_along(t, axis, _padding_positions(span, size, mode)) for span in spans]
        else:
            raise ValueError(f'Axis {axis} is empty, and can only be padded with mode="constant".')
        t = t._like(concatenation([ends[0]._node, t._node, ends[1]._node], axis), t._axes)
    return t


def diff(a: TensorT, n: int = 1, axis: int | str = -1, *, prepend: Any = None, append: Any = None) -> TensorT:
    """Return the differences between neighbours along an axis, taken `n` times. Each has the later cell's label.

    `prepend` and `append` are numbers, tensors or dense arrays to join to the axis first. On an axis with bins, a gap
    between two bins raises ValueError.

    Examples
    --------
    >>> te.diff(te.asarray([1, 0, 0, 4])).todense()
    array([-1,  0,  4])
    """
    t, place = checked_tensor(a), a._axis(axis)
    if operator.index(n) < 0:
        raise ValueError(f"n must not be negative; got {n}.")
    if n:
        check_no_gaps(t._axes[place], None, t._engine.memory)

    def end(given: Any) -> Any:
        if isinstance(given, BaseTensor):
            return _unlabelled(given, place)
        cells = np.asarray(given)
        cells = cells.astype(np.result_type(cells, a.dtype))
        if not cells.ndim:
            return _constant(a, cells, _resized(a, place, 1))
        node = as_node(cells, a._engine, a.fill_value)
        return type(a)(node, a._engine)

    if n and (prepend is not None or append is not None):
        t = concatenate([end(each) for each in (prepend, t, append) if each is not None], place, join="exact")
        labelled = t.shape[place] - a.shape[place] == 1 and append is None  # Each label then gets a difference.
    else:
        labelled = False
    for _ in range(n):
        later, earlier = _along(t, place, slice(1, None)), _unlabelled(_along(t, place, slice(-1)), place)
        t = later != earlier if t.dtype == bool else later - earlier
        t, labelled = a._like(t._lazy) if labelled else t, False
    return t


def _triangle(m: TensorT, lowest: int, highest: int, label: str) -> TensorT:
    require_zero_fill((t := checked_tensor(m)._zero_filled())._node, "A sparse triangle")
    t = t.broadcast_to(t.shape * 2) if t.ndim == 1 else t
    check_diagonal(t._axes[-2], t._axes[-1], t._engine.memory)
    low, high = (max(-MAX_AXIS_SIZE, min(bound, MAX_AXIS_SIZE)) for bound in (lowest, highest))
    return t._like(Filter(t._node, partial(in_band, low, high, True), label))


def tril(m: TensorT, k: int = 0) -> TensorT:
    """Keep the entries on and below diagonal `k` of the last two axes. The fill value must be zero.

    If both axes have labels, those must be equal.

    Examples
    --------
    >>> te.tril(te.asarray([[1, 2], [3, 4]])).todense().tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle(m, -MAX_AXIS_SIZE, operator.index(k), "keep the lower triangle")


def triu(m: TensorT, k: int = 0) -> TensorT:
    """Keep the entries on and above diagonal `k` of the last two axes. The fill value must be zero.

    If both axes have labels, those must be equal.

    Examples
    --------
    >>> te.triu(te.asarray([[1, 2], [3, 4]]), 1).todense().tolist()
    [[0, 2], [0, 0]]
    """
    return _triangle(m, operator.index(k), MAX_AXIS_SIZE, "keep the upper triangle")
