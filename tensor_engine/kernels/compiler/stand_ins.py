"""Direct code for the built-in functions that kernels call most.

numba compiles `min`, `max`, `int`, `np.empty` and `np.zeros` as functions of their own, which takes 20 to 150 ms for
each set of argument types. A stand-in writes their few instructions in place, and leaves unusual arguments to numba.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

#: The type of a call's result and the function that writes its code, or None to leave the call to numba.
_Definition: TypeAlias = tuple[Any, Callable[[Any, Any, Any], Any]] | None


def _extreme(is_better: Any, typing_context: Any, *given: Any) -> _Definition:
    """Return the result type and a code generator for `min` or `max` of the `given` types, or None if unsupported.

    `is_better` is the comparison. As in Python, a later number wins only if it is better.
    """
    if len(given) < 2 or not all(isinstance(each, types.Integer | types.Float) for each in given):
        return None
    common = list(accumulate(given, typing_context.unify_types))

    def generate(context: Any, builder: Any, values: Any) -> Any:
        best = values[0]
        for i in range(1, len(values)):
            best = context.cast(builder, best, common[i - 1], common[i])
            value = context.cast(builder, values[i], given[i], common[i])
            compare = context.get_function(is_better, types.boolean(common[i], common[i]))
            best = builder.select(compare(builder, (value, best)), value, best)
        return best

    return common[-1], generate


def _int(typing_context: Any, *given: Any) -> _Definition:
    """Return the result type and a code generator for `int` of an integer, which keeps its type, or else None."""
    if len(given) != 1 or not isinstance(given[0], types.Integer):
        return None
    return given[0], lambda context, builder, values: values[0]


def _new_array(is_cleared: bool, typing_context: Any, shape: Any, dtype: Any = None) -> _Definition:
    """Return the result type and a code generator for `np.empty`, or for `np.zeros` if `is_cleared`.

    Return None for unusual arguments, which are left to numba.
    """
    is_tuple = isinstance(shape, types.BaseTuple)
    given = list(shape) if is_tuple else [shape]
    if not given or not all(isinstance(each, types.Integer) for each in given):
        return None
    if dtype is not None and not isinstance(dtype, types.DTypeSpec):
        return None
    result = types.Array(types.float64 if dtype is None else dtype.dtype, len(given), "C")

    def generate(context: Any, builder: Any, values: Any) -> Any:
        lengths = cgutils.unpack_tuple(builder, values[0]) if is_tuple else values[:1]
        lengths = [context.cast(builder, *pair, types.intp) for pair in zip(lengths, given, strict=True)]
        sizes = [cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(result.dtype)))]
        for length in reversed(lengths):
            product = builder.smul_with_overflow(sizes[0], length)
            is_negative = builder.icmp_signed("<", length, length.type(0))
            with cgutils.if_unlikely(builder, builder.or_(is_negative, builder.extract_value(product, 1))):
                context.call_conv.return_user_exc(builder, ValueError, ("An array's size is negative or too large.",))
            sizes.insert(0, builder.extract_value(product, 0))
        size, *strides = sizes
        memory = context.nrt.meminfo_alloc_aligned(builder, size, context.get_preferred_array_alignment(result.dtype))
        slot = cgutils.alloca_once(builder, context.get_value_type(result))
        array = context.make_array(result)(context, builder, ref=slot)
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), array.data.type)
        if is_cleared:
            cgutils.memset(builder, data, size, 0)
        context.populate_array(array, data=data, shape=lengths, strides=strides, itemsize=strides[-1], meminfo=memory)
        return builder.load(slot)

    return result, generate


def _stand_in(original: Any, define: Callable[..., _Definition]) -> Any:
    """Return a replacement for the built-in function `original` that numba compiles faster.

    `define` takes the argument types, and returns the result type and a code generator, or None to fall back on
    `original`.
    """

    def stand_in() -> None:
        """Do nothing. This function is only the key under which numba finds the faster code for `original`."""

    class Template(AbstractTemplate):
        key = staticmethod(stand_in)

        def generic(self, given: Any, keywords: Any) -> Any:
            if definition := define(self.context, *given):
                return definition[0](*given)
            return self.context.resolve_function_type(self.context.resolve_value_type(original), given, keywords)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if definition := define(context.typing_context, *signature.args):
            return definition[1](context, builder, values)
        return context.get_function(context.typing_context.resolve_value_type(original), signature)(builder, values)

    infer_global(stand_in, types.Function(Template))
    lower_builtin(stand_in, types.VarArg(types.Any))(generate)
    return stand_in


#: The stand-in for each function, by the function's `id`, as not all that a kernel calls can be hashed.
STAND_INS = {
    id(min): _stand_in(min, partial(_extreme, operator.lt)),
    id(max): _stand_in(max, partial(_extreme, operator.gt)),
    id(int): _stand_in(int, _int),
    id(np.empty): _stand_in(np.empty, partial(_new_array, False)),
    id(np.zeros): _stand_in(np.zeros, partial(_new_array, True)),
}
