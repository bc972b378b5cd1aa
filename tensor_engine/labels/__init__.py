"""The names, labels and annotations of axes. They are held in Arrow, and given to the caller as pandas objects.

Nodes know only positions. A `SparseTensor` has an `Axis` for each axis beside its node, and each operation gives
`_like` the new ones. Without them, `_like` keeps the old ones if the shape is the same. An axis's labels and
annotations are lazy `LabelTable`s of Arrow columns, which are read a stretch at a time, and become pandas objects only
for the caller. Tables with equal `token`s have equal labels, so those need not be read. An `Axis` also knows whether
its labels were found or given, its bins, and which axes share them. Matching turns any label into bytes, which one
compiled dictionary numbers and sorts.

Two nodes of the plan follow from labels:

- `Relocate` gives positions new places, for `align`, `sel` and `append`. It is lowered to a scan if they keep their
  order or move only within rows that fit, else a sort.
- `GroupReduce` reduces the positions that get one number. It is lowered to an accumulator if the result fits, else a
  sort that combines.
"""

from tensor_engine.labels.aligning import JOINS, aligned, check_exact, common_bins, unmeasured
from tensor_engine.labels.axes import (
    Annotations,
    Axis,
    AxisList,
    Labels,
    are_equal,
    axis_number,
    chained,
    check_diagonal,
    combined,
    describe,
    dims_of,
    distinct,
    has_names,
    listed,
    merged,
    met,
    reshaped,
    sharing,
    unnamed,
    with_cell_labels,
)
from tensor_engine.labels.bins import Bins, Edges
from tensor_engine.labels.checksums import row_hashes
from tensor_engine.labels.coarsening import check_in_order, coarsened
from tensor_engine.labels.columns import Column, as_index, column_of_type, from_pandas, keeps_values, missing, numbers
from tensor_engine.labels.converting import comparable, comparable_to_stored, suffixed
from tensor_engine.labels.erasing import erased
from tensor_engine.labels.extending import Extension, by_label, by_position, check_order_stays, continued, matched
from tensor_engine.labels.frequencies import Frequency, is_frequency
from tensor_engine.labels.gaps import bins_between, check_no_gaps
from tensor_engine.labels.given import (
    annotation_table,
    check_same_labels,
    column_along,
    is_numbering,
    label_table,
    relabelled,
    to_index,
)
from tensor_engine.labels.libraries import pa, pc, pd, pool
from tensor_engine.labels.matching import RepeatedLabelError, check_room, factorized, places_among
from tensor_engine.labels.pieces import (
    PIECE_BYTES,
    Piece,
    cut_rows,
    dump_columns,
    dump_rows,
    load_columns,
    of_pieces,
    read_checked,
    spooled,
)
from tensor_engine.labels.selection import Selection, as_array, has_annotation_value, selection_keys, selections
from tensor_engine.labels.tables import (
    Arrays,
    ChainedTable,
    HeldTable,
    LabelTable,
    PickedTable,
    beside,
    constant,
    origin,
    prefix,
    subset,
)
from tensor_engine.labels.time_windows import is_duration, window_starts
