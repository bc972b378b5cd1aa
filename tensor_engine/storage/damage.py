"""Telling a damaged file from a failure to fetch it, and from a sound file that cannot be read here."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensor_engine.errors import BudgetError, ConflictError, FormatError, StorageError, UsageError

#: What to do about each thing that a library may lack. Few have a class of error, so the patterns also match messages.
_LACKING = {
    "No Zarr data type": "zarr cannot read this type of data. Write it again with a plain type",
    "UnknownCodecError|Unknown codec": "Install and import the package that has this codec, or write with another",
    "OSError: .*(can't open directory|required filter|can't find plugin)": (
        "It is compressed with an HDF5 filter that is not loaded. Install and import hdf5plugin, or write it with gzip"
    ),
    "is encrypted": "Unpack it with its password first",
    "NotImplementedError": "It uses a feature that cannot be read here. Unpack it, or write it with default settings",
}


class UnsupportedError(FormatError):
    """A file may well be sound, but needs a type, a codec or a feature that is not available."""


def _is_io_failure(error: BaseException | None) -> bool:
    """Whether bytes could not be fetched, which says nothing of what they are."""
    if isinstance(error, StorageError | ConnectionError | TimeoutError | PermissionError):
        return True
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)  # that is a seek to a false offset


@contextmanager
def decoding(label: object) -> Iterator[None]:
    """Turn whatever a library raises for a file that it cannot read into FormatError. Other failures pass."""
    callers = sys.exception()
    try:
        yield
    except (FormatError, BudgetError, ConflictError, UsageError, ImportError, Warning):
        raise
    except Exception as error:  # zipfile, zarr, h5py and the codecs have no common class
        if _is_io_failure(error):
            raise
        if (hidden := error.__context__) and hidden is not callers and _is_io_failure(hidden):  # zipfile hides them
            raise hidden from None
        if type(error).__module__.startswith("obstore"):  # through zarr. Its text may repeat a credential.
            raise StorageError(
                f"Cannot read {label}: a request failed with {type(error).__name__}. "
                "Try again, or check storage_options."
            ) from None
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        for pattern, advice in _LACKING.items():
            if re.search(pattern, f"{type(error).__name__}: {reason}"):
                raise UnsupportedError(f"Cannot read {label}: {reason}. {advice}.") from None
        cause = "It is damaged or cut off; copy or write it again"
        if isinstance(error, MemoryError):
            cause = "Either the machine has too little free memory, or a size in the file is wrong"
        raise FormatError(f"Cannot read {label}: {reason}. {cause}.") from None
