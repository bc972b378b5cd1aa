"""MTTKRP, and the CP decomposition by alternating least squares."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.dense import ArraySource, DenseTensor, Source, all_values
from tensor_engine.execute import Flow, open_entries_of
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, KeySpace, batches, widest
from tensor_engine.plan import Node, Sink
from tensor_engine.runtime import Engine, Job, MinMemory, Task, partition_size
from tensor_engine.store import Blocks
from tensor_engine.tensor import require_zero_fill

_kernels = LazyModule("tensor_engine.kernels.products")

_LONGEST_PARTITION = 2**26


@dataclass(frozen=True)
class Decomposition:
    """The sum over r of ``weights[r]`` times the outer product of column r of each factor."""

    #: In descending order.
    weights: Array
    #: One of shape ``(size, rank)`` for each axis, with columns of unit length.
    factors: list[DenseTensor]
    #: 1 - the norm of the residual / the norm of the tensor.
    fit: float
    #: Whether the fit changed by less than `tol` in the last iteration.
    converged: bool


def _partial_product(
    space: KeySpace, get: Callable[[], Sequence[Array]], mode: int, dtype: np.dtype[Any], task: Task, partition: Blocks
) -> Array:
    factors = get()
    out = np.zeros((space.shape[mode], factors[0].shape[1]), dtype)
    axes, rank = [axis for axis in range(space.ndim) if axis != mode], out.shape[1]
    for block in batches(
        partition.read(task), task.batch(8 * space.ndim + 32 + 2 * rank * dtype.itemsize * (len(axes) > 2))
    ):
        coords, values = space.decode(block.keys, by_axis=True), block.values.astype(dtype)
        rows, matrix = coords[axes[0]], factors[0]
        if len(axes) == 1:
            _kernels.add_rows(coords[mode], rows, values, matrix, out)
            continue
        for axis, factor in zip(axes[1:-1], factors[1:-1], strict=True):  # into one row for each entry
            entries, products = np.arange(len(block)), np.zeros((len(block), rank), dtype)
            _kernels.add_row_products(entries, values, rows, matrix, coords[axis], factor, products)
            rows, matrix, values = entries, products, np.ones(len(block), dtype)
        _kernels.add_row_products(coords[mode], values, rows, matrix, coords[axes[-1]], factors[-1], out)
    return out


def _mttkrp(job: Job, flow: Flow, space: KeySpace, others: Sequence[Array], mode: int, dtype: np.dtype[Any]) -> Array:
    """`others` are the factors of all other modes: contiguous, writable and of one type."""
    size = partition_size(job, flow.count or 2**62, _LONGEST_PARTITION)
    partitions = flow.partitions(size + size // 4)  # with slack, so that no task is left with a sliver
    total = None
    with closing(job.new_scratch()) as scratch:
        function = partial(_partial_product, space, job.share(others, scratch), mode, dtype)
        for part in job.map(
            "multiply", function, partitions, total=flow.count, weigh=lambda each: each.count, paced=True
        ):
            total = part if total is None else np.add(total, part, out=total)
    return np.zeros((space.shape[mode], others[0].shape[1]), dtype) if total is None else total


def _need(node: Node, rank: int, itemsize: int, results: int, size: int) -> MinMemory:
    return MinMemory(rank * itemsize * (sum(node.shape) + results * size), f"the factors of rank {rank}")


def _check(node: Node, factors: Sequence[Source | None], name: str) -> int:
    """Returns the rank."""
    require_zero_fill(node)
    if node.ndim < 2:
        raise ValueError("The tensor has one axis. Give one with two or more.")
    if len(factors) != node.ndim:
        raise ValueError(f"{name} has {len(factors)} matrices. Give one for each of the tensor's {node.ndim} axes.")
    rank = next((factor.shape[-1] for factor in factors if factor is not None and factor.ndim), 0)
    for axis, (factor, size) in enumerate(zip(factors, node.shape, strict=True)):
        if factor is not None and factor.shape != (size, rank):
            raise ValueError(f"{name}[{axis}] has shape {factor.shape}. Give one of shape {(size, rank)}.")
    return rank


def mttkrp(node: Node, factors: Sequence[Source | None], mode: int, engine: Engine) -> Array:
    """The factor of `mode` is None."""
    rank, sources = _check(node, factors, "factors"), [factor for factor in factors if factor is not None]
    common = np.result_type(*(source.dtype for source in sources))
    dtype = np.result_type(node.dtype, common)
    wide = widest(dtype)
    common = common if common.kind in "fc" and common.itemsize > 2 else wide
    with Job(engine, need := _need(node, rank, wide.itemsize, 2, node.shape[mode])) as job:
        flow = Flow.of(open_entries_of(job, node, Sink.UNORDERED, need))
        others = [np.require(all_values(source), common, ["C", "A", "W", "E"]) for source in sources]
        with np.errstate(all="ignore"):
            return _mttkrp(job, flow, node.space, others, mode, wide).astype(dtype, copy=False)


def _squares(task: Task, partition: Blocks) -> float:
    return math.fsum(np.square(block.values, dtype=np.float64).sum() for block in partition.read(task))


def _gram(factor: Array) -> Array:
    wide = factor.astype(np.float64, copy=False)
    return wide.T @ wide


def cp_als(
    node: Node,
    rank: int,
    init: Sequence[Source] | None,
    seed: Any,
    max_iter: int,
    tol: float,
    dtype: np.dtype[Any],
    engine: Engine,
) -> Decomposition:
    if _check(node, init or [None] * node.ndim, "init") != rank and init:
        raise ValueError(f"The matrices of init have {init[0].shape[1]} columns. Give {rank}, the rank.")
    if node.dtype.kind == "c" or dtype not in (np.float32, np.float64):
        raise TypeError(f"cp_als takes a real tensor and a dtype of float32 or float64; got {node.dtype} and {dtype}.")
    with Job(engine, need := _need(node, rank, 8, 3, max(node.shape))) as job:
        random = np.random.default_rng(seed)
        starts = map(all_values, init) if init else (random.random((size, rank)) for size in node.shape)
        factors = [np.array(start, dtype, order="C") for start in starts]
        grams, flow = list(map(_gram, factors)), Flow.of(open_entries_of(job, node, Sink.ORDERED, need))
        squares = math.fsum(
            job.map("measure", _squares, flow.partitions(partition_size(job, flow.count or 0, _LONGEST_PARTITION)))
        )
        if not (math.isfinite(squares) and np.isfinite(grams).all()):
            raise ValueError("The tensor or init holds NaN or an infinity. Replace those first, as with np.nan_to_num.")
        fit, converged = math.nan, False
        for _ in range(max_iter):
            for mode in range(node.ndim):
                product = _mttkrp(
                    job, flow, node.space, factors[:mode] + factors[mode + 1 :], mode, np.dtype(np.float64)
                )
                factor = product @ np.linalg.pinv(np.prod(grams[:mode] + grams[mode + 1 :], axis=0), hermitian=True)
                inner, weights = np.vdot(product, factor), np.sqrt(np.einsum("ij,ij->j", factor, factor))
                factor /= np.where(weights > 0, weights, 1)
                factors[mode], grams[mode] = factor.astype(dtype, copy=False), _gram(factor)
                del product, factor
            residual = math.sqrt(max(0, squares + weights @ np.prod(grams, axis=0) @ weights - 2 * inner))
            previous, fit = fit, 1 - residual / math.sqrt(squares) if squares else 1.0
            if converged := abs(fit - previous) < tol:
                break
    order = np.argsort(-weights, kind="stable")
    for mode, factor in enumerate(factors):
        factors[mode] = factor.take(order, axis=1)
    return Decomposition(
        weights[order].astype(dtype), [DenseTensor(ArraySource(factor)) for factor in factors], fit, converged
    )
