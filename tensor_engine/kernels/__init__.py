"""Every compiled loop: arrays in, arrays out. Its modules are loaded through `LazyModule`, as numba is slow to load."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensor_engine.kernels.lazy import LazyModule

Array: TypeAlias = NDArray[Any]

#: The numbers in a frame, and so the most entries in a tile.
FRAME = 4096
#: The words at the start of a frame.
HEADER = 3
#: The first byte of a chunk, which tells that blosc compressed it or what the integers of its first frame are.
BLOSC, BITS, WHOLE, STEPS = 2, 16, 17, 18
#: The most arguments of a loop that is a step of a tile program.
MAX_LOOP_ARGUMENTS = 9
