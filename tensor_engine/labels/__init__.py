"""The names, labels and annotations of axes. They are held in Arrow, and meet the caller as pandas objects."""

from tensor_engine.labels.axes import (
    Annotations,
    Axis,
    AxisList,
    Labels,
    are_equal,
    axis_number,
    chained,
    describe,
    dims_of,
    distinct,
    has_names,
    listed,
    merged,
    met,
    reshaped,
    unnamed,
)
from tensor_engine.labels.given import is_numbering, label_table, relabelled
from tensor_engine.labels.pieces import spooled
from tensor_engine.labels.tables import LabelTable

__all__ = [
    "Annotations",
    "Axis",
    "AxisList",
    "LabelTable",
    "Labels",
    "are_equal",
    "axis_number",
    "chained",
    "describe",
    "dims_of",
    "distinct",
    "has_names",
    "is_numbering",
    "label_table",
    "listed",
    "merged",
    "met",
    "relabelled",
    "reshaped",
    "spooled",
    "unnamed",
]
