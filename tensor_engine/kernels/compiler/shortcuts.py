"""Short ways to find the types of arithmetic and indexing, and to write their code.

Kernels consist of little else. For each such operation numba searches all that it knows of the operator several times
over, and copies the array's description to the stack before it reads an element.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba.core import cgutils, lowering, types

_SCALARS = (types.Integer, types.Float, types.Boolean)
_signatures: dict[Any, Any] = {}


def _is_plain(kind: Any) -> bool:
    """Return whether a type is that of a real number, an array, a pointer, or a tuple of such."""
    if isinstance(kind, types.BaseTuple):
        return all(map(_is_plain, kind.types))  # type: ignore[attr-defined]
    return isinstance(kind, (*_SCALARS, types.Array, types.CPointer, types.SliceType))


class RememberingTypes:
    """Stands for numba's typing context, and remembers the signatures of operators and casts of plain types."""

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

    def extract_function_arguments(self) -> Any:
        """Stop counting references to the arrays that the caller holds, unless one of them could outlive the call."""
        super().extract_function_arguments()
        kinds, result = self.fndesc.argtypes, self.fndesc.restype
        if all(map(_is_plain, kinds)) and not self.context.data_model_manager[result].contains_nrt_meminfo():
            self.fnargs: Any = tuple(map(self._borrowed, self.fnargs, kinds))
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
        """Return the address of one element of an array of numbers, or None if the index selects something else."""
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
        typing = RememberingTypes(self.context.typing_context)
        function = typing.resolve_value_type(function)
        generate = self.context.get_function(function, typing.resolve_function_type(function, signature.args, {}))
        return self.context.cast(self.builder, generate(self.builder, operands), signature.return_type, result)

    def _has_references(self, kind: Any) -> bool:
        return not isinstance(kind, (*_SCALARS, types.CPointer, types.Function, types.NumberClass, types.RangeType))

    def incref(self, kind: Any, value: Any) -> None:
        if self._has_references(kind):
            super().incref(kind, value)

    def decref(self, kind: Any, value: Any) -> None:
        if self._has_references(kind):
            super().decref(kind, value)

    def delvar(self, name: str) -> None:
        if self._has_references(self.typeof(name)):
            super().delvar(name)
