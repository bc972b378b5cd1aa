"""The fingerprint of a node, which is taken when the node is made and lets a plan hold equal work once."""

import uuid
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import numpy as np

from tensor_engine.model import Aggregator, KeySpace
from tensor_engine.runtime import Fingerprints, NotFingerprintable, attributes, is_ours, pure_name
from tensor_engine.store import TensorData


def _is_constant(value: Any) -> bool:
    """Return whether a node's parameter is of a kind that is trusted not to change before the plan runs.

    NumPy arrays and dicts are trusted, but a caller's own functions and objects are not. The contents of a container
    are checked separately.
    """
    if isinstance(value, (np.generic, np.dtype, np.ndarray, dict, partial)):
        return True
    if not is_ours(value):
        return pure_name(value) is not None
    if isinstance(value, FunctionType):
        return "<" not in value.__qualname__  # A local function may use variables that change.
    is_value = isinstance(value, (type, tuple, Enum, KeySpace, Aggregator)) or is_dataclass(value)
    return is_value and getattr(value, "is_foreign", False) is not True


class Immutable:
    """A base for frozen dataclasses among a node's parameters, which computes their `checksum` only once.

    That saves time because the planner's rewrites make many new nodes with the same parameters.
    """

    @cached_property
    def checksum(self) -> str:
        return _Constants().checksum(attributes(self))


class _Constants(Fingerprints):
    """Makes fingerprints of nodes' parameters, and raises `NotFingerprintable` for any that may still change.

    So it never reads a caller's data.
    """

    def _object(self, value: Any) -> Any:
        if isinstance(value, TensorData):
            return value.token, value.label
        if not _is_constant(value):
            raise NotFingerprintable("something that may change before the plan runs")
        return type(value).__qualname__, value.checksum if isinstance(value, Immutable) else self._content(value)


def node_fingerprint(kind: type, parameters: tuple[Any, ...], inputs: list[str]) -> str:
    """Return a checksum of a node's class, its parameters and the fingerprints of its `inputs`.

    If a parameter may change, as a caller's function may, return a random string, so that the node equals no other.
    """
    try:
        # Sources are never constant and tend to come last, so starting from the end often saves describing the rest.
        return _Constants().checksum((kind.__module__, kind.__qualname__, parameters[::-1], inputs))
    except NotFingerprintable:
        return uuid.uuid4().hex
