"""Prepares the mask of a product, and the dense operands that are multiplied under a mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.model import Array
from tensor_engine.plan import Node, broadcast
from tensor_engine.runtime import Engine
from tensor_engine.sources import Source
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.build import as_node


def mask_node(mask: Any) -> Node:
    """Check the ``mask=`` of a product, and return a node whose entries are the cells to compute.

    Entries of a boolean mask that are False are dropped.
    """
    if not isinstance(mask, Node):
        raise TypeError("mask must be a sparse tensor, whose stored cells are computed. Convert it with te.asarray.")
    if mask.dtype != bool:
        return mask
    if mask.fill:
        raise ValueError(
            "The mask's unstored cells are True, but only stored cells can be computed. Compute the product without "
            "mask=, and then choose its cells with te.where(mask, product, 0). In another semiring, put its fill "
            "value in place of the 0."
        )
    return elementwise.prune(mask)


def fitted_mask(mask: Node, shape: Sequence[int]) -> Node:
    """Broadcast the ``mask=`` of a product to the `shape` of the result, or raise ValueError if it does not fit."""
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"The mask has shape {mask.shape}, which does not broadcast to the product's, {tuple(shape)}.")
    return broadcast(mask, shape)


def _second(first: Array, second: Array) -> Array:
    return second


def all_stored(source: Source, engine: Engine) -> Node:
    """Return a lazy node that stores every cell of a dense operand, as zeros take part in a product too."""
    return elementwise.map_stored(broadcast(as_node(np.ones(1, bool), engine), source.shape), _second, [source])
