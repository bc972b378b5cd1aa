"""Turns the arguments of `save`, `add_order` and `remove_order` into the orders of a stored tensor."""

from collections.abc import Iterable
from typing import Any

from tensor_engine.model import leading
from tensor_engine.runtime import Job
from tensor_engine.store import Change, Orders, Snapshot, Update, distinct_orders, order_name, orders_of
from tensor_engine.tensor.core import TensorCore


def order_axes(t: TensorCore, order: Any) -> tuple[int, ...]:
    """Return the numbers of the axes by which an extra copy of a stored tensor's entries is sorted first.

    `order` is the caller's axis or tuple of axes, by name or number. Anything else raises TypeError.
    """
    try:
        axes = t._axis_tuple(order, "an order")
    except TypeError:
        axes = ()
    if not axes:
        raise TypeError(f"An order is an axis or a tuple of axes, such as {t.dims[-1]!r}; got {order!r:.80}.")
    return axes


def orders_to_save(t: TensorCore, orders: Any) -> Orders | None:
    """Convert the `orders` of `save`, the extra sorted copies to keep, to tuples of leading axis numbers.

    A single axis is taken as a list of one. Repeats and the tensor's own order are left out, and None stays None.
    """
    if orders is None:
        return None
    given = orders if isinstance(orders, Iterable) and not isinstance(orders, str) else [orders]
    return distinct_orders((order_axes(t, order) for order in given), t.ndim)


class OrderChange(Update):
    """An update of a stored tensor that adds or removes an extra copy of its entries, sorted first by some axes."""

    kind = "order"

    def __init__(self, axes: tuple[int, ...], adds: bool) -> None:
        self._axes, self._adds = axes, adds

    def _checksum(self) -> str:
        return f"{'add' if self._adds else 'remove'} {self._axes}"

    def applied_to(self, base: Snapshot) -> Orders:
        """Return the leading axes of each extra sorted copy of the entries that `base` would have after this update."""
        orders, ndim = orders_of(base.manifest), base.space.ndim
        if self._adds:
            return distinct_orders([*orders, self._axes], ndim)
        return [axes for axes in orders if leading(axes, ndim) != leading(self._axes, ndim)]

    def change(self, job: Job, base: Snapshot) -> Change:
        if (orders := self.applied_to(base)) == orders_of(base.manifest) and not self._adds:
            names = ", ".join(repr(order_name(axes, base.axes)) for axes in orders)
            advice = f"Give one of {names}" if names else "It has none to remove"
            raise ValueError(f"The stored tensor has no further order {order_name(self._axes, base.axes)!r}. {advice}.")
        return Change(base.space, base.axes, orders=orders)
