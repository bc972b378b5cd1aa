"""Tensors and streams, whose methods build plans and hand them to the executor."""

from tensor_engine.tensor.arranging import pad
from tensor_engine.tensor.build import BuildOptions, Destination, as_node, destination, from_intake, from_stream
from tensor_engine.tensor.choosing import checked_tensor
from tensor_engine.tensor.fill_values import require_finite_fill, require_zero_fill
from tensor_engine.tensor.functions import matmul, persist
from tensor_engine.tensor.stream import Stream
from tensor_engine.tensor.table_stream import RowPlan, TableStream
from tensor_engine.tensor.tensor import BaseTensor, TensorT
