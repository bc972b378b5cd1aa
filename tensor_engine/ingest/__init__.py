"""Reading arrays, tables and iterables as partitions of entries."""

from tensor_engine.ingest.arrays import array_entries, is_backed, is_sparse
from tensor_engine.ingest.checks import check_numeric, check_value_type, encode
from tensor_engine.ingest.compressed import compressed_matrix, permuted
from tensor_engine.ingest.frames import LooseArrayReader, TableReader, arrow_column
from tensor_engine.ingest.inputs import InputOptions, is_location, open_blocks, open_entries
from tensor_engine.ingest.intake import Feed, InsideOnly, Intake, Lift, ReaderIntake
from tensor_engine.ingest.margins import Margins
from tensor_engine.ingest.readers import ColumnReader, Columns, Converted
from tensor_engine.ingest.watching import coordinate_watches, source_watches
