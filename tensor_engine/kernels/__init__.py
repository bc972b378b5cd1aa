"""Every compiled loop: arrays in, arrays out. Its modules are loaded through `LazyModule`, as numba is slow to load."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensor_engine.kernels.lazy import LazyModule

Array: TypeAlias = NDArray[Any]
