"""Reading and writing finalfusion embeddings and TensorFlow checkpoints."""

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
        Whether the matrix stays in the file. Otherwise it is read into memory. A quantized matrix stays quantized
        either way, and its rows are decoded as they are read.

    Returns
    -------
    Embeddings
        Index it with a word, a row number or a list of them to get those rows. Its ``matrix`` is a `DenseTensor` of
        float32, and its ``words`` are a list of strings in memory. ``norms`` has each word's original length, so that
        the original vector is the row times its norm, and ``metadata`` is a dict. Either of those may be None.

    Notes
    -----
    With a bucket, fastText or explicit subword vocabulary, the matrix has more rows than there are words, and an
    unknown word gives the sum of its n-grams' rows at unit length. Otherwise an unknown word raises KeyError. The rows
    of a floret file can be looked up only by number.

    The format has no checksums. A cut-off file or a damaged structure raises `FormatError`, but a changed value or
    letter cannot be detected.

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
    """Write word embeddings as a finalfusion file. A file at `path` is replaced once the new one is complete.

    Parameters
    ----------
    matrix
        Anything that `open_dense` takes, with a row for each word. It is streamed within the memory budget, and stored
        as float32, never quantized.
    words
        Distinct strings. The ``words`` of a file that was read bring its subword vocabulary along.
    norms
        A number for each word. The rows are written as they are given, so normalize them first.
    metadata
        A dict, or TOML text.

    Notes
    -----
    The bytes are those that finalfusion for Python 0.7.1 writes, except for the length field of an explicit subword
    vocabulary, which that library gets wrong. `read_finalfusion` reads both forms.

    The matrix is read in row-major order. If one layer of its chunks is larger than a fifth of the budget, its chunks
    are read more than once.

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
    """Open a TensorFlow checkpoint as a read-only mapping of names to dense tensors, which stay in their files.

    Parameters
    ----------
    prefix, storage_options
        The path or URL without ``.index``, and the settings for a URL. In a SavedModel, the prefix is
        ``variables/variables``.

    Notes
    -----
    An object-based checkpoint names its variables ``path/.ATTRIBUTES/VARIABLE_VALUE``. A sliced variable is one tensor,
    whichever shards hold its slices.

    Booleans, integers, floats and complex numbers are read. bfloat16, the 8-bit and 4-bit floats, and the 4-bit and
    2-bit integers are ``ml_dtypes`` types, and quantized integers come as plain ones. A string tensor is read into
    memory as a NumPy array of ``bytes`` objects. Variants and resources are listed with their shapes, but reading one
    raises `FormatError`.

    The index's checksums are verified on opening. A tensor's checksum is verified when ``np.asarray``, `asarray`,
    ``materialize()`` or a writer reads all of it, but not by slices, joins or loaders. A mismatch raises
    `CorruptionError`. So does reading values from a missing shard, although names, types and shapes need only the
    index.

    Examples
    --------
    >>> te.write_checkpoint("model", {"bias": np.arange(3.0)})
    >>> np.asarray(te.read_checkpoint("model")["bias"]).tolist()
    [0.0, 1.0, 2.0]
    """
    return checkpoint.Checkpoint(named_file(prefix, storage_options))


def _tensor(value: Any, options: StorageOptions) -> Source | Array:
    """Prepare one value for writing to a TensorFlow checkpoint, and return it as a dense array that is read in chunks.

    Bytes, and arrays or lists of strings, are returned as a NumPy array instead.
    """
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
    """Write a TensorFlow checkpoint that ``tf.train.load_checkpoint`` reads, replacing any at `prefix`.

    Parameters
    ----------
    prefix, storage_options
        The start of the files' names, and the settings for a URL. The files are ``prefix.index``,
        ``prefix.data-00000-of-00001`` and so on.
    tensors
        A mapping of names to values. Each is anything that `open_dense` takes, which is streamed within the memory
        budget, or a number, ``bytes``, or a list or array of strings.
    shards
        The number of data files. Each tensor goes whole to the one that is smallest so far. With one shard, the files
        equal TensorFlow's byte for byte.

    Notes
    -----
    The index is published last, so a reader finds a whole checkpoint or none. An old checkpoint at the prefix stays
    until all the new bytes are written. If it has as many shards, its index is then removed while the new files are
    renamed or uploaded into place, and a crash at that point leaves neither. Write to a new prefix to rule that out.

    Each tensor is read in row-major order. If one layer of its chunks is larger than a fifth of the budget, its chunks
    are read more than once.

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
