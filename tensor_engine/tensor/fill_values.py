"""The errors for a fill value that an operation cannot take."""

from typing import Any

import numpy as np

from tensor_engine.model import means_no_value
from tensor_engine.plan import Node


def refill_advice(fill: Any = 0) -> str:
    """Return advice for an error message on the two ways to give a tensor the fill value `fill`."""
    text = str(fill).replace("nan", "np.nan").replace("inf", "np.inf")
    option = "" if fill == 0 else f", fill_value={text}"
    return (
        f"te.asarray(t.todense(){option}) keeps the value of every cell, if they all fit in memory, but drops the "
        f"labels. t.with_fill_value({text}) changes the unstored cells to {fill}, so the result is no longer what "
        "NumPy gives."
    )


def require_zero_fill(node: Node, work: str) -> None:
    """Raise if a node's fill value is not zero. `work` names the operation in the message.

    A deferred node, whose unstored cells may differ and which has no fill value yet, passes.
    """
    if node.fill != 0 and not node.is_deferred:
        raise ValueError(f"{work} needs a fill value of zero, and this tensor's is {node.fill}. {refill_advice()}")


def check_fill_of_factor(node: Node, *, is_masked: bool) -> None:
    """Raise if an operand of a matrix product has a fill value other than zero.

    A deferred node, whose unstored cells may differ and which has no fill value yet, passes.
    """
    if not node.is_deferred and means_no_value(node.fill):
        raise ValueError(
            f"A product needs a fill value of zero in place of {node.fill}, which stands for no value. "
            f"{refill_advice()} To go on from a product in a semiring such as min_plus, give the same semiring= to "
            "te.matmul."
        )
    require_zero_fill(node, "A product with a mask" if is_masked else "A product of sparse tensors")


def require_finite_fill(node: Node, work: str) -> None:
    """Raise if a node's fill value is infinite or NaN. `work` names the operation in the message.

    A deferred node, whose unstored cells may differ and which has no fill value yet, passes.
    """
    if not (node.is_deferred or np.isfinite(node.fill)):
        raise ValueError(
            f"{work} needs a finite fill value, and this tensor's is {node.fill}, which would spread through the "
            "result. If the unstored cells should count as zeros, change them to that with t.with_fill_value(0)."
        )
