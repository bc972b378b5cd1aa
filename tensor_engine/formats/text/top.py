"""What the top of a text file holds besides entries, which would be lost if the file were replaced."""

import csv
import itertools

from tensor_engine.formats.signatures import suffix_of
from tensor_engine.tables.text.lines import Text


def _top(text: Text) -> tuple[list[str], str]:
    """Return the comments above the first row, and that row."""
    found: list[str] = []
    for line in (each.text.strip() for each in itertools.islice(text.lines(), 1000)):
        if line and not line.startswith(("%", "#")):
            return found, line
        if (comment := line.lstrip("%# ")) and not line.lower().startswith("%%matrixmarket"):
            found.append(comment)
    return found, ""


def comments(text: Text) -> list[str]:
    """Return a phrase for the comments above the first row, if there are any."""
    if not (found := _top(text)[0]):
        return []
    return [f"the comment {found[0][:60]!r}" + f" and {len(found) - 1} more" * (len(found) > 1)]


def columns(text: Text) -> list[str]:
    """Return the cells of the first row of a file that is named as CSV or TSV.

    Under any other name, text is written without a header, so more columns may be a tensor of ours with more axes.
    """
    if suffix_of(text.content.file)[0] not in (".csv", ".tsv"):
        return []
    row = _top(text)[1]
    delimiter = max(",;\t", key=row.count)
    return next(csv.reader([row], delimiter=delimiter)) if delimiter in row else row.split()
