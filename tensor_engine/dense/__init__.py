"""Dense storage, and reading points from it chunk by chunk."""

from tensor_engine.dense.adapters import as_source, is_array
from tensor_engine.dense.foreign import is_instance
from tensor_engine.dense.grid import boxes, virtual_grid
from tensor_engine.dense.indexing import as_integer
from tensor_engine.dense.join import ROWS, Join
from tensor_engine.dense.memory import ArraySource, RawSource, is_mapped, map_file
from tensor_engine.dense.reading import read_all, read_rows, recalling, slabs
from tensor_engine.dense.reshaping import resolved_shape
from tensor_engine.dense.rows import RowReader, UnevenError, in_step
from tensor_engine.dense.source import Source
from tensor_engine.dense.tensor import DenseTensor

__all__ = [
    "ROWS",
    "ArraySource",
    "DenseTensor",
    "Join",
    "RawSource",
    "RowReader",
    "Source",
    "UnevenError",
    "as_integer",
    "as_source",
    "boxes",
    "in_step",
    "is_array",
    "is_instance",
    "is_mapped",
    "map_file",
    "read_all",
    "read_rows",
    "recalling",
    "resolved_shape",
    "slabs",
    "virtual_grid",
]
