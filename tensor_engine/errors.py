"""The exception classes. Each takes one message, so it can be sent between processes unchanged."""

import importlib
from types import ModuleType


class TensorEngineError(Exception):
    """The base class of all the errors that the engine defines."""


class CoordinateError(TensorEngineError, ValueError, IndexError):
    """A coordinate is negative, out of range, fractional or missing, or a block has the wrong form."""


class DuplicateError(TensorEngineError, ValueError):
    """A cell was given twice, and the policy for duplicates is ``"error"``."""


class FormatError(TensorEngineError, ValueError):
    """A file or a store is not in the expected format."""


class FileCoordinateError(FormatError, CoordinateError):
    """A file holds a coordinate that is not valid, or lacks a column that was asked for."""


class CorruptionError(TensorEngineError, OSError):
    """Data that the engine wrote is missing or damaged."""


class ConflictError(TensorEngineError, OSError):
    """Another writer committed first, or the version being read was vacuumed."""


class ExistsError(ConflictError, FileExistsError):
    """A destination already holds something."""


class BudgetError(TensorEngineError, MemoryError):
    """The work cannot fit the engine's memory budget."""


class UsageError(TensorEngineError, RuntimeError, ValueError):
    """A stream, generator or engine was used after its end, or an input was changed before it had been read."""


class StorageError(TensorEngineError, OSError):
    """A store or scratch space cannot be read or written, or lacks a feature that the operation needs."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, raise an ImportError that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the optional package {module.partition('.')[0]}. "
            f'Install it with `pip install ".[{extra}]"` in a checkout of tensor_engine.'
        ) from error
