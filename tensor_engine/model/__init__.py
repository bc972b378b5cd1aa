"""Key spaces, blocks and aggregators: plain values, which know nothing of storage or dask.

A key array is ``uint32`` or ``uint64`` of shape ``(n,)``, or, when it is *wide*, ``uint64`` of shape
``(n, words)`` with the most significant word first. A single key is a Python int.
"""

from tensor_engine.kernels import Array
from tensor_engine.model.aggregator import Aggregator, Combine, combine_neighbours, combined, no_columns
from tensor_engine.model.block import Block, Field, Schema, batches, concatenate, exact_batches
from tensor_engine.model.box import Box, Span, below, move, moving_bytes, tidy
from tensor_engine.model.casts import cast_values, differs, fill_of
from tensor_engine.model.duplicates import check_duplicates, duplicates_aggregator
from tensor_engine.model.fibres import best_of_fibres, fibre_edges, fibre_indices, reversed_order, whole_fibres
from tensor_engine.model.filters import filtered, in_band, in_share, outside_box
from tensor_engine.model.keys import (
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
from tensor_engine.model.reductions import Extreme, Mean, Position, Product, RowSum, Sum, Variance, square, widest
from tensor_engine.model.regrouping import Numbering, finish_groups, group_sizes, renumbered
from tensor_engine.model.rekeying import Projection, flip_keys, keys_only, on_diagonal, unfold_rows
from tensor_engine.model.shapes import broadcast_shapes, inverse, leading, long_axes, operand_ranges, padded
from tensor_engine.model.sorting import (
    distribute,
    group_starts,
    is_sorted,
    sort_distinct,
    sort_keys,
    stable_order,
    stretches,
    take,
)
from tensor_engine.model.space import MAX_AXES, MAX_AXIS_SIZE, KeySpace, checked_shape

__all__ = [
    "MAX_AXES",
    "MAX_AXIS_SIZE",
    "Aggregator",
    "Array",
    "Block",
    "Box",
    "Combine",
    "Extreme",
    "Field",
    "Joiner",
    "KeySpace",
    "Mean",
    "Numbering",
    "Position",
    "Product",
    "Projection",
    "RowSum",
    "Schema",
    "Span",
    "Sum",
    "Variance",
    "accumulate",
    "batches",
    "below",
    "best_of_fibres",
    "broadcast_shapes",
    "cast_values",
    "check_duplicates",
    "checked_shape",
    "combine_neighbours",
    "combined",
    "concatenate",
    "differences",
    "differs",
    "distribute",
    "duplicates_aggregator",
    "exact_batches",
    "fibre_edges",
    "fibre_indices",
    "fill_of",
    "filtered",
    "finish_groups",
    "first_at_least",
    "flip_keys",
    "group_sizes",
    "group_starts",
    "in_band",
    "in_share",
    "inverse",
    "is_sorted",
    "key_at",
    "keys_only",
    "leading",
    "locate",
    "long_axes",
    "low_words",
    "move",
    "moving_bytes",
    "no_columns",
    "on_diagonal",
    "operand_ranges",
    "outside_box",
    "padded",
    "renumbered",
    "reversed_order",
    "search",
    "sort_distinct",
    "sort_keys",
    "square",
    "stable_order",
    "stretches",
    "take",
    "tidy",
    "to_keys",
    "unfold_rows",
    "whole_fibres",
    "widest",
]
