"""Writes a formula as a sum of products of terms, whose sums and contractions can be taken a factor at a time."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_engine.model import cast_values, widest
from tensor_engine.plan import Node
from tensor_engine.runtime import Engine
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.backgrounds.formulas import Call, Formula, fold
from tensor_engine.tensor.backgrounds.operands import Operands

_MAX_PRODUCTS = 32


class Product(NamedTuple):
    """The number `scale` times some `factors`, which are nodes of different shapes that broadcast together."""

    scale: Any
    factors: tuple[Node, ...] = ()


#: None stands for a formula that is no sum of products.
Products: TypeAlias = list[Product] | None


def _times(left: Product, right: Product, engine: Engine) -> Product:
    factors = {factor.shape: factor for factor in left.factors}
    for factor in right.factors:
        earlier = factors.get(factor.shape)
        factors[factor.shape] = elementwise.apply(np.multiply, [earlier, factor], engine) if earlier else factor
    return Product(left.scale * right.scale, tuple(factors.values()))


class _Separator:
    """Rewrites each step of a formula as a sum of products of its operands, or as None if it has no such form.

    All factors are cast to `dtype`, which is the widest of its kind.
    """

    def __init__(self, dtype: np.dtype[Any], engine: Engine) -> None:
        self._dtype, self._engine, self._one = dtype, engine, dtype.type(1)

    def leaf(self, term: Node) -> Products:
        if term.dtype.kind == "c" and self._dtype.kind != "c":
            return None
        return [Product(self._one, (elementwise.cast(term, self._dtype),))]

    def _multiplied(self, left: list[Product], right: list[Product]) -> Products:
        if len(left) * len(right) > _MAX_PRODUCTS:
            return None
        return [_times(first, second, self._engine) for first in left for second in right]

    def _added(self, products: list[Product]) -> Products:
        """Shorten a sum of `products`, each a number times some arrays, by adding up those that are alike.

        Plain numbers are added up, and so are products of a single array if those arrays have one shape. Return the new
        list, or None if it still has more than `_MAX_PRODUCTS`.
        """
        found: dict[object, Product] = {}
        for number, product in enumerate(products):
            key = tuple(factor.shape for factor in product.factors) if len(product.factors) < 2 else number
            if (earlier := found.get(key)) and product.factors:
                scaled = [
                    elementwise.apply(np.multiply, [p.factors[0], p.scale], self._engine) for p in (earlier, product)
                ]
                product = Product(self._one, (elementwise.apply(np.add, scaled, self._engine),))
            elif earlier:
                product = Product(earlier.scale + product.scale)
            found[key] = product
        return list(found.values()) if len(found) <= _MAX_PRODUCTS else None

    def _negated(self, products: list[Product]) -> list[Product]:
        return [Product(-product.scale, product.factors) for product in products]

    def _inverse(self, product: Product) -> Product:
        factors = (elementwise.apply(np.true_divide, [1, factor], self._engine) for factor in product.factors)
        return Product(1 / product.scale, tuple(factors))

    def _chosen(self, condition: Node, chosen: list[Product], other: list[Product]) -> Products:
        """Return ``np.where(condition, chosen, other)`` as a sum of products, or None if that has too many.

        `chosen` and `other` are sums of products too. A factor of the condition's shape is set to zero where it is not
        chosen, so it may be NaN there.
        """
        found = []
        for products, is_chosen in (chosen, True), (other, False):
            for product in products:
                alike = [factor for factor in product.factors if factor.shape == condition.shape]
                choices = [alike[0] if alike else self._one, self._dtype.type(0)][:: 1 if is_chosen else -1]
                masked = elementwise.apply(np.where, [condition, *choices], self._engine)
                found.append(Product(product.scale, (masked, *(f for f in product.factors if f not in alike))))
        return self._added(found)

    def call(self, part: Call, inputs: list[Products]) -> Products:
        function, fixed, rest = part.function.function, part.function.fixed, iter(inputs)
        # Narrow and unsigned integers would wrap around, and integers would round, where the factors do not.
        if (part.dtype != np.int64 and part.dtype.kind not in "fc") or not np.can_cast(part.dtype, self._dtype):
            return None
        arguments: list[Any] = [
            [Product(np.asarray(fixed[at]).astype(self._dtype)[()])] if at in fixed else next(rest)
            for at in range(len(fixed) + len(inputs))
            if at not in fixed or fixed[at] is not None
        ]
        if any(each is None for each in arguments):
            return None
        first, last = arguments[0], arguments[-1]
        if function is np.positive or getattr(function, "func", None) is cast_values:
            return first if np.can_cast(part.inputs[0].dtype, part.dtype, "same_kind") else None
        if function is np.negative:
            return self._negated(first)
        if function in (np.add, np.subtract):
            return self._added([*first, *(last if function is np.add else self._negated(last))])
        if function in (np.multiply, np.square) or (function in (np.power, operator.pow) and fixed.get(1) == 2):
            return self._multiplied(first, last if function is np.multiply else first)
        if function is np.true_divide and len(last) == 1:
            return self._multiplied(first, [self._inverse(last[0])])
        if function is np.where and 0 not in fixed and isinstance(part.inputs[0], Node):
            return self._chosen(part.inputs[0], arguments[1], last)
        return None


def separated(terms: Formula, operands: Operands) -> Products:
    """Rewrite the formula `terms` as a sum of products of broadcast factors, and return the list of those products.

    Return None if no such form is found, if a factor is not finite, or if the formula may overflow.
    """
    separator = _Separator(dtype := widest(terms.dtype), operands.engine)
    with np.errstate(all="ignore"):
        products = fold(terms, separator.leaf, separator.call)
    for product in products or ():
        summaries = list(map(operands.summary, product.factors))
        if not (np.isfinite(product.scale) and all(summary.is_finite for summary in summaries)):
            return None
        peak = abs(product.scale) * math.prod(float(summary.peak) for summary in summaries)
        if dtype.kind != "i" and peak >= (2.0**62 if _has_integers(terms) else np.finfo(terms.dtype).max / 64):
            return None  # The formula itself may overflow.
    return products


def _has_integers(terms: Formula) -> bool:
    return fold(terms, lambda _: False, lambda part, inputs: part.dtype.kind == "i" or any(inputs))


def multiplied(factors: Sequence[Node], engine: Engine) -> Node:
    return reduce(lambda left, right: elementwise.apply(np.multiply, [left, right], engine), factors)
