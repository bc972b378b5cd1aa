"""Matching the labels of several tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensor_engine import labels
from tensor_engine.labels import Axis
from tensor_engine.model import Array
from tensor_engine.plan import relocation
from tensor_engine.tensor.tensor import SparseTensor


def check_join(join: str) -> None:
    if join not in labels.JOINS:
        raise ValueError(f"join must be one of {', '.join(labels.JOINS)}; got {join!r}.")


def aligned(
    tensors: Sequence[SparseTensor], shared: Mapping[str, Sequence[tuple[int, int]]], join: str
) -> list[SparseTensor]:
    """`shared` has, under a name, the number of each tensor and of its axis that are to be matched."""
    axes, shapes = [list(t._axes) for t in tensors], [list(t.shape) for t in tensors]
    numberings: list[dict[int, Array]] = [{} for _ in tensors]
    for dim, members in shared.items():
        own, sizes = ([each[number][axis] for number, axis in members] for each in (axes, shapes))
        found = labels.aligned(own, sizes, join, dim, tensors[0]._engine.memory)  # type: ignore[arg-type]
        for (number, axis), (new, size, places) in zip(members, found, strict=True):
            axes[number][axis], shapes[number][axis] = new, size
            numberings[number] |= {} if places is None else {axis: places}
    return [
        t._like(relocation(t._node, numbering, shape), own) if numbering else t
        for t, own, shape, numbering in zip(tensors, axes, shapes, numberings, strict=True)
    ]


def align(*tensors: SparseTensor, join: str = "outer", exclude: Iterable[str] = ()) -> tuple[SparseTensor, ...]:
    """Lazy tensors that have the same labels on each axis whose name they share. New cells have the fill value.

    Parameters
    ----------
    join
        ``"outer"`` keeps the labels of any tensor, sorted. ``"inner"`` keeps those of all, and ``"left"`` those of the
        first, both in the order of the first. ``"exact"`` raises if they differ. Labels that are the same in all
        tensors stay as they are. Otherwise none may repeat.
    exclude
        The names of axes to leave as they are.

    Examples
    --------
    >>> a = te.asarray([1, 2]).with_labels({"gene": ["CD4", "CD8A"]})
    >>> b = te.asarray([10, 30]).with_labels({"gene": ["CD8A", "CD19"]})
    >>> a, b = te.align(a, b)
    >>> (a + b).labels["gene"].tolist(), (a + b).todense().tolist()
    (['CD19', 'CD4', 'CD8A'], [30, 1, 12])
    """
    check_join(join)
    shared: dict[str, list[tuple[int, int]]] = {}
    for number, t in enumerate(tensors):
        if not isinstance(t, SparseTensor):
            raise TypeError(
                f"Argument {number} of align is a {type(t).__name__}. Give each SparseTensor by itself, as in "
                "te.align(*tensors), and convert other arrays with te.asarray."
            )
        for axis, dim in enumerate(t.dims):
            shared.setdefault(dim, []).append((number, axis))
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    if unknown := [dim for dim in excluded if dim not in shared]:
        raise ValueError(f"No tensor has the axis {unknown[0]!r} to exclude. They have {labels.listed(list(shared))}.")
    return tuple(aligned(tensors, {dim: each for dim, each in shared.items() if dim not in excluded}, join))


def sources(keys: Any, axes: Sequence[Axis], sizes: Sequence[int]) -> list[Axis]:
    """Each axis with the annotation `source`, which is its key at every position."""
    index = labels.to_index(keys, "keys")
    if len(index) != len(axes) or not index.is_unique or index.hasnans:
        raise ValueError(f"keys must have a different key for each of the {len(axes)} tensors; got {keys!r:.200}.")
    if any("source" in axis.annotation_names for axis in axes):
        raise ValueError(
            "The tensors have an annotation 'source' already, which keys= would replace. Rename it with with_labels."
        )
    table = labels.label_table(labels.pd.CategoricalIndex(index, index, name="source"), "source")
    return [
        Axis(axis.name, axis.labels, labels.beside([axis.annotations, labels.constant(table, number, size)]))
        for number, (axis, size) in enumerate(zip(axes, sizes, strict=True))
    ]
