"""The options that say how a table is read. Every function that takes a table takes the same ones."""

import operator
import re
from dataclasses import dataclass
from typing import TypedDict


class TextKeywords(TypedDict, total=False):
    """The fields of `TextOptions`, as the keyword arguments of a public function."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    skip_rows: int | None
    encoding: str | None


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """How a table in text is laid out. Where an option is None, the file decides."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ','; got {self.decimal!r}.")
        mark = self.delimiter
        if mark is not None and (not mark or mark.isalnum() or re.search(r'[\d\r\n"]|\\s', mark)):
            raise ValueError(
                "delimiter must be the characters between cells, such as ',', '\\t' or '::', or ' ' for any run of "
                f"spaces and tabs; got {mark!r}."
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding must be a name such as 'latin-1' or 'cp932'; got {self.encoding!r}.") from None
        if self.header not in (None, True, False):
            raise TypeError(f"header must be True, False or None; got {self.header!r}. To skip lines, use skip_rows=.")
        if self.skip_rows is not None and operator.index(self.skip_rows) < 0:
            raise ValueError(f"skip_rows must not be negative; got {self.skip_rows}.")
