"""Finding the types in a kernel without asking numba the same question twice.

numba goes over a function until no type changes, and each time it searches all that it knows of every operator.
"""

from collections.abc import Callable
from typing import Any

from numba.core import types

from tensor_engine.kernels.compiler.variables import is_plain

_for_all_functions: dict[Any, Any] = {}


class RememberingTypes:
    """A wrapper of numba's typing context that remembers the signatures of calls, while one function is compiled.

    Those of operators, casts, `len`, `range` and item assignment on numbers, arrays and pointers are kept for good.
    Others may depend on the options of the function.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._for_this_function: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def _remembered(self, is_general: bool, key: Any, resolve: Callable[..., Any], *arguments: Any) -> Any:
        known = _for_all_functions if is_general else self._for_this_function
        if (signature := known.get(key, known)) is known:
            signature = known[key] = resolve(*arguments)
        return signature

    def resolve_function_type(self, function: Any, given: Any, keywords: Any) -> Any:
        resolve = self._context.resolve_function_type
        if keywords:
            return resolve(function, given, keywords)
        name = getattr(function, "typing_key", function) if isinstance(function, types.Function) else function
        is_simple = isinstance(function, types.NumberClass) or name in (len, range)
        is_simple = is_simple or getattr(name, "__module__", "") == "_operator"
        is_general = is_simple and all(map(is_plain, given))
        return self._remembered(is_general, (function, *given), resolve, function, given, keywords)

    def resolve_setitem(self, *given: Any) -> Any:
        return self._remembered(all(map(is_plain, given)), ("set", *given), self._context.resolve_setitem, *given)

    def resolve_static_getitem(self, value: Any, index: Any) -> Any:
        resolve = self._context.resolve_static_getitem
        if type(index) is int:
            return self._remembered(is_plain(value), ("get at", value, index), resolve, value, index)
        return resolve(value, index)

    def resolve_static_setitem(self, target: Any, index: Any, value: Any) -> Any:
        resolve = self._context.resolve_static_setitem
        if type(index) is int:
            is_general = is_plain(target) and is_plain(value)
            return self._remembered(is_general, ("set at", target, index, value), resolve, target, index, value)
        return resolve(target, index, value)
