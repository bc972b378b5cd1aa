"""The external sort: unsorted blocks in, one scan of distinct keys out."""

from tensor_engine.sort.casts import checked_cast
from tensor_engine.sort.combine import Combine, combine_neighbours
from tensor_engine.sort.merge import Merged
from tensor_engine.sort.policies import (
    Policy,
    check_policy,
    group_lengths,
    make_policy,
    reduce_groups,
    sum_columns,
    sum_groups,
)
from tensor_engine.sort.sorter import Sorter, piece_size, result_pieces

__all__ = [
    "Combine",
    "Merged",
    "Policy",
    "Sorter",
    "check_policy",
    "checked_cast",
    "combine_neighbours",
    "group_lengths",
    "make_policy",
    "piece_size",
    "reduce_groups",
    "result_pieces",
    "sum_columns",
    "sum_groups",
]
