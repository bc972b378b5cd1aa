"""Contracts tensors that have a background.

Such a tensor is the sum of two parts: a sparse tensor of the entries minus the background, and the background in every
cell. If the background is a sum of products, it is contracted a factor at a time.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.model import Array, cast_values, widest
from tensor_engine.plan import Node, reshape, transpose
from tensor_engine.runtime import DriverShare, Engine
from tensor_engine.sources import Source, boxes, copied_if_small
from tensor_engine.tensor import einsum, elementwise
from tensor_engine.tensor.backgrounds.cells import Cells, LookedUp, all_true, at_entries, refilled
from tensor_engine.tensor.backgrounds.filling import Background, simplified
from tensor_engine.tensor.backgrounds.formulas import Formula, call, chained, constant
from tensor_engine.tensor.backgrounds.mapping import mapped
from tensor_engine.tensor.backgrounds.operands import Operands
from tensor_engine.tensor.backgrounds.separating import Product, separated
from tensor_engine.tensor.backgrounds.settling import cells_of, deferred_node, finished, settled
from tensor_engine.tensor.build import as_node

_MAX_SPREAD = 2**26  # Beyond this ratio of a factor's greatest to its typical value, rounding errors would show.


class Split(NamedTuple):
    """A tensor written as a sum of the sparse tensor `excess`, whose fill value is zero, and of `products`.

    Each product multiplies smaller tensors that broadcast to the full shape, as an outer product does. The products are
    added in every cell, whether `excess` has an entry there or not.
    """

    excess: Node
    products: Sequence[Product] = ()
    #: Whether the excess includes a background that could not be separated, and so may be far too large to keep.
    is_dense: bool = False


def split(node: Node, operands: Operands, dtype: np.dtype[Any], *, is_streamed: bool, separates: bool = True) -> Split:
    """Rewrite a tensor whose unstored cells may not be zero as a sparse tensor with a fill value of zero plus products.

    Each product multiplies smaller tensors that broadcast, as an outer product does. Their sum gives the unstored
    cells, and the sparse tensor has each entry minus that sum, both in `dtype`.

    If no such products can be found and used accurately, or `separates` is False, there are none, and the sparse tensor
    stores all the cells that are not zero. That raises BudgetError if they are too many, unless `is_streamed` says that
    the caller will not keep them.
    """
    cells = simplified(cells_of([node], operands)[0], operands)
    if cells.background is None and cells.entries.fill == 0:
        return Split(finished(cells.entries, node, operands))
    background = Background(cells, operands)
    if cells.background is None and dtype.kind in "fc" and abs(complex(cells.entries.fill)) > _MAX_SPREAD:
        separates = False  # Subtracting a fill value such as 1e30 from the entries would lose their digits.
    if separates and (dtype.kind in "fc" or dtype == np.int64) and not background.is_nearly(0):
        terms = operands.terms(call(partial(cast_values, dtype), cells.unstored))
        products = separated(terms, operands) or []
        summaries = [operands.summary(factor) for product in products for factor in product.factors]
        if products and (dtype.kind == "i" or all(each.peak <= _MAX_SPREAD * each.typical for each in summaries)):
            excess = at_entries(np.subtract, [elementwise.cast(cells.entries, dtype), LookedUp(terms)])
            return Split(finished(excess, node, operands), products)
    whole = background.streamed(0) if is_streamed else background.filled(0)
    return Split(finished(whole, node, operands), is_dense=not background.is_nearly(0))


def _on_output(term: Node, labels: str, output: str) -> Node:
    """Transpose and reshape a node with the einsum subscripts `labels` so that it broadcasts against `output`.

    Any axis of the node that the subscripts `output` lack must have length 1.
    """
    kept = [labels.index(label) for label in output if label in labels]
    turned = transpose(term, [*kept, *(axis for axis in term.row_major if axis not in kept)])
    return reshape(turned, [term.shape[labels.index(label)] if label in labels else 1 for label in output] or [1])


def _contracted_product(
    product: Product, shape: Sequence[int], inputs: Sequence[str], output: str, others: Sequence[Any], engine: Engine
) -> Formula | None:
    """Compute an einsum whose first operand is a product of broadcast factors, without expanding it to its `shape`.

    `others` are the remaining operands, and `inputs` and `output` are the subscripts. Return the result as a formula,
    or None if a dense result is not finite.
    """
    labels, dtype = inputs[0], product.scale.dtype
    summed = [axis for axis, label in enumerate(labels) if label not in output]
    inner = [factor for factor in product.factors if any(factor.shape[axis] > 1 for axis in summed)]
    outer = [_on_output(factor, labels, output) for factor in product.factors if factor not in inner]
    inner = [refilled(factor, dtype.type(0), engine) for factor in inner]
    # A summed axis that no factor varies along, and no other operand has, only multiplies by its length.
    given = [*(inner or [elementwise.cast(all_true([1] * len(shape), engine), dtype)]), *others]
    subscripts = [*[labels] * (len(given) - len(others)), *inputs[1:]]
    lengths = [
        shape[axis]
        for axis in summed
        if all(
            each.shape[own.index(labels[axis])] == 1
            for each, own in zip(given, subscripts, strict=True)
            if labels[axis] in own
        )
    ]
    found = contract(subscripts, output, given, engine)
    if isinstance(found, Node):
        term = settled(found, engine)
    elif not np.isfinite(found).all():
        return None
    else:
        term = as_node(np.atleast_1d(found), engine)
    scale = constant(reduce(np.multiply, map(dtype.type, lengths), product.scale), term.ndim)
    return chained(np.multiply, [scale, term, *outer])


class _Adding:
    """Wraps the output array `out`, so that ``wrapper[box] = cells`` stores `cells` plus the formula `terms` there."""

    def __init__(self, out: Any, dtype: np.dtype[Any], terms: Formula, operands: Operands) -> None:
        self._out, self._terms, self._operands = out, terms, operands
        self.shape, self.dtype = out.shape, dtype

    def __setitem__(self, box: tuple[slice, ...], cells: Array) -> None:
        spans = [range(size)[span] for size, span in zip(self.shape, box, strict=True)]
        with np.errstate(all="ignore"):
            self._out[box] = (cells + self._operands.values(self._terms, spans)).astype(self._out.dtype, copy=False)


def _with_added(
    added: Formula, inputs: Sequence[str], output: str, given: Sequence[Any], operands: Operands, out: Any, dtype: Any
) -> Any:
    """Return the einsum of the `given` operands plus the formula `added`, which broadcasts to the result.

    `inputs` and `output` are the subscripts. The result has the type `dtype`, and is written to `out` if that is given.
    """
    engine, terms = operands.engine, operands.terms(added)
    if out is not None and output:
        given = [copied_if_small(each) if isinstance(each, Source) else each for each in given]
        einsum.check_out(out, einsum.result_shape(inputs, output, given), dtype, given)
        contract(inputs, output, given, engine, _Adding(out, widest(dtype), terms, operands))
        return out
    result = contract(inputs, output, given, engine)
    if isinstance(result, Node):
        [cells], nothing = cells_of([result], operands), constant(terms.dtype.type(0), result.ndim)
        cells = mapped(np.add, [cells, Cells(nothing, terms)], result.shape, operands)
        cells = mapped(partial(cast_values, dtype), [cells], result.shape, operands)
        return deferred_node(Cells(operands.replaced(cells.entries), cells.background), result)
    array = np.atleast_1d(result)
    adding = _Adding(total := array if array.dtype == dtype else np.empty(array.shape, dtype), dtype, terms, operands)
    for box in boxes(array.shape, DriverShare.SMALL_BLOCK.of(engine.memory) // 16):
        adding[box] = array[box]
    if out is not None:
        einsum.check_out(out, (), dtype, given)
        out[()] = total[0]
        return out
    return total if output else total[0]


def contract(
    inputs: Sequence[str], output: str, given: Sequence[Any], engine: Engine, out: Any = None, wanted: Any = None
) -> Any:
    """Compute the einsum of the `given` nodes and arrays, and return a node, an array or a scalar.

    `inputs` and `output` are the subscripts, and `wanted` is the result's type or None. Unlike `einsum.contract`, this
    accepts deferred nodes, whose unstored cells follow a formula.
    """
    place = next((at for at, each in enumerate(given) if isinstance(each, Node) and each.is_deferred), None)
    if place is None:
        return einsum.contract(inputs, output, given, engine, out, wanted)
    shape, dtype = einsum.result_shape(inputs, output, given), einsum.result_type(given, wanted)
    node, others = given[place], [*given[:place], *given[place + 1 :]]
    inputs, operands = [inputs[place], *inputs[:place], *inputs[place + 1 :]], Operands(engine)
    is_streamed = not any(isinstance(each, Node) for each in others)
    separates = len(set(inputs[0])) == node.ndim and bool(math.prod(shape)) and widest(dtype).kind == dtype.kind
    wide = widest(dtype) if dtype.kind in "fc" else dtype
    excess, products, _ = split(node, operands, wide, is_streamed=is_streamed, separates=separates)
    parts = [_contracted_product(product, node.shape, inputs, output, others, engine) for product in products]
    if (finite := [part for part in parts if part is not None]) and len(finite) == len(parts):
        added = chained(np.add, finite)
        return _with_added(added, inputs, output, [excess, *others], operands, out, dtype)
    if products:
        excess = split(node, operands, wide, is_streamed=is_streamed, separates=False).excess
    return contract(inputs, output, [excess, *others], engine, out, wanted)
