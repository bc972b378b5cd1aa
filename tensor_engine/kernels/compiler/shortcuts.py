"""Short ways to write the code of arithmetic, indexing and loops over ranges.

Kernels consist of little else. For each such operation numba searches all that it knows of the operator several times
over, and copies the array's description to the stack before it reads an element.
"""

import operator
from functools import cached_property
from typing import Any

from llvmlite import ir
from numba.core import cgutils, ir_utils, types
from numba.core.ir import StaticSetItem

from tensor_engine.kernels.compiler.inference import RememberingTypes
from tensor_engine.kernels.compiler.variables import SCALARS, VariableLowering

_INDEXED = (types.Array, types.CPointer)


class Lowering(VariableLowering):
    """Writes less LLVM code than its base class for operations on single numbers, with the same meaning."""

    @cached_property
    def _operators(self) -> dict[Any, Any]:
        """Return a cache of numba's code generators by operator and operand types, as finding one is slow."""
        return {}

    def _loaded(self, variable: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind)

    def _address(self, array: Any, index: Any) -> Any:
        """Emit code for the address of ``array[index]``, where both are variables of the function that is being
        compiled.

        Return the address, or None to leave the access to numba. That happens unless `index` selects one element of an
        aligned array of real numbers or booleans and bounds checking is off, or `array` is a pointer to such.
        """
        kind, index_kind, builder = self.typeof(array.name), self.typeof(index.name), self.builder
        if not isinstance(kind, _INDEXED) or not isinstance(kind.dtype, SCALARS):
            return None
        if isinstance(kind, types.CPointer):
            offset = self._loaded(index, types.intp if index_kind.signed else types.uintp)
            return builder.gep(self.loadvar(array.name), [offset])
        is_tuple = isinstance(index_kind, types.BaseTuple)
        kinds = list(index_kind) if is_tuple else [index_kind]
        if len(kinds) != kind.ndim or not all(isinstance(each, types.Integer) for each in kinds):
            return None
        if self.context.enable_boundscheck or not kind.aligned:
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
        if not isinstance(signature.args[2], SCALARS) or (address := self._address(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        dtype = self.typeof(array.name).dtype
        stored = self.context.cast(self.builder, self._loaded(value, signature.args[2]), signature.args[2], dtype)
        return self.context.pack_value(self.builder, dtype, stored, address)

    def lower_inst(self, statement: Any) -> None:
        # numba would first look for special code for the constant index, and refresh all its tables on finding none.
        is_static = isinstance(statement, StaticSetItem) and type(statement.index) is int
        if is_static and isinstance(self.typeof(statement.target.name), _INDEXED):
            self.lower_setitem(statement.target, statement.index_var, statement.value, self.fndesc.calltypes[statement])
        else:
            super().lower_inst(statement)

    def lower_call(self, result: Any, expression: Any) -> Any:
        function, signature = self.typeof(expression.func.name), self.fndesc.calltypes[expression]
        name, kinds, made = getattr(function, "typing_key", None), signature.args, signature.return_type
        if expression.kws or expression.vararg:
            return super().lower_call(result, expression)
        if isinstance(function, types.NumberClass) and all(isinstance(each, SCALARS) for each in (*kinds, made)):
            value = self.context.cast(self.builder, self._loaded(expression.args[0], kinds[0]), kinds[0], made)
        elif name is len and isinstance(kinds[0], types.Array) and kinds[0].ndim:
            value = self.builder.extract_value(self._shape(expression.args[0]), 0)
        elif name is range and len(kinds) < 3:
            *start, stop = map(self._loaded, expression.args, kinds)
            value = self._packed(made, start[0] if start else stop.type(0), stop, stop.type(1))
        else:
            return super().lower_call(result, expression)
        return self.context.cast(self.builder, value, made, result)

    def _shape(self, array: Any) -> Any:
        place = self.context.data_model_manager[self.typeof(array.name)].get_field_position("shape")
        return self.builder.extract_value(self.loadvar(array.name), place)

    def lower_binop(self, result: Any, expression: Any, function: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        # A power has special code for a constant exponent.
        if function in (operator.pow, operator.ipow) or not all(type(each) in SCALARS for each in signature.args):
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
            if isinstance(kind, types.Pair) and isinstance(kind.first_type, SCALARS):
                place, own = (0, kind.first_type) if expression.op == "pair_first" else (1, kind.second_type)
                part = self.builder.extract_value(self.loadvar(given.name), place)
                return self.context.cast(self.builder, part, own, result)
        elif expression.op in ("static_getitem", "getattr"):
            given, kind = expression.value, self.typeof(expression.value.name)
            if expression.op == "getattr":
                if expression.attr == "shape" and isinstance(kind, types.Array) and kind.ndim:
                    own = types.UniTuple(types.intp, kind.ndim)
                    return self.context.cast(self.builder, self._shape(given), own, result)
            elif isinstance(kind, _INDEXED) and type(expression.index) is int and expression.index_var is not None:
                signature = self.fndesc.calltypes[expression]
                return self.lower_getitem(result, expression, given, expression.index_var, signature)
        return super().lower_expr(result, expression)
