"""Writing vector instructions as Python expressions. Import this only from modules of kernels.

numba widens all integer arithmetic to 64 bits, which halves the speed of a loop over 32-bit numbers, and whether LLVM
vectorizes a loop depends on its release. A function that is marked `vector_code` leaves neither to chance, and compiles
in a fraction of the time. It runs once, while its caller is compiled, and each operator on a `Vector` adds an
instruction.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

INT32, INT64, FLOAT32, FLOAT64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()  # type: ignore[no-untyped-call]


def _operator(of_integers: str, of_floats: str = "", is_reflected: bool = False) -> Callable[["Vector", Any], "Vector"]:
    def apply(self: "Vector", other: Any) -> "Vector":
        operands = self.value, self.like(other).value
        instruction = getattr(self.builder, of_floats if self.is_float else of_integers)
        return Vector(self.builder, instruction(*operands[:: -1 if is_reflected else 1]))

    return apply


def _comparison(symbol: str) -> Callable[["Vector", Any], "Vector"]:
    def compare(self: "Vector", other: Any) -> "Vector":
        return Vector(self.builder, self.builder.fcmp_ordered(symbol, self.value, self.like(other).value))

    return compare


class Vector:
    """A SIMD vector of floats, or of integers that wrap around and shift as unsigned. LLVM fits it to the processor."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.element, self.lanes = value.type.element, value.type.count
        self.is_float = self.element in (FLOAT32, FLOAT64)
        self.size = {str(FLOAT32): 32, str(FLOAT64): 64}.get(str(self.element)) or self.element.width

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __truediv__, __lshift__, __rshift__ = _operator("", "fdiv"), _operator("shl"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __gt__, equals = _comparison("<"), _comparison(">"), _comparison("==")

    def like(self, given: Any) -> "Vector":
        """Return a vector of this type that has the number `given` in every lane. A vector is returned as it is."""
        if isinstance(given, Vector):
            return given
        kind = self.value.type
        if not isinstance(given, ir.Value):
            return Vector(self.builder, kind([float(given) if self.is_float else given] * self.lanes))
        if given.type != self.element:
            given = (self.builder.fptrunc if self.is_float else self.builder.trunc)(given, self.element)
        first = self.builder.insert_element(kind(None), given, INT32(0))
        return Vector(self.builder, first).shuffled([0] * self.lanes)

    def shuffled(self, lanes: Sequence[int | None]) -> "Vector":
        """Return a vector of this one's elements at the positions `lanes`, with zero where a position is None."""
        order = ir.VectorType(INT32, len(lanes))([self.lanes if lane is None else lane for lane in lanes])
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value.type(None), order))

    def lane(self, number: int) -> Any:
        """Return the integer at position `number` of this vector, as a scalar uint64 of the compiled code."""
        return self.builder.zext(self.builder.extract_element(self.value, INT32(number)), INT64)

    def lanes_at_least(self, bound: Any) -> Any:
        """Return a scalar uint64 with a bit for each of this vector's unsigned integers that is at least `bound`."""
        mask = self.builder.icmp_unsigned(">=", self.value, self.like(bound).value)
        return self.builder.zext(self.builder.bitcast(mask, ir.IntType(self.lanes)), INT64)

    def signed_minimum(self, other: "Vector") -> "Vector":
        return self.where(Vector(self.builder, self.builder.icmp_signed("<", other.value, self.value)), other)

    def folded(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> Any:
        """Reduce this vector's integers to one scalar uint64, with the elementwise function `combine`."""
        if not (half := self.lanes // 2):
            return self.lane(0)
        return combine(self.shuffled(range(half)), self.shuffled(range(half, self.lanes))).folded(combine)

    def converted(self, instruction: str, element: Any) -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, ir.VectorType(element, self.lanes)))

    def resized(self, element: Any) -> "Vector":
        """Return this vector's unsigned integers, widened or truncated to the LLVM integer type `element`."""
        return (
            self
            if element == self.element
            else self.converted("zext" if element.width > self.size else "trunc", element)
        )

    def bits(self) -> "Vector":
        return self.converted("bitcast", INT32 if self.size == 32 else INT64)

    def floats(self) -> "Vector":
        """Reinterpret the bits of this SIMD vector's integers as floats of the same size, and return that vector."""
        return self.converted("bitcast", FLOAT32 if self.size == 32 else FLOAT64)

    def where(self, mask: "Vector", other: Any) -> "Vector":
        """Return this vector, with the numbers of `other` in the lanes where the mask is true."""
        return Vector(self.builder, self.builder.select(mask.value, self.like(other).value, self.value))

    def times_plus(self, factor: Any, term: Any) -> "Vector":
        """Return ``self * factor + term`` for floats, in one instruction if the processor has one."""
        kind, name = self.value.type, f"llvm.fmuladd.v{self.lanes}f{self.size}"
        function = cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(kind, [kind] * 3), name)
        return Vector(
            self.builder, self.builder.call(function, [self.like(each).value for each in (self, factor, term)])
        )

    def polynomial(self, coefficients: Sequence[float]) -> "Vector":
        """Evaluate a polynomial at each element. The `coefficients` start with the constant term.

        This uses Estrin's scheme, in which the products overlap in time.
        """
        terms, power = list(map(self.like, coefficients)), self
        while len(terms) > 1:
            pairs = [power.times_plus(high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
            terms, power = pairs + terms[2 * len(pairs) :], power * power
        return terms[0]


class Variable:
    """A mutable holder of a SIMD vector, which carries it from one iteration of a compiled loop to the next."""

    def __init__(self, start: Vector) -> None:
        self._builder, self._slot = start.builder, cgutils.alloca_once_value(start.builder, start.value)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self._builder.store(vector.value, self._slot)


class Memory:
    """A pointer of the compiled code, through which SIMD vectors are loaded and stored.

    If a load or a store is given a `count`, only that many elements need to exist.
    """

    def __init__(self, builder: Any, pointer: Any, element: Any) -> None:
        self.builder, self._pointer, self.element = builder, pointer, element
        self.size = 32 if element in (INT32, FLOAT32) else 64

    def after(self, count: Any) -> "Memory":
        """Return the memory that starts `count` elements further on."""
        step = count if isinstance(count, ir.Value) else INT64(count)
        return Memory(self.builder, self.builder.gep(self._pointer, [step]), self.element)

    def __getitem__(self, position: Any) -> Any:
        return self.builder.load(self.after(position)._pointer)

    def starts(self, count: Any, lanes: int) -> Iterator[Any]:
        """Compile the body of a ``for`` statement into a loop over ``range(0, count, lanes)``, yielding its index."""
        with cgutils.for_range_slice(self.builder, INT64(0), count, INT64(lanes)) as (start, _):
            yield start

    def picked(self, places: Sequence[Any]) -> Vector:
        """Return a vector of the elements at the unsigned indices `places`."""
        value = ir.VectorType(self.element, len(places))(None)
        for lane, place in enumerate(places):
            value = self.builder.insert_element(value, self[self.builder.zext(place, INT64)], INT32(lane))
        return Vector(self.builder, value)

    def fetch(self) -> None:
        """Start bringing this memory into the cache. Any address is safe."""
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[INT32] * 3])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        # The numbers ask for data that is to be read, in all levels of the cache.
        self.builder.call(function, [self.builder.bitcast(self._pointer, cgutils.voidptr_t), *map(INT32, (0, 3, 1))])

    def _as(self, kind: Any) -> Any:
        return self.builder.bitcast(self._pointer, kind.as_pointer())

    def _move(self, slot: Any, lanes: int, count: Any, is_load: bool) -> None:
        builder = self.builder
        whole = builder.bitcast(self._pointer, slot.type)
        source, target = (whole, slot) if is_load else (slot, whole)
        is_whole = builder.icmp_signed(">=", count, INT64(lanes))
        with builder.if_else(is_whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(builder.load(source, align=4), target, align=4)
            with some_lanes:  # A spare vector takes the bytes, so that `slot` can stay in registers.
                spare = cgutils.alloca_once(builder, slot.type.pointee, zfill=False)
                builder.store(builder.load(slot), spare)
                goal, origin = (spare, whole) if is_load else (whole, spare)
                goal, origin = (builder.bitcast(each, cgutils.voidptr_t) for each in (goal, origin))
                cgutils.raw_memcpy(builder, goal, origin, count, self.size // 8)
                builder.store(builder.load(spare), slot)

    def load(self, lanes: int, count: Any = None) -> Vector:
        kind = ir.VectorType(self.element, lanes)
        if count is None:
            return Vector(self.builder, self.builder.load(self._as(kind), align=4))
        slot = cgutils.alloca_once(self.builder, kind, zfill=True)
        self._move(slot, lanes, count, True)
        return Vector(self.builder, self.builder.load(slot))

    def store(self, vector: Vector, count: Any = None) -> None:
        if count is None:
            self.builder.store(vector.value, self._as(vector.value.type), align=4)
        else:
            self._move(cgutils.alloca_once_value(self.builder, vector.value), vector.lanes, count, False)


def fixed(number: int) -> tuple[int, ...]:
    """Encode a small number as a tuple, so that a `vector_code` function receives it as a compile-time constant."""
    return (0,) * (1 + number)  # The length of a tuple is a part of its type.


def vector_code(function: Callable[..., Any]) -> Any:
    """Turn a function that emits SIMD instructions into a numba intrinsic, which takes its arguments as one tuple.

    The function runs while its caller is compiled, and receives each pointer as a `Memory`.
    """

    def typed(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            def argument(kind: Any, value: Any) -> Any:
                if isinstance(kind, numba.types.CPointer):
                    return Memory(builder, value, context.get_data_type(kind.dtype))
                return len(kind) - 1 if isinstance(kind, numba.types.UniTuple) else value

            return function(*map(argument, arguments, cgutils.unpack_tuple(builder, given[0]))) or INT64(0)

        return numba.uint64(arguments), generate

    return intrinsic(typed)
