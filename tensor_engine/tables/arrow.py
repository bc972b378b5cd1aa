"""Arrow, made to take its memory where NumPy does.

Arrow's own allocator keeps tens of megabytes of freed pages for each thread, which no budget can count, and which
NumPy cannot reuse. Its default is the whole process's, so the pool is named in each call and never set.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute

POOL = pa.system_memory_pool()


class _Compute:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(getattr(pyarrow.compute, name), memory_pool=POOL)


#: The functions of `pyarrow.compute`. Use them in place of an array's own `take`, `filter` and `cast`.
compute = _Compute()


def array(items: Any, kind: Any = None) -> Any:
    return pa.array(items, kind, memory_pool=POOL)
