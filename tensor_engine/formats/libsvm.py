"""libsvm and SVMlight text: a line for each row, with its labels and then `feature:value` pairs."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import Entries, Request
from tensor_engine.formats.text.reading import undeclared_kind
from tensor_engine.formats.text.spool import SpoolReader, TextSpool, rebased
from tensor_engine.labels import Axis, LabelTable, column_of_type, pa, spooled
from tensor_engine.model import MAX_AXIS_SIZE, Array
from tensor_engine.runtime import DriverShare, Engine, MinMemory, ScratchDir
from tensor_engine.storage import File
from tensor_engine.tables.arrow import compute as pc
from tensor_engine.tables.partitions import partition_keys
from tensor_engine.tables.text.cells import BrokenRow, Cells, characters, matches
from tensor_engine.tables.text.layout import SPACES, TextLayout, content
from tensor_engine.tables.text.lines import LONGEST_LINE, Text
from tensor_engine.tables.text.parser import Parser, chunk_bytes
from tensor_engine.tables.text.rows import split_lines

_LABELS = r"(?i)^([-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf),?)+$"
_ROW = re.compile(r"\s*([-+.,\deE]+)?(\s+qid:\d+)?((?:(?:^|\s+)\d+:[-+.\w]+)*)\s*(#.*)?")
_START = r"^(?:(?P<target>[^\s:]+)(?:\s+|$))?(?:qid:(?P<qid>\d+))?"
_EXPANSION = 24  # Parsing a line takes this many times the line's size in memory.


def resembles(text: Text, request: Request) -> bool:
    """Return whether a text's first lines look like libsvm, which has a label and then index:value pairs on each.

    Some line must have two pairs, as one could be a time of day. The result is False if the caller picked columns.
    """
    if request.picks_columns:
        return False
    heads = (line.text[:1000] for line in itertools.islice(content(text.lines()), 8))
    rows = [_ROW.fullmatch(head if len(head) < 1000 else head.rpartition(" ")[0]) for head in heads]
    return all(rows) and any(row and row[3].count(":") > 1 for row in rows)


def _lines(text: Text, offset: int, data: bytes) -> Any:
    """Split a chunk of text into lines without their comments. The lines that are not empty are the rows."""
    lines = split_lines(text.decode(offset, data))
    return pc.ascii_trim(pc.replace_substring_regex(lines, "#.*", "") if b"#" in data else lines, " \t\v\f\x1a")


class _Parser(Parser):
    @property
    def need(self) -> MinMemory:
        return self.text.need + MinMemory(_EXPANSION * self.text.longest_line, f"the lines of {self.text}")

    def _parse(self, offset: int, data: bytes) -> list[Array]:
        lines = _lines(self.text, offset, data)
        numbers = np.flatnonzero(pc.binary_length(lines).to_numpy())
        words = pc.ascii_split_whitespace(pc.take(lines, numbers))
        rows, words = pc.list_parent_indices(words).to_numpy(), words.flatten()
        halves = pc.split_pattern(words, ":")
        offsets = halves.offsets.to_numpy()
        is_pair = np.diff(offsets) == 2
        with self._reporting(offset, lambda word: numbers[rows[word]]):
            others = np.flatnonzero(~is_pair)
            is_first = (others == 0) | (rows[others - 1] != rows[others])
            if len(wrong := others[~(is_first & matches(pc.take(words, others), _LABELS))]):
                problem = "is neither a label nor a pair such as 3:0.5. Correct the line, or skip it with skip_rows="
                raise BrokenRow(wrong[0], f"{words[wrong[0]].as_py()[:60]!r} {problem}.")
        if b"id:" in characters(words):
            is_pair &= ~matches(words, r"^[qs]id:\d+$")
        above, self.height = self.height, self.height + len(numbers)
        if not len(pairs := np.flatnonzero(is_pair)):
            return []
        rows, starts = rows[pairs], offsets[pairs]
        with self._reporting(offset, lambda pair: numbers[rows[pair]]) as marks:
            features = Cells(pc.take(halves.values, starts), self.layout, marks, axis=1)
            columns = [above + rows, features.whole()]
            if self._outside(columns) is not None:
                self._refuse_outside(features, columns[1], 1)
            return [*columns, Cells(pc.take(halves.values, starts + 1), self.layout, marks).values(self.kind)]


def _parser(text: Text, request: Request) -> _Parser:
    skipped = list(itertools.islice(text.lines(), request.skip_rows or 0))
    comments = itertools.takewhile(lambda line: line.text.startswith("#"), text.lines())
    # scikit-learn states the first index in a comment, if it is asked to write one.
    base = int(not any("Column indices are zero-based" in line.text for line in comments))
    bases = (0, (request.bases(2) or (0, base))[1])
    layout = TextLayout(skipped[-1].end if skipped else 0, SPACES, 3, (0, 1), (2,), line_bytes=12)
    limits = None if request.shape is None else (MAX_AXIS_SIZE, request.shape[1])
    return _Parser(text, layout, undeclared_kind(request), bases, limits).primed()


def _targets(parsers: Sequence[_Parser], engine: Engine) -> LabelTable:
    """Read the label at the start of each row, and return them as a table.

    The column `target` holds floats, or text such as "1,3" if any row has several labels. There is a column `qid` if
    any row has one.
    """
    has = {"lists": False, "qid": False}

    def texts() -> Iterator[list[Any]]:
        size = chunk_bytes(DriverShare.WORKING.of(engine.memory))
        for parser in parsers:
            for offset, data in parser.text.chunks(size, parser.layout.start):
                lines = _lines(parser.text, offset, data)
                found = pc.extract_regex(pc.filter(lines, pc.not_equal(lines, "")), _START).flatten()
                target, query = (pc.cast(pc.if_else(pc.equal(each, ""), None, each), "large_utf8") for each in found)
                has["lists"] |= bool(pc.any(pc.match_substring(target, ",")).as_py())
                has["qid"] |= query.null_count < len(query)
                yield [target, query]

    table = spooled(engine, [column_of_type(None, pa.large_string())] * 2, texts())
    kinds = {"target": pa.large_string() if has["lists"] else pa.float64()} | (
        {"qid": pa.int64()} if has["qid"] else {}
    )
    rows = (list(map(pc.cast, arrays, kinds.values())) for _, arrays in table.stretches(engine.memory))
    return spooled(engine, list(itertools.starmap(column_of_type, kinds.items())), rows)


def _check_unpartitioned(files: Sequence[File]) -> None:
    """Raise if files lie in different partition folders, such as day=1 and day=2, whose keys would be lost."""
    if any(partition_keys(file) != partition_keys(files[0]) for file in files):
        folder = next(folder for file in files for folder in file.folders if "=" in folder)
        raise FormatError(
            f"{files[0]} is partitioned into folders such as {folder}, whose names are not read as a column. "
            "Read each folder by itself with the same shape=, and join the tensors with te.stack or te.concatenate."
        )


def read(texts: Sequence[Text], request: Request, engine: Engine, area: ScratchDir) -> Entries:
    """Read libsvm files as one matrix. The rows of several files follow each other, as Spark writes them."""
    _check_unpartitioned([text.content.file for text in texts])
    request.allow("libsvm", "index_base", "skip_rows")
    request.check_rank(2, texts[0])
    longest = max(min(LONGEST_LINE, DriverShare.CHUNK.of(engine.memory)), DriverShare.LIBSVM_LINE.of(engine.memory))
    parsers = [_parser(replace(text, longest_line=longest), request) for text in texts]
    if len({parser.bases for parser in parsers}) > 1:
        raise FormatError(f"{texts[0]} and the files beside it disagree about the first index. Give index_base=.")
    spool, bases = TextSpool(engine, area, parsers), parsers[0].bases or ()
    shape = spool.survey.height, spool.survey.greatest[1] - bases[1] + 1 if spool.survey.count else 0
    if request.shape is None and not shape[0]:
        raise FormatError(f"{texts[0]} holds no rows, so it has no shape. If it should be empty, give shape=.")
    if request.shape is not None and shape[0] > request.shape[0]:
        raise FormatError(f"{texts[0]} has {shape[0]} rows, but shape= has {request.shape[0]}. Correct shape=.")
    axes = [Axis("sample", None, _targets(parsers, engine)), Axis("feature")] if request.labels else []
    return Entries(SpoolReader(spool, partial(rebased, bases, spool.dtype), spool.dtype), shape, axes=axes)
