"""Reads a finalfusion file."""

import tomllib
from typing import Any

from tensor_engine.formats.finalfusion.chunks import FLOAT_ID, MAGIC, ChunkId, Cursor
from tensor_engine.formats.finalfusion.embeddings import Embeddings
from tensor_engine.formats.finalfusion.quantized import read_quantized
from tensor_engine.formats.finalfusion.vocabulary import read_words
from tensor_engine.sources.flat import FlatFile
from tensor_engine.storage import File


def _chunk(cursor: Cursor, number: int) -> ChunkId:
    try:
        return ChunkId(number)
    except ValueError:
        raise cursor.error(f"it has a chunk of the unknown kind {number}") from None


def _header(cursor: Cursor) -> list[ChunkId]:
    if cursor.take(4) != MAGIC:
        raise cursor.error(f"it does not start with {MAGIC.decode()!r}")
    version, count = cursor.fields("II")
    if version:
        raise cursor.error(f"its version is {version}, and only 0 is known")
    if count > len(ChunkId):
        raise cursor.error(f"it lists {count} chunks")
    return [_chunk(cursor, number) for number in cursor.fields("I" * count)]


def _body(cursor: Cursor, chunk: ChunkId, length: int, label: str) -> Any:
    if chunk is ChunkId.METADATA:
        try:
            return tomllib.loads(cursor.text(length))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise cursor.error(f"the text is not TOML: {error}") from None
    if chunk is ChunkId.QUANTIZED_MATRIX:
        return read_quantized(cursor, label)
    if chunk.role == "vocabulary":
        return read_words(cursor, chunk)
    shape = cursor.fields("QI" if chunk is ChunkId.MATRIX else "Q")
    cursor.start_data(FLOAT_ID)
    return cursor.source(shape) if chunk is ChunkId.MATRIX else cursor.array(shape)


def _contents(cursor: Cursor, label: str) -> dict[str, Any]:
    """Read every section (*chunk*) of a finalfusion file, including any that its header does not list.

    Return their contents under the keys "vocabulary" and "matrix", and "metadata" and "norms" if the file has those.
    """
    listed = _header(cursor)
    found: dict[str, Any] = {}
    while cursor.left:
        cursor.within = "list of chunks"
        number, length = cursor.fields("IQ")
        chunk, start = _chunk(cursor, number), cursor.position
        cursor.within = chunk.role
        if chunk.role in found:
            raise cursor.error(f"it has a second {chunk.role} chunk")
        cursor.require(length)
        content = found[chunk.role] = _body(cursor, chunk, length, label)
        # finalfusion for Python leaves the n-grams' row numbers out of an explicit vocabulary's length.
        shortfall = 8 * len(content.subwords.ngrams) if chunk is ChunkId.EXPLICIT_VOCABULARY else 0
        if cursor.position - start not in (length, length + shortfall):
            raise cursor.error(f"the chunk declares {length} bytes and holds {cursor.position - start}")
    cursor.within = "list of chunks"
    for role in ("vocabulary", "matrix", *(chunk.role for chunk in listed)):
        if role not in found:
            raise cursor.error(f"it ends with no {role} chunk")
    return found


def read(file: File, mmap: bool) -> Embeddings:
    flat = FlatFile(file)
    with file.open() as stream:
        cursor = Cursor(flat, stream, mmap)
        found = _contents(cursor, str(file))
    matrix, words, norms = found["matrix"], found["vocabulary"], found.get("norms")
    if matrix.shape[0] != words.rows:
        raise cursor.error(f"the matrix has {matrix.shape[0]} rows and the vocabulary needs {words.rows}")
    if norms is not None and len(norms) != len(words):
        raise cursor.error(f"it has {len(norms)} norms for {len(words)} words")
    return Embeddings(matrix, words, norms, found.get("metadata"))
