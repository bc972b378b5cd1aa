"""Aligned minibatches over several arrays."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.loaders.csr import Csr
from tensor_engine.loaders.device import Device
from tensor_engine.loaders.epochs import Epochs
from tensor_engine.loaders.modalities import Modality, Rows, annotation_values, as_modality
from tensor_engine.loaders.plan import ORDERS, Sampling
from tensor_engine.runtime import Engine, resolve_engine
from tensor_engine.tensor import BaseTensor


@dataclass(frozen=True, eq=False)
class Batch:
    """One minibatch of a `JointLoader`: the same rows of all its arrays, and the numbers of those rows.

    Each list matches the loader's argument of the same name, and has None where the loader was given no array.
    """

    inputs: list[Any]
    input_nulls: list[Any]
    outputs: list[Any]
    output_nulls: list[Any]
    #: These are the row numbers that were drawn.
    rows: Any


def _integer(name: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}.") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {number}.")
    return number


def _checked_lists(**lists: Sequence[Any] | None) -> dict[str, Sequence[Any]]:
    """Check the loader's lists of arrays and return them. A list that was left out becomes a list of None."""
    for name, given in lists.items():
        if not (isinstance(given, list | tuple) or (given is None and name != "inputs")):
            raise TypeError(
                f"{name} must be a list with an array for each modality; got {type(given).__name__}. "
                f"For one modality, write {name}=[array]."
            )
    inputs = lists["inputs"]
    if not inputs:
        raise ValueError("inputs is empty. Give at least one modality.")
    if missing := [i for i, array in enumerate(inputs) if array is None]:
        raise ValueError(f"inputs[{missing[0]}] is None. Every modality needs an input.")
    filled: dict[str, Sequence[Any]] = {}
    for name, given in lists.items():
        leader = "outputs" if name == "output_nulls" and lists["outputs"] is not None else "inputs"
        count = len(lists[leader] or ())
        if given is not None and name != "outputs" and len(given) != count:
            raise ValueError(
                f"{name} has length {len(given)} and {leader} has length {count}. "
                "Give an item for each modality, with None where there is no array."
            )
        filled[name] = [None] * count if given is None else given
    return filled


def _check_csr(modality: Modality, for_scipy: bool) -> None:
    if modality.fill != 0:
        raise ValueError(
            f"The fill value of {modality.name} is {modality.fill}, but CSR can only leave out zeros. "
            "Use sparse_format='dense'."
        )
    if for_scipy:
        import_extra("scipy.sparse", "scipy")
        if modality.dtype.kind not in "biufc" or modality.dtype == np.float16:
            raise TypeError(f"{modality.name} is {modality.dtype}, which scipy cannot hold. Convert it with astype.")


class JointLoader:
    """Draws minibatches that hold the same rows of several arrays. Each pass over the loader is a new epoch.

    A batch has ``inputs``, ``input_nulls``, ``outputs`` and ``output_nulls``, each a list with an item per modality
    (None where absent), and ``rows``, the row numbers drawn.

    Parameters
    ----------
    inputs, input_nulls, outputs, output_nulls
        Lists with an array for each modality, all with equally many rows: dense storage, scipy.sparse or
        `SparseTensor`, in memory or on disk. All but `inputs` may be left out, or hold None. There may be more
        or fewer outputs than inputs, and each list of nulls is as long as the list that it goes with. A pandas
        Categorical of text or other Python objects gives its codes. So does the name of an annotation of the first
        tensor's rows, such as ``"cell_type"``, unless that holds numbers; `categories` says what its codes stand for.
    batch_size
        The number of rows in a batch. The last batch may be shorter.
    order
        ``"sequential"``, ``"shuffle"`` (every row once) or ``"bootstrap"`` (full batches, drawn with
        replacement). Rows on disk are read in blocks, in random order, and mixed within the budget.
    seed
        With the same data and budget, the same seed gives the same epochs. With several ranks, a seed is
        required unless the order is sequential.
    drop_last
        Whether to drop rows so that all batches are full and all ranks get equally many. Otherwise some rows are
        repeated so that all ranks get equally many.
    rank, world_size
        The number of this process, and how many processes share each epoch. All get the same number of batches.
    sparse_format
        ``"dense"``, or ``"csr"`` to keep the batches of sparse arrays sparse, with the other axes flattened.
    device
        A torch device. If it is given, batches are torch tensors on it. Data that fits there is uploaded once.
    engine
        The engine whose budget holds the rows that are being mixed. By default it is that of the first `SparseTensor`.

    Notes
    -----
    An array may be anything that `open_dense` takes, or come from pandas. A lazy tensor is computed once, when the
    loader is made. The codes of a Categorical are int64 positions in its categories, with -1 for a missing value. The
    loader gives the outputs and the nulls no meaning beyond keeping their rows aligned. Dense batches of a sparse array
    are filled with its fill value, and CSR batches are ``scipy.sparse.csr_array`` and need a fill value of zero.

    **Order.** The seed, the epoch, the data's layout and the budget decide the order; threads, the scheduler and the
    device do not. Ranks may have different budgets, and in sequential order their shares are consecutive. The bootstrap
    gives ``ceil(n / batch_size)`` batches and ignores `drop_last`.

    If all the arrays are NumPy or scipy arrays in memory, a shuffle is a uniform permutation. Otherwise the rows are
    cut into blocks of about 200,000 entries of a sparse tensor, 256 KiB of a mapped file, or whole chunks of chunked
    storage. The largest array decides, and a small budget cuts them finer where the storage allows. The blocks are put
    in random order, and each rank takes its stretch of that order. Blocks then fill a window of up to a fifth of the
    budget, whose rows are drawn in random order while tasks read the next window. So a batch draws from only one or two
    windows. The bootstrap repeats rows just as independent draws would, but its batches draw from those windows too.

    **Devices.** `device` needs the ``torch`` extra. ``rows`` is then a torch tensor too, and CSR batches are torch's
    sparse CSR. Data is uploaded once if three copies of it fit in half of a CUDA device's free memory, or on any other
    device in half of the budget. Each epoch then makes one shuffled copy, and its batches are views of that. Larger
    data is sent a batch at a time.

    **Memory.** The batches that you hold are outside the budget, and so is the order of an epoch over arrays in memory,
    at 8 to 24 bytes a row. A single row that is larger than a quarter of the budget raises `BudgetError`.

    Examples
    --------
    >>> counts = te.from_coords([[0, 1], [2, 0]], [5, 7], (3, 2))
    >>> loader = te.JointLoader([counts], outputs=[np.array([10, 11, 12])], batch_size=2, order="sequential")
    >>> [(batch.inputs[0].tolist(), batch.outputs[0].tolist()) for batch in loader]
    [([[0, 5], [0, 0]], [10, 11]), ([[7, 0]], [12])]
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        *,
        input_nulls: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        output_nulls: Sequence[Any] | None = None,
        batch_size: int,
        order: str = "shuffle",
        seed: int | None = None,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        sparse_format: str = "dense",
        device: Any = None,
        engine: Engine | None = None,
    ) -> None:
        lists = _checked_lists(inputs=inputs, input_nulls=input_nulls, outputs=outputs, output_nulls=output_nulls)
        named = [(f"{name}[{i}]", array) for name, arrays in lists.items() for i, array in enumerate(arrays)]
        batch_size, world_size = _integer("batch_size", batch_size, 1), _integer("world_size", world_size, 1)
        if (rank := _integer("rank", rank, 0)) >= world_size:
            raise ValueError(f"rank must be below world_size, which is {world_size}; got {rank}.")
        if order not in ORDERS:
            raise ValueError(f"order must be 'sequential', 'shuffle' or 'bootstrap'; got {order!r}.")
        if sparse_format not in ("dense", "csr"):
            raise ValueError(f"sparse_format must be 'dense' or 'csr'; got {sparse_format!r}.")
        if seed is None and world_size > 1 and order != "sequential":
            raise ValueError("Several ranks must agree on the order of rows. Give them all the same seed.")
        seed = int(np.random.default_rng().integers(2**63)) if seed is None else _integer("seed", seed, 0)
        if engine is None:
            engine = next((array._engine for _, array in named if isinstance(array, BaseTensor)), None)
        engine = resolve_engine(engine)

        self._present = {name: [array is not None for array in arrays] for name, arrays in lists.items()}
        tensor = next((array for _, array in named if isinstance(array, BaseTensor)), None)
        self._categories: dict[str, Any] = {}
        for place, (name, array) in enumerate(named):
            if isinstance(array, str) and tensor is not None and tensor._axes[0].annotations:
                values, categories = annotation_values(tensor, array, engine)
                named[place] = name, values
                self._categories |= {} if categories is None else {array: categories}
        modalities = [as_modality(name, array, engine) for name, array in named if array is not None]
        count = modalities[0].shape[0]
        for each in modalities:
            if each.shape[0] != count:
                raise ValueError(
                    f"{each.name} has {each.shape[0]} rows and inputs[0] has {count}. "
                    "Give every array a row for each sample."
                )
            if sparse_format == "csr" and each.fill is not None:
                _check_csr(each, device is None)
        sampling = Sampling(count, batch_size, order, seed, bool(drop_last), rank, world_size)
        self._epochs, self._epoch = Epochs(modalities, sampling, engine), 0
        self._keeps_sparse = sparse_format == "csr"
        self._device = None if device is None else Device(device, self._epochs, self._keeps_sparse)

    @property
    def categories(self) -> dict[str, Any]:
        """Return the categories of each annotation that is batched as integer codes.

        Each is a pandas Index, under the annotation's name. The code -1 stands for a missing value.
        """
        return dict(self._categories)

    def __len__(self) -> int:
        """Return the number of batches that this process gets in an epoch. All training processes get equally many."""
        return -(-self._epochs.sampling.draws // self._epochs.sampling.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, counted from 0, that the next pass over the loader draws. Later passes go on from there.

        Examples
        --------
        >>> loader = te.JointLoader([np.arange(100)], batch_size=100, seed=1)
        >>> first = next(iter(loader)).rows
        >>> loader.set_epoch(0)
        >>> np.array_equal(next(iter(loader)).rows, first)
        True
        """
        self._epoch = _integer("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return self._batches(self._epoch - 1)

    def _batches(self, epoch: int) -> Iterator[Batch]:
        for rows, matrices in (self._device or self._epochs).batches(epoch):
            arrays = iter(matrices) if self._device else map(self._output_array, self._epochs.modalities, matrices)
            items = {
                name: [next(arrays) if is_there else None for is_there in each] for name, each in self._present.items()
            }
            yield Batch(**items, rows=rows)
            del matrices, arrays, items

    def _output_array(self, modality: Modality, rows: Rows) -> Any:
        if not isinstance(rows, Csr):
            return rows
        assert modality.fill is not None
        return rows.to_scipy(modality.width) if self._keeps_sparse else rows.to_dense(modality.shape[1:], modality.fill)

    def __repr__(self) -> str:
        sampling = self._epochs.sampling
        return f"<JointLoader rows={sampling.count}, batches={len(self)}, order={sampling.order}, epoch={self._epoch}>"
