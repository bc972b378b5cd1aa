"""Telling a damaged file from a failure to fetch it."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensor_engine.errors import BudgetError, FormatError, StorageError


def _is_io_failure(error: BaseException | None) -> bool:
    """Whether bytes could not be fetched, which says nothing of what they are."""
    if isinstance(error, StorageError | ConnectionError | TimeoutError | PermissionError):
        return True
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)  # that is a seek to a false offset


@contextmanager
def decoding(label: object) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into FormatError. Failures of the storage pass."""
    callers = sys.exception()
    try:
        yield
    except (FormatError, BudgetError, ImportError):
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
        raise FormatError(f"Cannot read {label}: {reason}. It is damaged or cut off; copy or write it again.") from None
