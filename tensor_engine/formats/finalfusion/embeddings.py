"""The contents of a finalfusion file."""

import operator
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.formats.finalfusion.vocabulary import Words
from tensor_engine.model import Array
from tensor_engine.sources import DenseTensor, Source, read_rows


class Embeddings:
    """The word vectors of a finalfusion file.

    Index it with a word, a row number, or a list of either, to get those vectors as a new array.

    Attributes
    ----------
    matrix
        A `DenseTensor` of float32: a row for each word, then one for each subword bucket.
    words
        A list of strings, in the order of their rows.
    norms
        The length that each word's vector had before it was normalized, or None.
    metadata
        A dict, or None.
    """

    def __init__(self, matrix: Source, words: Words, norms: Array | None, metadata: dict[str, Any] | None) -> None:
        self._source = matrix
        self.matrix, self.words, self.norms, self.metadata = DenseTensor(matrix), words, norms, metadata

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._numbers

    def _rows(self, key: Any) -> list[int]:
        """Return the numbers of the matrix rows that make up the vector of `key`, a word or a row number.

        That is one row, except for an unknown word, which has a row for each of its n-grams.
        """
        if not isinstance(key, str):
            if isinstance(key, bool) or not isinstance(key, int | np.integer):
                raise TypeError(f"Look up a word, a row number or a list of them; got {key!r}.")
            row, count = operator.index(key), self._source.shape[0]
            if not -count <= row < count:
                raise IndexError(f"Row {row} is outside the matrix, which has {count} rows.")
            return [row % count]
        if key in self._numbers:
            return [self._numbers[key]]
        if self.words.subwords and (rows := self.words.subwords.rows_of(key)):
            return [len(self.words) + row for row in rows]
        raise KeyError(f"The word {key!r} is not in the vocabulary.")

    def __getitem__(self, keys: str | int | Iterable[str | int]) -> Array:
        """Return the vector of a word or row number, or the vectors of several, as a new array.

        With a subword vocabulary, an unknown word gives the sum of its n-grams' rows, scaled to unit length.
        """
        if isinstance(keys, str) or not isinstance(keys, Iterable):
            return self[[keys]][0]
        keys = list(keys)
        groups = [self._rows(key) for key in keys]
        vectors = read_rows(self._source, 0, np.array([rows[0] for rows in groups], np.int64))
        for vector, key, rows in zip(vectors, keys, groups, strict=True):
            if isinstance(key, str) and key not in self:
                total = read_rows(self._source, 0, np.array(rows)).sum(axis=0)
                vector[:] = total / (np.linalg.norm(total) or 1)
        return vectors

    def __repr__(self) -> str:
        return f"<Embeddings words={len(self)}, matrix={self.matrix.shape}>"
