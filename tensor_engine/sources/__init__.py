"""Sources, through which the dense arrays of any library or file are read a chunk at a time."""

from tensor_engine.sources.adapters import as_source, is_array
from tensor_engine.sources.chunks import AxisChunks, boxes, virtual_grid
from tensor_engine.sources.dense_tensor import DenseTensor
from tensor_engine.sources.foreign import files_within, is_instance
from tensor_engine.sources.guarding import STREAM_ADVICE, copied_if_small, guarded_operand, is_in_memory, stream_watches
from tensor_engine.sources.indexing import as_integer
from tensor_engine.sources.memory import ArraySource, RawSource, is_mapped, map_file
from tensor_engine.sources.reading import all_values, is_at_hand, read_all, read_rows, recalling
from tensor_engine.sources.row_reader import RowReader, UnevenError, in_step
from tensor_engine.sources.source import Index, Source, StoredFile, require_visible
from tensor_engine.sources.views.reshaping import resolved_shape
