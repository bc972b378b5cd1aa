"""All compiled loops, which take and fill arrays. They are loaded through `LazyModule`, as numba is slow to load."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensor_engine.kernels.addresses import address_of, aligned_words
from tensor_engine.kernels.lazy import LazyModule

Array: TypeAlias = NDArray[Any]

#: A frame has this many numbers, and so a tile has at most this many entries.
FRAME = 4096
#: The number of header words at the start of a frame.
HEADER = 3
#: The values of a chunk's first byte, which tells either that blosc compressed it or what its first frame's integers
#: mean.
BLOSC, BITS, WHOLE, STEPS = 2, 16, 17, 18
#: The most arguments of a loop that is a step of a tile program.
MAX_LOOP_ARGUMENTS = 9
#: Two to the power of this many entries are sorted fastest, as all of the work stays in the second-level cache.
PIECE_BITS = 14
#: An array of up to this many totals stays in the processor's cache while entries are added to it.
CACHED_TOTALS = 2**18
#: A merge of sorted runs keeps this many numbers about each run.
RUN_ROW = 6


def read_only(array: Array) -> Array:
    """Return a read-only view of an array, so that one compiled version of a kernel serves all callers."""
    view = array.view()
    view.flags.writeable = False
    return view
