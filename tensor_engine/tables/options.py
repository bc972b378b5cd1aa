"""The options that say how a table is read. Every function that takes a table takes the same ones."""

import datetime
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

from tensor_engine.errors import CoordinateError
from tensor_engine.labels import pa, pd
from tensor_engine.tables.names import as_spelled, listed
from tensor_engine.tables.pandas_index import is_placeholder


class TextKeywords(TypedDict, total=False):
    """These are the fields of `TextOptions`, as the keyword arguments of a public function."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    skip_rows: int | None
    encoding: str | None


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """These options say how a table in text is laid out. An option that is None is detected from the file."""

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

    @classmethod
    def of(cls, keywords: TextKeywords) -> "TextOptions":
        """Make options from the extra keyword arguments of a public function. Raise TypeError for an unknown one."""
        if unknown := [name for name in keywords if name not in TextKeywords.__annotations__]:
            known = ", ".join(f"{name}=" for name in TextKeywords.__annotations__)
            raise TypeError(f"There is no option {unknown[0]}=. The options for reading text are {known}.")
        return cls(**keywords)

    def refuse(self, what: object) -> None:
        """Raise if any option is set, because the input, `what`, is not text."""
        for name in TextKeywords.__annotations__:
            if getattr(self, name) is not None:
                raise ValueError(f"{name}= has no meaning for {what}. Leave it out.")


#: A role says what a column is used for, which decides how its text is read. A key stays as typed unless it prints back
#: the same as a number. A name is never read as a number, and text is not read as a date either. A local time is binned
#: by its own clock.
Role: TypeAlias = Literal["key", "name", "text", "number", "time", "local time"]


def _arrow_type(name: str, given: Any) -> Any:
    """Convert an entry of `types=` to an Arrow type. The format of a time stays a string."""
    if isinstance(given, pa.DataType) or (isinstance(given, str) and "%" in given):
        return given
    try:
        dtype = pd.api.types.pandas_dtype("M8[us]" if given is datetime.datetime else given)
        if dtype.kind in "OU":
            return pa.string()
        return pa.array(pd.Series([], dtype="M8[us]" if dtype == "M8" else dtype)).type
    except (TypeError, ValueError, pa.ArrowException):
        raise TypeError(
            f"types[{name!r}] must be a type such as str, int or 'float32', or the format of a time such as "
            f"'%d/%m/%Y'; got {given!r}."
        ) from None


class Reading:
    """The caller's options for reading a table: the columns, their `types`, the time zone and the layout of text.

    `roles` maps each wanted column to its use, such as "number" or "time", which decides how its text is parsed. Unless
    `is_whole` is true, only those columns are read, and they must exist. Each list in `alike` names columns that must
    get the same type. Names match the table's in any letter case.
    """

    def __init__(
        self,
        roles: Mapping[str, Role | Callable[[], Role]],
        text: TextOptions,
        types: Mapping[Any, Any] | None = None,
        timezone: Any = None,
        *,
        is_whole: bool = False,
        alike: Sequence[Sequence[str]] = (),
    ) -> None:
        if not (types is None or isinstance(types, Mapping)):
            raise TypeError(f"types must be a dict by column, such as {{'user': str}}; got {types!r:.80}.")
        try:
            self.timezone = None if timezone is None else pa.scalar(pd.Timestamp(0, tz=timezone)).type.tz
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"timezone must be a name such as 'Asia/Tokyo' or 'UTC'; got {timezone!r}.") from None
        self.types = {str(name): _arrow_type(str(name), given) for name, given in (types or {}).items()}
        self.roles, self.text, self.is_whole, self._alike = roles, text, is_whole, alike

    def type(self, name: str) -> Any:
        """Return the Arrow type or the time format that the caller gave in `types=` for a column, or None.

        A type that was given for another column also counts, if the two must get the same type.
        """
        given = (self.types.get(as_spelled(list(self.types), each)) for each in self._group(name))
        return next((kind for kind in given if kind is not None), None)

    def role(self, name: str) -> Role:
        role, kind = self.roles.get(as_spelled(list(self.roles), name), "key"), self.type(name)
        role = role() if callable(role) else role
        if kind is None:
            return role
        if isinstance(kind, str) or pa.types.is_temporal(kind):
            return "local time" if role == "local time" and not getattr(kind, "tz", None) else "time"
        return "number" if pa.types.is_primitive(kind) else "text"

    def is_quantity(self, name: str) -> bool:
        """Return whether every cell of a column must be a number or a time."""
        return self.role(name) in ("number", "time", "local time")

    def _group(self, name: str) -> Sequence[str]:
        return next((group for group in self._alike if as_spelled(group, name) in group), [name])

    def leader(self, name: str) -> str:
        """Return the first of the group of columns that must share a type with `name`, or `name` if it has none."""
        return self._group(name)[0]

    def used(self, names: Sequence[str]) -> list[str]:
        """Return the names among a table's columns, `names`, that are read."""
        wanted = {as_spelled(names, name) for name in self.roles}
        return [name for name in names if self.is_whole or name in wanted]

    def check_present(self, names: Sequence[str], label: str, is_narrowed: bool = False) -> None:
        """Raise if a wanted column is not among `names` exactly once, or if `types=` names an unknown column.

        `is_narrowed` says that the columns that are not read may already have been dropped from `names`.
        """
        for name in () if self.is_whole else self.roles:
            if (count := list(names).count(as_spelled(names, name))) != 1:
                problem = "Several columns are named" if count else "There is no column"
                shown = listed([each for each in names if not is_placeholder(each)])
                raise CoordinateError(f"{problem} {name!r} in {label}. Its columns are {shown}.")
        for name in self.types:
            if as_spelled(names, name) not in names and (self.is_whole or not is_narrowed):
                raise CoordinateError(f"types= names {name!r}, but the columns of {label} are {listed(names)}.")
