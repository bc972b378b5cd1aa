"""A leaner way through numba's compiler, for the kernels of this package only.

numba's own pipeline takes twice as long for them, and most of that is work whose result is never used. These modules
subclass its parts to leave that work out, which means that they use some of numba's internal names. They change
nothing for other functions that the process compiles, and nothing in what a kernel computes.
"""

from tensor_engine.kernels.compiler.pipeline import HelperCompiler, KernelCompiler
