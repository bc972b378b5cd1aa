"""What an exchange needs to know about the requests that it carries, and about their answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tensor_engine.model import KeySpace
from tensor_engine.runtime import Job
from tensor_engine.sources.source import Source

#: The first word of a request has at most this many bits.
MAX_KEY_BITS = 62
_ORDER_BYTES = 28  # Putting a request in the order of its chunk takes this much.


class RequestFormat(ABC):
    """The form of the messages by which cells are fetched from chunked arrays at given points.

    A request asks one chunk for some cells, and its answer holds their values. Both are rows of matrices. The first
    word of a request has the number of its chunk above its low `place_bits`, and that alone decides which task gets it.
    All the arrays, `sources`, have the same chunk edges.
    """

    sources: Sequence[Source]
    #: This is the grid of the sources' chunks.
    chunks: KeySpace
    #: This number is above those of all chunks.
    void: int
    place_bits: int
    #: A point makes this many requests, unless it lies on the border between chunks.
    requests_per_point: int
    request_dtype: np.dtype[Any]
    request_bytes: int
    answer_dtype: np.dtype[Any]
    answer_bytes: int

    @abstractmethod
    def for_job(self, job: Job) -> Self:
        """Return a copy of this object in which each array is prepared to be read by the tasks of `job`, wherever they
        run.
        """

    @property
    @abstractmethod
    def point_bytes(self) -> int:
        """Return the most memory that one point takes while its cells are asked for or its values are put together."""

    @property
    def bytes_per_request(self) -> int:
        """Return the memory that a task needs for one request for cells of a source's chunk, and for the answer.

        The answer holds the values of those cells. A sorted copy of both is counted too.
        """
        return 2 * (self.request_bytes + self.answer_bytes) + _ORDER_BYTES

    @property
    def scratch_bytes(self) -> int:
        """Return the bytes of scratch space that it takes to read the sources at one point.

        They hold the point's requests for cells, a 2-byte number for each one's range of chunks, and the cells that
        come back.
        """
        return self.requests_per_point * (self.request_bytes + 2 + self.answer_bytes)
