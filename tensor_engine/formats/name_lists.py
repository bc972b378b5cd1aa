"""Labels in text files beside a tensor, with a line for each position: those of 10x Genomics, and FROSTT's .map."""

import glob
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensor_engine import labels
from tensor_engine.errors import FormatError
from tensor_engine.labels import Arrays, Axis, LabelTable, pa, pc
from tensor_engine.runtime import Engine
from tensor_engine.storage import File
from tensor_engine.tables.text.lines import Place, Text

_MAP = re.compile(r"(?i)(?:(.*)[._-])?mode[-_]?(\d+)(?:[-_.](.+?))?\.map(?:\.(?:gz|bz2|xz|zst))?")


def _lines(text: Text, memory: int) -> Iterator[tuple[int, Any]]:
    """Each chunk's offset and lines. Blank lines at the end of the file are left out, and any others are labels."""
    blank, after_return = 0, False
    for offset, data in text.chunks(min(2**20, max(2**8, memory // 256))):
        content = text.decode(offset, data).removeprefix("\ufeff" * (not offset)).removeprefix("\n" * after_return)
        after_return, content = content.endswith("\r"), "\n" * blank + re.sub("\r\n?", "\n", content)
        body = content.rstrip("\n")
        blank = len(content) - len(body) - bool(body)
        if body:
            yield offset, pc.split_pattern(pa.array([body], pa.large_string()), "\n").flatten()


def read_lines(file: File, names: Sequence[str | None], engine: Engine, *, has_tabs: bool = False) -> LabelTable:
    """Whole lines, or with `has_tabs` as many of their first cells as there are `names` and cells in the first line."""
    text = Text.of(file)
    first = next(text.lines(), None)
    names = names[: first.text.count("\t") + 1 if first else None]

    def rows() -> Iterator[Arrays]:
        for offset, lines in _lines(text, engine.memory):
            if not has_tabs:
                yield [lines]
                continue
            cells = pc.split_pattern(lines, "\t")
            if (is_short := pc.list_value_length(cells).to_numpy() < len(names)).any():
                problem = f"the line has fewer than {len(names)} cells between tabs. Correct it."
                raise text.error(Place(offset, int(is_short.argmax())), problem)
            yield [pc.list_element(cells, place) for place in range(len(names))]

    return labels.spooled(engine, [labels.column_of_type(name, pa.large_string()) for name in names], rows())


def files_beside(file: File, pattern: str) -> list[File]:
    folder = posixpath.dirname(file.path or file.location)
    return File(posixpath.join(glob.escape(folder) if file.path else folder, pattern), file.options).expand()


def frostt_axes(file: File, shape: Sequence[int], engine: Engine) -> list[Axis]:
    """From files such as mode-1-users.map, whose names may start with the tensor's. They may be longer than `shape`."""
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
        axes[mode - 1] = Axis(name, read_lines(other, [None], engine))
        if (count := axes[mode - 1].labels.length) < shape[mode - 1]:  # type: ignore[union-attr]
            raise FormatError(
                f"{other} has {count:,} lines, but mode {mode} of {file} has {shape[mode - 1]:,} indices."
            )
    return axes
