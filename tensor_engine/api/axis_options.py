"""The options of `from_table` that say how the values of a column become the positions of an axis."""

import copy
import datetime
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor_engine.labels import is_frequency, listed, pa, table_axes
from tensor_engine.labels.table_axes import TableAxis
from tensor_engine.tables.options import Role

if TYPE_CHECKING:
    from tensor_engine.tables.source import Partitions


def _groups(shared: Any, dims: Sequence[str]) -> list[list[str]]:
    """Check the option `shared` of `from_table`, and return the columns `dims` in groups that share their labels.

    A column that shares with no other is a group by itself.
    """
    given = [] if shared is None else list(shared) if isinstance(shared, list | tuple | set) else [shared]
    given = [given] if given and not any(isinstance(each, list | tuple | set) for each in given) else given
    names = [str(name) for each in given if isinstance(each, list | tuple | set) and len(each) > 1 for name in each]
    if len(names) < 2 * len(given) or len(set(names)) < len(names) or not set(names) <= set(dims):
        raise ValueError(
            "shared must be a tuple of two or more of the dims, such as ('src', 'dst'), or a list of such tuples, with "
            f"no column twice; got {shared!r:.200}. The dims are {listed(dims)}."
        )
    groups = [[dim for dim in dims if dim in set(map(str, each))] for each in given]
    return groups + [[dim] for dim in dims if dim not in names]


class AxisOptions:
    """Checks the options of `from_table` for its axes before the table is read, and later makes those axes."""

    def __init__(self, dims: Sequence[str], labels: Any, bins: Any, period: Any, shared: Any, unknown: str) -> None:
        if unknown not in ("raise", "drop"):
            raise ValueError(f"unknown must be 'raise' or 'drop'; got {unknown!r}.")
        self._dims, self.groups, self._drops_others = dims, _groups(shared, dims), unknown == "drop"
        self._labels, self._bins = self._by_group(labels, "labels"), self._by_group(bins, "bins")
        self._periods = self._by_group(period, "period")
        if both := self._labels.keys() & self._bins.keys():
            raise ValueError(f"{min(both)!r} has both labels and bins. Give one of them.")
        for dim in self._periods:
            if dim not in self._bins or is_frequency(self._bins[dim]):
                raise ValueError(f"period= is for bins between edges, and {dim!r} has none. Give its edges with bins=.")

    def _by_group(self, given: Mapping[Any, Any] | None, option: str) -> dict[str, Any]:
        """Return an option's settings, keyed by the first column of each group that shares its labels."""
        if not (given is None or isinstance(given, Mapping)):
            raise TypeError(
                f"{option} must be a dict by column, such as {{{self._dims[0]!r}: ...}}; got {given!r:.80}."
            )
        firsts, found = {dim: group[0] for group in self.groups for dim in group}, dict[str, Any]()
        for dim, setting in (given or {}).items():
            if str(dim) not in firsts:
                raise ValueError(f"{option} has {dim!r}, which is not among dims: {listed(self._dims)}.")
            if setting is not None and not _is_same(found.setdefault(firsts[str(dim)], setting), setting):
                raise ValueError(f"{dim!r} shares its labels with another column. Give {option} for only one of them.")
        return found

    def _role(self, dim: str) -> Role:
        if is_frequency(self._bins.get(dim)):
            return "local time"
        if dim not in self._bins and dim not in self._labels:
            return "key"
        given = self._bins.get(dim, self._labels.get(dim))
        example = next(iter(given), None) if isinstance(given, Collection) else None
        example = getattr(example, "left", example) if dim in self._bins else example
        if isinstance(example, datetime.date | np.datetime64) or (dim in self._bins and isinstance(example, str)):
            return "time" if getattr(example, "tzinfo", None) else "local time"
        if isinstance(example, numbers.Real) and not isinstance(example, np.timedelta64):
            return "number"
        return "name" if isinstance(example, str) else "key"

    def roles(self) -> dict[str, Role]:
        """Return the kind of value, such as a number or a time, that each axis's column is parsed as in a text file."""
        return {dim: self._role(group[0]) for group in self.groups for dim in group}

    def _group_axes(self, fields: Sequence[Any], partitions: "Partitions", memory: int) -> list[TableAxis]:
        """Return a `TableAxis`, which maps values to positions, for each of the Arrow `fields` that share their labels.

        The table's `partitions` are read only to find the categories of an ordered categorical column.
        """
        from tensor_engine.tables.source import BatchRequest

        dim, common = fields[0].name, table_axes.common_field(fields)
        if dim in self._labels:
            return [table_axes.GivenAxis(field, self._labels[dim], self._drops_others, memory) for field in fields]
        if dim in self._bins and not is_frequency(edges := self._bins[dim]):
            period = self._periods.get(dim)
            return [table_axes.BinnedAxis(field, edges, period, self._drops_others, memory) for field in fields]
        axis: TableAxis | None = table_axes.PeriodicAxis(common, self._bins[dim]) if dim in self._bins else None
        if axis is None and pa.types.is_dictionary(common.type) and common.type.ordered:
            batches = (batch for each in partitions(2**16) for batch in each.read(BatchRequest(2**10, 2**16, [dim])))
            axis = next((table_axes.OrderedAxis(common, batch.column(0).dictionary, memory) for batch in batches), None)
        axis = axis or table_axes.DistinctAxis(common)
        axes = [copy.copy(axis) for _ in fields]
        for each, field in zip(axes, fields, strict=True):
            each.dim = field.name
        return axes

    def axes(self, fields: Sequence[Any], partitions: "Partitions", memory: int) -> list[TableAxis]:
        """Return a `TableAxis`, which maps a column's values to positions, for each axis's Arrow field in `fields`."""
        by_dim, made = dict(zip(self._dims, fields, strict=True)), dict[str, TableAxis]()
        for group in self.groups:
            for axis in self._group_axes([by_dim[dim] for dim in group], partitions, memory):
                axis.shared, made[axis.dim] = group[0] if group[1:] else None, axis
        return [made[dim] for dim in self._dims]


def _is_same(first: Any, second: Any) -> bool:
    if first is second or is_frequency(first) or not (hasattr(first, "__len__") and hasattr(second, "__len__")):
        return first is second or bool(first == second)
    return list(first) == list(second)
