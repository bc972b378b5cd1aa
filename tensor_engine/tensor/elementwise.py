"""Elementwise operations on nodes, sources and constants, with broadcasting."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.ingest import check_value_type
from tensor_engine.model import Array, KeySpace, broadcast_shapes, cast_values, differs, fill_of, vectorized
from tensor_engine.plan import Empty, Node, Pair, Step, StepKind, StepList, broadcast, unbroadcast
from tensor_engine.plan.fingerprint import Immutable
from tensor_engine.runtime import Chunk, Engine, Job, Task, TaskShare, Watch, is_ours
from tensor_engine.sources import DenseTensor, Index, Source, boxes, guarded_operand
from tensor_engine.tensor.mapped_functions import Checked, try_on_sample, variable_watches

_CHECKED_BYTES = 2**26  # One task checks this many bytes of a dense operand.
_CHECKED_CELLS = 2**15  # This many cells are checked at a time.


@dataclass(frozen=True)
class Bound(Immutable):
    """A function whose arguments at some positions are fixed."""

    function: Callable[..., Any]
    fixed: dict[int, Any]

    def arguments(self, *given: Any) -> list[Any]:
        """Return all the arguments of the function: the fixed ones at their positions, and `given` in the others."""
        rest = iter(given)
        return [self.fixed[i] if i in self.fixed else next(rest) for i in range(len(given) + len(self.fixed))]

    def __call__(self, *given: Any) -> Any:
        return vectorized(self.function)(*self.arguments(*given))


def split(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Bound, list[Any]]:
    """Bind the constant arguments to a function, and return it with the remaining nodes and sources."""
    fixed = {i: argument for i, argument in enumerate(arguments) if not isinstance(argument, Node | Source)}
    return Bound(function, fixed), [argument for i, argument in enumerate(arguments) if i not in fixed]


def _fills(arrays: Sequence[Any], but: object = None) -> dict[int, Array]:
    return {i: np.array([each.fill]) for i, each in enumerate(arrays) if isinstance(each, Node) and i != but}


def _outcomes(results: Iterable[Array]) -> list[Any]:
    """Return a list of up to two distinct values from some arrays, which shows whether they hold only one value.

    It has the very first value, and the first that differs from it if there is one. It is empty if all the arrays are.
    """
    found: list[Any] = []
    with np.errstate(all="ignore"):
        for values in filter(np.size, results):
            found = found or [values.flat[0]]
            if (odd := differs(values, found[0])).any():
                return [found[0], values[odd].flat[0]]
    return found


class _Chunks(NamedTuple):
    source: Source
    indices: Sequence[Index]

    @property
    def inputs(self) -> Sequence[Chunk]:
        return self.source.inputs


def _chunk_outcomes(function: Bound, task: Task, work: _Chunks) -> list[Any]:
    source, indices = work.source, work.indices

    def results() -> Iterator[Array]:
        with source.open() as read:
            for index in indices:
                task.checkpoint()
                chunk = source.trimmed(read(index), index)
                yield from (function(source.finish(chunk[box])) for box in boxes(chunk.shape, _CHECKED_CELLS))
                del chunk

    return _outcomes(results())


def _read_box(source: Source, box: tuple[slice, ...]) -> Array:
    """Read the part of a dense operand that is needed for the slices `box` of the result that it is broadcast to.

    A mapped file is copied, so that its pages are released.
    """
    spans = zip(source.shape, box[-source.ndim :], strict=True)
    view = DenseTensor(source)[tuple(slice(None) if size == 1 else span for size, span in spans)]
    return np.asarray(view) if source.resident else view.materialize()


def _joint_outcomes(function: Bound, sources: Sequence[Source]) -> list[Any]:
    shape = broadcast_shapes(*(source.shape for source in sources))
    return _outcomes(function(*(_read_box(source, box) for source in sources)) for box in boxes(shape, _CHECKED_CELLS))


def _dense_outcomes(function: Bound, sources: Sequence[Source], engine: Engine) -> list[Any]:
    if all(source.resident for source in sources):
        return _joint_outcomes(function, sources)
    if len(sources) > 1:
        with Job(engine, max((source.need for source in sources), key=lambda need: need.nbytes)):
            return _joint_outcomes(function, sources)
    source = sources[0]
    with Job(engine, source.need) as job:
        indices, source = source.stored_indices(), source.for_job(job)
        # A task holds all that dask gives it.
        nbytes = TaskShare.CHUNKS.of(job.memory) if source.is_in_dask else _CHECKED_BYTES
        count = min(4096, nbytes // source.chunk_bytes + 1)
        work = (_Chunks(source.only(some), some) for some in iter(lambda: list(itertools.islice(indices, count)), []))
        return _outcomes(map(np.array, job.map("check", partial(_chunk_outcomes, function), work)))


def common_fill(function: Bound, arrays: Sequence[Any], engine: Engine) -> np.generic | None:
    """Return the one value that an elementwise function gives where all its sparse operands have their fill values.

    `arrays` are the operands, which are sparse nodes or dense sources. The dense ones may have to be read in full.
    Return None if they make the function give different values in different cells.
    """
    of_dense = Bound(function, _fills(arrays))
    sources = [each for each in arrays if isinstance(each, Source)]
    with np.errstate(all="ignore"):
        fill = np.asarray(of_dense(*(np.ones(1, source.dtype) for source in sources)))
    check_value_type(fill.dtype)
    if not sources:
        return fill[0]
    zero = any(isinstance(each, Node) and each.fill == 0 for each in arrays)
    if zero and function.function is np.multiply and sources[0].dtype.kind in "biu":
        return fill[0]  # Only infinities and NaN survive a multiplication by zero, and integers have neither.
    outcomes = _dense_outcomes(of_dense, sources, engine) or list(fill)
    if len(outcomes) > 1:
        return None
    return fill.dtype.type(0) if outcomes[0] == 0 else outcomes[0]


def step(
    kind: StepKind,
    function: Callable[..., Any] | None,
    fill: np.generic,
    operands: Sequence[Node | Source],
    *,
    looked_up: Container[int] = (),
    visiting: Sequence[Node] = (),
    is_foreign: bool = False,
    watches: Sequence[Watch] = (),
) -> Node:
    """Return a lazy node with the fill value `fill` that applies `function` to `operands`, cell by cell.

    It is evaluated at the cells that a sparse operand or one of the nodes `visiting` stores. Dense operands, and those
    whose positions are in `looked_up`, add no cells and may be broadcast. `kind` says whether the step maps all values,
    maps only the stored ones, or drops entries that equal the fill value.

    `is_foreign` marks a user's function, which must see each entry only once. `watches` are checks that raise if an
    input changes before the node is computed.
    """
    steps, places, watches = StepList(), [], list(watches)
    for position, operand in enumerate(operands):
        if isinstance(operand, Source):
            operand, own = guarded_operand(operand)
            watches += own
        of_node = StepKind.SPARSE if position in looked_up else StepKind.ALIGNED
        places.append(steps.read(of_node if isinstance(operand, Node) else StepKind.DENSE, operand))
    for node in visiting:
        steps.read(StepKind.ALIGNED, node)
    steps.add(Step(kind, fill, tuple(places), function, is_foreign=is_foreign))
    result = steps.node()
    result.watches = watches
    return result


def _all_true(left: Array, right: Array) -> Array:
    return np.ones(len(left), bool)


def common_cells(left: Node, right: Node, shape: Sequence[int]) -> Node:
    """Return a node with an entry in each cell that both nodes store once they are broadcast to `shape`."""
    shared = [axis for axis, size in enumerate(left.shape) if size == right.shape[axis]]
    axes = [(int(left.shape[axis] == 1), axis) for axis in range(len(shape))]
    return broadcast(Pair((left, right), (shared, shared), axes, _all_true, np.False_, "pair"), shape)


def apply(function: Callable[..., Any], arguments: Sequence[Any], engine: Engine, fill: Any = None) -> Node:
    """Apply an elementwise function to nodes, dense sources and constants, and return a node with one fill value.

    Cells that a broadcast node makes differ from it are stored. At least one argument is a node. With sources, the
    `fill` that `common_fill` found must be given. Operations on tensors call `apply` in `backgrounds/mapping.py`
    instead.
    """
    bound, arrays = split(function, arguments)
    space = KeySpace(broadcast_shapes(*(each.shape for each in arrays)))
    fill = common_fill(bound, arrays, engine) if fill is None else fill
    assert fill is not None
    if not space.cells:
        return Empty(space.shape, fill)
    if sum(isinstance(each, Node) for each in arrays) == 1:
        arrays = [broadcast(each, space.shape) if isinstance(each, Node) else each for each in arrays]
        return step(StepKind.APPLY, bound, fill, arrays)

    # A broadcast node is looked up. Its entries are spread only where they can change a cell by themselves.
    arrays = [unbroadcast(each, space.ndim) if isinstance(each, Node) else each for each in arrays]
    narrow = [i for i, each in enumerate(arrays) if isinstance(each, Node) and each.shape != space.shape]
    simple = len(narrow) <= 2 and not any(isinstance(each, Source) for each in arrays)
    visiting = []
    for i in narrow:
        alone = prune(step(StepKind.APPLY, Bound(bound, _fills(arrays, i)), fill, [arrays[i]])) if simple else arrays[i]
        visiting.append(broadcast(alone, space.shape))
    if simple and len(narrow) == 2:
        visiting.append(common_cells(arrays[narrow[0]], arrays[narrow[1]], space.shape))
    return step(StepKind.APPLY, bound, fill, arrays, looked_up=narrow, visiting=visiting)


def prune(node: Node) -> Node:
    return step(StepKind.PRUNE, None, node.fill, [node])


def with_fill(node: Node, value: Any) -> Node:
    return step(StepKind.STORED, np.asarray, fill_of(value, node.dtype), [node])


def cast(node: Node, dtype: np.dtype[Any]) -> Node:
    if dtype == node.dtype:
        return node
    check_value_type(dtype)
    with np.errstate(all="ignore"):
        result = step(StepKind.APPLY, partial(cast_values, dtype), cast_values(dtype, np.array([node.fill]))[0], [node])
    result.history = node.history  # Counts are still counts in another type.
    return result


def map_stored(node: Node, function: Callable[..., Any], operands: Sequence[Any]) -> Node:
    bound, arrays = split(function, [node, *operands])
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
            f"To keep it, have the function return {node.dtype}. Or change the unstored cells first, with "
            "with_fill_value."
        ) from None
    if not node.space.cells:
        return Empty(node.shape, fill)
    others = [unbroadcast(each, node.ndim) if isinstance(each, Node) else each for each in arrays[1:]]
    is_foreign = not isinstance(function, np.ufunc) or function.signature is not None
    applied: Callable[..., Any] = bound
    watches: list[Watch] = []
    if is_foreign and not is_ours(function):
        watches = variable_watches(function)
        try_on_sample(bound, [each.dtype for each in arrays])
        # What the function changes by itself, such as a cache or a count of its calls, is not watched.
        applied, watches = Checked(bound), [watch for watch in watches if not watch.has_changed()]
    looked_up = range(1, len(arrays))
    return step(
        StepKind.STORED, applied, fill, [node, *others], looked_up=looked_up, is_foreign=is_foreign, watches=watches
    )
