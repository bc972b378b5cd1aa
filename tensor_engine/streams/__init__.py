"""Taking coordinate blocks in, the Stream that hands results out, and the three main jobs."""

from tensor_engine.streams.checks import check_numeric, check_value_type, encode
from tensor_engine.streams.columns import choose_columns
from tensor_engine.streams.frames import LooseTable, arrow_column
from tensor_engine.streams.inputs import Options, is_location, open_blocks, open_entries
from tensor_engine.streams.intake import Intake, Lift, TableIntake
from tensor_engine.streams.jobs import gather_stream, sorted_coords_stream, sorted_values_stream
from tensor_engine.streams.plan import Plan, Work
from tensor_engine.streams.stream import Stream
from tensor_engine.streams.tables import Section, Table

__all__ = [
    "Intake",
    "Lift",
    "LooseTable",
    "Options",
    "Plan",
    "Section",
    "Stream",
    "Table",
    "TableIntake",
    "Work",
    "arrow_column",
    "check_numeric",
    "check_value_type",
    "choose_columns",
    "encode",
    "gather_stream",
    "is_location",
    "open_blocks",
    "open_entries",
    "sorted_coords_stream",
    "sorted_values_stream",
]
