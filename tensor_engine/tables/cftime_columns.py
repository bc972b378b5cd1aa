"""Columns of cftime's dates, for which Arrow has no type."""

from typing import Any

from tensor_engine.sources import is_instance


def holds_cftime(column: Any) -> bool:
    """Return whether the first value that is not missing in a list, an array or a pandas column is a cftime date."""
    if not isinstance(column, list | tuple) and str(getattr(column, "dtype", None)) != "object":
        return False
    present = (each for each in getattr(column, "values", column) if each is not None and not isinstance(each, float))
    return is_instance(next(present, None), "cftime", "datetime")


def cftime_as_text(column: Any) -> Any:
    """Convert a column of cftime's dates to ISO text. Return any other column as it is."""
    if not holds_cftime(column):
        return column
    values = getattr(column, "values", column)
    return [each.isoformat() if is_instance(each, "cftime", "datetime") else None for each in values]
