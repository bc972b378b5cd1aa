"""Reads and writes the sptensor text format of Tensor Toolbox, pyttb and GenTen."""

import itertools
from typing import BinaryIO

from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.formats.text import reading
from tensor_engine.formats.text.spool import TextSpool
from tensor_engine.formats.text.writing import write_lines
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.tables.text.layout import SPACES, TextLayout, content
from tensor_engine.tables.text.lines import Place, Text
from tensor_engine.tables.text.parser import Parser
from tensor_engine.tensor import BaseTensor

_BASES = {"indices-start-at-zero": 0, "indices-start-at-one": 1}
_DENSE = ("tensor", "matrix", "ktensor")


def recognises(text: Text, request: Request) -> bool:
    """Return whether a text is in one of the formats of MATLAB's Tensor Toolbox.

    Dense formats count too, so that `read` can refuse them clearly.
    """
    words = [line.text.lower().split() or [""] for line in itertools.islice(content(text.lines()), 2)]
    if len(words) == 2 and len(words[0]) == len(words[1]) == 1 and words[0][0] in _DENSE and words[1][0].isdigit():
        return True
    return bool(words) and words[0][0].rstrip(",;") == "sptensor"


def read(text: Text, request: Request, engine: Engine, area: ScratchDir) -> Entries:
    request.allow("sptensor text", "index_base", "decimal")
    lines = content(text.lines())
    first = next(lines, None)
    kind, *notes = (first.text.lower().strip(" \t,;").split() if first else None) or [""]
    top = Place(first.offset if first else 0)
    if kind in _DENSE:
        raise text.error(top, f"this is a dense Tensor Toolbox {kind}, which is not read. Export it as an sptensor.")
    if kind != "sptensor" or notes not in ([], *([note] for note in _BASES)):
        raise text.error(
            top, f"expected 'sptensor', alone or with {' or '.join(_BASES)}. Correct the line, or give another format=."
        )
    header = [next(lines, None) for _ in range(3)]
    meanings = "the number of axes", "the size of each axis", "the number of entries"
    rank, sizes, count = (reading.whole_numbers(text, *pair) for pair in zip(header, meanings, strict=True))
    assert header[1] and header[2]
    if rank != [len(sizes)] or len(count) != 1:
        raise text.error(
            Place(header[1].offset), f"expected a line each with {', '.join(meanings)}. Correct the header."
        )
    shape, ndim = declared_shape(sizes, text.where(Place(header[1].offset))), len(sizes)
    reading.check_room(text, header[2], count[0], ndim + 1)
    bases = request.bases(ndim) or ((_BASES[notes[0]],) * ndim if notes else None)
    line_bytes = reading.line_bytes(text, count[0], ndim + 1)
    layout = TextLayout(header[2].end, SPACES, ndim + 1, range(ndim), [ndim], request.decimal, line_bytes=line_bytes)
    limits = reading.common_shape(request, shape, text)
    spool = TextSpool(engine, area, [Parser(text, layout, reading.undeclared_kind(request), bases, limits).primed()])
    reading.check_count(text, header[2], count[0], spool)
    return reading.spooled_entries(spool)


def write(stream: BinaryIO, tensor: BaseTensor, engine: Engine) -> None:
    tensor = tensor.persist(engine=engine)  # The entries have to be counted first.
    stream.write(f"sptensor\n{tensor.ndim}\n{' '.join(map(str, tensor.shape))}\n{tensor.nnz}\n".encode())
    write_lines(stream, tensor, engine, " ", 1)
