"""The CF attributes that change what a stored number means, and decoding by them.

A cell is missing where netCDF4 would mask it: if it lies outside the valid range, or equals a *mark*, which is a number
such as `_FillValue` that stands for a missing value. The other cells get the values and the type that xarray gives
them.
"""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from tensor_engine.errors import FormatError, import_extra
from tensor_engine.model import Array

PACKING = ("scale_factor", "add_offset")
_MARKS = ("_FillValue", "missing_value")
_VALID = ("valid_range", "valid_min", "valid_max")
_TIME_UNITS = ("units", "calendar", "dtype")
CF_ATTRIBUTES = (*PACKING, *_MARKS, *_VALID, "_Unsigned", *_TIME_UNITS)

# The next three keys are kept among the attributes, for facts that come from the storage.
#: This key has the fill value of a zarr 2 array, which xarray takes for a missing value, though every array has one.
STORAGE_FILL = "storage fill"
#: This key has the value that netCDF puts in the unwritten cells of a variable that has no _FillValue.
DEFAULT_FILL = "default fill"
#: This key has the integer type and the attributes by which xarray has already unpacked the values.
_UNPACKED_FROM = "unpacked from"

_DEFAULT_FILLS = {"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63, "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
_DEFAULT_FLOAT_FILL = 9.969209968386869e36
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")  # datetime64 can hold these calendars.


def plain_attribute(value: Any) -> Any:
    """Return an attribute's value with an array of one element unwrapped, and bytes decoded into a string.

    netCDF, R and Julia write a single number or string as such an array.
    """
    if isinstance(value, np.ndarray | list) and (value.size if isinstance(value, np.ndarray) else len(value)) == 1:
        value = value.flat[0] if isinstance(value, np.ndarray) else value[0]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def cf_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the CF attributes among `attributes` that affect how the values are decoded."""
    found = {name: plain_attribute(attributes[name]) for name in CF_ATTRIBUTES if name in attributes}
    kind = str(found.get("dtype"))
    if not (re.match(r"\s*\w+ since\s+[+-]?\d", str(found.get("units"))) or kind.startswith("timedelta64")):
        found = {name: value for name, value in found.items() if name not in ("units", "calendar")}
        if kind != "bool":
            found.pop("dtype", None)
    return found


def netcdf_attributes(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return those attributes of a netCDF variable that affect how its values are decoded.

    If it has no `_FillValue`, the value that netCDF puts in unwritten cells of `dtype` is added under the key
    `DEFAULT_FILL`. That is done only for integers and floats of more than one byte.
    """
    found = cf_attributes(attributes)
    fill = _DEFAULT_FLOAT_FILL if dtype.str[1:] in ("f4", "f8") else _DEFAULT_FILLS.get(dtype.str[1:])
    return found if "_FillValue" in found or fill is None else {**found, DEFAULT_FILL: dtype.type(fill)}


def without(attributes: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


def time_units(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that turn a variable's numbers into times. Its bounds variable inherits them (CF 7.1)."""
    found = cf_attributes(attributes)
    return {name: found[name] for name in _TIME_UNITS if name in found} if "units" in found else {}


def may_be_bounds(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 2 and shape[-1:] == (2,)


def bounds_units(name: str, siblings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the time units that the variable `name` inherits if it is the bounds of another variable in its group.

    `siblings` has the attributes of each variable in that group.
    """
    for attributes in siblings:
        if name in (str(plain_attribute(attributes.get(key))) for key in ("bounds", "climatology")):
            return time_units(attributes)
    return {}


def xarray_attributes(variable: Any) -> dict[str, Any]:
    """Return the CF attributes that are still to be applied to the values of an xarray variable.

    xarray does not apply the valid range or netCDF's default fill value, so those are unpacked here as the values were.
    """
    attributes, encoding = cf_attributes(variable.attrs), variable.encoding
    if variable.dtype.kind not in "iuf":
        return without(attributes, *_VALID)
    if "dtype" not in encoding:
        # Arithmetic keeps a variable's attributes, though its valid range says nothing about the result.
        is_computed = variable.dtype.kind == "f" and not any(name in attributes for name in (*PACKING, *_MARKS))
        return without(attributes, *_VALID) if is_computed else attributes
    stored = np.dtype(encoding["dtype"])
    if encoding.get("_FillValue") is None and "chunks" not in encoding:  # Only zarr's encoding has that key.
        attributes = netcdf_attributes(attributes, stored)
    applied = {name: plain_attribute(encoding[name]) for name in (*PACKING, "_Unsigned") if name in encoding}
    if not applied or stored.kind not in "iuf":
        return attributes
    unpack, left = Unpacker(stored, applied, "the xarray variable"), without(attributes, *_VALID, DEFAULT_FILL)
    names = ("valid_max", "valid_min") if applied.get("scale_factor", 1) < 0 else ("valid_min", "valid_max")
    for name, end in zip(names, _valid_range(stored, attributes | applied), strict=True):
        if end is not None:
            left[name] = unpack(np.array([end]))[0]
            if stored.kind in "iu" and applied.get("scale_factor", 1):
                left[_UNPACKED_FROM] = stored.str, applied
    if DEFAULT_FILL in attributes and _signedness(stored, applied) == stored:
        left[DEFAULT_FILL] = unpack(np.array([attributes[DEFAULT_FILL]]))[0]
    return left


def _could_be_unpacked(values: Array, stored: str, packing: Mapping[str, Any]) -> Array:
    """Return a mask of the values that could have come from unpacking an integer of type `stored` with `packing`.

    xarray keeps the first file's packing when it joins files, and that file's valid range says nothing about the
    others.
    """
    limits = np.iinfo(read_as := _signedness(np.dtype(stored), packing))
    cells = np.rint((values.astype(np.float64) - packing.get("add_offset", 0)) / packing.get("scale_factor", 1))
    cells = cells.clip(limits.min, limits.max).astype(read_as)
    return Unpacker(np.dtype(stored), packing, "the xarray variable")(cells) == values


def _numbers(attribute: Any) -> list[Any]:
    """Return the numbers in a CF attribute's value as a list. It may be a number, an array, or a number as text.

    NaN is left out, as cells that hold NaN are missing already.
    """
    if isinstance(attribute, str):  # Some writers give the number as text.
        with suppress(ValueError):
            attribute = float(attribute)
    return [each for each in np.ravel(attribute) if isinstance(each, np.number | int | float) and each == each]


def _signedness(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """Return the type `stored`, or its signed or unsigned counterpart if the attribute `_Unsigned` asks for that."""
    if (stored.kind, str(attributes.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
        return np.dtype(f"{'u' if stored.kind == 'i' else 'i'}{stored.itemsize}")
    return stored


def _as_cell(number: Any, stored: np.dtype[Any], read_as: np.dtype[Any]) -> Any:
    """Convert an attribute's number into a cell of type `read_as`, or return None if no cell can hold it."""
    if stored.kind not in "iu":
        with np.errstate(over="ignore"):
            return read_as.type(number)
    for dtype in (read_as, stored):
        if np.isfinite(number) and number == int(number) and np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max:
            return np.array(int(number), dtype).astype(read_as)[()]
    return None


def _marks(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """Return a list of the cell values that CF attributes such as `_FillValue` declare missing.

    `stored` is the type of the array that they describe. Values that its cells cannot hold are left out.
    """
    read_as = _signedness(stored, attributes)
    names = (*_MARKS, STORAGE_FILL, *[DEFAULT_FILL] * (read_as.kind == stored.kind))
    numbers = [number for name in names for number in _numbers(attributes.get(name))]
    # A float32 mark of 1e20 stands for the float64 cell 1e20 too, which is another number.
    numbers += [float(str(number)) for number in numbers if isinstance(number, np.float32)]
    return list({cell for number in numbers if (cell := _as_cell(number, stored, read_as)) is not None})


def _valid_range(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """Return the least and the greatest stored value that is valid. Each is None if there is no such limit."""
    if len(ends := _numbers(attributes.get("valid_range"))) != 2:
        ends = [next(iter(_numbers(attributes.get(name))), None) for name in _VALID[1:]]
    read_as = _signedness(stored, attributes)
    if stored.kind == "c" or ends == [None, None]:
        return [None, None]
    if stored.kind == "f":
        ends = [None if end is None or np.isinf(end) else _as_cell(end, stored, read_as) for end in ends]
    else:
        ends = _integer_range(ends, stored, attributes)
    return [None, None] if None not in ends and ends[0] > ends[1] else ends


def _integer_range(ends: list[Any], stored: np.dtype[Any], attributes: Mapping[str, Any]) -> list[Any]:
    read_as, given = _signedness(stored, attributes), [end for end in ends if end is not None]
    limits, scale, offset = np.iinfo(read_as), attributes.get("scale_factor") or 1, attributes.get("add_offset") or 0

    def packed(end: Any) -> Any:
        return None if end is None else np.rint((float(end) - float(offset)) / float(scale))

    # CF wants the range of packed integers in their own type. NCEP and others give it unpacked, as floats.
    if (
        (scale, offset) != (1, 0)
        and all(isinstance(end, float | np.floating) for end in given)
        and (any(end != np.rint(end) for end in given) or all(limits.min <= packed(end) <= limits.max for end in given))
    ):
        ends = list(map(packed, ends if scale > 0 else ends[::-1]))
    else:
        ends = [end if end is None or (cell := _as_cell(end, stored, read_as)) is None else cell for end in ends]
    low, high = (end.item() if isinstance(end, np.generic) else end for end in ends)
    return [
        math.ceil(low) if low is not None and limits.min < low <= limits.max else None,
        math.floor(high) if high is not None and limits.min <= high < limits.max else None,
    ]


def _packed_dtype(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    single = isinstance(scale, np.float32) and (
        offset is None or (isinstance(offset, np.float32) and not (stored.kind in "iu" and stored.itemsize == 4))
    )
    return np.dtype(np.complex128 if stored.kind == "c" else np.float32 if single else np.float64)


class Unpacker:
    """Decodes stored cells: it turns the missing ones into NaN, and then applies the scale and the offset."""

    #: This value stands for a missing one if the values have no NaN and go into a table as nulls.
    null: Any = None

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any], label: str) -> None:
        stored = stored.newbyteorder("=")
        self._label, self._read_as = label, _signedness(stored, attributes)
        self._scale, self._offset = (attributes.get(name) for name in PACKING)
        if not all(isinstance(each, Number | None) for each in (self._scale, self._offset)):
            raise ValueError(
                f"The scale_factor or add_offset of {label} is not one number. "
                "Give decode=False for the stored numbers."
            )
        self._marks, self._range = _marks(stored, attributes), _valid_range(stored, attributes)
        self._unpacked_from = attributes.get(_UNPACKED_FROM)
        is_packed, has_range = self._scale is not None or self._offset is not None, self._range != [None, None]
        has_mark = any(_numbers(attributes.get(name)) for name in (*_MARKS, STORAGE_FILL))
        if is_packed:
            self.dtype = _packed_dtype(stored, self._scale, self._offset)
        elif stored.kind in "iu" and (has_mark or has_range):
            self.dtype = np.dtype(np.float32 if stored.itemsize <= 2 else np.float64)
        else:
            self.dtype = self._read_as
        self.changes_values = bool(is_packed or has_range or self._marks or self.dtype != stored)

    def is_missing(self, cells: Array) -> Array:
        """Return a mask of the stored cells that equal a declared missing value or lie outside the valid range."""
        cells = np.asarray(cells).astype(self._read_as, copy=False)
        found = np.zeros(cells.shape, bool)
        for is_beyond, end in zip((np.less, np.greater), self._range, strict=True):
            if end is not None:
                found |= is_beyond(cells, end)
        if self._unpacked_from and found.any():
            found[found.copy()] = _could_be_unpacked(cells[found], *self._unpacked_from)
        for mark in self._marks:
            found |= cells == mark
        return found

    def __call__(self, cells: Array) -> Array:
        values = np.asarray(cells).astype(self._read_as, copy=False).astype(self.dtype)
        if self.dtype.kind in "fc":
            values[self.is_missing(cells)] = np.nan
        if self._scale is not None:
            values *= self._scale
        if self._offset is not None:
            values += self._offset
        return values


class _Integers(Unpacker):
    """Decodes a netCDF variable of integers that declares no missing values, and keeps its type.

    A cell that equals `fill`, which netCDF puts in unwritten cells, raises ValueError. With `for_table` it is passed on
    instead, to become a null in the table.
    """

    def __init__(self, stored: np.dtype[Any], fill: Any, label: str, for_table: bool) -> None:
        super().__init__(stored, {DEFAULT_FILL: fill}, label)
        self.null = fill if for_table else None

    def __call__(self, cells: Array) -> Array:
        if self.null is None and self.is_missing(cells).any():
            raise ValueError(
                f"{self._label} holds {self._marks[0]}, which is netCDF's mark for an unwritten cell, and {self.dtype} "
                "has no NaN. Give the variable that missing_value to read it as floats, or give decode=False for the "
                "stored numbers."
            )
        return super().__call__(cells)


class _Booleans(Unpacker):
    """Decodes booleans, which xarray stores as integers."""

    def __init__(self) -> None:
        self.dtype = np.dtype(bool)

    def __call__(self, cells: Array) -> Array:
        return cells.astype(bool)


def decoded_times(cells: Array, attributes: Mapping[str, Any], label: str) -> Array:
    """Convert a vector of stored numbers into dates or durations, by the units and calendar in its CF `attributes`.

    No cell may be missing. Dates are NumPy's where their calendar allows it, and otherwise cftime's. `label` names the
    array in errors.
    """
    xarray = import_extra("xarray", "xarray")
    given = {name: attributes[name] for name in (*PACKING, *_TIME_UNITS) if name in attributes}
    given["calendar"] = str(given.get("calendar", _CALENDARS[0])).lower()
    stored = xarray.Dataset(
        {"times": ("cell", cells.astype(_signedness(cells.dtype.newbyteorder("="), attributes)), given)}
    )
    with suppress(ValueError, OverflowError):
        if "since" not in given["units"]:
            return xarray.decode_cf(stored)["times"].values
        return xarray.decode_cf(stored, decode_times=xarray.coders.CFDatetimeCoder(use_cftime=False))["times"].values
    import_extra("cftime", "xarray")
    try:
        coder = xarray.coders.CFDatetimeCoder(use_cftime=True)
        return as_datetimes(xarray.decode_cf(stored, decode_times=coder)["times"].values)
    except (ValueError, OverflowError) as error:
        raise FormatError(
            f"The times of {label}, in {given['units']!r} of the {given['calendar']} calendar, cannot be decoded. "
            "Give decode=False for the stored numbers."
        ) from error


def as_datetimes(values: Array) -> Array:
    """Convert cftime dates into datetime64 if they are in the standard calendar, and return other values unchanged.

    xarray gives cftime dates for years that datetime64[ns] cannot hold.
    """
    if values.dtype.hasobject and values.size and getattr(values.flat[0], "calendar", "") in _CALENDARS:
        with suppress(ValueError):  # Before 1582, the standard calendar has leap days that NumPy lacks.
            return np.array([each.isoformat() for each in values.flat], "datetime64[us]").reshape(values.shape)
    return values


class _Times(Unpacker):
    """Decodes dates and durations. For a table, dates in a calendar such as 360_day become ISO text."""

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any], label: str, for_table: bool) -> None:
        super().__init__(stored, attributes, label)
        self._attributes = dict(attributes)
        if str(attributes.get("dtype")).startswith("timedelta64"):
            self.dtype = decoded_times(np.zeros(1, stored), attributes, label).dtype
        elif str(attributes.get("calendar", _CALENDARS[0])).lower() in _CALENDARS:
            self.dtype = np.dtype("datetime64[ns]")
        elif for_table:
            self.dtype, self.null = np.dtype("U28"), ""
        else:
            raise self._unfit()

    def _unfit(self) -> ValueError:
        units, calendar = (self._attributes.get(name, _CALENDARS[0]) for name in ("units", "calendar"))
        return ValueError(
            f"The times of {self._label}, in {units!r} of the {calendar} calendar, do not fit datetime64[ns]. "
            "Give decode=False for the stored numbers."
        )

    def __call__(self, cells: Array) -> Array:
        values = np.full(cells.shape, "NaT" if self.null is None else self.null, self.dtype)
        if (is_present := ~self.is_missing(cells) & (cells == cells)).any():
            times = decoded_times(cells[is_present], self._attributes, self._label)
            if self.null is not None:
                times = np.array([each.isoformat() for each in times])
            elif times.dtype.hasobject or (times.astype(self.dtype).astype(times.dtype) != times)[times == times].any():
                raise self._unfit()
            values[is_present] = times
        return values


def unpacker(
    stored: np.dtype[Any], attributes: Mapping[str, Any], label: str, for_table: bool = False
) -> Unpacker | None:
    """Return the Unpacker that decodes an array's cells, or None if they are its values already.

    With `for_table`, the values may be of a type without NaN, and missing ones are then the unpacker's `null`.
    """
    if not attributes or stored.kind not in "iufc":
        return None
    if attributes.get("dtype") == "bool":
        return _Booleans()
    if "units" in attributes:
        return _Times(stored, attributes, label, for_table)
    unpack = Unpacker(stored, attributes, label)
    if unpack.dtype.kind == stored.kind != "f" and DEFAULT_FILL in attributes:
        return _Integers(stored, attributes[DEFAULT_FILL], label, for_table)
    return unpack if unpack.changes_values else None
