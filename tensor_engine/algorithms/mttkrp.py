"""The MTTKRP, which is the tensor, unfolded along one axis, times the Khatri-Rao product of the other axes' factors."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.algorithms.factors import HeldFactors
from tensor_engine.algorithms.lanes import aligned_zeros, lanes_of, padded_width
from tensor_engine.algorithms.passes import Batch, exact_floats, fold, reserve
from tensor_engine.algorithms.slice_sums import index_type
from tensor_engine.execute import Flow, open_entries_of
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, Block, KeySpace, batches, widest
from tensor_engine.plan import Node, SinkKind
from tensor_engine.runtime import Engine, Job, MinMemory, Task, partition_size
from tensor_engine.sources import Source, all_values
from tensor_engine.store import Blocks

_kernels = LazyModule("tensor_engine.kernels.factors")
_products = LazyModule("tensor_engine.kernels.products")

_LONGEST_PARTITION = 2**26
_TILE_BITS = 10


def decoded(space: KeySpace, task: Task, blocks: Iterator[Block]) -> Iterator[Batch]:
    """Yield the entries of `blocks` as batches of ``(coords, values)``, with a row of `coords` for each axis.

    Each batch is put in the rough order of the longest axis after the first. A product with factor matrices then uses
    the rows of that axis's factor while they are in the cache.
    """
    axis = 1 + int(np.argmax(space.shape[1:]))
    shift = max(0, space.shape[axis].bit_length() - _TILE_BITS)
    for block in batches(blocks, maximum := task.batch(12 * space.ndim + 48), maximum * 3 // 4):
        coords, values = space.decode(block.keys, by_axis=True), exact_floats(block.values)
        tiled: Batch = np.empty(coords.shape, index_type(space.shape)), np.empty_like(values)
        _kernels.tile(coords, values, axis, shift, np.zeros(2 + (space.shape[axis] >> shift), np.uint32), *tiled)
        yield tiled


def product_of(mode: int, size: int, factors: HeldFactors, found: Iterator[Batch]) -> Array:
    """Return the MTTKRP for the axis `mode`, over the batches of coordinates and values in `found`.

    That is the unfolded tensor times the Khatri-Rao product of the other axes' factors. It has `size` rows, which are
    padded as the factors' are.
    """
    out, lanes = aligned_zeros((size, factors.width)), lanes_of(factors.width)
    axes = tuple(pair for pair in enumerate(factors.offsets.tolist()) if pair[0] != mode)
    for coords, values in found:
        _kernels.add_products(coords[mode], coords, values, axes, factors.stacked, lanes, out)
    return out


def add_to_slices(limit: float, coords: Array, values: Array, stacked: Array, offsets: Array, *others: Any) -> None:
    axes = tuple(enumerate(offsets.tolist()))[1:]
    _kernels.add_products(coords[0], coords, values.clip(-limit, limit), axes, stacked, *others)


def _real_product(space: KeySpace, mode: int, factors: HeldFactors, task: Task, partition: Blocks) -> Array:
    """Return the part that one partition's entries add to an MTTKRP of real floats, with padded rows.

    That is the tensor, unfolded along `mode`, times the Khatri-Rao product of the other axes' `factors`. The entries
    are used only once, so they are not reordered for the cache.
    """
    blocks = batches(partition.read(task), task.batch(8 * space.ndim + 48))
    found = ((space.decode(block.keys, by_axis=True).view(np.uint64), exact_floats(block.values)) for block in blocks)
    return product_of(mode, space.shape[mode], factors, found)


def _exact_product(
    space: KeySpace, mode: int, dtype: np.dtype[Any], factors: Sequence[Array], task: Task, partition: Blocks
) -> Array:
    """Return the part that one partition's entries add to an MTTKRP of integers or complex numbers, as `dtype`.

    That is the tensor, unfolded along `mode`, times the Khatri-Rao product of `factors`, which are the matrices of the
    other axes.
    """
    out = np.zeros((space.shape[mode], factors[0].shape[1]), dtype)
    axes, rank = [axis for axis in range(space.ndim) if axis != mode], out.shape[1]
    for block in batches(
        partition.read(task), task.batch(8 * space.ndim + 32 + 2 * rank * dtype.itemsize * (len(axes) > 2))
    ):
        coords, values = space.decode(block.keys, by_axis=True), block.values.astype(dtype)
        rows, matrix = coords[axes[0]], factors[0]
        if len(axes) == 1:
            _products.add_rows(coords[mode], rows, values, matrix, out)
            continue
        # This loop multiplies the middle factors into one row for each entry.
        for axis, factor in zip(axes[1:-1], factors[1:-1], strict=True):
            entries, products = np.arange(len(block)), np.zeros((len(block), rank), dtype)
            _products.add_row_products(entries, values, rows, matrix, coords[axis], factor, products)
            rows, matrix, values = entries, products, np.ones(len(block), dtype)
        _products.add_row_products(coords[mode], values, rows, matrix, coords[axes[-1]], factors[-1], out)
    return out


def rank_of(shape: Sequence[int], factors: Sequence[Source | None], name: str, *, may_be_short: bool = False) -> int:
    """Check that `factors` has a matrix for each axis of `shape`, and return their common number of columns.

    Each needs a row for each position of its axis, or with `may_be_short` may have fewer. A factor that is None is
    skipped, and the result is 0 if all are. `name` is what errors call the list.
    """
    if len(shape) < 2:
        raise ValueError("The tensor has one axis. Give one with two or more.")
    if len(factors) != len(shape):
        raise ValueError(f"{name} has {len(factors)} matrices. Give one for each of the tensor's {len(shape)} axes.")
    rank = next((factor.shape[-1] for factor in factors if factor is not None and factor.ndim), 0)
    for axis, (factor, size) in enumerate(zip(factors, shape, strict=True)):
        if factor is None or (may_be_short and factor.shape[1:] == (rank,) and 0 < factor.shape[0] < size):
            continue
        if factor.shape != (size, rank):
            raise ValueError(f"{name}[{axis}] has shape {factor.shape}. Give one of shape {(size, rank)}.")
    return rank


def _held(factors: Sequence[Source | None], rank: int, dtype: np.dtype[Any], memory: int) -> HeldFactors:
    held = HeldFactors([factor.shape[0] if factor else 0 for factor in factors], rank, dtype, memory)
    for axis, factor in enumerate(factors):
        if factor:
            held.write(axis, 0, all_values(factor))
    return held


def mttkrp(node: Node, factors: Sequence[Source | None], mode: int, engine: Engine) -> Array:
    """Return the tensor `node`, unfolded along the axis `mode`, times the Khatri-Rao product of the other factors.

    `factors` has a dense matrix for each axis, except that ``factors[mode]`` must be None. The result has a row for
    each position of that axis, and as many columns as the factors.
    """
    rank, sources = rank_of(node.shape, factors, "factors"), [factor for factor in factors if factor is not None]
    common = np.result_type(*(source.dtype for source in sources))
    dtype, size = np.result_type(node.dtype, common), node.shape[mode]
    wide, is_real = widest(dtype), dtype.kind == "f" and rank > 0
    common = common if common.kind in "fc" and common.itemsize > 2 else wide
    row_bytes = (padded_width(rank) if is_real else rank) * wide.itemsize
    with Job(engine) as job, np.errstate(all="ignore"):
        each = MinMemory(2 * size * row_bytes, f"the factors of rank {rank}", "use a lower rank")
        need, _reservation = reserve(job, each, sum(node.shape) * row_bytes)
        flow = Flow.of(open_entries_of(job, node, SinkKind.UNORDERED, need))
        if is_real:
            held: Any = _held(factors, rank, common, job.budget)
            term = partial(_real_product, node.space, mode)
        else:
            held = [np.require(all_values(each), common, ["C", "A", "W", "E"]) for each in sources]
            term = partial(_exact_product, node.space, mode, wide)
        length = partition_size(job, flow.count or 2**62, _LONGEST_PARTITION)
        # The slack keeps a last task from getting only a few entries.
        partitions = flow.partitions(length + length // 4)
        total = fold(job, "multiply", term, held, partitions, flow.count)
        return np.zeros((size, rank), dtype) if total is None else np.ascontiguousarray(total[:, :rank], dtype)
