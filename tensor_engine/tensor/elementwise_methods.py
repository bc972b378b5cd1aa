"""The operators and the methods that work cell by cell. They map the fill value too, unless they say otherwise."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from tensor_engine.plan import Node
from tensor_engine.tensor import elementwise, labelled
from tensor_engine.tensor.backgrounds import mapping
from tensor_engine.tensor.backgrounds.settling import looked_up_at
from tensor_engine.tensor.broadcasting import broadcast_axes
from tensor_engine.tensor.core import TensorCore


class ElementwiseMethods(TensorCore, NDArrayOperatorsMixin, ABC):
    @abstractmethod
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        """Apply one of NumPy's ufuncs. The operators call this, and `SparseTensor` implements it."""

    def _apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Self:
        given = list(map(self._lazy_operand, arguments))
        axes = broadcast_axes(arguments, given, self._engine.memory)
        node = mapping.apply(function, given, self._engine)
        return self._like(node, labelled.fitted(axes, node.shape))

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> Self:
        """Convert the values to another type, as NumPy does. `copy` has no effect, because a tensor is immutable."""
        wanted = np.dtype(dtype).newbyteorder("=")
        if not np.can_cast(self.dtype, wanted, casting):
            raise TypeError(f"Cannot cast {self.dtype} to {wanted} by the rule {casting!r}.")
        return self._like(mapping.cast(self._lazy, wanted, self._engine))

    def clip(self, min: Any = None, max: Any = None) -> Self:
        """Limit the values to the bounds `min` and `max`, which are numbers, tensors or dense arrays."""
        return self._apply(np.clip, [self, min, max])

    def round(self, decimals: int = 0) -> Self:
        """Round the values to a number of decimals. Halves go to the even neighbour."""
        return self._apply(partial(np.round, decimals=decimals), [self])

    def conj(self) -> Self:
        """Return the complex conjugate of each cell."""
        return self._apply(np.conj, [self]) if self.dtype.kind == "c" else self

    @property
    def real(self) -> Self:
        """The real part of each cell."""
        return self._apply(np.real, [self]) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Self:
        """The imaginary part of each cell."""
        return self._apply(np.imag, [self])

    def map_stored(self, func: Callable[..., Any], *operands: Any) -> Self:
        """Apply ``func(values, *operand_values)`` to the stored entries only, and keep the fill value.

        Operands are numbers, tensors or dense arrays that broadcast to this shape. They are read only where the tensor
        has entries.

        `func` gets 1-D arrays of a few entries at a time, so it must be pure and elementwise. It is tried on a few
        small numbers at the call, and again on a few of the entries while the work runs. If that shows that it is not
        elementwise, ValueError is raised. So it is if a variable that the function uses changes before the result is
        computed. To choose entries at random, use `te.split`.

        After an operation such as centring, the stored entries are no longer only those of the input. The commonest
        value of the input's unstored cells becomes the fill value, and every one of them that differs from it counts
        as stored too, so `func` gets most cells of ``t - t.mean(axis=0)``. To centre only the entries, write
        ``t.map_stored(np.subtract, means)``.

        Examples
        --------
        >>> ratings = te.asarray([[5.0, 0.0], [3.0, 4.0]])
        >>> ratings.map_stored(np.subtract, [4.0, 3.5]).todense()
        array([[ 1. ,  0. ],
               [-1. ,  0.5]])
        """
        given = list(map(self._lazy_operand, operands))
        axes = broadcast_axes([self, *operands], [self, *given], self._engine.memory)
        for number, each in enumerate(given):
            if isinstance(each, Node) and each.is_deferred:
                is_whole = each.shape == self.shape and self.size
                given[number] = looked_up_at(self._node, each, self._engine) if is_whole else operands[number]._node
        node = elementwise.map_stored(self._node, func, given)
        return self._like(node, labelled.fitted(axes, node.shape))

    def prune(self) -> Self:
        """Drop the stored entries that equal the fill value."""
        return self._like(elementwise.prune(self._node))

    def with_fill_value(self, fill_value: Any) -> Self:
        """Return a tensor with the same stored entries, and with `fill_value` in all the other cells.

        This changes the values of the unstored cells. After an operation such as centring, those are only the cells
        that were unstored before and now have the commonest value. All that differ from it count as stored, and stay as
        they are. To mark the unstored cells of `t` as missing, call this method before such an operation.
        """
        return self._like(elementwise.with_fill(self._node, fill_value))

    def dot(self, other: Any) -> Any:
        """Return the dot product with a tensor or a dense array, as `te.dot` does."""
        return np.dot(self, other)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"A tensor of {self.size} cells has no single truth value. Use any() or all().")
        return bool(self._scalar())

    def __pow__(self, other: Any) -> Any:
        # For some exponents, NumPy's operator calls another ufunc than `power`, which gives another type.
        is_number = isinstance(other, int | float | np.number)
        return self._apply(operator.pow, [self, other]) if is_number else super().__pow__(other)

    def _rebind(self, other: Any) -> Any:
        """Make Python turn ``t += 1`` into ``t = t + 1``, because a tensor is immutable."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _rebind
    __ilshift__ = __irshift__ = __iand__ = __ixor__ = __ior__ = _rebind
