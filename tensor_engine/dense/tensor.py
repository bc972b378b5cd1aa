"""The public face of a source."""

from typing import Any

import numpy as np

from tensor_engine.dense.source import Source


class DenseTensor:
    """A dense array that stays where it is stored. Make one with `open_dense`."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def ndim(self) -> int:
        return self._source.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values as they are read: unpacked, and in this machine's byte order."""
        return self._source.dtype

    def __repr__(self) -> str:
        return f"<DenseTensor shape={self.shape}, dtype={self.dtype}, from {self._source.label}>"
