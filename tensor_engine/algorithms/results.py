"""The base class of the results of decompositions, and the outputs that they are written to."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.plan import Empty
from tensor_engine.runtime import Engine, kept_output
from tensor_engine.storage import File, whole_folder
from tensor_engine.tensor import BaseTensor

#: Arrays by name, each with the names of its axes.
Variables: TypeAlias = dict[str, tuple[tuple[str, ...], Any]]


@dataclass(frozen=True, eq=False)
class Result(ABC):
    #: An empty tensor with the shape and labels of the one that was decomposed.
    _outline: BaseTensor = field(kw_only=True, repr=False)

    @property
    def dims(self) -> tuple[str, ...]:
        """The axis names of the tensor that was decomposed."""
        return self._outline.dims

    @property
    def labels(self) -> Mapping[str, Any]:
        """The labels of the tensor that was decomposed."""
        return self._outline.labels

    def _unused(self, name: str) -> str:
        return self._unused(name + "_") if name in self.dims else name

    @abstractmethod
    def _variables(self) -> Variables: ...

    def to_xarray(self) -> Any:
        """Return the arrays as an xarray Dataset in memory, with the tensor's labels and annotations as coordinates."""
        variables = {self._unused(name): (dims, np.asarray(array)) for name, (dims, array) in self._variables().items()}
        coords = self._outline.to_xarray().coords.to_dataset()
        coords = coords.rename({name: f"{coords[name].dims[0]}_{name}" for name in variables if name in coords})
        return import_extra("xarray", "xarray").Dataset(variables, coords.coords)


def outline(t: BaseTensor) -> BaseTensor:
    """Return an empty tensor with the shape and labels of `t`, which does not keep the entries of `t` alive."""
    return t._like(Empty(t.shape, t.dtype.type(0)))


@contextmanager
def new_folder(path: Any, engine: Engine) -> Iterator[str]:
    """Provide a folder to fill, which is moved to `path` if no error is raised. That must be new or an empty folder."""
    file = File(os.fsdecode(path))
    with kept_output(engine, path, None, False) as output:
        is_taken = file.path and os.path.exists(file.path) and (not os.path.isdir(file.path) or os.listdir(file.path))
        if is_taken and not output.overwrite:
            raise FileExistsError(f"{file} already exists. Give out= a new or empty folder.")
        with whole_folder(file, output.overwrite, lambda _: True) as folder:
            yield folder


@contextmanager
def new_output(out: Any, shape: tuple[int, int], dtype: np.dtype[Any], engine: Engine) -> Iterator[SimpleNamespace]:
    """Provide, as a context manager, an object whose attribute `array` is to be filled with a matrix of this `shape`.

    That is `out` itself if it is an array, which must be a writable one of floats. If `out` is None it is a new NumPy
    array, and if it is a path it is a new zarr array, which appears there only if no error is raised.
    """
    if isinstance(out, str | os.PathLike):
        import zarr

        with new_folder(out, engine) as folder:
            chunks = max(1, min(shape[0], 2**18 // (shape[1] * dtype.itemsize))), shape[1]
            yield (found := SimpleNamespace(array=zarr.create_array(folder, shape=shape, chunks=chunks, dtype=dtype)))
        found.array = zarr.open_array(File(os.fsdecode(out)).path)
        return
    if out is not None:
        is_read_only = getattr(out, "read_only", False) or (isinstance(out, np.ndarray) and not out.flags.writeable)
        if is_read_only or not hasattr(out, "__setitem__") or tuple(getattr(out, "shape", ())) != shape:
            raise ValueError(f"out must be a path, or a writable NumPy, zarr or h5py array of shape {shape}.")
        if out.dtype.kind != "f":
            raise TypeError(f"The result is {dtype}, which an out of {out.dtype} cannot hold. Give an array of floats.")
    yield SimpleNamespace(array=np.empty(shape, dtype) if out is None else out)
