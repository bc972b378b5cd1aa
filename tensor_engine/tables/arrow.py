"""Arrow functions that allocate from the system's allocator, as NumPy does.

Arrow's own allocator keeps tens of megabytes of freed pages for each thread, which no budget can count, and which NumPy
cannot reuse. The default pool belongs to the whole process, so the pool is named in each call and never set.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute

from tensor_engine.runtime import TaskShare

POOL = pa.system_memory_pool()
_AMPLE_BATCH_BYTES = 2**23


class _Compute:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(getattr(pyarrow.compute, name), memory_pool=POOL)


#: This object has the functions of `pyarrow.compute`. Use them in place of an array's own `take`, `filter` and `cast`.
compute = _Compute()


def array(items: Any, kind: Any = None) -> Any:
    return pa.array(items, kind, memory_pool=POOL)


class PageReleaser:
    """This makes Arrow return freed memory to the operating system every few batches, if the budget `memory` is small.

    Parquet's codecs use Arrow's own allocator whatever pool they are given, and aligned blocks leave holes in the
    system's heap.
    """

    def __init__(self, memory: int) -> None:
        self._limit, self._nbytes = TaskShare.BATCH.of(memory), 0

    def passed(self, nbytes: int) -> None:
        """Count `nbytes` more bytes as processed, and release the freed pages if it is time to."""
        self._nbytes += nbytes
        if self._nbytes > self._limit and self._limit < _AMPLE_BATCH_BYTES:
            pa.default_memory_pool().release_unused()
            POOL.release_unused()
            self._nbytes = 0
