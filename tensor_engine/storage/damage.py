"""Errors that tell a damaged file from one that could not be fetched, and from a valid one that cannot be read here."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensor_engine.errors import BudgetError, ConflictError, FormatError, StorageError, UsageError

#: This gives advice for each feature that a library may lack. Few of them have an exception class, so the patterns are
#: matched against the name of the class and the message.
_ADVICE_FOR_UNSUPPORTED = {
    "No Zarr data type": "zarr cannot read this type of data. Write it again with a plain type",
    "UnknownCodecError|Unknown codec": (
        "Install and import the package that has this codec, or write the data again with another codec"
    ),
    "OSError: .*(can't open directory|required filter|can't find plugin)": (
        "It is compressed with an HDF5 filter that is not loaded. Install and import hdf5plugin, or write it with gzip"
    ),
    "is encrypted": "Unpack it with its password first",
    "NotImplementedError": "It uses a feature that cannot be read here. Unpack it, or write it with default settings",
}


class UnsupportedError(FormatError):
    """A file may well be valid, but needs a type, a codec or a feature that is not available."""


def _is_io_failure(error: BaseException | None) -> bool:
    """Return whether an error means that bytes could not be fetched, as opposed to their being invalid."""
    if isinstance(error, StorageError | ConnectionError | TimeoutError | PermissionError):
        return True
    # EINVAL comes from a seek to an invalid offset, which a damaged file can cause.
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


@contextmanager
def decoding(label: object) -> Iterator[None]:
    """Turn whatever a library raises in the block for an unreadable file into a FormatError that names it as `label`.

    I/O failures, missing imports and the engine's own errors pass through unchanged. A failed obstore request becomes a
    StorageError.
    """
    callers = sys.exception()
    try:
        yield
    except (FormatError, BudgetError, ConflictError, UsageError, ImportError, Warning):
        raise
    except Exception as error:  # zipfile, zarr, h5py and the codecs have no common exception class.
        if _is_io_failure(error):
            raise
        # zipfile raises its own errors in the place of I/O errors.
        if (hidden := error.__context__) and hidden is not callers and _is_io_failure(hidden):
            raise hidden from None
        # This error came through zarr, and its text may repeat a credential.
        if type(error).__module__.startswith("obstore"):
            raise StorageError(
                f"Cannot read {label}: a request failed with {type(error).__name__}. "
                "Try again, or check storage_options."
            ) from None
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        for pattern, advice in _ADVICE_FOR_UNSUPPORTED.items():
            if re.search(pattern, f"{type(error).__name__}: {reason}"):
                raise UnsupportedError(f"Cannot read {label}: {reason}. {advice}.") from None
        cause = "It is damaged or cut off; copy or write it again"
        if isinstance(error, MemoryError):
            cause = "Either the machine has too little free memory, or a size in the file is wrong"
        raise FormatError(f"Cannot read {label}: {reason}. {cause}.") from None
