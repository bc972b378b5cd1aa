"""Values that are packed by the CF conventions, unpacked as xarray does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor_engine.keys import Array

PACKING = ("scale_factor", "add_offset")
CF_ATTRIBUTES = (*PACKING, "_FillValue", "missing_value", "_Unsigned")


def _scalar(attribute: Any) -> Any:
    """HDF5 gives a number as an array of one."""
    return np.ravel(attribute)[0] if np.ndim(attribute) else attribute


def _packed_dtype(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    single = isinstance(scale, np.float32) and (
        offset is None or (isinstance(offset, np.float32) and not (stored.kind in "iu" and stored.itemsize == 4))
    )
    return np.dtype(np.complex128 if stored.kind == "c" else np.float32 if single else np.float64)


class Unpacker:
    """Turns the marks for missing values into NaN, then scales and offsets."""

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any]) -> None:
        stored = stored.newbyteorder("=")
        self._scale, self._offset = (_scalar(attributes.get(name)) for name in PACKING)
        fills, others = (
            [mark for mark in np.ravel(attributes.get(name, [])) if mark is not None and mark == mark]
            for name in ("_FillValue", "missing_value")
        )
        self._as_stored = stored
        unsigned = _scalar(attributes.get("_Unsigned", ""))
        unsigned = unsigned.decode() if isinstance(unsigned, bytes) else unsigned
        if (stored.kind, unsigned) in (("i", "true"), ("u", "false")):
            self._as_stored = np.dtype(f"{'u' if stored.kind == 'i' else 'i'}{stored.itemsize}")
            fills = [np.asarray(mark).astype(self._as_stored)[()] for mark in fills]
        self._marks = fills + others if stored.kind in "iufc" else []
        if self._scale is not None or self._offset is not None:
            self.dtype = _packed_dtype(stored, self._scale, self._offset)
        elif self._marks and stored.kind in "iu":
            self.dtype = np.dtype(np.float32 if stored.itemsize <= 2 else np.float64)
        else:
            self.dtype = self._as_stored

    def __call__(self, cells: Array) -> Array:
        values = cells.astype(self._as_stored, copy=False).astype(self.dtype)
        for mark in self._marks:
            values[values == mark] = np.nan
        if self._scale is not None:
            values *= self._scale
        if self._offset is not None:
            values += self._offset
        return values
