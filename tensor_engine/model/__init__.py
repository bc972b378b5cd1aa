"""Key spaces, blocks and aggregators: plain values, which know nothing of storage or dask.

A key array is ``uint32`` or ``uint64`` of shape ``(n,)``, or, when it is *wide*, ``uint64`` of shape
``(n, words)`` with the most significant word first. A single key is a Python int.
"""

from tensor_engine.kernels import Array
from tensor_engine.model.aggregator import (
    COUNT,
    Aggregator,
    Combine,
    ReducedCells,
    UfuncAggregator,
    combine_neighbours,
    combined,
    no_columns,
    ones,
    sum_columns,
)
from tensor_engine.model.aggregators import (
    Extreme,
    MakeAggregator,
    Mean,
    Position,
    Product,
    RowSum,
    Sum,
    Variance,
    for_kernel,
    kernel_type,
    result_of_fill,
    square,
    widest,
)
from tensor_engine.model.block import Block, Field, Schema, batches, concatenate, exact_batches
from tensor_engine.model.box import Box, Span, below, move, moving_bytes, normalized, within
from tensor_engine.model.casts import cast_values, checked_cast, differs, fill_of
from tensor_engine.model.compressed_rows import join_rows, split_rows
from tensor_engine.model.duplicates import check_duplicates, duplicates_aggregator
from tensor_engine.model.fibre_kernel import FibreKernel, Fibres, Room, fibre_batches
from tensor_engine.model.fibres import best_of_fibres, fibre_edges, fibre_indices, whole_fibres
from tensor_engine.model.filters import filtered, in_band, in_share, outside_box, point_hashes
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
from tensor_engine.model.logarithms import vectorized
from tensor_engine.model.position_runs import Runs, complement
from tensor_engine.model.quantiles import PICKING_METHODS, Quantiles
from tensor_engine.model.ranks import Ranks, RankSums
from tensor_engine.model.regrouping import Numbering, finish_groups, group_cells, group_sizes, renumbered, sorted_within
from tensor_engine.model.rekeying import Projection, flip_keys, keys_only, on_diagonal, unfold_rows
from tensor_engine.model.row_function import RowFunction, checked_rows, csr_rows
from tensor_engine.model.running import RollingStatistic, RunningSum
from tensor_engine.model.semirings import (
    PLUS_TIMES,
    Semiring,
    SemiringSum,
    checked_lengths,
    means_no_value,
    multiply_values,
    semiring_named,
)
from tensor_engine.model.shapes import broadcast_shapes, inverse, leading, long_axes, operand_ranges, padded
from tensor_engine.model.sorting import (
    counting_sort,
    distribute,
    drop_repeats,
    group_starts,
    inserted,
    is_sorted,
    look_up,
    raw_rows,
    sort_distinct,
    sort_keys,
    sorted_by_groups,
    stable_order,
    stretches,
    take,
)
from tensor_engine.model.space import MAX_AXES, MAX_AXIS_SIZE, KeySpace, checked_shape
from tensor_engine.model.tiles import (
    MAX_TILES,
    Tile,
    TileProgram,
    Untraceable,
    filled_by,
    fits_a_tile,
    for_loop,
    run_loop,
)
from tensor_engine.model.transposing import BucketLayout, GroupBuckets
from tensor_engine.model.value_order import CENSUS, ValueKernel
