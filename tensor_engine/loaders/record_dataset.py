"""Samples of features and labels, in a headerless file of records or in two arrays."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.errors import FormatError
from tensor_engine.model import Array
from tensor_engine.sources import DenseTensor, as_source
from tensor_engine.sources.flat import FlatFile, named_file
from tensor_engine.sources.memory import FlatSource
from tensor_engine.storage import Location, StorageOptions


@dataclass(frozen=True)
class FileStats:
    """The sizes of a dataset's file. For a dataset of arrays, they describe the file that the arrays would make."""

    file_size: int
    num_samples: int
    bytes_per_sample: int

    @property
    def share_in_use(self) -> float:
        """Return the fraction of the file that the samples take."""
        return self.num_samples * self.bytes_per_sample / self.file_size if self.file_size else 1.0


def _checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"{name} must be integers, such as (28, 28), or () for a scalar; got {shape!r}.") from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} is {sizes}, but the size of an axis cannot be negative.")
    return sizes


def _sample_count(flat: FlatFile, record: int, given: int | None) -> int:
    if given is None:
        if flat.size % record:
            raise FormatError(
                f"{flat.file} has {flat.size} bytes, which is {flat.size // record} records of {record} bytes and "
                f"{flat.size % record} bytes more. Check the shapes and the dtype, or give num_samples."
            )
        return flat.size // record
    if (count := operator.index(given)) < 0:
        raise ValueError(f"num_samples cannot be negative; got {count}.")
    if count * record > flat.size:
        raise FormatError(
            f"{flat.file} has {flat.size} bytes, and {count} records of {record} bytes need {count * record}. "
            "Check the shapes and the dtype, or copy the file again."
        )
    return count


class RecordDataset:
    """A map-style dataset of ``(features, labels)``. Make one with `from_file` or `from_arrays`.

    ``dataset[i]`` and ``dataset[a:b]`` are views where the data is in memory or in a local file, and a list of
    positions gives copies. A dataset of a file pickles as its path, so torch's DataLoader can use workers.

    Attributes
    ----------
    features, labels
        Each is a `DenseTensor` with a row for each sample.
    stats
        The sizes of the file: ``file_size``, ``num_samples``, ``bytes_per_sample`` and ``share_in_use``.

    Examples
    --------
    >>> np.arange(12, dtype="float32").tofile("records.bin")
    >>> dataset = te.RecordDataset.from_file("records.bin", (3,), (), "float32")
    >>> features, label = dataset[1]
    >>> len(dataset), features.tolist(), float(label)
    (3, [4.0, 5.0, 6.0], 7.0)
    """

    def __init__(self, features: DenseTensor, labels: DenseTensor, stats: FileStats) -> None:
        self.features, self.labels, self.stats = features, labels, stats
        self._reopen: Callable[[], RecordDataset] | None = None
        sources = map(as_source, (features, labels))
        self._arrays = [
            source.array if isinstance(source, FlatSource) and source.unpacker is None else tensor
            for source, tensor in zip(sources, (features, labels), strict=True)
        ]

    @classmethod
    def from_file(
        cls,
        path: Location,
        feature_shape: int | Sequence[int],
        label_shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        num_samples: int | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Open a file in which each record is a sample's features and then its labels, all of one `dtype`.

        A `label_shape` of ``()`` means one scalar label. Without `num_samples`, the file must be a whole
        number of records. With it, what follows those records is ignored.

        Examples
        --------
        >>> np.zeros(20, "uint8").tofile("records.bin")
        >>> te.RecordDataset.from_file("records.bin", (2, 2), (), "uint8", num_samples=3).stats.share_in_use
        0.75
        """
        shapes = _checked_shape("feature_shape", feature_shape), _checked_shape("label_shape", label_shape)
        cell, (split, rest) = np.dtype(dtype), map(math.prod, shapes)
        if cell.hasobject or cell.kind == "T" or cell.shape:
            raise TypeError(f"dtype must be a scalar type of fixed size, such as 'float32'; got {cell}.")
        if not (record := (split + rest) * cell.itemsize):
            raise ValueError(
                f"A record of shapes {shapes[0]} and {shapes[1]} of {cell} has no bytes. "
                "Check feature_shape, label_shape and dtype."
            )
        flat = FlatFile(named_file(path, storage_options))
        count = _sample_count(flat, record, num_samples)
        records = DenseTensor(flat.source(0, (count, split + rest), cell))
        features, labels = records[:, :split].reshape(count, *shapes[0]), records[:, split:].reshape(count, *shapes[1])
        dataset = cls(features, labels, FileStats(flat.size, count, record))
        settings: dict[str, Any] = {"num_samples": count, "storage_options": storage_options}
        dataset._reopen = partial(cls.from_file, flat.file.location, *shapes, cell, **settings)
        return dataset

    @classmethod
    def from_arrays(cls, features: Any, labels: Any) -> Self:
        """Make a dataset of two dense arrays, in memory or on disk, with a row for each sample. They are not copied.

        Examples
        --------
        >>> te.RecordDataset.from_arrays(np.ones((4, 3)), np.arange(4))[2:][1].tolist()
        [2, 3]
        """
        first, second = (x if isinstance(x, DenseTensor) else DenseTensor(as_source(x)) for x in (features, labels))
        if not first.ndim or first.shape[:1] != second.shape[:1]:
            raise ValueError(
                f"features has shape {first.shape} and labels has shape {second.shape}. "
                "Give both a row for each sample."
            )
        record = sum(math.prod(tensor.shape[1:]) * tensor.dtype.itemsize for tensor in (first, second))
        return cls(first, second, FileStats(len(first) * record, len(first), record))

    def __reduce__(self) -> tuple[Any, ...]:
        return (self._reopen, ()) if self._reopen else (type(self), (self.features, self.labels, self.stats))

    def __len__(self) -> int:
        return self.stats.num_samples

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: int | slice | Sequence[int] | Array) -> tuple[Array, Array]:
        if isinstance(key, int | np.integer) and not -len(self) <= (key := int(key)) < len(self):
            raise IndexError(f"Sample {key} is outside the dataset, which has {len(self)} samples.")
        if key is None or isinstance(key, tuple):
            raise TypeError(f"Index a dataset with a position, a slice or a list of positions; got {key!r}.")
        features, labels = self._arrays
        return np.asarray(features[key, ...]), np.asarray(labels[key, ...])

    def __getitems__(self, positions: Sequence[int]) -> list[tuple[Array, Array]]:
        """Return the samples at `positions`, as torch's DataLoader asks for a batch.

        They are writable and in native byte order.
        """
        features, labels = (each.astype(each.dtype.newbyteorder("="), copy=False) for each in self[list(positions)])
        return [(features[i, ...], labels[i, ...]) for i in range(len(features))]

    def __repr__(self) -> str:
        return (
            f"<RecordDataset samples={len(self)}, features={self.features.shape[1:]}, labels={self.labels.shape[1:]}>"
        )
