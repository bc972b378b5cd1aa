"""Word lists, and the n-grams that subword vocabularies add to them."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tensor_engine.formats.finalfusion.chunks import ChunkId, Cursor, packed_string


def _fnv1a(data: Iterable[int], state: int, prime: int, bits: int) -> int:
    for byte in data:
        state = (state ^ byte) * prime % 2**bits
    return state


@dataclass(frozen=True)
class Subwords:
    """The settings that map a word's character n-grams to rows of an embedding matrix, to give unknown words a vector.

    These rows come after the rows of the known words.
    """

    chunk: ChunkId
    shortest: int
    longest: int
    buckets: int = 0  # As in the file, this is an exponent in a bucket vocabulary, and else a count.
    ngrams: dict[str, int] = field(default_factory=dict, repr=False)  # Only an explicit vocabulary lists its n-grams.
    hashing: bytes = field(default=b"", repr=False)  # These are floret's settings, kept to be written back.

    @cached_property
    def rows(self) -> int:
        if self.chunk is ChunkId.EXPLICIT_VOCABULARY:
            return max(self.ngrams.values(), default=-1) + 1
        return 2**self.buckets if self.chunk is ChunkId.BUCKET_VOCABULARY else self.buckets

    def _row(self, ngram: str) -> int | None:
        if self.chunk is ChunkId.BUCKET_VOCABULARY:
            data = struct.pack("<Q", len(ngram)) + ngram.encode("utf-32-le")
            return _fnv1a(data, 0xCBF29CE484222325, 0x100000001B3, 64) % self.rows
        if self.chunk is ChunkId.FASTTEXT_VOCABULARY and self.rows:
            return _fnv1a(memoryview(ngram.encode()).cast("b"), 0x811C9DC5, 0x01000193, 32) % self.rows
        return self.ngrams.get(ngram)

    def rows_of(self, word: str) -> list[int]:
        if self.chunk is ChunkId.FLORET_VOCABULARY:
            raise NotImplementedError("Words cannot be looked up in a floret vocabulary. Look rows up by number.")
        text = f"<{word}>"
        lengths = range(min(self.longest, len(text)), max(self.shortest, 1) - 1, -1)
        ngrams = (text[start : start + n] for start in range(len(text)) for n in lengths if start + n <= len(text))
        return [row for row in map(self._row, ngrams) if row is not None]


class Words(list[str]):
    """The vocabulary of a finalfusion embeddings file, as a list of words.

    `subwords` keeps the file's settings for character n-grams, if it has any, so that they can be written again.
    """

    subwords: Subwords | None = None

    @property
    def chunk(self) -> ChunkId:
        return self.subwords.chunk if self.subwords else ChunkId.SIMPLE_VOCABULARY

    @property
    def rows(self) -> int:
        """Return how many rows the embedding matrix must have: one for each word, and those for character n-grams."""
        return len(self) + (self.subwords.rows if self.subwords else 0)


def _words(cursor: Cursor, count: int, subwords: Subwords | None = None) -> Words:
    cursor.require(4 * count)
    words = Words(cursor.string() for _ in range(count))
    words.subwords = subwords
    return words


def read_words(cursor: Cursor, chunk: ChunkId) -> Words:
    if chunk is ChunkId.SIMPLE_VOCABULARY:
        return _words(cursor, cursor.fields("Q")[0])
    if chunk is ChunkId.FLORET_VOCABULARY:
        shortest, longest, buckets = cursor.fields("IIQ")
        hashing = cursor.take(8) + packed_string(cursor.string()) + packed_string(cursor.string())
        return _words(cursor, 0, Subwords(chunk, shortest, longest, buckets, hashing=hashing))
    if chunk is ChunkId.EXPLICIT_VOCABULARY:
        count, ngram_count, shortest, longest = cursor.fields("QQII")
        words = _words(cursor, count)
        cursor.require(12 * ngram_count)
        ngrams = {cursor.string(): cursor.fields("Q")[0] for _ in range(ngram_count)}
        words.subwords = Subwords(chunk, shortest, longest, ngrams=ngrams)
        return words
    count, shortest, longest, buckets = cursor.fields("QIII")
    if chunk is ChunkId.BUCKET_VOCABULARY and buckets > 63:
        raise cursor.error(f"it declares 2**{buckets} buckets")
    return _words(cursor, count, Subwords(chunk, shortest, longest, buckets))


def packed_words(words: Words) -> Iterator[bytes]:
    """Yield the bytes that store a vocabulary in a finalfusion file, without the section's id and length."""
    subwords = words.subwords
    if subwords is None:
        yield struct.pack("<Q", len(words))
    elif subwords.chunk is ChunkId.FLORET_VOCABULARY:
        yield struct.pack("<IIQ", subwords.shortest, subwords.longest, subwords.buckets) + subwords.hashing
    elif subwords.chunk is ChunkId.EXPLICIT_VOCABULARY:
        yield struct.pack("<QQII", len(words), len(subwords.ngrams), subwords.shortest, subwords.longest)
    else:
        yield struct.pack("<QIII", len(words), subwords.shortest, subwords.longest, subwords.buckets)
    yield from map(packed_string, words)
    for ngram, row in subwords.ngrams.items() if subwords else ():
        yield packed_string(ngram) + struct.pack("<Q", row)
