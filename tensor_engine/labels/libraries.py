"""pandas and Arrow, imported on first use, as they are slow to load and most tensors have no labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensor_engine.kernels import LazyModule

pd: Any = LazyModule("pandas")
pa: Any = LazyModule("pyarrow")
_functions: Any = LazyModule("pyarrow.compute")


def pool() -> Any:
    """Where NumPy takes its memory. Arrow's own allocator keeps freed pages, which no budget can count."""
    return pa.system_memory_pool()


class _Compute:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(getattr(_functions, name), memory_pool=pool())


#: The functions of `pyarrow.compute`, with that pool.
pc: Any = _Compute()
