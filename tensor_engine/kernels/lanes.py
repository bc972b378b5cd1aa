"""Lanes: a few doubles that a kernel holds in registers, and works on as one. Import this only from modules of kernels.

A loop over a short row spends most of its time starting and ending, and numba cannot keep its sums in registers. The
number of lanes is the length of a tuple, which is part of its type. LLVM fits them to the processor's vectors.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(ir.DoubleType(), lanes.count))  # type: ignore[no-untyped-call]


def _address(context: Any, builder: Any, array: Any, arguments: Any, count: int) -> Any:
    cell = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
    return builder.bitcast(cell, ir.VectorType(context.get_data_type(array.dtype), count).as_pointer())


def _load(typing_context: Any, array: Any, position: Any, lanes: Any) -> Any:
    """Define the intrinsic that reads ``len(lanes)`` floats from a flat `position` of an array, as a SIMD vector.

    The array must be contiguous, and of float32 or float64. The vector is of float64.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cells = builder.load(_address(context, builder, array, arguments, len(lanes)), align=4)
        return builder.fpext(cells, context.get_value_type(signature.return_type))

    return Lanes(len(lanes))(array, types.uint64, lanes), generate


def _store(typing_context: Any, array: Any, position: Any, values: Any) -> Any:
    """Define the intrinsic that writes a SIMD vector, `values`, at a flat `position` of a contiguous float64 array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, array, arguments, values.count), align=8)
        return context.get_dummy_value()

    return types.void(array, types.uint64, values), generate


def _repeat(typing_context: Any, value: Any, lanes: Any) -> Any:
    """Define the intrinsic that returns a SIMD vector with ``len(lanes)`` copies of `value`, as float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        first = builder.insert_element(empty, arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), None))

    return Lanes(len(lanes))(types.float64, lanes), generate


def _add(typing_context: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=["contract"])  # It may be fused with a product.

    return left(left, right), generate


def _times(typing_context: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fmul(*arguments, flags=["contract"])

    return left(left, right), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
repeat: Any = intrinsic(_repeat)
add: Any = intrinsic(_add)
times: Any = intrinsic(_times)
