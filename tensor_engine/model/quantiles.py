"""The kernel for the median and other quantiles of each fibre."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block
from tensor_engine.model.fibre_kernel import Fibres, Room
from tensor_engine.model.value_order import Census, ValueKernel, coded_values

_kernels = LazyModule("tensor_engine.kernels.order_statistics")

#: The alpha and beta of Hyndman and Fan's continuous methods, by NumPy's names for those.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0.0, 1.0),
    "hazen": (0.5, 0.5),
    "weibull": (0.0, 0.0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
#: The methods whose result is one of the values.
PICKING_METHODS = "lower", "higher", "nearest", "inverted_cdf", "closest_observation"


def _places(method: str, count: Array, q: Array) -> tuple[Array, Array]:
    """Return where each quantile lies among `count` sorted values, as an index and the weight of the next value."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        place = count * q + (alpha + q * (1 - alpha - beta)) - 1
    elif method in ("inverted_cdf", "averaged_inverted_cdf", "closest_observation"):
        place = count * q - 1 - 0.5 * (method == "closest_observation")
    else:
        place = (count - 1) * q
    whole = np.floor(place)
    weight = place - whole
    match method:
        case "higher" | "inverted_cdf":
            whole = np.ceil(place)
        case "nearest":
            whole = np.round(place)
        case "closest_observation":
            whole = whole + ((weight > 0) | (whole % 2 == 0))
        case "midpoint":
            weight = np.where(weight > 0, 0.5, 0)
        case "averaged_inverted_cdf":
            weight = np.where(weight > 0, 1, 0.5)
    return whole, weight


def _among_stored(census: Census, places: Array) -> Array:
    """Convert positions among all the sorted cells of a tensor's row to positions among its sorted stored entries.

    `places` has the positions for each row, and `census` counts each row's stored and unstored cells. A position that
    falls on an unstored cell gives -1. Those above the unstored cells are counted from the end, which is exact however
    long a row is.
    """
    stored, below = census.stored[:, None], census.below[:, None]
    from_end = (stored + census.unstored[:, None] - 1) - places
    upper = np.where(from_end < stored - below, stored - 1 - from_end, -1)
    return np.where(stored > 0, np.where(places < below, places, upper), -1).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Quantiles(ValueKernel):
    """Computes the quantiles `q` of each row of a tensor along its last axes, including the unstored cells.

    `method` is one of those of `np.quantile`, or ``"median"``.
    """

    q: tuple[float, ...]
    method: str
    skips_nan: bool
    dtype: np.dtype[Any]
    #: This is set if the axis before the fibres numbers groups, and has the number of cells in each group. The rest of
    #: a fibre is padding.
    sizes: Array | None = None

    entry_bytes = 64

    @property
    def is_uniform(self) -> bool:  # type: ignore[override]
        return self.sizes is None

    @property
    def label(self) -> str:
        return f"find the {'median' if self.method == 'median' else 'quantiles'} of each fibre"

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (len(self.q),)

    def of_unstored(self, fills: Array) -> Array:
        return self._between(fills, fills, np.zeros(1))

    @property
    def fibre_bytes(self) -> int:
        return 96 + 160 * len(self.q)  # The census takes 96 bytes, and each quantile takes ten arrays with two places.

    def lengths(self, fibres: Fibres) -> Array | float:
        if self.sizes is None:
            return super().lengths(fibres)
        return self.sizes[fibres.outer.decode(fibres.keys, by_axis=True)[-1]].astype(np.float64)

    def _between(self, low: Array, high: Array, weight: Array) -> Array:
        """Return the quantiles that lie the fraction `weight` of the way from the values `low` to `high`.

        The formulas are NumPy's, which decide what becomes of infinities. A method that picks a value returns `low`.
        """
        if self.method in PICKING_METHODS:
            return low.astype(self.dtype)
        low, high = low.astype(np.float64), high.astype(np.float64)
        with np.errstate(all="ignore"):
            if self.method == "median":
                return np.where(weight > 0, (low + high) / 2, low).astype(self.dtype)
            step = high - low
            return np.where(weight < 0.5, low + step * weight, high - step * (1 - weight)).astype(self.dtype)

    def _selected(self, fibres: Fibres, codes: Array, places: Array) -> Array:
        found = np.empty(places.shape, codes.dtype)
        if len(self.q) == 1:
            _kernels.select(fibres.edges, codes, places, found)
            return found
        order, in_order = places.argsort(axis=1), np.empty_like(found)
        _kernels.select(fibres.edges, codes, np.take_along_axis(places, order, 1), in_order)
        np.put_along_axis(found, order, in_order, 1)
        return found

    def _select_from_tallies(self, batches: Iterator[Fibres], places: Array, dtype: np.dtype[Any]) -> Array:
        """Return the values that come at the positions `places` when each row of the tensor is sorted.

        They are returned as integers of the type `dtype` that sort as the values do. The batches hold each row's
        distinct values in order, with their counts. Any batches after the first continue the same row.
        """
        found, left = np.zeros(places.shape, dtype), places.copy()
        for fibres in batches:
            codes, counts, _ = self.values(fibres)
            ends = np.append(0, counts.cumsum())
            starts, totals = ends[fibres.edges[:-1], None], np.diff(ends[fibres.edges])[:, None]
            is_here = (left >= 0) & (left < totals)
            found[is_here] = codes[ends.searchsorted((starts + left)[is_here], "right") - 1]
            left -= totals
        return found

    def __call__(self, batches: Iterator[Fibres], room: Room) -> Iterator[Block]:
        fibres = next(batches)
        values = self.values(fibres)
        census = self.census(fibres, values)
        count = (census.stored + census.unstored)[:, None]
        whole, weight = _places(self.method, count, np.array(self.q))
        places = _among_stored(census, np.maximum(np.minimum(np.hstack([whole, whole + 1]), count - 1), 0))
        if self.tallied:
            found = self._select_from_tallies(itertools.chain([fibres], batches), places, values.codes.dtype)
        else:
            found = self._selected(fibres, values.codes, places)
        cells = coded_values(np.where(places < 0, census.fills[:, None], found), self.fill.dtype)
        results = self._between(cells[:, : len(self.q)], cells[:, len(self.q) :], weight)
        if self.fill.dtype.kind == "f":
            results[count[:, 0] == 0 if self.skips_nan else census.has_nan] = np.nan
        yield fibres.rows(results)
