"""Reading the description of a pandas or dask frame's index from the metadata of an Arrow schema."""

import json
import re
from dataclasses import dataclass
from typing import Any

#: pandas and dask use these names for an index that has no name, or whose name a column has taken.
_PLACEHOLDER = re.compile(r"__index_level_\d+__|__null_dask_index__")


def is_placeholder(name: Any) -> bool:
    return isinstance(name, str) and bool(_PLACEHOLDER.fullmatch(name))


def noted(schema: Any, key: bytes) -> dict[str, Any]:
    """Return the JSON object under `key` in a schema's metadata, or an empty dict if there is none."""
    try:
        return dict(json.loads((schema.metadata or {})[key]))
    except (KeyError, TypeError, ValueError):
        return {}


@dataclass(frozen=True)
class PandasIndex:
    #: This maps the column that holds each named level to the level's name. The two differ if the name was taken.
    levels: dict[str, str]
    #: These are the numbers of a named RangeIndex, which no column holds.
    numbers: range | None
    #: These are the columns of the frame that was written, in their order.
    written: list[str]

    @classmethod
    def of(cls, schema: Any) -> "PandasIndex":
        """Read the index's description from a schema's metadata.

        The format is in "Storing pandas DataFrame objects in Apache Parquet format", in pandas' developer guide.
        """
        metadata, levels, numbers = noted(schema, b"pandas"), {}, None
        try:
            names = {str(each.get("field_name", each["name"])): each["name"] for each in metadata.get("columns", [])}
            for level in metadata.get("index_columns", []):
                is_range = isinstance(level, dict)
                name = level["name"] if is_range else names.get(level, level)
                if name not in (None, "") and not is_placeholder(name):
                    name = str(tuple(name) if isinstance(name, list) else name)
                    if is_range:
                        numbers = range(level["start"], level["stop"], level["step"])
                        level = "__index_level_0__" if name in schema.names else name
                    levels[level] = name
        except (AttributeError, KeyError, TypeError, ValueError):  # pandas did not write this metadata.
            return cls({}, None, [])
        return cls(levels, numbers, list(names))


def with_stored_index(schema: Any, level: str) -> Any:
    """Return a schema in which a named RangeIndex is the column `level`, as if it had been written with index=True."""
    import pyarrow as pa

    notes = noted(schema, b"pandas")
    described = {"field_name": level, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    notes["columns"] = [*notes.get("columns", []), {"name": notes["index_columns"][0]["name"], **described}]
    notes["index_columns"] = [level]
    schema = schema if level in schema.names else schema.append(pa.field(level, pa.int64()))
    return schema.with_metadata({**schema.metadata, b"pandas": json.dumps(notes)})
