"""Dense storage, and reading points from it chunk by chunk."""

from tensor_engine.dense.adapters import as_source, is_array
from tensor_engine.dense.foreign import files_within, is_instance
from tensor_engine.dense.grid import AxisChunks, boxes, virtual_grid
from tensor_engine.dense.guarding import STREAM_ADVICE, copied_if_small, guarded_operand, is_in_memory, stream_watches
from tensor_engine.dense.indexing import as_integer
from tensor_engine.dense.memory import ArraySource, RawSource, is_mapped, map_file
from tensor_engine.dense.reading import all_values, is_at_hand, read_all, read_rows, recalling
from tensor_engine.dense.reshaping import resolved_shape
from tensor_engine.dense.rows import RowReader, UnevenError, in_step
from tensor_engine.dense.source import Index, Source, StoredFile, require_visible
from tensor_engine.dense.tensor import DenseTensor

__all__ = [
    "STREAM_ADVICE",
    "ArraySource",
    "AxisChunks",
    "DenseTensor",
    "Index",
    "RawSource",
    "RowReader",
    "Source",
    "StoredFile",
    "UnevenError",
    "all_values",
    "as_integer",
    "as_source",
    "boxes",
    "copied_if_small",
    "files_within",
    "guarded_operand",
    "in_step",
    "is_array",
    "is_at_hand",
    "is_in_memory",
    "is_instance",
    "is_mapped",
    "map_file",
    "read_all",
    "read_rows",
    "recalling",
    "require_visible",
    "resolved_shape",
    "stream_watches",
    "virtual_grid",
]
