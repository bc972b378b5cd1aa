"""The SparseTensor class."""

import html
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

import numpy as np

from tensor_engine.blocks import Scan
from tensor_engine.dense import Join, Source
from tensor_engine.errors import import_extra
from tensor_engine.keys import Array, KeySpace, checked_shape
from tensor_engine.runtime import Engine, Job, resolve_engine
from tensor_engine.sort import result_pieces
from tensor_engine.sparse import numpy_api
from tensor_engine.sparse import store as stores
from tensor_engine.sparse.build import Destination, Recipe, destination, sorted_entries
from tensor_engine.sparse.node import Held
from tensor_engine.sparse.ops.explain import explain
from tensor_engine.sparse.ops.source import SparseJoin
from tensor_engine.sparse.ops.to_dask import to_dask
from tensor_engine.sparse.reductions import Reductions
from tensor_engine.sparse.spy import spy
from tensor_engine.sparse.store import Snapshot
from tensor_engine.storage import Location, StorageOptions
from tensor_engine.streams import Options, Plan, Stream, Work, open_entries


class SparseTensor(Reductions):
    """An immutable N-d array of which only some cells are stored. All others have the `fill_value`.

    Make one with `from_coords`, `from_blocks`, `asarray`, `read` or `open`. Methods that do work run under the
    engine that the tensor was made with, unless they are given another. Operators, NumPy's ufuncs and many of its
    functions work on tensors, lazily.

    Examples
    --------
    >>> t = te.from_coords([[0, 1], [1, 0], [0, 1]], [1, 5, 2], (2, 2))
    >>> t.nnz, t.todense().tolist()
    (2, [[0, 3], [5, 0]])
    """

    #: How `append` reads coordinates. The api package sets it, as only that one knows the file formats.
    _coordinate_options: ClassVar[Callable[[int, Any, StorageOptions], Options]]

    @property
    def nnz(self) -> int:
        """The number of stored entries. After appends or operations, the first use may have to count them."""
        if self._node.nnz is None:
            with Job(self._engine, self._node.need) as job:
                self._node.nnz = self._node.count(job)
        return self._node.nnz

    @property
    def version(self) -> int | None:
        """The number of a stored tensor's version, from 1. None for a tensor that is not stored."""
        return self._node.manifest.version if isinstance(self._node, Snapshot) else None

    def _under(self, engine: Engine | None) -> Engine:
        return self._engine if engine is None else resolve_engine(engine)

    def blocks(self, *, engine: Engine | None = None) -> Stream:
        """A new stream of ``(coords, values)`` blocks, in row-major order."""
        node = self._node

        def start(job: Job) -> Work:
            scan = node.scan(job)
            return Work("read", result_pieces(job, scan, node.schema), scan.count)

        return Stream(self._under(engine), Plan(start, node.schema, node.need, node.space))

    def _keep(self, place: Destination) -> "SparseTensor":
        node = self._node
        with Job(place.engine, node.need) as job:
            place.check(job)
            return SparseTensor(place.keep_scan(job, node.scan(job), node.space, node.fill), place.engine)

    def save(
        self,
        store: Location,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
        engine: Engine | None = None,
    ) -> "SparseTensor":
        """Write the tensor to a path, a URL or a zarr store, and return the stored tensor.

        The place must be new or empty. With `overwrite` it may hold a stored tensor, which gets a new version,
        so that its open readers go on.
        """
        if store is None:
            raise TypeError("store is None. Give a path, a URL or a zarr store, or use persist().")
        return self._keep(destination(store, storage_options, self._under(engine), overwrite))

    def persist(self, *, engine: Engine | None = None) -> "SparseTensor":
        """Compute a lazy tensor once, into memory or scratch space."""
        if isinstance(self._node, Held | Snapshot):
            return self if engine is None else SparseTensor(self._node, resolve_engine(engine))
        return self._keep(Destination(self._under(engine)))

    def append(
        self,
        coords: Any,
        values: Any,
        *,
        duplicates: str = "sum",
        existing: str = "sum",
        shape: Sequence[int] | None = None,
        commit_id: str | None = None,
        columns: Sequence[str | int] | None = None,
        storage_options: StorageOptions = None,
        engine: Engine | None = None,
    ) -> "SparseTensor":
        """Add entries to a stored tensor as a new version, and return that version.

        Parameters
        ----------
        coords, values, duplicates, columns, storage_options
            As for `from_coords`. The values must fit the tensor's `dtype`.
        existing
            How a value settles against a stored one: ``"sum"``, ``"min"``, ``"max"``, ``"replace"``,
            ``"keep"`` or ``"error"``.
        shape
            A new shape, which may be larger on any axis.
        commit_id
            If an append with this id is already in the store, the call only returns the newest version.

        Raises
        ------
        ConflictError
            If this is not the newest version.
        """
        base, engine = self._node, self._under(engine)
        if not isinstance(base, Snapshot):
            raise ValueError("Only a stored tensor can be appended to. Store this one first, with save().")
        if isinstance(coords, SparseTensor):
            raise TypeError("append takes coordinates and values, not a tensor. Give those of the tensor's blocks().")
        if not (commit_id is None or isinstance(commit_id, str)):
            raise TypeError(f"commit_id must be a string; got {commit_id!r}.")
        space = base.space if shape is None else KeySpace(checked_shape(shape))
        policy = Recipe(duplicates, self.dtype).policy(space, self.dtype)

        @contextmanager
        def sort_batch() -> Iterator[tuple[Job, Scan]]:
            if space.ndim != self.ndim or any(new < old for new, old in zip(space.shape, self.shape, strict=True)):
                raise ValueError(f"The shape can only grow, and {space.shape} does not contain {self.shape}.")
            options = SparseTensor._coordinate_options(space.ndim, columns, storage_options)
            intake = open_entries(coords, required(values), space, options)
            with Job(engine, intake.need + base.need) as job:
                base.check_readable(job)
                yield job, sorted_entries(job, intake, policy)

        return SparseTensor(stores.append(base, space, existing, commit_id, sort_batch), engine)

    def todense(self, *, engine: Engine | None = None) -> Array:
        """All the cells as a NumPy array, in memory."""
        dense = (
            np.full(self.shape, self.fill_value) if any(self.fill_value.tobytes()) else np.zeros(self.shape, self.dtype)
        )
        for coords, values in self.blocks(engine=engine):
            dense[tuple(coords.T)] = values
        return dense

    def to_scipy(self, *, engine: Engine | None = None) -> Any:
        """A ``scipy.sparse.coo_array``, in memory. The fill value must be zero."""
        scipy = import_extra("scipy.sparse", "scipy")
        if self.fill_value != 0:
            raise ValueError(f"scipy has no fill value but zero, and this one is {self.fill_value}. Use to_sparse().")
        coords, values = self.blocks(engine=engine).collect()
        axes = np.ascontiguousarray(coords.T, scipy.get_index_dtype(maxval=max(self.shape)))
        array = scipy.coo_array((values, tuple(axes)), shape=self.shape)
        array.has_canonical_format = True
        return array

    def to_sparse(self, *, engine: Engine | None = None) -> Any:
        """A pydata/sparse ``COO``, in memory."""
        sparse = import_extra("sparse", "sparse")
        coords, values = self.blocks(engine=engine).collect()
        axes = np.ascontiguousarray(coords.T)
        return sparse.COO(axes, values, self.shape, has_duplicates=False, sorted=True, fill_value=self.fill_value)

    def to_dask(self, *, engine: Engine | None = None) -> Any:
        """A dask array of pydata/sparse chunks with about equally many entries. A lazy tensor is computed first."""
        return to_dask(self.persist(engine=engine)._node, self._under(engine))

    def spy(
        self, *, axes: Sequence[int] | None = None, bins: int = 256, ax: Any = None, engine: Engine | None = None
    ) -> Any:
        """Draw where the entries lie over two `axes`, by default the first two, from one pass. Needs matplotlib.

        Each axis is cut into at most `bins`. Returns the matplotlib Axes, which is `ax` if that is given.
        """
        return spy(self, axes=axes, bins=bins, ax=ax, engine=engine)

    def explain(self) -> None:
        """Print the steps that computing this tensor takes, with its passes, sorts and scratch space."""
        print(explain(self._node))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        return numpy_api.array_ufunc(ufunc, method, arguments, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return numpy_api.array_function(function, types, arguments, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("A SparseTensor is never made dense by accident. Call todense() if it fits in memory.")

    def _facts(self) -> dict[str, object]:
        """Those that are known without work."""
        node = self._node
        facts: dict[str, object] = {"shape": self.shape, "dtype": self.dtype}
        if node.nnz is not None:
            facts["nnz"] = node.nnz
        facts["fill_value"] = self.fill_value
        if isinstance(node, Snapshot):
            facts |= {"version": self.version, "store": node.store}
        return facts

    def __repr__(self) -> str:
        lazy = "" if isinstance(self._node, Held | Snapshot) else ", lazy"
        return f"<SparseTensor {', '.join(f'{name}={fact!s}' for name, fact in self._facts().items())}{lazy}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(str(fact))}</td></tr>" for name, fact in self._facts().items()
        )
        return f'<table><tr><th colspan="2">SparseTensor</th></tr>{rows}</table>'

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseTensor":
        return self

    def __dask_tokenize__(self) -> tuple[str, str]:
        return "SparseTensor", self._node.token


def joined(sources: Sequence[Source | SparseTensor], axes: tuple[int, ...]) -> Join:
    """The main job's join with sources of one shape, which may be tensors."""
    dense = [source for source in sources if isinstance(source, Source)]
    if len(dense) == len(sources):
        return Join(dense, axes)
    return SparseJoin([source if isinstance(source, Source) else source._node for source in sources], axes)


def required(values: Any) -> Any:
    if values is None:
        raise TypeError("values is None. Give an array with a value per point, a number, or a column's name.")
    return values
