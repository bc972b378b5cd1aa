"""The decorators and intrinsics of kernels. Import this only from modules that are loaded through `LazyModule`."""

import sys
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

from tensor_engine.kernels.cache import KernelCache
from tensor_engine.kernels.compiler import HelperCompiler, KernelCompiler

# Nothing is called from C, and the entry point for that is a tenth of the time that compiling takes.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Make a function a kernel, which is compiled on its first call, releases the GIL, and is cached on disk."""
    return _compiled(function, nogil=True)


def brief_kernel(function: Callable[..., Any]) -> Any:
    """Make a kernel that keeps the GIL, for work that is done in less time than it takes to get the GIL back."""
    return _compiled(function, nogil=False)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """Make a kernel whose floats may be added up in any order. Infinities and NaN keep their meaning."""
    return _compiled(function, nogil=True, fastmath={"reassoc", "contract"})


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    options.update(_OPTIONS, pipeline_class=KernelCompiler)
    compiled = numba.njit(**options)(function)
    if compiled is not function:  # With NUMBA_DISABLE_JIT, nothing is compiled or cached.
        compiled._cache = KernelCache(function)
        # Before each first call, numba would import every installed extension. It does that anyway if it compiles.
        compiled._compilation_chain_init_hook = lambda: None
    return compiled


def c_function(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Compile a function that follows C's calling convention at once, and cache it like a kernel."""
    options.update(error_model="numpy")
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, options, KernelCompiler)
    compiled._cache = KernelCache(function)
    compiled.compile()
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper into the kernels that call it. It gets no entry point for Python."""
    return register_jitable(forceinline=True, pipeline_class=HelperCompiler, **_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a helper that kernels call, for one that is too long to be copied into each place that calls it."""
    return register_jitable(pipeline_class=HelperCompiler, **_OPTIONS)(function)


def _high_product(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the upper 64 bits of the product of two uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, double) for argument in arguments))
        high = builder.trunc(builder.lshr(product, ir.Constant(double, 64)), ir.IntType(64))
        # An empty piece of assembly keeps the loop scalar. Vector units have no such product, and LLVM's way of
        # vectorizing around it takes half as long again.
        barrier = builder.asm(ir.FunctionType(high.type, [high.type]), "", "=r,0", [high], side_effect=False)
        barrier.attributes.add("readnone")
        return barrier

    return numba.uint64(numba.uint64, numba.uint64), generate


def _trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Count the trailing zero bits of a uint64, which must not be zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 1))

    return numba.uint64(numba.uint64), generate


def _count_bits(typing_context: Any, word: Any) -> Any:
    """Count the bits of a uint64 that are set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.uint64(numba.uint64), generate


def _bit_length(typing_context: Any, word: Any) -> Any:
    """Return the bit length of a uint64, as a uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros = builder.ctlz(arguments[0], ir.Constant(ir.IntType(1), 0))
        return builder.sub(ir.Constant(zeros.type, 64), zeros)

    return numba.uint64(numba.uint64), generate


def _start(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Return the LLVM pointer to the first element of a contiguous array or a pointer."""
    return value if isinstance(kind, numba.types.CPointer) else context.make_array(kind)(context, builder, value).data


def _prefetcher(locality: int) -> Any:
    """Make an intrinsic that starts fetching an element of a contiguous array or a pointer, by its flat position.

    Any position is safe. With a `locality` of 3 it goes to the first-level cache, and with 2 to the second.
    """

    def prefetch(typing_context: Any, array: Any, position: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = _start(context, builder, array, arguments[0])
            address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [address, *map(cgutils.int32_t, (0, locality, 1))])  # It is data, and is to be read.
            return context.get_dummy_value()

        return numba.void(array, numba.uint64), generate

    return intrinsic(prefetch)


def _word_at(typing_context: Any, data: Any, position: Any) -> Any:
    """Return the eight bytes from byte `position` of a contiguous array or a pointer on, as a little-endian word."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.bitcast(_start(context, builder, data, arguments[0]), cgutils.voidptr_t)
        word = builder.load(builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(64).as_pointer()), align=1)
        return word if sys.byteorder == "little" else builder.bswap(word)

    return numba.uint64(data, numba.uint64), generate


def _viewed(typing_context: Any, array: Any, kind: Any) -> Any:
    """Return a contiguous vector viewed as the type `kind`.

    ``array.view`` does the same, but takes 0.2 s to compile for each pair of types.
    """
    result = array.copy(dtype=kind.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = context.make_array(array)(context, builder, arguments[0])
        slot = cgutils.alloca_once(builder, context.get_value_type(result))
        made = context.make_array(result)(context, builder, ref=slot)
        size = given.itemsize.type(result.dtype.bitwidth // 8)
        length = builder.udiv(builder.mul(given.nitems, given.itemsize), size)
        data = builder.bitcast(given.data, made.data.type)
        context.populate_array(made, data=data, shape=[length], strides=[size], itemsize=size, meminfo=given.meminfo)
        context.nrt.incref(builder, array, arguments[0])
        return builder.load(slot)

    return (result(array, kind), generate) if array.ndim == 1 and array.is_contig else None


def _pointer_to(typing_context: Any, array: Any) -> Any:
    """Return a pointer to the start of a contiguous array, which must outlive it. Pointers compile much faster."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return numba.types.CPointer(array.dtype)(array), generate


pointer_to: Any = intrinsic(_pointer_to)
bit_length: Any = intrinsic(_bit_length)
count_bits: Any = intrinsic(_count_bits)
viewed: Any = intrinsic(_viewed)
word_at: Any = intrinsic(_word_at)
prefetch: Any = _prefetcher(3)
#: More of these can be under way at once, which matters when nearly every element has to come from main memory.
prefetch_far: Any = _prefetcher(2)
high_product: Any = intrinsic(_high_product)
trailing_zeros: Any = intrinsic(_trailing_zeros)
