"""Indexes a node by NumPy's rules."""

import itertools
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.execute import cell
from tensor_engine.labels import Axis, LabelTable, merged, spooled
from tensor_engine.model import Array, Span, broadcast_shapes, leading, normalized, padded
from tensor_engine.plan import Node, Pair, flip, reshape, select, transpose
from tensor_engine.runtime import DriverShare, Engine, ScratchDir
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.sources import Source, as_integer, as_source, is_array, is_instance, views
from tensor_engine.tensor.backgrounds.operands import PICKING
from tensor_engine.tensor.backgrounds.settling import settled
from tensor_engine.tensor.labelled import operand_axes
from tensor_engine.tensor.positions import check_bounds, fits, mask_indices, max_repeats, positions, read_indices

_WORTH_SKIPPING = 2**16  # With this many entries for each wanted row, seeking the rows beats a scan.


def _item(item: Any) -> Any:
    """Check one item of an index, such as ``a`` in ``t[a, b]``, and return it in the form that `index` uses.

    Integers, slices, None and ``...`` keep their meaning. An array, a list or a range becomes a dense source, and a
    boolean tensor becomes its node. Anything else raises.
    """
    if type(item) is int or item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(mask := getattr(item, "_node", None), Node):
        if mask.dtype != bool:
            raise TypeError(
                f"A SparseTensor is an index only if it is boolean; got {mask.dtype}. Call its todense() first."
            )
        return mask
    if (position := as_integer(item)) is not None:
        return position
    if isinstance(item, range):
        check_fits_machine(8 * len(item), f"The indices in {item}", "Give a slice")
        item = np.arange(item.start, item.stop, item.step)
    if is_instance(item, "dask.array", "Array") and math.isnan(item.size):
        item = item.copy().compute_chunk_sizes()
    array = item if is_array(item) and not isinstance(item, np.ndarray) else np.asarray(item)
    if not array.size and not isinstance(item, np.ndarray) and array.dtype.kind not in "biu":
        array = np.empty(array.shape, np.int64)
    if array.ndim and array.dtype.kind in "biu":
        return as_source(array, decode=False)  # The values are read as np.asarray would read them.
    raise IndexError(
        f"An index must be an integer, a slice, None, ..., or an array of integers or booleans; got {item!r}."
        + " To select by labels, use sel." * (array.dtype.kind in "OUM")
    )


def _width(item: Any) -> int:
    """Return how many axes of a tensor one item of an index applies to.

    That is 0 for None and ``...``, the number of its own axes for a boolean mask, and 1 for anything else.
    """
    if item is None or item is ...:
        return 0
    return 1 if isinstance(item, int | slice) or item.dtype != bool else item.ndim


def _first(values: Array, others: Array) -> Array:
    return values


def _pick(node: Node, given: dict[int, Source], picked: Sequence[int], engine: Engine) -> Node:
    """Return a node of the cells that index arrays select. `given` has an array for each of some axes.

    The arrays are broadcast to the shape `picked`. Their points form one axis, in the place of the first indexed one.
    """
    axes, points = list(given), positions(given, node.shape, picked, engine)
    result = [(1, len(axes)) if axis == axes[0] else (0, axis) for axis in range(node.ndim) if axis not in axes[1:]]
    shared, label = (axes, list(range(len(axes)))), PICKING
    pairs = Pair((node, points), shared, result, _first, node.fill, label, False, max_repeats(points, engine))
    pairs.history = node.history
    return pairs


def _take(node: Node, axis: int, indices: Source, engine: Engine) -> Node:
    count = math.prod(indices.shape)
    few_rows = axis == 0 and count * _WORTH_SKIPPING < node.max_entries
    if not few_rows and fits(count, engine):
        wanted = read_indices(indices, axis, node.shape[axis]).reshape(-1)
        if (wanted[1:] > wanted[:-1]).all():  # Ascending indices keep the entries in order.
            spans: list[Span] = [wanted if i == axis else range(size) for i, size in enumerate(node.shape)]
            return select(node, spans)
    return _pick(node, {axis: indices}, indices.shape, engine)


def _is_mesh(arrays: Sequence[Source], ndim: int) -> bool:
    """Return whether index `arrays`, broadcast to `ndim` axes, select every combination of their indices in order.

    That is so if no two vary along the same axis, and each varies along later axes than the one before, as with
    ``np.ix_``. They can then be applied one at a time.
    """
    varying = [axis for array in arrays for axis, size in enumerate(padded(array.shape, ndim)) if size != 1]
    return all(first < second for first, second in itertools.pairwise(varying))


def _spooled_rows(table: LabelTable | None, indices: Source, place: int, engine: Engine) -> LabelTable | None:
    if table is None:
        return None
    flat = views.reshaped(indices, (math.prod(indices.shape),))
    step = max(1, DriverShare.BATCH.of(engine.memory) // (table.row_bytes + 32))
    slabs = (views.sliced(flat, [range(flat.shape[0])[at : at + step]]) for at in range(0, flat.shape[0], step))
    return spooled(engine, table.columns, (table.take(read_indices(slab, place, table.length)) for slab in slabs))


def _axis_at(axis: Axis, indices: Source, place: int, size: int, engine: Engine) -> Axis:
    """Return an `Axis` with the labels and annotations that `axis` has at the positions `indices`.

    `place` and `size` are the number and the length of `axis`, for checking the bounds. If the indices do not fit in
    memory, they are read a part at a time, and the labels are copied at once.
    """
    if not axis.has_tables or not (count := math.prod(indices.shape)):
        return axis.taken(range(0))
    if fits(count, engine):
        return axis.taken(read_indices(indices, place, size).reshape(-1))
    own, annotations = (_spooled_rows(table, indices, place, engine) for table in (axis.labels, axis.annotations))
    return replace(axis, labels=own, annotations=annotations)


def _picked_axes(
    axes: Sequence[Axis], shape: Sequence[int], arrays: dict[int, Source], picked: Sequence[int], engine: Engine
) -> list[Axis]:
    """Return the name and labels, as an `Axis`, for each result axis that comes from indexing a tensor with `arrays`.

    The tensor has `axes` and `shape`. The arrays are keyed by the axis that they index, and broadcast to the shape
    `picked`. A result axis gets the labels that an array selects if no other array varies along it, and that array
    varies along no other axis. Otherwise it has none.
    """
    found, shapes = [], {place: padded(array.shape, len(picked)) for place, array in arrays.items()}
    for number, size in enumerate(picked):
        if size != 1:
            owners = [place for place, own in shapes.items() if own[number] != 1]
        else:
            owners = [list(arrays)[number]] if len(arrays) == len(picked) else []
        if len(owners) == 1 and math.prod(shapes[owners[0]]) == size:
            found.append(_axis_at(axes[owners[0]], arrays[owners[0]], owners[0], shape[owners[0]], engine))
        else:
            found.append(Axis())
    return found


def _by_arrays(
    node: Node, axes: Sequence[Axis], given: dict[int, Source | Node], engine: Engine
) -> tuple[Node, list[int], tuple[int, ...], list[Axis]]:
    """Index a node with integer arrays and boolean masks, each `given` under the first axis that it indexes.

    Return the new node, the numbers of its axes that hold the selected cells, the shape that the index arrays broadcast
    to, and the name and labels for each axis of that shape. The caller still has to reshape the node to have those
    axes.
    """
    with closing(ScratchDir(engine._scratch)) as area:
        arrays: dict[int, Source] = {}
        for axis, array in given.items():
            if isinstance(array, Source) and array.dtype != bool:
                arrays[axis] = array
            else:
                arrays.update(enumerate(mask_indices(array, engine, area), axis))
        try:
            picked = broadcast_shapes(*(array.shape for array in arrays.values()))
        except ValueError as error:
            raise IndexError(f"The index arrays do not go together. {error}") from None
        made = _picked_axes(axes, node.shape, arrays, picked, engine)
        if not math.prod(picked) or not _is_mesh(list(arrays.values()), len(picked)):
            return _pick(node, arrays, picked, engine), [min(arrays)], picked, made
        for axis, indices in arrays.items():
            node = _take(node, axis, indices, engine)
        return node, list(arrays), picked, made


def index(node: Node, axes: Sequence[Axis], key: Any, engine: Engine) -> tuple[Any, list[Axis]]:
    """Index a node with `key`, and return the resulting node or scalar together with its axes."""
    keys = key if isinstance(key, tuple) else (key,)
    items = list(map(_item, keys))
    if (ellipses := sum(item is ... for item in items)) > 1:
        raise IndexError("An index can have only one ellipsis.")
    if (rest := node.ndim - sum(map(_width, items))) < 0:
        raise IndexError(f"Too many indices: the tensor has {node.ndim} axes, and {node.ndim - rest} are indexed.")
    advanced = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    together = not advanced or advanced[-1] - advanced[0] < len(advanced)

    ranges: list[range] = []
    arrays: dict[int, Source | Node] = {}
    shape: list[int] = []
    kept: list[Axis] = []
    place = 0  # This is where the axes of the index arrays go in the result.
    for number, item in enumerate(items + [...] * (1 - ellipses)):
        axis = len(ranges)
        sizes = node.shape[axis : axis + (rest if item is ... else _width(item))]
        if together and advanced and number == advanced[0]:
            place = len(shape)
        if item is None:
            shape.append(1)
            kept.append(Axis())
        elif item is ... or isinstance(item, slice):
            ranges += [range(size) if item is ... else range(size)[item] for size in sizes]
            shape += map(len, ranges[axis:])
            kept += map(Axis.taken, axes[axis:], ranges[axis:])
        elif isinstance(item, int):
            check_bounds(item, axis, sizes[0])
            ranges.append(range(item % sizes[0], item % sizes[0] + 1))
        else:
            if item.dtype == bool and item.shape != sizes:
                raise IndexError(
                    f"A boolean index of shape {item.shape} does not match the sizes {sizes} at axis {axis}."
                )
            if item.dtype == bool and any(each.labels for each in axes[axis : axis + len(sizes)]):
                for alike in zip(axes[axis:], operand_axes(keys[number]) or (), strict=False):
                    merged(alike, engine.memory)  # A mask with labels must have the tensor's.
            arrays[axis] = item
            ranges += map(range, sizes)

    if not (arrays or shape):
        if node.is_deferred:
            node, ranges = settled(select(node, ranges), engine), [range(1)] * node.ndim
        return cell(node, [span.start for span in ranges], engine), kept
    node = select(node, [normalized(span if span.step > 0 else span[::-1]) for span in ranges])
    node = flip(node, [axis for axis, span in enumerate(ranges) if span.step < 0])
    if not arrays:
        return reshape(node, shape), kept
    node, places, picked, made = _by_arrays(node, axes, arrays, engine)
    node = node if together else transpose(node, leading(places, node.ndim))
    return reshape(node, [*shape[:place], *picked, *shape[place:]]), [*kept[:place], *made, *kept[place:]]
