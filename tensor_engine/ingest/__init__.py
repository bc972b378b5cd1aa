"""Arrays, tables and iterables as partitions of entries."""

from tensor_engine.ingest.arrays import array_entries, is_backed, is_sparse
from tensor_engine.ingest.checks import check_numeric, check_value_type, encode
from tensor_engine.ingest.columns import choose_columns, folded, from_start, listed, words_of
from tensor_engine.ingest.compressed import compressed_matrix, permuted
from tensor_engine.ingest.frames import LooseTable, arrow_column
from tensor_engine.ingest.inputs import Options, is_location, open_blocks, open_entries
from tensor_engine.ingest.intake import Feed, InsideOnly, Intake, Lift, TableIntake
from tensor_engine.ingest.margins import Margins
from tensor_engine.ingest.pandas_index import PandasIndex, is_placeholder, noted
from tensor_engine.ingest.tables import Columns, Converted, Table
from tensor_engine.ingest.watching import coordinate_watches, source_watches

__all__ = [
    "Columns",
    "Converted",
    "Feed",
    "InsideOnly",
    "Intake",
    "Lift",
    "LooseTable",
    "Margins",
    "Options",
    "PandasIndex",
    "Table",
    "TableIntake",
    "array_entries",
    "arrow_column",
    "check_numeric",
    "check_value_type",
    "choose_columns",
    "compressed_matrix",
    "coordinate_watches",
    "encode",
    "folded",
    "from_start",
    "is_backed",
    "is_location",
    "is_placeholder",
    "is_sparse",
    "listed",
    "noted",
    "open_blocks",
    "open_entries",
    "permuted",
    "source_watches",
    "words_of",
]
