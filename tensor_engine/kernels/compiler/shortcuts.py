"""Short ways to find the types of arithmetic, indexing and loops over ranges, and to write their code.

Kernels consist of little else. For each such operation numba searches all that it knows of the operator several times
over, and copies the array's description to the stack before it reads an element.
"""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

from llvmlite import ir
from numba.core import cgutils, ir_utils, lowering, types

_SCALARS = (types.Integer, types.Float, types.Boolean)
_UNCOUNTED = (*_SCALARS, types.CPointer, types.Function, types.NumberClass, types.RangeType, types.RangeIteratorType)
_signatures: dict[Any, Any] = {}


def _is_plain(kind: Any) -> bool:
    """Return whether a numba type is that of a real number, a boolean, an array, a pointer, a slice or a
    tuple of such.
    """
    if isinstance(kind, types.BaseTuple):
        return all(map(_is_plain, kind.types))  # type: ignore[attr-defined]
    return isinstance(kind, (*_SCALARS, types.Array, types.CPointer, types.SliceType))


class RememberingTypes:
    """A wrapper of numba's typing context that caches the results of type inference, so that compiling is faster.

    It caches those for operators, casts, `len`, `range` and item assignment on numbers, arrays and pointers.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def _remembered(self, key: Any, resolve: Callable[..., Any], *arguments: Any) -> Any:
        if key not in _signatures:
            _signatures[key] = resolve(*arguments)
        return _signatures[key]

    def resolve_function_type(self, function: Any, given: Any, keywords: Any) -> Any:
        name = getattr(function, "typing_key", function) if isinstance(function, types.Function) else function
        is_simple = isinstance(function, types.NumberClass) or name in (len, range)
        is_simple = is_simple or getattr(name, "__module__", "") == "_operator"
        if is_simple and not keywords and all(map(_is_plain, given)):
            return self._remembered((function, *given), self._context.resolve_function_type, function, given, keywords)
        return self._context.resolve_function_type(function, given, keywords)

    def resolve_setitem(self, *given: Any) -> Any:
        if all(map(_is_plain, given)):
            return self._remembered(("set", *given), self._context.resolve_setitem, *given)
        return self._context.resolve_setitem(*given)

    def resolve_static_setitem(self, target: Any, index: Any, value: Any) -> Any:
        if type(index) is int and _is_plain(target) and _is_plain(value):
            key = "set at", target, index, value
            return self._remembered(key, self._context.resolve_static_setitem, target, index, value)
        return self._context.resolve_static_setitem(target, index, value)


class Lowering(lowering.Lower):
    """Writes less LLVM code than its base class for operations on single numbers, with the same meaning."""

    @cached_property
    def _operators(self) -> dict[Any, Any]:
        """Return a cache of numba's code generators by operator and operand types, as finding one is slow."""
        return {}

    def _only_borrows(self) -> bool:
        """Return whether the function being compiled can skip reference counting for its arguments.

        It can if they are plain numbers, arrays or pointers and it returns no array, as the caller then holds them
        throughout.
        """
        result = self.context.data_model_manager[self.fndesc.restype]
        return all(map(_is_plain, self.fndesc.argtypes)) and not result.contains_nrt_meminfo()

    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        context = self.context.subtarget(enable_nrt=False) if self._only_borrows() else self.context
        context.create_cpython_wrapper(self.library, self.fndesc, self.env, self.call_helper, release_gil=release_gil)

    def extract_function_arguments(self) -> Any:
        super().extract_function_arguments()
        if self._only_borrows():
            self.fnargs: Any = tuple(map(self._borrowed, self.fnargs, self.fndesc.argtypes))
        return self.fnargs

    def _borrowed(self, value: Any, kind: Any) -> Any:
        if isinstance(kind, types.Array):
            place = self.context.data_model_manager[kind].get_field_position("meminfo")
            return self.builder.insert_value(value, value.type.elements[place](None), place)
        for place, own in enumerate(getattr(kind, "types", ())):  # Only tuples have types.
            part = self._borrowed(self.builder.extract_value(value, place), own)
            value = self.builder.insert_value(value, part, place)
        return value

    def _loaded(self, variable: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind)

    def _address(self, array: Any, index: Any) -> Any:
        """Emit code for the address of ``array[index]``, where both are variables of the function that is being
        compiled.

        Return the address, or None to leave the access to numba. That happens unless `index` selects one element of an
        aligned array of real numbers or booleans, and bounds checking is off.
        """
        kind, index_kind, builder = self.typeof(array.name), self.typeof(index.name), self.builder
        if not isinstance(kind, types.Array) or not isinstance(kind.dtype, _SCALARS) or not kind.aligned:
            return None
        is_tuple = isinstance(index_kind, types.BaseTuple)
        kinds = list(index_kind) if is_tuple else [index_kind]
        if len(kinds) != kind.ndim or not all(isinstance(each, types.Integer) for each in kinds):
            return None
        if self.context.enable_boundscheck:
            return None
        fields, model, given = self.loadvar(array.name), self.context.data_model_manager[kind], self.loadvar(index.name)

        def along_axes(field: str) -> Any:
            return [builder.extract_value(fields, [model.get_field_position(field), axis]) for axis in range(kind.ndim)]

        shape, positions = along_axes("shape"), cgutils.unpack_tuple(builder, given) if is_tuple else [given]
        for axis, own in enumerate(kinds):
            position = self.context.cast(builder, positions[axis], own, types.intp if own.signed else types.uintp)
            if own.signed:
                is_negative = builder.icmp_signed("<", position, position.type(0))
                position = builder.select(is_negative, builder.add(position, shape[axis]), position)
            positions[axis] = position
        data = builder.extract_value(fields, model.get_field_position("data"))
        if kind.ndim == 1 and kind.is_contig:
            return builder.gep(data, positions)
        strides = None if kind.is_contig else along_axes("strides")
        return cgutils.get_item_pointer2(self.context, builder, data, shape, strides, kind.layout, positions)

    def lower_getitem(self, result: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_getitem(result, expression, array, index, signature)
        dtype = self.typeof(array.name).dtype
        return self.context.cast(self.builder, self.context.unpack_value(self.builder, dtype, address), dtype, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if not isinstance(signature.args[2], _SCALARS) or (address := self._address(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        dtype = self.typeof(array.name).dtype
        stored = self.context.cast(self.builder, self._loaded(value, signature.args[2]), signature.args[2], dtype)
        return self.context.pack_value(self.builder, dtype, stored, address)

    def lower_binop(self, result: Any, expression: Any, function: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        # A power has special code for a constant exponent.
        if function in (operator.pow, operator.ipow) or not all(type(each) in _SCALARS for each in signature.args):
            return super().lower_binop(result, expression, function)
        operands = tuple(map(self._loaded, (expression.lhs, expression.rhs), signature.args))
        if (key := (function, signature.args)) not in self._operators:
            typing = RememberingTypes(self.context.typing_context)
            kind = typing.resolve_value_type(function)
            self._operators[key] = self.context.get_function(kind, typing.resolve_function_type(kind, key[1], {}))
        generate = self._operators[key]
        return self.context.cast(self.builder, generate(self.builder, operands), signature.return_type, result)

    def _packed(self, kind: Any, *fields: Any) -> Any:
        value = self.context.get_value_type(kind)(ir.Undefined)
        for place, field in enumerate(fields):
            value = self.builder.insert_value(value, field, place)
        return value

    def _has_unit_step(self, numbers: Any) -> bool:
        """Return whether a variable is known to come from a call of `range` without a step."""
        call = ir_utils.guard(self.func_ir.get_definition, numbers)
        if getattr(call, "op", None) != "call" or len(call.args) > 2 or call.vararg:
            return False
        return getattr(self.typeof(call.func.name), "typing_key", None) is range

    def _start_range(self, numbers: Any, iterator_kind: Any) -> Any:
        builder = self.builder
        start, stop = builder.extract_value(numbers, 0), builder.extract_value(numbers, 1)
        length, zero = builder.sub(stop, start), start.type(0)
        following, left = cgutils.alloca_once_value(builder, start), cgutils.alloca_once(builder, start.type)
        builder.store(builder.select(builder.icmp_signed(">", length, zero), length, zero), left)
        return self._packed(iterator_kind, following, stop, start.type(1), left)

    def _advance_range(self, iterator: Any, pair_kind: Any) -> Any:
        builder = self.builder
        following, step, left = (builder.extract_value(iterator, place) for place in (0, 2, 3))
        number, count = builder.load(following), builder.load(left)
        with builder.if_then(is_valid := builder.icmp_signed(">", count, count.type(0))):
            builder.store(builder.sub(count, count.type(1), flags=["nsw"]), left)
            builder.store(builder.add(number, step), following)
        return self._packed(pair_kind, number, is_valid)

    def lower_expr(self, result: Any, expression: Any) -> Any:
        if expression.op in ("getiter", "iternext", "pair_first", "pair_second"):
            given, kind = expression.value, self.typeof(expression.value.name)
            if expression.op == "getiter" and self._has_unit_step(given) and result == kind.iterator_type:
                return self._start_range(self.loadvar(given.name), result)
            if expression.op == "iternext" and isinstance(kind, types.RangeIteratorType):
                return self._advance_range(self.loadvar(given.name), result)
            if isinstance(kind, types.Pair) and isinstance(kind.first_type, _SCALARS):
                place, own = (0, kind.first_type) if expression.op == "pair_first" else (1, kind.second_type)
                part = self.builder.extract_value(self.loadvar(given.name), place)
                return self.context.cast(self.builder, part, own, result)
        return super().lower_expr(result, expression)

    def _has_references(self, kind: Any) -> bool:
        return not isinstance(kind.first_type if isinstance(kind, types.Pair) else kind, _UNCOUNTED)

    def incref(self, kind: Any, value: Any) -> None:
        if self._has_references(kind):
            super().incref(kind, value)

    def decref(self, kind: Any, value: Any) -> None:
        if self._has_references(kind):
            super().decref(kind, value)

    def delvar(self, name: str) -> None:
        if self._has_references(self.typeof(name)):
            super().delvar(name)
