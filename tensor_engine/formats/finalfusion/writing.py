"""Writes a finalfusion file."""

import struct
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.formats.finalfusion.chunks import FLOAT, FLOAT_ID, MAGIC, ChunkId, padding
from tensor_engine.formats.finalfusion.vocabulary import Words, packed_words
from tensor_engine.runtime import Engine
from tensor_engine.sources import Source
from tensor_engine.sources.flat import raw_bytes
from tensor_engine.storage import File, whole_file


def _checked_words(given: Iterable[str]) -> Words:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"words must be a list of strings, one for each row; got {type(given).__name__}.")
    words = given if isinstance(given, Words) else Words(given)
    for position, word in enumerate(words):
        if not isinstance(word, str):
            raise TypeError(f"Word {position} is {word!r}. Give every word as a string.")
    if len(set(words)) < len(words):
        word, count = Counter(words).most_common(1)[0]
        raise ValueError(f"The word {word!r} occurs {count} times. Give each word once.")
    return words


def _check_numbers(name: str, source: Source, ndim: int, rows: int) -> None:
    if not np.can_cast(source.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} is {source.dtype}, and finalfusion stores float32. Give real numbers.")
    if source.ndim != ndim or source.shape[0] != rows or max(source.shape[1:], default=0) >= 2**32:
        wanted = f"({rows}, width)" if ndim == 2 else f"({rows},)"
        raise ValueError(f"{name} has shape {source.shape}, and the words need {wanted}. Give a row for each word.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _same(first: Any, second: Any) -> bool:
    """Return whether two values of metadata are equal, counting NaN as equal to itself."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second or (first != first and second != second))


def _toml(metadata: Mapping[str, Any] | str) -> bytes:
    import toml  # The reference library uses this package, and the same bytes must be written.

    if isinstance(metadata, str):
        tomllib.loads(metadata)
        return metadata.encode()
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict or TOML text; got {type(metadata).__name__}.")
    plain = _plain(metadata)
    with suppress(ValueError, TypeError, LookupError):  # toml drops or garbles what it cannot express.
        if _same(tomllib.loads(text := toml.dumps(plain)), plain):
            return text.encode()
    raise ValueError(
        "The metadata would not read back from TOML as it is. Use string keys, leave out None and control "
        "characters, or give the TOML text itself."
    )


def _write_array(stream: BinaryIO, chunk: ChunkId, source: Source, engine: Engine) -> None:
    sizes = struct.pack("<QI" if source.ndim == 2 else "<Q", *source.shape)
    head = sizes + struct.pack("<I", FLOAT_ID) + bytes(padding(stream.tell()))
    stream.write(struct.pack("<IQ", chunk, len(head) + 4 * int(np.prod(source.shape))) + head)
    for data in raw_bytes(source, FLOAT, engine):
        stream.write(data.data)
        del data


def write(
    file: File,
    matrix: Source,
    words: Iterable[str],
    norms: Source | None,
    metadata: Mapping[str, Any] | str | None,
    engine: Engine,
) -> None:
    words = _checked_words(words)
    _check_numbers("matrix", matrix, 2, words.rows)
    if norms is not None:
        _check_numbers("norms", norms, 1, len(words))
    text = None if metadata is None else _toml(metadata)
    chunks = (
        [ChunkId.METADATA] * (text is not None) + [words.chunk, ChunkId.MATRIX] + [ChunkId.NORMS] * (norms is not None)
    )
    with whole_file(file, overwrite=True) as stream:
        stream.write(MAGIC + struct.pack(f"<II{len(chunks)}I", 0, len(chunks), *chunks))
        if text is not None:
            stream.write(struct.pack("<IQ", ChunkId.METADATA, len(text)) + text)
        stream.write(struct.pack("<IQ", words.chunk, sum(map(len, packed_words(words)))))
        for data in packed_words(words):
            stream.write(data)
        _write_array(stream, ChunkId.MATRIX, matrix, engine)
        if norms is not None:
            _write_array(stream, ChunkId.NORMS, norms, engine)
