"""Embedding files and model checkpoints."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor_engine.api.dense import open_dense
from tensor_engine.formats import checkpoint, finalfusion
from tensor_engine.model import Array
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.sources import DenseTensor, Source, as_source
from tensor_engine.sources.flat import named_file
from tensor_engine.storage import Location, StorageOptions


def read_finalfusion(
    path: Location, *, mmap: bool = True, storage_options: StorageOptions = None
) -> finalfusion.Embeddings:
    """Open a finalfusion file of word embeddings.

    Parameters
    ----------
    path, storage_options
        A path, or a URL and its settings.
    mmap
        Whether the matrix stays in the file. Otherwise it is read into memory. A quantized matrix stays
        quantized either way, and its rows are decoded as they are read.

    Returns
    -------
    Embeddings
        It has ``matrix`` (a `DenseTensor`), ``words``, ``norms`` and ``metadata``. Index it with a word, a row
        number or a list of them to get those rows.

    Examples
    --------
    >>> te.write_finalfusion("pets.fifu", [[1, 0], [0, 1]], ["cat", "dog"])
    >>> pets = te.read_finalfusion("pets.fifu")
    >>> pets.words, pets[["dog", "cat", "dog"]].tolist()
    (['cat', 'dog'], [[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    """
    return finalfusion.read(named_file(path, storage_options), mmap)


def write_finalfusion(
    path: Location,
    matrix: Any,
    words: Iterable[str],
    *,
    norms: Any = None,
    metadata: Mapping[str, Any] | str | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> None:
    """Write word embeddings as a finalfusion file. A file at `path` is replaced once the new one is whole.

    Parameters
    ----------
    matrix
        Anything that `open_dense` takes, with a row for each word. It is streamed, and stored as float32.
    words
        Distinct strings. The ``words`` of a file that was read bring its subword vocabulary along.
    norms
        A number for each word. The rows are written as they are given, so normalize them first.
    metadata
        A dict, or TOML text.

    Examples
    --------
    >>> te.write_finalfusion("pets.fifu", np.eye(2), ["cat", "dog"], norms=[2, 3], metadata={"epochs": 5})
    >>> te.read_finalfusion("pets.fifu").metadata
    {'epochs': 5}
    """
    rows = as_source(open_dense(matrix, storage_options=storage_options))
    lengths = None if norms is None else as_source(open_dense(norms, storage_options=storage_options))
    finalfusion.write(named_file(path, storage_options), rows, words, lengths, metadata, resolve_engine(engine))


def read_checkpoint(prefix: Location, *, storage_options: StorageOptions = None) -> Mapping[str, DenseTensor]:
    """Open a TensorFlow checkpoint as a read-only mapping of names to tensors, which stay in their files.

    `prefix` is the path or URL without ``.index``. The index's checksums are verified now, and a tensor's
    whenever it is read whole. A string tensor comes as a NumPy array of ``bytes`` objects.

    Examples
    --------
    >>> te.write_checkpoint("model", {"bias": np.arange(3.0)})
    >>> np.asarray(te.read_checkpoint("model")["bias"]).tolist()
    [0.0, 1.0, 2.0]
    """
    return checkpoint.Checkpoint(named_file(prefix, storage_options))


def _tensor(value: Any, options: StorageOptions) -> Source | Array:
    if isinstance(value, bytes):
        return np.array(value, object)
    if isinstance(value, int | float | complex | list | tuple | np.generic):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
        return value
    return as_source(open_dense(value, storage_options=options))


def write_checkpoint(
    prefix: Location,
    tensors: Mapping[str, Any],
    *,
    shards: int = 1,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> None:
    """Write a checkpoint that ``tf.train.load_checkpoint`` reads. One at `prefix` is replaced once all is written.

    Parameters
    ----------
    prefix, storage_options
        The files are ``prefix.index`` and ``prefix.data-00000-of-00001`` and so on.
    tensors
        By name: anything that `open_dense` takes, which is streamed, or a number, or a NumPy array of strings.
    shards
        The number of data files. Each tensor goes whole to the one that is smallest so far.

    Examples
    --------
    >>> te.write_checkpoint("model", {"weights": np.ones((2, 3), "float32"), "step": 7}, shards=2)
    >>> {name: tensor.shape for name, tensor in te.read_checkpoint("model").items()}
    {'step': (), 'weights': (2, 3)}
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping of names to arrays; got {type(tensors).__name__}.")
    if not 1 <= (shards := operator.index(shards)) < 10**5:
        raise ValueError(f"shards must be from 1 to 99999; got {shards}.")
    sources = {name: _tensor(value, storage_options) for name, value in tensors.items()}
    checkpoint.write(named_file(prefix, storage_options), sources, shards, resolve_engine(engine))
