"""Coordinates to offsets and back; sorting and searching keys in memory.

A key array is ``uint32`` or ``uint64`` of shape ``(n,)``, or, when it is *wide*, ``uint64`` of shape
``(n, words)`` with the most significant word first. A single key is a Python int.
"""

from tensor_engine.keys.arrays import (
    Array,
    Joiner,
    accumulate,
    differences,
    first_at_least,
    key_at,
    locate,
    low_words,
    search,
    to_keys,
)
from tensor_engine.keys.lazy import LazyModule
from tensor_engine.keys.order import distribute, group_starts, is_sorted, sort_distinct, sort_keys, stable_order, take
from tensor_engine.keys.space import KeySpace, checked_shape

__all__ = [
    "Array",
    "Joiner",
    "KeySpace",
    "LazyModule",
    "accumulate",
    "checked_shape",
    "differences",
    "distribute",
    "first_at_least",
    "group_starts",
    "is_sorted",
    "key_at",
    "locate",
    "low_words",
    "search",
    "sort_distinct",
    "sort_keys",
    "stable_order",
    "take",
    "to_keys",
]
