"""Checking the CRC-32C of many chunks in one call, with the processor's instruction for it."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tensor_engine.kernels.jit import inline
from tensor_engine.kernels.loops import Loop, Pointer, after

_ALL_BITS = 2**32 - 1


def _has_instruction(context: Any) -> bool:
    return "+crc32" in context.codegen().magic_tuple()[2].split(",")


def _can_check(typing_context: Any) -> Any:
    return numba.boolean(), lambda context, *_: context.get_constant(numba.boolean, _has_instruction(context))


def _extend(typing_context: Any, state: Any, word: Any) -> Any:
    """Return the state of a checksum after one more word."""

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
def _matches(words: Pointer, chunk: Pointer, done: int, state: int) -> bool:
    """Finish the checksum of a chunk whose first `done` words gave `state`, and compare it."""
    for i in range((chunk[0] >> 3) + done, (chunk[0] + chunk[1]) >> 3):
        state = extend(state, words[i])
    return bool(state ^ _ALL_BITS == chunk[2])


@Loop
def confirm(words: Pointer, nbytes: int, chunks: Pointer, count: int, is_confirmed: Pointer) -> None:
    """Tell whether all chunks have their checksums. A row of `chunks` has a start and a size in bytes, and a checksum.

    The answer is also no if the processor lacks the instruction, or if a chunk does not consist of whole words.
    """
    is_confirmed[0] = False
    for row in range(0, 3 * count, 3):
        start, size = chunks[row], chunks[row + 1]
        if not can_check() or (start | size) & 7 or (start | size) < 0 or size > nbytes - start:
            return
    # The instruction takes three cycles, but a new one can start in each, so three chunks are checked side by side.
    for number in range(0, count, 3):
        one = after(chunks, 3 * number)
        two, three = after(one, 3 * (number + 1 < count)), after(one, 6 * (number + 2 < count))
        a = b = c = _ALL_BITS
        together = min(one[1], two[1], three[1]) >> 3
        for i in range(together):
            a = extend(a, words[(one[0] >> 3) + i])
            b = extend(b, words[(two[0] >> 3) + i])
            c = extend(c, words[(three[0] >> 3) + i])
        if not (
            _matches(words, one, together, a) & _matches(words, two, together, b) & _matches(words, three, together, c)
        ):
            return
    is_confirmed[0] = True
