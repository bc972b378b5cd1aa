"""Running physical plans. The executor runs the stages, and most operators have a file of their own."""

from tensor_engine.execute.array_sink import append_blocks, expected_entries, fill_with_entries
from tensor_engine.execute.as_given import kept_as_given
from tensor_engine.execute.dense_sink import fill_array, write_array
from tensor_engine.execute.executor import Executor
from tensor_engine.execute.files import read_input, tensor_output, write_encoded
from tensor_engine.execute.flow import Flow, result_partitions
from tensor_engine.execute.sinks import (
    cell,
    count_of,
    materialize,
    materialize_rows,
    node_blocks,
    open_entries_of,
    scalar,
)
from tensor_engine.execute.store_sink import commit_update, next_version, save_version
