"""The CF attributes that change what a stored number means, and decoding by them as xarray does."""

import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.model import Array
from tensor_engine.notes import warn

PACKING = ("scale_factor", "add_offset")
_MARKS = ("_FillValue", "missing_value")
VALID = ("valid_range", "valid_min", "valid_max")
CF_ATTRIBUTES = (*PACKING, *_MARKS, *VALID, "_Unsigned", "units", "calendar", "dtype")

# These keys stand beside the attributes, and hold what the storage or the caller's object adds to them.
#: The fill value of zarr 2, which xarray takes for a mark, though every array has one.
STORAGE_FILL = "storage fill"
#: What netCDF puts in the unwritten cells of a variable that has no _FillValue.
DEFAULT_FILL = "default fill"
#: Whether the caller's object unpacks its values when it is indexed.
SCALES = "scales"
#: Whether the caller's object masks the default fill and what is outside the valid range. xarray masks neither.
MASKS = "masks"

_DEFAULT_FILLS = {"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63, "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
_DEFAULT_FLOAT_FILL = 9.969209968386869e36
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")  # those of datetime64


def plain_attribute(value: Any) -> Any:
    """netCDF, R and Julia write one number or string as an array of one, and a string may come as bytes."""
    if isinstance(value, np.ndarray | list) and (value.size if isinstance(value, np.ndarray) else len(value)) == 1:
        value = value.flat[0] if isinstance(value, np.ndarray) else value[0]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def cf_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `attributes` that bear on the values."""
    found = {name: plain_attribute(attributes[name]) for name in CF_ATTRIBUTES if name in attributes}
    kind = str(found.get("dtype"))
    if not (re.match(r"\s*\w+ since\s+[+-]?\d", str(found.get("units"))) or kind.startswith("timedelta64")):
        found = {name: value for name, value in found.items() if name not in ("units", "calendar")}
        if kind != "bool":
            found.pop("dtype", None)
    return found


def netcdf_attributes(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """As `cf_attributes`, for a variable of a netCDF file."""
    found = cf_attributes(attributes)
    fill = _DEFAULT_FLOAT_FILL if dtype.str[1:] in ("f4", "f8") else _DEFAULT_FILLS.get(dtype.str[1:])
    return found if "_FillValue" in found or fill is None else {**found, DEFAULT_FILL: dtype.type(fill)}


def _numbers(attribute: Any) -> list[Any]:
    """Without NaN, which marks nothing that is not NaN already."""
    if isinstance(attribute, str):  # some writers give the number as text
        with suppress(ValueError):
            attribute = float(attribute)
    return [each for each in np.ravel(attribute) if isinstance(each, np.number | int | float) and each == each]


def _signedness(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    if (stored.kind, attributes.get("_Unsigned")) in (("i", "true"), ("u", "false")):
        return np.dtype(f"{'u' if stored.kind == 'i' else 'i'}{stored.itemsize}")
    return stored


def _valid_range(attributes: Mapping[str, Any]) -> tuple[Any, Any]:
    if len(ends := _numbers(attributes.get("valid_range"))) == 2:
        return ends[0], ends[1]
    low, high = (next(iter(_numbers(attributes.get(name))), None) for name in VALID[1:])
    return low, high


def meanings(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> list[str]:
    """The attributes, other than those of packing, by which a stored number is not its value."""
    if stored.kind not in "iufc":
        return []
    names = [name for name in _MARKS if _numbers(attributes.get(name))]
    low, high = _valid_range(attributes)
    ends = (np.iinfo(stored).min, np.iinfo(stored).max) if stored.kind in "iu" else (-np.inf, np.inf)
    if (low is not None and low > ends[0]) or (high is not None and high < ends[1]):
        names += [name for name in VALID if name in attributes]
    names += ["_Unsigned"] * (_signedness(stored, attributes) != stored) + ["units"] * ("units" in attributes)
    return [f"{name} {np.asarray(attributes[name]).tolist()!r}" for name in names]


def applied_by_default(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that count before the caller has chosen: an object that unpacks itself is read as it reads."""
    names: tuple[str, ...] = (DEFAULT_FILL,)
    if attributes.get(SCALES):
        is_packed = any(name in attributes for name in PACKING)
        names += (*PACKING, *_MARKS, *VALID, "_Unsigned", MASKS) if is_packed else ("_Unsigned",)
    return {name: attributes[name] for name in names if name in attributes}


def _packed_dtype(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    single = isinstance(scale, np.float32) and (
        offset is None or (isinstance(offset, np.float32) and not (stored.kind in "iu" and stored.itemsize == 4))
    )
    return np.dtype(np.complex128 if stored.kind == "c" else np.float32 if single else np.float64)


def _is_among(values: Array, marks: list[Any]) -> Array:
    found = np.zeros(values.shape, bool)
    for mark in marks:
        found |= values == mark
    return found


class Unpacker:
    """Turns the marks for missing values into NaN, then scales and offsets."""

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any], label: str) -> None:
        stored = stored.newbyteorder("=")
        self._label, self._as_stored = label, _signedness(stored, attributes)
        self._scale, self._offset = (attributes.get(name) for name in PACKING)
        if not all(isinstance(each, Number | None) for each in (self._scale, self._offset)):
            raise ValueError(f"The scale_factor or add_offset of {label} is not one number. Give decode=False.")
        fills = _numbers(attributes.get("_FillValue")) + _numbers(attributes.get(STORAGE_FILL))
        self._default_fills, self._range = _numbers(attributes.get(DEFAULT_FILL)), _valid_range(attributes)
        if self._as_stored != stored:
            fills, self._default_fills = list(map(self._recast, fills)), []
            self._range = self._recast(self._range[0]), self._recast(self._range[1])
        self._marks = fills + _numbers(attributes.get("missing_value"))
        has_range = any(end is not None for end in self._range)
        if self._scale is not None or self._offset is not None:
            self.dtype = _packed_dtype(stored, self._scale, self._offset)
        elif stored.kind in "iu" and (self._marks or (has_range and attributes.get(MASKS))):
            self.dtype = np.dtype(np.float32 if stored.itemsize <= 2 else np.float64)
        else:
            self.dtype = self._as_stored
        self._masks = attributes.get(MASKS) and self.dtype.kind == "f"
        self._looks_for_invalid = has_range or bool(self._default_fills)

    def _recast(self, number: Any) -> Any:
        return None if number is None else np.asarray(number).astype(self._as_stored)[()]

    def __call__(self, cells: Array) -> Array:
        cells = np.asarray(cells).astype(self._as_stored, copy=False)
        values = cells.astype(self.dtype)
        for mark in self._marks:
            values[values == mark] = np.nan
        if self._looks_for_invalid:
            self._find_invalid(cells, values)
        if self._scale is not None:
            values *= self._scale
        if self._offset is not None:
            values += self._offset
        return values

    def _find_invalid(self, cells: Array, values: Array) -> None:
        """Mask the cells that netCDF counts as missing and xarray does not, or else warn of them once."""
        invalid = _is_among(cells, self._default_fills)
        for is_beyond, end in zip((np.less, np.greater), self._range, strict=True):
            if end is not None:
                invalid |= is_beyond(cells, end)
        if not invalid.any():
            return
        if self._masks:
            values[invalid] = np.nan
        elif len(kept := cells[invalid & (values == values) & ~_is_among(cells, self._marks)]):
            self._looks_for_invalid = False
            why = "netCDF's mark for an unwritten cell" if kept[0] in self._default_fills else "outside its valid range"
            warn(
                f"{self._label} holds {kept[0]}, which is {why}. It is read as a value, as in xarray. "
                "Mask such cells in the result. With decode=False, the stored numbers are read without a check."
            )


class _Booleans(Unpacker):
    """xarray stores them as integers."""

    def __init__(self) -> None:
        self.dtype = np.dtype(bool)

    def __call__(self, cells: Array) -> Array:
        return cells.astype(bool)


class _Times(Unpacker):
    """Dates and durations, whose calendars and spellings are left to xarray."""

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any], label: str) -> None:
        self._label = label
        self._attributes = {name: attributes[name] for name in CF_ATTRIBUTES if name in attributes}
        if STORAGE_FILL in attributes:
            self._attributes.setdefault("_FillValue", attributes[STORAGE_FILL])
        if str(attributes.get("calendar", _CALENDARS[0])).lower() not in _CALENDARS:
            raise self._unfit()
        is_duration = str(attributes.get("dtype")).startswith("timedelta64")
        self.dtype = self._decoded(np.zeros(1, stored)).dtype if is_duration else np.dtype("datetime64[ns]")

    def _unfit(self) -> ValueError:
        units, calendar = (self._attributes.get(name, _CALENDARS[0]) for name in ("units", "calendar"))
        return ValueError(
            f"The times of {self._label}, in {units!r} of the {calendar} calendar, do not fit datetime64. "
            "Give decode=False for the stored numbers."
        )

    def _decoded(self, cells: Array) -> Array:
        xarray = import_extra("xarray", "xarray")
        try:
            return xarray.decode_cf(xarray.Dataset({"times": ("cell", cells, self._attributes)}))["times"].values
        except (ValueError, OverflowError) as error:
            raise self._unfit() from error

    def __call__(self, cells: Array) -> Array:
        times = self._decoded(np.ravel(cells)) if cells.size else np.empty(0, self.dtype)
        if times.dtype.kind != self.dtype.kind:
            raise self._unfit()
        return times.astype(self.dtype, copy=False).reshape(cells.shape)


def unpacker(stored: np.dtype[Any], attributes: Mapping[str, Any], label: str) -> Unpacker | None:
    """None if there is nothing to decode."""
    if not attributes or stored.kind not in "iufc":
        return None
    if attributes.get("dtype") == "bool":
        return _Booleans()
    return (_Times if "units" in attributes else Unpacker)(stored, attributes, label)
