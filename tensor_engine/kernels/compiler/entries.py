"""Short entry points, through which Python or C calls a kernel.

numba's own are longer than most kernels. They check the types that the dispatcher has just matched, and are ready to
raise any exception. For what these short ones cannot do, a kernel gets numba's.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils, types

from tensor_engine.kernels.compiler.shortcuts import Lowering
from tensor_engine.kernels.compiler.variables import SCALARS, is_plain

_OBJECT, _WORD = cgutils.voidptr_t, cgutils.intp_t
# These are the places of an array's fields in NumPy's binary interface, in words.
_DATA, _SHAPE, _STRIDES = (object.__basicsize__ * 8 // _WORD.width + place for place in (0, 2, 3))
_SUCCESSES = callconv.RETCODE_OK.constant, callconv.RETCODE_NONE.constant


def _raises(function: Any) -> bool:
    """Return whether an LLVM function returns an error of its own, as opposed to one of a function that it calls."""
    codes = (block.terminator.return_value for block in function.blocks if isinstance(block.terminator, ir.Ret))
    return any(isinstance(code, ir.Constant) and code.constant not in _SUCCESSES for code in codes)


def _start(context: Any, module_name: str, name: str, result: Any, arguments: list[Any]) -> Any:
    """Return a builder at the start of a new function, in a module of its own."""
    function = ir.Function(context.create_module(module_name), ir.FunctionType(result, arguments), name)
    return ir.IRBuilder(function.append_basic_block())


def _call_kernel(context: Any, builder: Any, description: Any, fields: list[Any]) -> tuple[Any, Any, Any]:
    """Call the kernel by numba's convention. Return its status code, and where its result and its exception are."""
    kind = context.call_conv.get_function_type(description.restype, description.argtypes)
    places = [builder.alloca(pointer.pointee) for pointer in kind.args[:2]]
    kernel = ir.Function(builder.module, kind, description.llvm_func_name)
    return builder.call(kernel, [*places, *fields], attrs=("noinline",)), places[0], places[1]


def _call_python(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _array_fields(context: Any, builder: Any, kind: Any, array: Any) -> list[Any]:
    def word(pointer: Any, place: int) -> Any:
        return builder.load(builder.gep(pointer, [_WORD(place)]))

    element = context.get_data_type(kind.dtype)
    header = builder.bitcast(array, _WORD.as_pointer().as_pointer())
    shape, strides = (
        [word(numbers, axis) for axis in range(kind.ndim)] for numbers in (word(header, _SHAPE), word(header, _STRIDES))
    )
    size = reduce(builder.mul, shape) if shape else _WORD(1)
    data = builder.bitcast(word(header, _DATA), element.as_pointer())
    return [_OBJECT(None), array, size, _WORD(context.get_abi_sizeof(element)), data, *shape, *strides]


def _fields(context: Any, builder: Any, kind: Any, given: Any) -> list[Any]:
    """Return the machine values that a Python object is passed as. It has the numba type `kind`, so none can fail."""
    if isinstance(kind, types.Array):
        return _array_fields(context, builder, kind, given)
    if isinstance(kind, SCALARS):
        wanted = context.get_argument_type(kind)
        if isinstance(kind, types.Float):
            return [builder.fptrunc(_call_python(builder, "PyFloat_AsDouble", ir.DoubleType(), given), wanted)]
        if isinstance(kind, types.Boolean):
            return [builder.trunc(_call_python(builder, "PyObject_IsTrue", cgutils.int32_t, given), wanted)]
        return [builder.trunc(_call_python(builder, "PyLong_AsUnsignedLongLongMask", ir.IntType(64), given), wanted)]
    items = (_call_python(builder, "PyTuple_GetItem", _OBJECT, given, _WORD(place)) for place in range(len(kind)))
    return [field for own, item in zip(kind, items, strict=True) for field in _fields(context, builder, own, item)]


def _python_entry(context: Any, description: Any, releases_gil: bool, may_raise: bool) -> Any:
    """Return an LLVM module with the function that numba's dispatcher calls. It borrows the caller's arrays."""
    builder = _start(context, "wrapper", description.llvm_cpython_wrapper_name, _OBJECT, [_OBJECT] * 3)
    python = context.get_python_api(builder)
    fields = _fields(context, builder, description.argtypes, builder.function.args[1])
    thread = python.save_thread() if releases_gil else None
    code, result, exception = _call_kernel(context, builder, description, fields)
    if releases_gil:
        python.restore_thread(thread)
    if may_raise:
        status = context.call_conv._get_return_status(builder, code, builder.load(exception))
        with builder.if_then(status.is_error):
            context.call_conv.raise_error(builder, python, status)
            builder.ret(_OBJECT(None))
    value = context.data_model_manager[description.restype].from_return(builder, builder.load(result))
    builder.ret(python.from_native_value(description.restype, value))
    return builder.module


def _c_entry(context: Any, description: Any) -> Any:
    """Return an LLVM module with a C function that calls the kernel and returns nothing."""
    kinds = [context.get_value_type(kind) for kind in description.argtypes]
    builder = _start(context, "c_wrapper", description.llvm_cfunc_wrapper_name, ir.VoidType(), kinds)
    _call_kernel(context, builder, description, list(builder.function.args))
    builder.ret_void()
    return builder.module


class LoweringWithEntries(Lowering):
    """The translation of a function to LLVM code, which gives it short entry points where its types allow that."""

    def post_lower(self) -> None:
        super().post_lower()
        self.library.may_raise |= _raises(self.function)

    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        takes_arrays = all(is_plain(kind, (*SCALARS, types.Array)) for kind in self.fndesc.argtypes)
        if takes_arrays and is_plain(self.fndesc.restype, (*SCALARS, types.NoneType)):
            self.library.add_ir_module(_python_entry(self.context, self.fndesc, release_gil, self.library.may_raise))
        else:
            super().create_cpython_wrapper(release_gil)

    def create_cfunc_wrapper(self) -> None:
        takes_words = all(isinstance(kind, types.Integer | types.CPointer) for kind in self.fndesc.argtypes)
        if takes_words and self.fndesc.restype == types.none and not self.library.may_raise:
            self.library.add_ir_module(_c_entry(self.context, self.fndesc))
        else:
            super().create_cfunc_wrapper()
