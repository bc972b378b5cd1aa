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
    """Return a list of one phrase that describes the comments above a text's first row, or an empty list if none.

    The phrase is for a message about what replacing the file would lose.
    """
    if not (found := _top(text)[0]):
        return []
    return [f"the comment {found[0][:60]!r}" + f" and {len(found) - 1} more" * (len(found) > 1)]


def columns(text: Text) -> list[str]:
    """Return the cells of the first row of a .csv or .tsv file, or an empty list for a file with another suffix.

    The cells show which columns replacing the file would lose. Files with other suffixes are written without a header,
    so their further columns may just be the axes of another tensor.
    """
    if suffix_of(text.content.file)[0] not in (".csv", ".tsv"):
        return []
    row = _top(text)[1]
    delimiter = max(",;\t", key=row.count)
    return next(csv.reader([row], delimiter=delimiter)) if delimiter in row else row.split()
