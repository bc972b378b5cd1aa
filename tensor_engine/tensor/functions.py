"""The operations that take several tensors."""

import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from tensor_engine import labels
from tensor_engine.execute import materialize
from tensor_engine.labels import Axis
from tensor_engine.model import PLUS_TIMES, Semiring, differs, means_no_value, semiring_named
from tensor_engine.plan import Node, Read, reshape
from tensor_engine.runtime import Engine, Job
from tensor_engine.sources import Source
from tensor_engine.tensor import aligning, labelled, masks
from tensor_engine.tensor import einsum as contractions
from tensor_engine.tensor.backgrounds import contracting, mapping
from tensor_engine.tensor.backgrounds.settling import persisted
from tensor_engine.tensor.fill_values import refill_advice
from tensor_engine.tensor.tensor import BaseTensor, TensorT


def first_tensor(operands: Iterable[Any]) -> Any:
    """Return the first operand that is a tensor. The result of an operation takes its engine."""
    for operand in operands:
        if isinstance(operand, BaseTensor):
            return operand
    raise TypeError("None of the operands is a SparseTensor. Use NumPy, or make one with te.asarray or te.read.")


def persist(*tensors: TensorT, engine: Engine | None = None) -> tuple[TensorT, ...]:
    """Compute several lazy tensors together, into memory or scratch space. An input that several need is read once.

    The work runs under `engine`, or else under that of the first tensor.

    Examples
    --------
    >>> t = te.asarray([[1.0, 0.0], [3.0, 2.0]])
    >>> mean, variance = te.persist(t.mean(axis=0), t.var(axis=0))
    >>> mean.todense(), variance.todense()
    (array([2., 1.]), array([1., 1.]))
    """
    for number, tensor in enumerate(tensors):
        if not isinstance(tensor, BaseTensor):
            raise TypeError(
                f"Argument {number} of persist is a {type(tensor).__name__}. Give each SparseTensor by itself, as in "
                "te.persist(*tensors). A reduction over all axes is a tensor only with keepdims=True."
            )
    if any(tensor._lazy.is_deferred for tensor in tensors):
        engine = tensors[0]._under(engine)
        nodes = persisted([tensor._lazy for tensor in tensors], engine)
        return tuple(type(each)(node, engine, each._axes) for each, node in zip(tensors, nodes, strict=True))
    lazy = list(dict.fromkeys(tensor._node for tensor in tensors if not isinstance(tensor._node, Read)))
    made: dict[Node, Node] = {}
    if lazy:
        with Job(tensors[0]._under(engine)) as job:
            made = dict(zip(lazy, map(Read, materialize(job, lazy)), strict=True))
    return tuple(
        type(each)(made[each._node], job.engine, each._axes) if each._node in made else each.persist(engine=engine)
        for each in tensors
    )


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """Take each cell from `x` where `condition` is true, and from `y` elsewhere.

    Each argument is a number, a tensor or a dense array. With `condition` alone, this returns what `nonzero` does.

    Examples
    --------
    >>> t = te.asarray([0, 5, 1])
    >>> te.where(t > 2, 2, t).todense()
    array([0, 2, 1])
    """
    if x is None and y is None:
        return first_tensor([condition]).nonzero()
    if x is None or y is None:
        raise ValueError("where takes both x and y, or neither.")
    return first_tensor([condition, x, y])._apply(np.where, [condition, x, y])


def _nodes_of_one_type(tensors: Iterable[Any], dtype: DTypeLike | None) -> tuple[Any, list[Node]]:
    """Prepare tensors for joining: return the first one, and the nodes of all, cast to `dtype` or their common type.

    Raise if their fill values differ and one is not finite.
    """
    if not (given := list(tensors)):
        raise ValueError("There are no tensors to join. Give at least one.")
    first = first_tensor(given)
    nodes = list(map(first._lazy_operand, given))
    if not all(isinstance(node, Node) for node in nodes):
        raise TypeError("Only sparse tensors can be joined. Convert the others with te.asarray.")
    common = np.result_type(*{node.dtype for node in nodes}) if dtype is None else np.dtype(dtype)
    nodes = [mapping.cast(node, common, first._engine) for node in nodes]
    for number, node in enumerate([] if any(node.is_deferred for node in nodes) else nodes):
        if differs(node.fill, nodes[0].fill) and not np.isfinite([node.fill, nodes[0].fill]).all():
            raise ValueError(
                f"Tensor {number} has the fill value {node.fill}, and the first has {nodes[0].fill}. Fill values may "
                f"differ only if they are finite, so give tensor {number} that of the first. "
                f"{refill_advice(nodes[0].fill)}"
            )
    return first, nodes


def _check_shapes(nodes: Sequence[Node], axis: int) -> None:
    axis, shape = normalize_axis_index(axis, nodes[0].ndim), nodes[0].shape
    for number, node in enumerate(nodes):
        if node.ndim != len(shape) or node.shape[:axis] + node.shape[axis + 1 :] != shape[:axis] + shape[axis + 1 :]:
            raise ValueError(
                f"Tensor {number} has shape {node.shape}, which differs from {shape} on more than axis {axis}."
            )


def align(*tensors: BaseTensor, join: str = "outer", exclude: Iterable[str] = ()) -> tuple[BaseTensor, ...]:
    """Give several tensors the same labels on each axis whose name they share. New cells have the fill value.

    Parameters
    ----------
    join
        ``"outer"`` keeps the labels of any tensor, sorted. ``"inner"`` keeps the labels that all have, and ``"left"``
        those of the first, both in the order of the first. ``"exact"`` raises if the labels differ.
    exclude
        The names of axes to leave as they are.

    Notes
    -----
    Labels that are equal in all the tensors stay as they are, and only such labels may repeat. Even then a repeat is an
    error if the annotations show that it stands for different things, such as genes with one symbol and two ids. Axes
    with different bins are not mixed.

    The type of a column can depend on the rows that a file happens to have. Labels of different types are therefore
    matched in two cases, here and in `concatenate` and `append`:

    - Integers that `from_table` found equal their decimal text, as when one CSV file has only ``12`` and another also
      has ``007``. A store keeps integer labels until a batch has text that is no such number, and has text from then
      on. `sel` takes either.
    - A float32 label equals the float64 that prints the same, such as 0.1, unless the float64 labels include its exact
      value.

    Examples
    --------
    >>> a = te.asarray([1, 2]).with_labels({"gene": ["CD4", "CD8A"]})
    >>> b = te.asarray([10, 30]).with_labels({"gene": ["CD8A", "CD19"]})
    >>> a, b = te.align(a, b)
    >>> (a + b).labels["gene"].tolist(), (a + b).todense().tolist()
    (['CD19', 'CD4', 'CD8A'], [30, 1, 12])
    """
    aligning.check_join(join)
    shared: dict[str, list[tuple[int, int]]] = {}
    for number, t in enumerate(tensors):
        if not isinstance(t, BaseTensor):
            raise TypeError(
                f"Argument {number} of align is a {type(t).__name__}. Give each SparseTensor by itself, as in "
                "te.align(*tensors), and convert other arrays with te.asarray."
            )
        for axis, dim in enumerate(t.dims):
            shared.setdefault(dim, []).append((number, axis))
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    if unknown := [dim for dim in excluded if dim not in shared]:
        raise ValueError(f"No tensor has the axis {unknown[0]!r} to exclude. They have {labels.listed(list(shared))}.")
    matched = {dim: each for dim, each in shared.items() if dim not in excluded}
    return tuple(aligning.aligned(tensors, matched, join))


def concatenate(
    tensors: Iterable[Any],
    axis: int | str | None = 0,
    *,
    join: str | None = None,
    keys: Sequence[Any] | None = None,
    index_unique: str | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """Join tensors along an axis. With ``axis=None``, they are flattened first.

    Their fill values may differ if they are finite. Every cell keeps its value, and the result then has a background.

    Parameters
    ----------
    tensors
        A list, or a dict whose keys are the `keys`. Axes that have names are matched by name.
    join
        How the labels of the other axes are matched, as in `align`. The default is ``"outer"`` for labels that
        `from_table` found in rows, and for those in a store of format 2. Labels that were given, such as a sample's
        genes, need a `join` if they differ. Tensors without any labels are matched by position, and refuse a `join`
        other than ``"exact"``.
    keys
        A key for each tensor. The keys become the annotation ``source``, which says where each position came from.
    index_unique
        A separator, as in ``anndata.concat``. With ``"-"``, each label on `axis` becomes ``"label-key"``, so tensors
        with equal barcodes get different labels. Without `keys`, the tensors are numbered from 0. To append a sample
        with such labels, append ``te.concatenate({key: sample}, axis, index_unique="-")``.

    Notes
    -----
    Annotations are merged, and one that a tensor lacks is missing there, so that integers and booleans become pandas'
    nullable types. On the other axes, the first tensor that has a value for a position supplies it.

    If the tensors follow each other in bins of a frequency, the empty bins between them are added, as one build of all
    their rows would have. None are added between slices of one tensor, or with ``join="exact"``, which
    ``np.concatenate`` uses.

    Examples
    --------
    >>> te.concatenate([te.asarray([1, 0]), te.asarray([2])]).todense()
    array([1, 0, 2])
    """
    aligning.check_join(join)
    if isinstance(tensors, Mapping):
        tensors, keys = tensors.values(), list(tensors) if keys is None else keys
    first, nodes = _nodes_of_one_type(given := list(tensors), dtype)
    if axis is None:
        operands, axis = [first._like(reshape(node, [math.prod(node.shape)]), [Axis()]) for node in nodes], 0
    else:
        own = (getattr(each, "_axes", labels.unnamed(node.ndim)) for each, node in zip(given, nodes, strict=True))
        operands = aligning.in_same_order(list(map(first._like, nodes, own)))
    named = next((operand for operand in operands if labels.has_names(operand._axes)), operands[0])
    axis, dims = named._axis(axis), named.dims
    has_labels = any(each.labels for operand in operands for each in operand._axes)
    if join not in (None, "exact") and not has_labels and len(operands) > 1 and named.ndim > 1:
        raise ValueError(
            f"join={join!r} matches labels, but these tensors have none. Read files with te.read(path, labels=True), "
            "or leave out join= to match by position."
        )
    if all(operand.ndim == named.ndim for operand in operands):
        others = (
            place for place in range(named.ndim) if place != axis and any(t._axes[place].labels for t in operands)
        )
        operands = aligning.aligned(
            operands, {dims[at]: [(i, at) for i in range(len(operands))] for at in others}, join
        )
    _check_shapes([operand._lazy for operand in operands], axis)
    along = labels.comparable([operand._axes[axis] for operand in operands], first._engine.memory)
    sizes = [operand.shape[axis] for operand in operands]
    along = along if keys is None else aligning.sources(keys, along, sizes)
    if index_unique is not None:
        along = aligning.with_keys_in_labels(keys, index_unique, along, sizes, dims[axis])
    operands = [
        aligning.with_axes(operand, [*operand._axes[:axis], own, *operand._axes[axis + 1 :]])
        for operand, own in zip(operands, along, strict=True)
    ]
    operands = operands if join == "exact" else aligning.with_empty_bins(operands, axis)
    node, sizes = (
        mapping.joined([operand._lazy for operand in operands], axis),
        [operand.shape[axis] for operand in operands],
    )
    axes = []
    for place, alike in enumerate(zip(*(operand._axes for operand in operands), strict=True)):
        if place == axis:
            joined = labels.chained(alike, sizes)
        else:
            table = next((each.labels for each in alike if each.labels), None)
            joined = labels.combined(alike, table, labels.beside([each.annotations for each in alike]))
        axes.append(joined if keys is None and not joined.has_tables else replace(joined, name=dims[place]))
    return first._like(node, axes)


def stack(tensors: Iterable[Any], axis: int | str = 0, *, dtype: DTypeLike | None = None) -> Any:
    """Join tensors of one shape along a new axis, as `concatenate` does. If `axis` is a name, that axis comes first.

    Examples
    --------
    >>> te.stack([te.asarray([1, 0]), te.asarray([0, 2])]).shape
    (2, 2)
    """
    if isinstance(axis, str):
        stacked = stack(tensors, dtype=dtype)
        return stacked.with_labels(dims=[axis, *labels.dims_of(stacked._axes[1:])])
    first, nodes = _nodes_of_one_type(given := list(tensors), dtype)
    shape, axis = nodes[0].shape, normalize_axis_index(axis, nodes[0].ndim + 1)
    if odd := [node.shape for node in nodes if node.shape != shape]:
        raise ValueError(f"Tensors of shapes {shape} and {odd[0]} cannot be stacked. Give them one shape.")
    node = mapping.joined([reshape(node, (*shape[:axis], 1, *shape[axis:])) for node in nodes], axis)
    axes = labelled.fitted(labelled.elementwise_axes(given, first._engine.memory), shape)
    return first._like(node, [*axes[:axis], Axis(), *axes[axis:]])


def _contract(
    given: Sequence[Any],
    label: Callable[..., tuple[list[str], str]],
    out: Any,
    dtype: Any = None,
    semiring: Semiring = PLUS_TIMES,
    mask: Any = None,
) -> Any:
    first = first_tensor([*given, mask])
    is_ordinary = semiring == PLUS_TIMES and mask is None  # Only then can a background be taken apart.
    if mask is not None and semiring == PLUS_TIMES:
        given = [each._zero_filled() if isinstance(each, BaseTensor) else each for each in given]
    as_operand = first._lazy_operand if is_ordinary else first._operand
    operands = [each if isinstance(each, Node | Source) else np.asarray(each) for each in map(as_operand, given)]
    inputs, output = label(*(operand.shape for operand in operands))
    alike: dict[str, list[tuple[Axis, int]]] = {letter: [] for letter in output}
    subscripts, shapes = list(inputs), [operand.shape for operand in operands]
    if cells := None if mask is None else masks.mask_node(first._operand(mask)):
        given, subscripts, shapes = [*given, mask], [*inputs, output[-cells.ndim :]], [*shapes, cells.shape]
    for letters, axes, shape in zip(subscripts, labelled.labelled_operands(given), shapes, strict=False):
        for letter, axis, size in zip(letters, axes or (), shape, strict=False):
            alike.setdefault(letter, []).append((axis, size))
    met = {letter: labelled.merged_axis(axes, first._engine.memory) for letter, axes in alike.items()}
    if is_ordinary:
        (place, node), *others = [(place, each) for place, each in enumerate(operands) if isinstance(each, Node)]
        if not (others or node.is_deferred) and node.fill and not means_no_value(node.fill):
            operands[place] = mapping.as_background(node)
        result = contracting.contract(inputs, output, operands, first._engine, out, dtype)
    else:
        result = contractions.contract(inputs, output, operands, first._engine, out, dtype, semiring, cells)
    return first._result(result, labelled.fitted([met[letter] for letter in output], result.shape))


def einsum(subscripts: Any, *operands: Any, out: Any = None, dtype: DTypeLike | None = None) -> Any:
    """Compute the Einstein summation of tensors and dense arrays, as ``np.einsum`` does.

    A tensor may have a background, or any finite fill value if the other operands are dense. Otherwise its fill value
    must be zero. The limits of an integer type count as infinities here, because semirings use them so. Unstored zeros
    add nothing, even against an infinity or NaN.
    The operands are contracted two at a time, in the order that opt_einsum finds, except that two dense operands are
    never multiplied into a large one.

    Parameters
    ----------
    out
        A NumPy, zarr or h5py array, to which the result is written a slab at a time.
    dtype
        The type of the result. Every operand must convert to it without leaving its kind.

    Returns
    -------
    A lazy tensor, or a NumPy array if a dense operand gives the result an axis or the result is a vector made with a
    dense operand. Even such a result stays a tensor if it has over 2**27 cells and at least 15 of 16 rows are sure to
    be empty.

    Examples
    --------
    >>> t = te.asarray([[1, 0], [2, 3]])
    >>> te.einsum("ij,kj->ik", t, t).todense()
    array([[ 1,  2],
           [ 2, 13]])
    """
    if not isinstance(subscripts, str):  # The operands alternate with lists of axis numbers.
        given, letters = [subscripts, *operands], string.ascii_uppercase + string.ascii_lowercase
        lists = given[1::2] + given[-1:] * (len(given) % 2)
        terms = ["".join("..." if label is ... else letters[label] for label in each) for each in lists]
        operands = tuple(given[: len(given) // 2 * 2 : 2])
        subscripts = "->".join([",".join(terms[: len(operands)]), *terms[len(operands) :]])
    return _contract(operands, lambda *sizes: contractions.parse(subscripts, sizes), out, dtype)


def tensordot(a: Any, b: Any, axes: Any = 2, *, out: Any = None) -> Any:
    """Sum the products of `a` and `b` over some axes, as ``np.tensordot`` does. The result is as for `einsum`.

    `axes` is a number, which pairs the last axes of `a` with the first of `b`, or two lists of axes, or one name.

    Examples
    --------
    >>> te.tensordot(te.asarray([[1, 0], [2, 3]]), np.ones((2, 1)), 1)
    array([[1.],
           [5.]])
    """
    if isinstance(axes, str):
        axes = axes, axes
    if np.iterable(axes) and len(axes := list(axes)) == 2:
        axes = [t._axis_tuple(own) if isinstance(t, BaseTensor) else own for t, own in zip((a, b), axes, strict=True)]
    return _contract([a, b], lambda left, right: contractions.tensordot_labels(left, right, axes), out)


def matmul(a: Any, b: Any, *, semiring: str = "plus_times", mask: Any = None, out: Any = None) -> Any:
    """Compute ``a @ b``, optionally with other operations or at only some cells. The result is as for `einsum`.

    Parameters
    ----------
    semiring
        The operations that replace the sum and the product: ``"plus_times"``, ``"min_plus"``, ``"max_times"``,
        ``"max_min"``, ``"min_second"``, ``"or_and"`` or ``"plus_pair"``. The operation ``second`` gives the value of
        `b`, and ``pair`` gives 1, as int64.
    mask
        A sparse tensor that broadcasts to the result's shape. Only the cells that it stores are computed, whatever
        their values, except that a stored False is left out. The result is then a lazy tensor, and both `a` and `b` may
        be dense and on disk.

    Notes
    -----
    In another semiring, the stored entries of a tensor take part, whatever its fill value, and so do all the cells of a
    dense operand. The fill value of the result is the identity of the sum: infinity for ``min``, minus infinity for
    ``max``, False for ``or`` and 0 for ``plus``. For integers, the greatest and the least value of the type stand in
    for the infinities. ``"min_plus"`` and ``"max_times"`` compute integers in 64 bits, and ``"min_plus"`` raises
    OverflowError if a cell of the result does not fit. A NaN among the compared values gives NaN.

    The planner finds the mask by itself in ``(a @ b) * c``, and in sums such as ``einsum("ij,jk,ki->", a, a, a)`` and
    ``einsum("ir,jr,ij->ij", u, v, c)``. `explain` then says "within a mask" or "at the mask's cells". In ``(a @ b) *
    c``, an infinity or NaN in the product gives NaN even where `c` is zero, so operands that might produce one are
    multiplied in full.

    Examples
    --------
    >>> t = te.asarray([[1.0, 0.0], [2.0, 3.0]])
    >>> te.matmul(t, [1, 1])
    array([1., 5.])
    >>> te.matmul(t, t, semiring="min_plus").todense().tolist()
    [[2.0, inf], [3.0, 6.0]]
    >>> te.matmul([[1], [2]], [[10, 20]], mask=t).todense().tolist()
    [[10, 0], [20, 40]]
    """
    return _contract([a, b], contractions.matmul_labels, out, semiring=semiring_named(semiring), mask=mask)
