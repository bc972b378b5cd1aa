"""Elementwise operations on nodes, sources and constants, with broadcasting."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.dense import DenseTensor, Source, boxes
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Engine, Job, Task
from tensor_engine.sparse.build import fill_of
from tensor_engine.sparse.from_arrays import differs
from tensor_engine.sparse.node import Node
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.broadcast import Broadcast, broadcast, broadcast_shapes, padded
from tensor_engine.sparse.ops.fused import fuse
from tensor_engine.sparse.ops.lookup import Operand
from tensor_engine.sparse.ops.pairs import Paired
from tensor_engine.sparse.ops.program import Kind
from tensor_engine.streams import check_value_type

_CHECKED_BYTES = 2**26  # of a dense operand, by one task
_CHECKED_CELLS = 2**15  # at a time


@dataclass(frozen=True)
class Bound:
    """A function whose arguments at some positions are fixed."""

    function: Callable[..., Any]
    fixed: dict[int, Any]

    def __call__(self, *given: Any) -> Any:
        rest = iter(given)
        return self.function(
            *(self.fixed[i] if i in self.fixed else next(rest) for i in range(len(given) + len(self.fixed)))
        )


def _split(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Bound, list[Any]]:
    """The function with its constants bound, and the nodes and sources that are left."""
    fixed = {i: argument for i, argument in enumerate(arguments) if not isinstance(argument, Node | Source)}
    return Bound(function, fixed), [argument for i, argument in enumerate(arguments) if i not in fixed]


def _fills(arrays: Sequence[Any], but: object = None) -> dict[int, Array]:
    return {i: np.array([each.fill]) for i, each in enumerate(arrays) if isinstance(each, Node) and i != but}


def _outcomes(results: Iterable[Array]) -> list[Any]:
    """The first result, and one that differs from it if any does."""
    found: list[Any] = []
    with np.errstate(all="ignore"):
        for values in filter(np.size, results):
            found = found or [values.flat[0]]
            if (odd := differs(values, found[0])).any():
                return [found[0], values[odd].flat[0]]
    return found


def _chunk_outcomes(function: Bound, task: Task, work: tuple[Source, list[Any]]) -> list[Any]:
    source, indices = work

    def results() -> Iterator[Array]:
        with source.open() as read:
            for index in indices:
                task.checkpoint()
                chunk = source.trimmed(read(index), index)
                yield from (function(source.finish(chunk[box])) for box in boxes(chunk.shape, _CHECKED_CELLS))
                del chunk

    return _outcomes(results())


def _part(source: Source, box: tuple[slice, ...]) -> Array:
    """What is broadcast to a box. A mapped file is copied, which gives its pages back."""
    spans = zip(source.shape, box[-source.ndim :], strict=True)
    part = DenseTensor(source)[tuple(slice(None) if size == 1 else span for size, span in spans)]
    return np.asarray(part) if source.resident else part.materialize()


def _joint_outcomes(function: Bound, sources: Sequence[Source]) -> list[Any]:
    shape = broadcast_shapes(*(source.shape for source in sources))
    return _outcomes(function(*(_part(source, box) for source in sources)) for box in boxes(shape, _CHECKED_CELLS))


def _dense_outcomes(function: Bound, sources: Sequence[Source], engine: Engine) -> list[Any]:
    if all(source.resident for source in sources):
        return _joint_outcomes(function, sources)
    if len(sources) > 1:
        with Job(engine, max((source.need for source in sources), key=lambda need: need.nbytes)):
            return _joint_outcomes(function, sources)
    source = sources[0]
    indices, step = source.stored_indices(), min(4096, _CHECKED_BYTES // source.chunk_bytes + 1)
    with Job(engine, source.need) as job:
        work = ((source.only(some), some) for some in iter(lambda: list(itertools.islice(indices, step)), []))
        return _outcomes(map(np.array, job.map("check", partial(_chunk_outcomes, function), work)))


def _fill(function: Bound, arrays: Sequence[Any], engine: Engine) -> np.generic:
    """What the cells that no node stores come out as."""
    of_dense = Bound(function, _fills(arrays))
    sources = [each for each in arrays if isinstance(each, Source)]
    with np.errstate(all="ignore"):
        fill = np.asarray(of_dense(*(np.ones(1, source.dtype) for source in sources)))
    check_value_type(fill.dtype)
    if not sources:
        return fill[0]
    zero = any(isinstance(each, Node) and each.fill == 0 for each in arrays)
    if zero and function.function is np.multiply and sources[0].dtype.kind in "biu":
        return fill[0]  # only infinities and NaN survive a multiplication by zero
    outcomes = _dense_outcomes(of_dense, sources, engine) or list(fill)
    if len(outcomes) > 1:
        raise ValueError(
            f"With this dense operand, the unstored cells would come out both as {outcomes[0]} and as {outcomes[1]}, "
            "so the result is not sparse. To work on the stored entries only, use t.map_stored(func, operand)."
        )
    return fill.dtype.type(0) if outcomes[0] == 0 else outcomes[0]


def _own_shape(node: Node, ndim: int) -> Node:
    """Without any broadcasting that is yet to be done."""
    node = node.node if isinstance(node, Broadcast) else node
    return shapes.reshape(node, padded(node.shape, ndim))


def _nothing(left: Array, right: Array) -> Array:
    return np.ones(len(left), bool)


def _meetings(left: Node, right: Node, shape: Sequence[int]) -> Node:
    """The cells that both of two broadcast nodes store."""
    shared = [axis for axis, size in enumerate(left.shape) if size == right.shape[axis]]
    axes = [(int(left.shape[axis] == 1), axis) for axis in range(len(shape))]
    return broadcast(Paired((left, right), (shared, shared), axes, _nothing, np.False_, label="pair"), shape)


def apply(function: Callable[..., Any], arguments: Sequence[Any], engine: Engine) -> Node:
    """`function` of all cells. Among the arguments is a node; those that are not nodes or sources are constants."""
    bound, arrays = _split(function, arguments)
    space = KeySpace(broadcast_shapes(*(each.shape for each in arrays)))
    fill = _fill(bound, arrays, engine)
    if not space.cells:
        return shapes.empty(space, fill)
    if sum(isinstance(each, Node) for each in arrays) == 1:
        arrays = [broadcast(each, space.shape) if isinstance(each, Node) else each for each in arrays]
        return fuse(
            Kind.APPLY, bound, [Operand(each, space) if isinstance(each, Source) else each for each in arrays], fill
        )

    # A broadcast node is looked up. Its entries are spread only where they can change a cell by themselves.
    arrays = [_own_shape(each, space.ndim) if isinstance(each, Node) else each for each in arrays]
    narrow = [i for i, each in enumerate(arrays) if isinstance(each, Node) and each.shape != space.shape]
    simple = len(narrow) <= 2 and not any(isinstance(each, Source) for each in arrays)
    visiting = []
    for i in narrow:
        alone = prune(fuse(Kind.APPLY, Bound(bound, _fills(arrays, i)), [arrays[i]], fill)) if simple else arrays[i]
        visiting.append(broadcast(alone, space.shape))
    if simple and len(narrow) == 2:
        visiting.append(_meetings(arrays[narrow[0]], arrays[narrow[1]], space.shape))
    given = [Operand(each, space) if i in narrow or isinstance(each, Source) else each for i, each in enumerate(arrays)]
    return fuse(Kind.APPLY, bound, given, fill, visiting)


def prune(node: Node) -> Node:
    return fuse(Kind.PRUNE, None, [node], node.fill)


def with_fill(node: Node, value: Any) -> Node:
    return fuse(Kind.STORED, np.asarray, [node], fill_of(value, node.dtype))


def _cast(dtype: np.dtype[Any], values: Array) -> Array:
    return (values.real if dtype.kind not in "bc" else values).astype(dtype)


def cast(node: Node, dtype: np.dtype[Any]) -> Node:
    if dtype == node.dtype:
        return node
    check_value_type(dtype)
    with np.errstate(all="ignore"):
        return fuse(Kind.APPLY, partial(_cast, dtype), [node], _cast(dtype, np.array([node.fill]))[0])


def map_stored(node: Node, function: Callable[..., Any], operands: Sequence[Any]) -> Node:
    bound, arrays = _split(function, [node, *operands])
    if broadcast_shapes(*(each.shape for each in arrays)) != node.shape:
        raise ValueError(f"The operands of map_stored must broadcast to the tensor's own shape, {node.shape}.")
    with np.errstate(all="ignore"):
        dtype = np.asarray(bound(*(np.ones(1, each.dtype) for each in arrays))).dtype
    check_value_type(dtype)
    try:
        fill = fill_of(node.fill, dtype)
    except (ValueError, OverflowError):
        raise ValueError(
            f"The function gives {dtype}, which cannot hold the fill value {node.fill}. "
            "Change that first, with with_fill_value."
        ) from None
    if not node.space.cells:
        return shapes.empty(node.space, fill)
    others = [_own_shape(each, node.ndim) if isinstance(each, Node) else each for each in arrays[1:]]
    return fuse(Kind.STORED, bound, [node, *(Operand(each, node.space) for each in others)], fill)
