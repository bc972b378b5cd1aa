"""The coordinates of gridded data: what they measure, and their decoded values."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensor_engine.cf import packing
from tensor_engine.errors import CoordinateError, import_extra
from tensor_engine.model import Array
from tensor_engine.sources.reading import read_all
from tensor_engine.sources.source import Source
from tensor_engine.sources.views import sliced

#: Each of these units has a pattern for its other spellings.
_SPELLINGS = {
    "degrees_north": r"degrees?_?(north|n)",
    "degrees_east": r"degrees?_?(east|e)",
    "radians": r"rad(ians?)?",
    "days": r"days?|d",
    "hours": r"hours?|hrs?|h",
    "minutes": r"minutes?|mins?",
    "seconds": r"seconds?|secs?|s",
    "K": r"kelvins?|deg(rees?)?_?k",
    "degC": r"celsius|(°|deg(rees?)?)_?c(elsius)?",
    "m": r"met(er|re)s?",
    "hPa": r"millibars?|mbar",
}
DURATIONS = ("days", "hours", "minutes", "seconds")
_MEANINGS = {"latitude": "lat", "degrees_north": "lat", "longitude": "lon", "degrees_east": "lon", "time": "time"}


def text_attribute(attributes: Mapping[str, Any], name: str) -> str:
    return str(packing.plain_attribute(attributes.get(name, ""))).strip()


def units_of(attributes: Mapping[str, Any], decode: bool) -> str:
    """Return an array's units from its CF attributes, in a standard spelling, so that two files can be compared.

    With `decode`, the result is empty for times, which become dates. Without it, any scale factor, offset and calendar
    are appended, as they also decide what the stored numbers mean. Units that are not stated are empty.
    """
    if decode and packing.time_units(attributes):
        return ""
    units = re.sub(r"\*\*|\^", "", text_attribute(attributes, "units"))
    units = next((name for name, others in _SPELLINGS.items() if re.fullmatch(others, units, re.IGNORECASE)), units)
    others = () if decode else (*packing.PACKING, "calendar")
    return ", ".join([units, *(f"{name} {text_attribute(attributes, name)}" for name in others if name in attributes)])


def is_missing(values: Array) -> Array:
    """Return a mask of the values of a coordinate that are NaN, NaT or None."""
    found = values != values
    return found | np.equal(values, np.array(None)) if values.dtype.hasobject else found


def calendar_of(values: Array) -> str | None:
    """Return the name of the calendar, such as "noleap", if an array holds cftime dates, and None otherwise."""
    present = (
        (each for each in values.flat if each is not None and each == each) if values.dtype.hasobject else iter(())
    )
    return getattr(next(present, None), "calendar", None)


def are_equal(first: Array, second: Array) -> bool:
    if first.shape != second.shape or calendar_of(first) != calendar_of(second):
        return False
    return bool(np.all((first == second) | (is_missing(first) & is_missing(second))))


def decoded(cells: Array, attributes: Mapping[str, Any], label: str) -> Array:
    """Decode a coordinate by its CF attributes. Integers stay integers unless they are packed or some are missing."""
    if cells.dtype.kind not in "iuf":
        return packing.as_datetimes(cells)
    attributes = packing.without(attributes, packing.STORAGE_FILL)  # A coordinate of 0 is never meant as missing.
    is_absent = packing.Unpacker(cells.dtype, attributes, label).is_missing(cells) | (cells != cells)
    if "units" in attributes and not is_absent.all():
        times = packing.decoded_times(cells[~is_absent], attributes, label)
        values = np.full(cells.shape, None, times.dtype)
        values[~is_absent] = times
        return values
    scaling = {name: attributes[name] for name in (*packing.PACKING, "_Unsigned") if name in attributes}
    values = packing.Unpacker(cells.dtype, scaling, label)(cells) if scaling else cells
    return np.where(is_absent, np.nan, values) if is_absent.any() else values


def first_plane(source: Source) -> Array:
    """Read and return the first 2-D slice, over the last two axes, of a coordinate that repeats along its other axes.

    WRF's latitudes repeat along time in this way. Raise CoordinateError if any other slice differs.
    """
    rest = [range(size) for size in source.shape[-2:]]
    first: Array = np.empty(0)
    for index in itertools.product(*map(range, source.shape[:-2])):
        plane = read_all(sliced(source, [*(range(i, i + 1) for i in index), *rest])).reshape(source.shape[-2:])
        if not any(index):
            first = plane
        elif not are_equal(first, plane):
            raise CoordinateError(
                f"The coordinate {source.label} changes along its first dimension, as on a grid that moves. "
                "Sample one step at a time."
            )
    return first


@dataclass(frozen=True)
class Coordinate:
    """An array that locates the cells of gridded data, such as their latitudes. It is read only when needed."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    #: This function reads the values. A missing one is NaN, NaT or None.
    read: Callable[[], Array]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: These are the units as `units_of` describes them.
    units: str = ""
    holds_dates: bool = False
    #: This is true if the source lists the array as data, and not as a coordinate.
    is_data: bool = False
    #: These are the positions at which another file begins, if the coordinate was joined from several.
    seams: tuple[int, ...] = ()

    @cached_property
    def values(self) -> Array:
        return self.read()

    @property
    def bounds(self) -> str:
        """Return the name of the coordinate that holds the ends of this one's cells, or an empty string."""
        return text_attribute(self.attributes, "bounds")

    @property
    def meaning(self) -> str | None:
        """Return what the coordinate measures by its CF attributes: "lat", "lon", "time" or None."""
        if self.holds_dates:
            return "time"
        return _MEANINGS.get(text_attribute(self.attributes, "standard_name")) or _MEANINGS.get(self.units)

    def as_durations(self) -> "Coordinate":
        """Turn numbers in units such as hours, as forecasts give their steps, into durations."""
        return replace(self, read=partial(_durations, self), units="") if self.units in DURATIONS else self


def _durations(coordinate: Coordinate) -> Array:
    if (values := coordinate.values).dtype.kind not in "iuf":
        return values
    numbers = values.reshape(-1).astype(values.dtype.newbyteorder("="))
    return import_extra("pandas", "xarray").to_timedelta(numbers, coordinate.units).to_numpy().reshape(values.shape)
