"""Finding what decides the results of a function: its code, and all the values that the code can reach."""

import builtins
import dis
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

PACKAGE = __name__.partition(".")[0]
#: The functions of these modules depend only on their arguments, apart from the NumPy functions in `_IMPURE`, which
#: read files, the clock or settings.
_PURE_MODULES = "numpy", "numpy.linalg", "scipy.special", "math", "cmath", "_operator", "ml_dtypes"
_IMPURE = {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "datetime64", "geterr", "getbufsize"}
_PURE_BUILTINS = [
    "abs",
    "all",
    "any",
    "bool",
    "complex",
    "dict",
    "divmod",
    "enumerate",
    "filter",
    "float",
    "int",
    "isinstance",
    "len",
    "list",
    "map",
    "max",
    "min",
    "pow",
    "print",
    "range",
    "reversed",
    "round",
    "slice",
    "sorted",
    "str",
    "sum",
    "tuple",
    "zip",
]
_IMPORTING = "IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_GLOBAL", "DELETE_GLOBAL"


class NotFingerprintable(Exception):
    """A value has no reliable fingerprint. The message is a noun phrase that names the value."""


def is_ours(thing: Any) -> bool:
    """Return whether a function, a class or an object's class is defined in this package."""
    module = thing.__globals__.get("__name__") if isinstance(thing, FunctionType) else getattr(thing, "__module__", "")
    return isinstance(module, str) and module.partition(".")[0] == PACKAGE


def pure_name(function: Any) -> tuple[str, ...] | None:
    """Return strings that identify a library's function or class if it depends only on its arguments, or else None.

    They are its module, the version of its library where that matters, and its name.
    """
    name = getattr(function, "__name__", "")
    if not isinstance(name, str) or name in _IMPURE:
        return None
    if getattr(builtins, name, None) is function:
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        return ("builtins", name) if name in _PURE_BUILTINS or is_error else None
    for module in _PURE_MODULES:
        if module in sys.modules and vars(sys.modules[module]).get(name) is function:
            return module, getattr(sys.modules[module.partition(".")[0]], "__version__", ""), name
    return ("numpy", name) if isinstance(function, type) and np.sctypeDict.get(name) is function else None


def captured(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function's closure has captured, by name."""
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise NotFingerprintable(
            f"the function {function.__name__}, which uses a variable that has no value yet"
        ) from None
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of all the functions and comprehensions that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _reached(function: FunctionType, code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each global or captured variable that `code`, a part of `function`, reads.

    For a module, yield the attribute that the code takes from it, such as ``np.log``. Raise NotFingerprintable if the
    code imports something, defines a class, sets such a variable, or reads an attribute that starts with ``__``.
    """
    cells = captured(function)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for number, step in enumerate(steps):
        name = step.argval
        is_private = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and name.startswith("__")
        if step.opname in _IMPORTING or is_private or (step.opname == "STORE_DEREF" and name in cells):
            raise NotFingerprintable(f"the function {function.__name__}, which imports, sets or inspects a name")
        if step.opname == "LOAD_DEREF" and name in cells:
            value = cells[name]
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            value = function.__globals__.get(name, vars(builtins).get(name))
        else:
            continue
        for following in itertools.islice(steps, number + 1, None):
            if not isinstance(value, ModuleType) or following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                break
            name, value = f"{name}.{following.argval}", getattr(value, following.argval, None)
        yield name, value


def code_and_values(function: FunctionType) -> tuple[list[Any], dict[str, Any]]:
    """Return what decides a function's results: its bytecode and constants, and a dict of the values that it uses.

    The values are the globals and captured variables that it reads, and its defaults. File names and line numbers are
    left out. Raise NotFingerprintable if the code may reach other values too, as by an import.
    """
    codes = list(_codes(function.__code__))
    text = [
        (
            (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, code.co_freevars),
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
            [None if isinstance(constant, CodeType) else [constant] for constant in code.co_consts],
        )
        for code in codes
    ]
    used = dict(pair for code in codes for pair in _reached(function, code))
    return text, used | {"its defaults": (function.__defaults__, function.__kwdefaults__, vars(function))}
