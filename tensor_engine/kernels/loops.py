"""Loops: kernels that are C functions, so that one compiled call can run a list of them.

A loop takes arrays as pointers and everything else as integers, and returns nothing. A pointer has no length and no
bounds, so the caller must pass contiguous, aligned arrays that are long enough. Import this only from modules of
kernels.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tensor_engine.kernels import MAX_LOOP_ARGUMENTS
from tensor_engine.kernels.addresses import address_of
from tensor_engine.kernels.jit import c_function

Pointer: TypeAlias = Any


class Loop:
    """A wrapper that compiles a Python function to a C function, once for each combination of its arrays' dtypes.

    It is called with arrays, which the function receives as bare pointers, and integers. It returns nothing.
    """

    def __init__(self, function: Callable[..., None], name: str = "", **options: Any) -> None:
        """Wrap a function, to be compiled when it is first called.

        A nested function needs a `name` that tells it from its siblings in the cache.
        """
        function.__name__ = function.__qualname__ = name or function.__name__
        self._function, self._options = function, options
        self._compiled: dict[str, tuple[Any, Any]] = {}

    def _for(self, codes: str) -> tuple[Any, Any]:
        """Return the compiled function for arguments of these types, and a way to call it that releases the GIL.

        `codes` has the character of each array's dtype, and "_" for each integer.
        """
        if codes not in self._compiled:  # numba compiles in one thread at a time, and the others then find its cache.
            self._compiled.setdefault(codes, self._compile(codes.replace("?", "B")))
        return self._compiled[codes]

    def _compile(self, codes: str) -> tuple[Any, Any]:
        kinds = [
            numba.int64 if code == "_" else numba.types.CPointer(numba.from_dtype(np.dtype(code))) for code in codes
        ]
        compiled = c_function(self._function, numba.void(*kinds), **self._options)
        return compiled, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(codes))(compiled.address)

    def address(self, *arguments: Any) -> int:
        """Return the address of this function's machine code, as compiled for arguments of these types."""
        return int(self._for(_as_numbers(arguments)[0])[0].address)

    def bound(self, *arguments: Any) -> Callable[[], None]:
        """Return a function that calls the loop with these arguments, which is faster than passing them each time."""
        codes, numbers = _as_numbers(arguments)
        call: Any = partial(self._for(codes)[1], *numbers)
        call.arguments = arguments  # This keeps the addresses valid.
        return call

    def __call__(self, *arguments: Any) -> None:
        codes, numbers = _as_numbers(arguments)
        self._for(codes)[1](*numbers)


def _as_numbers(arguments: tuple[Any, ...]) -> tuple[str, list[int]]:
    """Return the codes of a loop's arguments for `Loop._for`, and the arguments with addresses in place of arrays."""
    codes, numbers = "", []
    for each in arguments:
        if type(each) is not int and isinstance(each, np.ndarray):
            codes += each.dtype.char
            each = address_of(each)
        else:
            codes += "_"
        numbers.append(each)
    return codes, numbers


def summing_loop(function: Callable[..., None]) -> Loop:
    """Make a compiled loop of `function` that may add up floats in any order. Infinities and NaN keep their meaning."""
    return Loop(function, fastmath={"reassoc", "contract"})


def _after(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Return a pointer to the element that lies `count` elements further on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, numba.int64), generate


def _aligned(typing_context: Any, pointer: Any) -> Any:
    """Return the first pointer from this one on that is at the start of a line of the cache, which has 64 bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(arguments[0], cgutils.intp_t)
        return cgutils.pointer_add(builder, arguments[0], builder.and_(builder.neg(address), address.type(63)))

    return pointer(pointer), generate


def _retyped(typing_context: Any, pointer: Any, kind: Any) -> Any:
    """Return a pointer to the memory at a pointer or an address, with elements of the type `kind`.

    `kind` may also be another pointer, whose type is taken.
    """
    result = numba.types.CPointer(kind.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convert = builder.inttoptr if isinstance(pointer, numba.types.Integer) else builder.bitcast
        return convert(arguments[0], context.get_value_type(result))

    return result(pointer, kind), generate


def _element_bytes(typing_context: Any, pointer: Any) -> Any:
    """Return the bytes in one element of a pointer. It is a constant, so the compiler drops branches for
    other sizes.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(numba.int64, pointer.dtype.bitwidth // 8)

    return numba.int64(pointer), generate


def _as_element(typing_context: Any, pointer: Any, value: Any) -> Any:
    """Convert a number to the type of a pointer's elements."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], value, pointer.dtype)

    return pointer.dtype(pointer, value), generate


def _caller(has_result: bool) -> Any:
    """Make an intrinsic that calls the C function at an address, with a tuple of pointers and integers as arguments.

    With `has_result`, it returns the function's result as an int64.
    """

    def call(typing_context: Any, address: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            values = cgutils.unpack_tuple(builder, given[1])
            kind = ir.FunctionType(given[0].type if has_result else ir.VoidType(), [value.type for value in values])
            result = builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)
            return result if has_result else context.get_dummy_value()

        return (numba.int64 if has_result else numba.void)(numba.int64, arguments), generate

    return intrinsic(call)


def _call_step(typing_context: Any, step: Any) -> Any:
    """Call the C function whose address is ``step[0]``, with the next `MAX_LOOP_ARGUMENTS` int64 as its arguments.

    The function may take fewer, since C ignores extra arguments.
    """

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        address, *values = (builder.load(cgutils.gep(builder, given[0], i)) for i in range(1 + MAX_LOOP_ARGUMENTS))
        kind = ir.FunctionType(ir.VoidType(), [address.type] * MAX_LOOP_ARGUMENTS)
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)
        return context.get_dummy_value()

    return numba.void(step), generate


def _copy_memory(typing_context: Any, source: Any, target: Any, count: Any) -> Any:
    """Copy `count` bytes from `source` to `target`, which are pointers or addresses. The two may overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        origin, goal = (
            (builder.inttoptr if isinstance(each.type, ir.IntType) else builder.bitcast)(each, cgutils.voidptr_t)
            for each in arguments[:2]
        )
        cgutils.raw_memmove(builder, goal, origin, arguments[2], 1)
        return context.get_dummy_value()

    return numba.void(source, target, numba.int64), generate


after: Any = intrinsic(_after)
aligned: Any = intrinsic(_aligned)
as_element: Any = intrinsic(_as_element)
call_function: Any = _caller(True)
call_loop: Any = _caller(False)
call_step: Any = intrinsic(_call_step)
copy_memory: Any = intrinsic(_copy_memory)
element_bytes: Any = intrinsic(_element_bytes)
retyped: Any = intrinsic(_retyped)
