"""Reads labels from text files beside a tensor, with a line for each position: 10x's lists, and FROSTT's .map."""

import csv
import glob
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensor_engine import labels
from tensor_engine.errors import FormatError
from tensor_engine.labels import Arrays, Axis, LabelTable, pa, pc
from tensor_engine.runtime import DriverShare, Engine
from tensor_engine.storage import File
from tensor_engine.tables.text.lines import Place, Text

_MAP = re.compile(r"(?i)(?:(.*)[._-])?mode[-_]?(\d+)(?:[-_.](.+?))?\.map(?:\.(?:gz|bz2|xz|zst))?")
_TOP_LINES = 100  # These tell how a list is laid out.
#: R and pandas give these names to unnamed columns. They are not a header if similar names follow.
_MADE_HEADER = re.compile(r"\t?(x|V1(\tV\d+)*|0(\t\d+)*)")


def _lines(text: Text, memory: int) -> Iterator[tuple[int, Any]]:
    """Read a text in pieces, and yield each piece's byte offset and its lines as an Arrow array of strings.

    Blank lines at the end of the text are left out, and other blank lines are kept.
    """
    blank, after_return = 0, False
    fitting = DriverShare.BLOCK.of(memory) // 16  # Text may take 16 times its size once it is split into lines.
    for offset, data in text.chunks(min(2**20, max(2**8, fitting))):
        content = text.decode(offset, data).removeprefix("\ufeff" * (not offset)).removeprefix("\n" * after_return)
        after_return, content = content.endswith("\r"), "\n" * blank + re.sub("\r\n?", "\n", content)
        body = content.rstrip("\n")
        blank = len(content) - len(body) - bool(body)
        if body:
            yield offset, pc.split_pattern(pa.array([body], pa.large_string()), "\n").flatten()


def _table(rows: Iterator[Arrays], names: Sequence[str | None], engine: Engine) -> LabelTable:
    return labels.spooled(engine, [labels.column_of_type(name, pa.large_string()) for name in names], rows)


def read_lines(file: File, engine: Engine) -> LabelTable:
    """Read a text file into a table of labels with one column, in which each whole line is a label."""
    return _table(([lines] for _, lines in _lines(Text.of(file), engine.memory)), [None], engine)


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # A cell is beyond that module's limit.
        return next(csv.reader([line], delimiter=delimiter)) or [""]
    return line.split(delimiter)


def _are_numbered(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether rows begin with their numbers, as pandas counts them from 0 and R from 1."""
    firsts = [row[0] if row[1:] else "" for row in rows]
    return bool(rows) and any(firsts == [str(start + number) for number in range(len(rows))] for start in (0, 1))


@dataclass(frozen=True)
class NameList:
    """A text file that names the positions of a tensor's axis, one on each line, such as 10x Genomics' barcodes.tsv.

    A line may have several columns. R and pandas may have added quotes, row numbers and a header.
    """

    text: Text
    delimiter: str
    has_header: bool
    #: These are the cells of the first lines below the header.
    top: Sequence[Sequence[str]]

    @classmethod
    def of(cls, file: File) -> "NameList":
        text = Text.of(file)
        lines = "\n".join(line.text for line in itertools.islice(text.lines(), _TOP_LINES)).rstrip("\n").split("\n")
        delimiter = "\t"
        for other in "" if "\t" in lines[-1] else ", ":  # R's write.csv and write.table use these.
            if f'"{other}"' in lines[-1] or (lines[2:] and _are_numbered([_cells(each, other) for each in lines[1:]])):
                delimiter = other
                break
        first, *rest = rows = [_cells(line, delimiter) for line in lines]
        has_header = bool(rest) and (
            len(first) == len(rest[0]) - 1  # R gives the column of row names no name.
            or (_are_numbered(rest) and not _are_numbered(rows) and (len(rest) > 1 or not first[0]))
            or (bool(_MADE_HEADER.fullmatch("\t".join(first))) and not re.fullmatch(r"V?\d+|.", rest[0][-1]))
        )
        return cls(text, delimiter, has_header, rest if has_header else rows)

    @property
    def is_numbered(self) -> bool:
        return _are_numbered(self.top)

    def _rows(self, places: Sequence[int], memory: int) -> Iterator[Arrays]:
        skipped = int(self.has_header)
        for offset, lines in _lines(self.text, memory):
            if pc.any(pc.match_substring(lines := lines[skipped:], '"')).as_py():
                split = [_cells(line, self.delimiter) for line in lines.to_pylist()]
                cells = pa.array(split, pa.list_(pa.large_string()), memory_pool=labels.pool())
            else:
                cells = pc.split_pattern(lines, self.delimiter)
            if (is_short := pc.list_value_length(cells).to_numpy() <= max(places)).any():
                problem = (
                    f"the line has fewer than {max(places) + 1} cells separated by {self.delimiter!r}. Correct it."
                )
                raise self.text.error(Place(offset, skipped + int(is_short.argmax())), problem)
            skipped = 0
            yield [pc.list_element(cells, place) for place in places]

    def columns(self, start: int, names: Sequence[str | None], engine: Engine) -> LabelTable:
        """Read the file's columns from the number `start` on into a label table, and call them `names`.

        Names for which the first line has no cell are left out.
        """
        names = names[: len(self.top[0]) - start]
        return _table(self._rows(range(start, start + len(names)), engine.memory), names, engine)

    def regions(self, engine: Engine) -> LabelTable:
        """Return the lines of a BED file as names such as chr1:100-200."""
        colon, dash = (pa.scalar(mark, pa.large_string()) for mark in ":-")
        join, start = pc.binary_join_element_wise, int(self.is_numbered and len(self.top[0]) > 3)
        rows = self._rows(range(start, start + 3), engine.memory)
        return _table(([join(name, join(low, high, dash), colon)] for name, low, high in rows), [None], engine)


def files_beside(file: File, pattern: str) -> list[File]:
    folder = posixpath.dirname(file.path or file.location)
    return File(posixpath.join(glob.escape(folder) if file.path else folder, pattern), file.options).expand()


def frostt_axes(file: File, shape: Sequence[int], engine: Engine) -> list[Axis]:
    """Return a tensor's axes, with labels from files beside it such as mode-1-users.map.

    The names of those files may start with the tensor's name. They may have more lines than `shape` needs.
    """
    stem, found = re.sub(r"(?i)\.(tns|sptensor)(\.\w+)?$", "", file.name), dict[int, list[tuple[bool, File, str]]]()
    for other in files_beside(file, "*.map*"):
        if (match := _MAP.fullmatch(other.name)) and match[1] in (None, stem):
            found.setdefault(int(match[2]), []).append((match[1] is None, other, match[3] or f"mode_{match[2]}"))
    axes = [Axis()] * len(shape)
    for mode, candidates in found.items():
        (_, other, name), *others = [each for each in candidates if not each[0]] or candidates
        if others or not 1 <= mode <= len(shape):
            problem = f"{others[0][1].name} is for that mode too" if others else f"the modes are 1 to {len(shape)}"
            raise FormatError(f"{other} names mode {mode} of {file}, but {problem}. Move it, or read without labels.")
        axes[mode - 1] = Axis(name, read_lines(other, engine))
        if (count := axes[mode - 1].labels.length) < shape[mode - 1]:  # type: ignore[union-attr]
            raise FormatError(
                f"{other} has {count:,} lines, but mode {mode} of {file} has {shape[mode - 1]:,} indices. "
                "Complete the list, or read without labels."
            )
    return axes
