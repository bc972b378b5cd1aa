"""The external sort: unsorted blocks in, one scan of distinct keys out."""

from tensor_engine.sort.casts import checked_cast
from tensor_engine.sort.combine import Combine, combine_neighbours
from tensor_engine.sort.merge import Merged
from tensor_engine.sort.policies import Policy, check_policy, make_policy
from tensor_engine.sort.sorter import Sorter, piece_size, result_pieces

__all__ = [
    "Combine",
    "Merged",
    "Policy",
    "Sorter",
    "check_policy",
    "checked_cast",
    "combine_neighbours",
    "make_policy",
    "piece_size",
    "result_pieces",
]
