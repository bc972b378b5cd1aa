"""Naming work by what it is, so that equal work is known to be equal."""

import hashlib
import uuid
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from tensor_engine.model import Aggregator, KeySpace
from tensor_engine.store import TensorData

_LIBRARIES = "numpy", "tensor_engine", "_operator"  # whose functions mean the same on every call


def is_library_function(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return getattr(np, function.__name__, None) is function
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "<")
    is_plain = not hasattr(function, "__func__") and not (isinstance(function, FunctionType) and function.__closure__)
    return module.partition(".")[0] in _LIBRARIES and "<" not in name and is_plain


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if value is None or isinstance(value, int | float | complex | str | range | np.dtype | Enum):
        return value
    if isinstance(value, tuple | list):
        return list(map(_describe, value))
    if isinstance(value, dict):
        return _describe(list(value.items()))
    if isinstance(value, partial):
        return _describe((value.func, value.args, value.keywords))
    if isinstance(value, KeySpace):
        return value.shape
    if isinstance(value, TensorData):
        return value.token, value.label
    if getattr(value, "is_foreign", False) is True:
        return uuid.uuid4().hex
    if isinstance(value, Aggregator) or (is_dataclass(value) and is_library_function(type(value))):
        return _describe((type(value), vars(value)))
    if is_library_function(value):
        return getattr(value, "__module__", ""), value.__name__
    return uuid.uuid4().hex


def fingerprint(*values: Any) -> str:
    """What cannot be known to stay the same, such as a caller's function or array, makes it differ from all others."""
    return hashlib.sha256(repr(_describe(values)).encode()).hexdigest()[:32]
