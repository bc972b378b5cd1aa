"""Block lists, and the versions of stored tensors. docs/format.md describes what is written."""

from tensor_engine.store.blocks.align import Interleaved, aligned, concatenated_ranges, rounds
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.packed import (
    Packed,
    PackedChunks,
    PackedFiles,
    can_stay_packed,
    new_cursor,
    new_frame,
    new_spare,
    unpack_into,
)
from tensor_engine.store.blocks.parts import MemoryPart, Part, StoredPart
from tensor_engine.store.blocks.scan import Blocks, Mapped, Scan, ScanReader, Transform, Wrapper, cut, key_ranges
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.blocks.window import Window, moved, skipped_keys
from tensor_engine.store.blocks.writer import Target, deliver, write_list, write_partitions
from tensor_engine.store.changes import Change, StoredCellError
from tensor_engine.store.commits import Update, commit, remembered_by_save
from tensor_engine.store.data import LONGEST_SCAN, Materialized, TensorData, count_entries, reading_need
from tensor_engine.store.history import History, Remembered
from tensor_engine.store.kept import is_from_unfinished_run, kept_save, labels_fingerprint, rewritten_before
from tensor_engine.store.layers import SETTLE
from tensor_engine.store.manifest import Manifest
from tensor_engine.store.orders import Orders, distinct_orders, inherited_orders, orders_of
from tensor_engine.store.snapshot import Snapshot, order_name
from tensor_engine.store.versions import Store
from tensor_engine.store.writing import Draft, part_length, publish, relabel
