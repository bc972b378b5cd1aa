"""Computing and checking the CRC-32C of many chunks in one call, with the processor's instruction for it."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import int64, uint8

from tensor_engine.kernels import BLOSC
from tensor_engine.kernels.jit import inline
from tensor_engine.kernels.loops import Loop, Pointer, after, retyped

_ALL_BITS = 2**32 - 1


def _has_instruction(context: Any) -> bool:
    return "+crc32" in context.codegen().magic_tuple()[2].split(",")


def _can_check(typing_context: Any) -> Any:
    return numba.boolean(), lambda context, *_: context.get_constant(numba.boolean, _has_instruction(context))


def _extend(typing_context: Any, state: Any, word: Any) -> Any:
    """Define the intrinsic that feeds one 64-bit `word` into a running CRC-32C, and returns the new `state`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _has_instruction(context):
            return arguments[0]
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse42.crc32.64.64")
        return builder.call(instruction, arguments)

    return numba.int64(numba.int64, numba.int64), generate


can_check: Any = intrinsic(_can_check)
extend: Any = intrinsic(_extend)


@inline
def _finish(words: Pointer, chunk: Pointer, done: int, state: int) -> int:
    """Return the CRC-32C of a chunk, going on from the `state` that its first `done` words gave.

    `chunk` points to its start in `words` and its size, both in bytes.
    """
    for i in range((chunk[0] >> 3) + done, (chunk[0] + chunk[1]) >> 3):
        state = extend(state, words[i])
    return state ^ _ALL_BITS


@inline
def _three(words: Pointer, chunks: Pointer, number: int, count: int) -> Any:
    """Compute the CRC-32C of chunk `number` and the next two. Return pointers to their rows, then the three checksums.

    `chunks` has `count` rows, which locate the chunks in `words`. Past the last row, chunk `number` is repeated. The
    instruction takes three cycles, but a new one can start in each, so three chunks go side by side.
    """
    one = after(chunks, 3 * number)
    two, three = after(one, 3 * (number + 1 < count)), after(one, 6 * (number + 2 < count))
    a = b = c = _ALL_BITS
    together = min(one[1], two[1], three[1]) >> 3
    for i in range(together):
        a = extend(a, words[(one[0] >> 3) + i])
        b = extend(b, words[(two[0] >> 3) + i])
        c = extend(c, words[(three[0] >> 3) + i])
    a, b, c = _finish(words, one, together, a), _finish(words, two, together, b), _finish(words, three, together, c)
    return one, two, three, a, b, c


@Loop
def compute(words: Pointer, chunks: Pointer, count: int) -> None:
    """Compute the CRC-32C of `count` chunks in `words`, unless the processor lacks the instruction for it.

    A row of `chunks` has a start and a size in bytes, which must be multiples of eight, and gets the checksum as its
    third number.
    """
    for number in range(0, count * can_check(), 3):
        one, two, three, a, b, c = _three(retyped(words, int64), chunks, number, count)
        one[2], two[2], three[2] = a, b, c


@Loop
def confirm(base: int, end: int, chunks: Pointer, count: int, frames: Pointer) -> None:
    """Check that each of `count` chunks has the CRC-32C that is expected of it, and count those that are bit-packed.

    A row of `chunks` has a start and a size in bytes, and the expected checksum. Starts count from the address `base`,
    and the bytes stop at `end`. ``frames[0]`` gets the count, or -1 if the chunks could not be confirmed. That is also
    the answer if the processor lacks the instruction, or if a chunk is not whole words.
    """
    frames[0], found = -1, 0
    for row in range(0, 3 * count, 3):
        start, size = chunks[row], chunks[row + 1]
        if not can_check() or (start | size) & 7 or (start | size - 1) < 0 or size > end - start:
            return
        found += retyped(base, uint8)[start] != BLOSC
    for number in range(0, count, 3):
        one, two, three, a, b, c = _three(retyped(base, int64), chunks, number, count)
        if (a != one[2]) | (b != two[2]) | (c != three[2]):
            return
    frames[0] = found
