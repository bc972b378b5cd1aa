"""Lazy imports of pandas and Arrow, which are slow to load and not needed by tensors without labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensor_engine.kernels import LazyModule

pd: Any = LazyModule("pandas")
pa: Any = LazyModule("pyarrow")
_functions: Any = LazyModule("pyarrow.compute")


def pool() -> Any:
    """Return the Arrow memory pool that uses the system's allocator, as NumPy does.

    Arrow's own allocator keeps freed pages, which no budget can count.
    """
    return pa.system_memory_pool()


class _Compute:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(getattr(_functions, name), memory_pool=pool())


#: This object has the functions of `pyarrow.compute`, set to allocate from `pool()`.
pc: Any = _Compute()
