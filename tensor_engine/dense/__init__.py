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
