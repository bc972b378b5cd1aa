"""The nodes that read a table. `sample` is ``AttachColumns(ScanTable, Locate(ScanTable))``.

`from_table` is a `Tally` for each tensor. Those read ``PlaceRows(ScanTable)``, or else the result of an earlier plan,
``EncodeLabels(ScanTable)``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensor_engine.join.footprint import Footprint, footprints_of
from tensor_engine.join.requests import MAX_KEY_BITS
from tensor_engine.model import Aggregator, Field, KeySpace
from tensor_engine.plan.join_costs import ROWS
from tensor_engine.plan.nodes.base import UNBOUNDED, Node, Unary
from tensor_engine.sources import Source, is_in_memory, stream_watches
from tensor_engine.sources.views import reshaped

if TYPE_CHECKING:  # pyarrow is slow to load.
    from tensor_engine.grids.lookups import Lookup
    from tensor_engine.ingest.placed_rows import RowPlacer
    from tensor_engine.tables.source import TableSource

_CELL = Field(np.dtype("V16"))  # Plans estimate the size of a table with this in the place of each of its columns.

#: Some lookups, each with the axis of a variable for each of its dimensions, or None if the variable lacks that one.
LookupAxes: TypeAlias = Mapping["Lookup", tuple[int | None, ...]]


class ScanTable(Node):
    """The rows of a table, as Arrow record batches."""

    def __init__(self, table: "TableSource") -> None:
        super().__init__((), (table,), ROWS, None, 0, [_CELL] * len(table.schema))
        self.table, self.nnz = table, table.count
        self.max_entries = UNBOUNDED if table.count is None else table.count


@dataclass(frozen=True)
class Sampled:
    """A gridded variable that is read at a table's rows, with the `lookups` that turn coordinates into its indices."""

    name: str
    source: Source
    lookups: LookupAxes

    def axes(self, method: str | None = None) -> tuple[int, ...]:
        """Return the variable's axes that a table's coordinates index, or only those looked up by `method`."""
        own = (axes for lookup, axes in self.lookups.items() if method in (None, lookup.method))
        return tuple(sorted(axis for axes in own for axis in axes if axis is not None))


def variable_footprints(variables: Sequence[Sampled], room: int) -> tuple[list[Footprint], list[list[int]]]:
    """Group the variables that can share requests to their chunks, as long as a chunk of each fits in `room` bytes.

    Return a `Footprint` for each group, and the numbers of its variables. A scalar is read as a vector of one cell.
    """
    sources = [each.source if each.source.ndim else reshaped(each.source, (1,)) for each in variables]
    uses = [(each.axes() if each.source.ndim else (0,), None, each.axes("linear")) for each in variables]
    return footprints_of(sources, uses, room, [tuple(each.lookups.items()) for each in variables])


class Locate(Unary):
    """The values of gridded variables at the coordinates in each row of a table.

    The grids' coordinates take `coordinate_bytes` of memory. `outside` says what happens to a row that is off a grid.
    """

    input: ScanTable

    def __init__(self, rows: ScanTable, variables: Sequence[Sampled], coordinate_bytes: int, outside: str) -> None:
        self.variables, self.coordinate_bytes, self.outside = variables, coordinate_bytes, outside
        fields: dict[int, Field] = {}
        for footprint, group in zip(*variable_footprints(variables, 0), strict=True):
            if footprint.key_bits > MAX_KEY_BITS:
                raise ValueError(f"The variable {variables[group[0]].name!r} has too many cells. Sample a part of it.")
            fields |= {i: Field(dtype, footprint.row_shape) for i, dtype in zip(group, footprint.dtypes, strict=True)}
        columns = [fields[number] for number in range(len(variables))]
        super().__init__([rows], (variables, coordinate_bytes, outside), ROWS, None, 0, columns)
        self.max_entries, self.nnz = rows.max_entries, rows.nnz
        self.watches = list(stream_watches(rows.table.borrowed, "The table of points"))
        for variable in (each for each in variables if is_in_memory(each.source)):
            self.watches += stream_watches([variable.source], f"The variable {variable.name!r}")


class AttachColumns(Node):
    """The rows of a table with the values that were found for them, as record batches of `arrow_schema`."""

    def __init__(self, nodes: tuple[ScanTable, Locate], arrow_schema: Any) -> None:
        rows, values = nodes
        super().__init__(nodes, (arrow_schema,), ROWS, None, 0, [*rows.schema.columns, *values.schema.columns])
        self.arrow_schema, self.max_entries = arrow_schema, rows.max_entries
        self.nnz = None if values.outside == "drop" else rows.nnz


class EncodeLabels(Unary):
    """A table's rows with integer codes in place of their labels.

    The tensor's shape is known only from this result, so the result is the `Input` of a second plan.
    """

    def __init__(self, rows: ScanTable, placer: "RowPlacer") -> None:
        codes = [Field(np.dtype(np.uint32))] * len(placer.axes())
        super().__init__([rows], (placer,), ROWS, None, 0, [*codes, *placer.layout.fields])
        self.placer, self.max_entries = placer, rows.max_entries


class PlaceRows(Unary):
    """A table's rows as entries, whose keys may repeat. The labels of all axes must be known beforehand."""

    def __init__(self, rows: ScanTable, placer: "RowPlacer") -> None:
        space = KeySpace(axis.labels.length for axis in placer.axes() if axis.labels)
        super().__init__([rows], (placer,), space, None, 0, placer.layout.fields)
        self.placer, self.max_entries = placer, rows.max_entries


@dataclass(frozen=True)
class Measure:
    """Says which column of a table's entries gives one tensor its values, and how those of equal keys are combined."""

    #: The column that has the values. Without one, each entry counts as 1.
    column: int | None
    #: The column that tells which entries have a value, or None if all do.
    presence: int | None
    aggregator: Aggregator
    fill: np.generic


class Tally(Unary):
    """One of the tensors that `from_table` makes, by combining the values of the table's `entries` that share a key.

    ``measures[number]`` says which column has the values, and how they are combined. The node also lists the measures
    of the table's other tensors, so that all can share a pass or a sort.
    """

    def __init__(self, entries: Node, measures: Sequence[Measure], number: int) -> None:
        super().__init__([entries], (measures, number), entries.space, measures[number].fill, entries.max_entries)
        self.measures, self.number, self.order = measures, number, self.row_major
