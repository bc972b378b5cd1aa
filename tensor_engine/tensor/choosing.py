"""Choosing among a tensor's stored entries."""

import numbers
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import in_share
from tensor_engine.plan import Filter
from tensor_engine.runtime import Engine
from tensor_engine.tensor.tensor import SparseTensor


def checked_tensor(t: Any, engine: Engine | None = None) -> SparseTensor:
    """The argument of a public function, under the engine that it is to work with."""
    if not isinstance(t, SparseTensor):
        raise TypeError(f"Expected a SparseTensor; got {type(t).__name__}. Convert it with te.asarray.")
    return t if engine is None else SparseTensor(t._node, t._under(engine), t._axes)


def split(t: SparseTensor, fraction: float, *, seed: Any) -> tuple[SparseTensor, SparseTensor]:
    """Deal the stored entries into two lazy tensors of the same shape, ``train, test``.

    Each entry goes to `test` with the probability `fraction`, by a hash of `seed` and its coordinates. So it goes the
    same way under any budget, on any cluster, and after appends have added entries or grown the shape. With one seed,
    the `test` of a smaller fraction is part of that of a larger one.

    Examples
    --------
    >>> train, test = te.split(te.asarray(np.ones((100, 100))), 0.2, seed=0)
    >>> train.nnz + test.nnz, round(test.nnz / 10_000, 1)
    (10000, 0.2)
    """
    node = checked_tensor(t)._node
    if not (isinstance(fraction, numbers.Real) and 0 <= float(fraction) <= 1):
        raise ValueError(f"fraction is the share of the entries that test gets, from 0 to 1; got {fraction!r}.")
    chosen = partial(in_share, int(np.random.default_rng(seed).bit_generator.random_raw()), float(fraction))
    return (
        t._like(Filter(node, partial(chosen, False), f"drop a share of {fraction}")),
        t._like(Filter(node, partial(chosen, True), f"keep a share of {fraction}")),
    )
