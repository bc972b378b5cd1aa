"""Dispatches NumPy's functions on tensors. Unsupported ones raise TypeError, so nothing is made dense by accident."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import checked_shape
from tensor_engine.plan import Empty
from tensor_engine.sources import is_instance
from tensor_engine.tensor import arranging, functions, products, quantiles, reductions, searching
from tensor_engine.tensor.tensor import BaseTensor

_METHODS = [
    "all",
    "any",
    "argmax",
    "argmin",
    "astype",
    "broadcast_to",
    "clip",
    "count_nonzero",
    "cumsum",
    "diagonal",
    "expand_dims",
    "flip",
    "max",
    "mean",
    "min",
    "moveaxis",
    "nanmax",
    "nanmean",
    "nanmin",
    "nansum",
    "prod",
    "round",
    "squeeze",
    "std",
    "sum",
    "swapaxes",
    "tile",
    "var",
]
_REDUCERS = {np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max", np.fmin: "nanmin"}
_REDUCERS |= {np.fmax: "nanmax", np.logical_or: "any", np.logical_and: "all"}  # type: ignore[dict-item]
_RENAMED = {"a_min": "min", "a_max": "max", "correction": "ddof", "newshape": "shape", "arrays": "tensors"}
_IGNORED = ("optimize", "subok", "copy", "device", "overwrite_input")


def _method(name: str) -> Callable[..., Any]:
    return lambda first, **options: getattr(first, name)(**options)


def _elementwise(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return functions.first_tensor(arguments)._apply(partial(function, **options) if options else function, arguments)


def _by_keyword(function: Callable[..., Any], names: Sequence[str], *cells: Any, **options: Any) -> Any:
    return function(**dict(zip(names, np.broadcast_arrays(*cells), strict=True)), **options)


def _with_array_options(function: Callable[..., Any], **given: Any) -> Any:
    """Apply an elementwise function whose keyword arguments may be arrays, treating each array as an operand."""
    arrays = {name: given.pop(name) for name in list(given) if np.ndim(given[name])}
    return _elementwise(partial(_by_keyword, function, list(arrays)), *arrays.values(), **given)


def _full_like(tensor: Any, fill_value: Any, dtype: Any = None, shape: Any = None, order: str = "K") -> Any:
    if np.size(fill_value) != 1:
        raise ValueError(f"fill_value has shape {np.shape(fill_value)}. Give one number, as the result is sparse.")
    fill = np.full(1, fill_value, tensor.dtype if dtype is None else dtype)[0]
    return tensor._like(Empty(checked_shape(tensor.shape if shape is None else shape), fill))


def _spread(
    root: bool, tensor: Any, axis: Any = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False
) -> Any:
    return reductions.spread(tensor, root, tensor.dtype.kind in "fc", axis, dtype, ddof, keepdims)


def _nan_position(name: str, worst: float, tensor: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    if tensor.dtype.kind in "fc" and np.any(np.isnan(tensor).all(axis)):
        raise ValueError(f"Some cells of nan{name}'s result would have only NaN to choose from.")
    return getattr(reductions.without_nan(tensor, worst), name)(axis, keepdims=keepdims)


def _clip(a: Any, min: Any = None, max: Any = None) -> Any:
    return _elementwise(np.clip, a, min, max)


#: Each of these is called with its first argument by position, and the others by the names that NumPy gives them.
_BY_NAME: dict[Any, Callable[..., Any]] = {getattr(np, name): _method(name) for name in _METHODS} | {
    np.amax: _method("max"),
    np.amin: _method("min"),
    np.around: _method("round"),
    np.clip: _clip,
    np.linalg.norm: _method("norm"),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.matrix_transpose: lambda x: x.swapaxes(-1, -2),
    np.reshape: lambda a, shape, order="C": a.reshape(shape, order=order),
    np.ravel: lambda a, order="C": a.reshape(-1, order=order),
    np.real: lambda value: value.real,
    np.imag: lambda value: value.imag,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: math.prod(a.shape[each] for each in reductions.axes_of(a, axis)),
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.nanprod: lambda a, **options: reductions.without_nan(a, 1).prod(**options),
    np.nancumsum: lambda a, **options: np.cumsum(reductions.without_nan(a, 0), **options),
    np.median: quantiles.median,
    np.nanmedian: quantiles.nanmedian,
    np.quantile: quantiles.quantile,
    np.nanquantile: quantiles.nanquantile,
    np.percentile: quantiles.percentile,
    np.nanpercentile: quantiles.nanpercentile,
    np.nanargmin: partial(_nan_position, "argmin", np.inf),
    np.nanargmax: partial(_nan_position, "argmax", -np.inf),
    np.nanvar: partial(_spread, False),
    np.nanstd: partial(_spread, True),
    np.nan_to_num: lambda x, **options: _with_array_options(np.nan_to_num, x=x, **options),
    np.isclose: lambda a, b, **options: _with_array_options(np.isclose, a=a, b=b, **options),
    np.full_like: _full_like,
    np.zeros_like: partial(_full_like, fill_value=0),
    np.ones_like: partial(_full_like, fill_value=1),
    np.tensordot: functions.tensordot,
    np.stack: functions.stack,
    np.copy: lambda a, order=None: a,
    np.diff: arranging.diff,
    np.repeat: arranging.repeat,
    np.roll: arranging.roll,
    np.take: arranging.take,
    np.tril: arranging.tril,
    np.triu: arranging.triu,
    np.unstack: arranging.unstack,
    np.kron: products.kron,
    np.outer: products.outer,
    np.argwhere: searching.argwhere,
    np.nonzero: searching.nonzero,
    np.unique_counts: searching.unique_counts,
    np.unique_values: searching.unique_values,
    np.linalg.vecdot: products.vecdot,
}

#: These get their arguments as the caller gave them, because NumPy does not tell their signatures.
_AS_GIVEN: dict[Any, Callable[..., Any]] = {
    np.concatenate: lambda tensors, axis=0, *, dtype=None: functions.concatenate(
        tensors, axis, join="exact", dtype=dtype
    ),
    np.dot: products.dot,
    np.pad: arranging.pad,
    np.einsum: lambda *operands, optimize=None, out=None, dtype=None: functions.einsum(*operands, out=out, dtype=dtype),
    np.where: functions.where,
    np.result_type: lambda *given: np.result_type(
        *(each.dtype if isinstance(each, BaseTensor) else each for each in given)
    ),
}


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str) and value == default)


def _refuse(function: Any, names: Iterable[str], advice: str = "Leave it out.") -> None:
    if name := min(names, default=None):
        raise TypeError(f"np.{function.__name__} takes no {name}= for a SparseTensor. {advice}")


def array_function(function: Any, types: Iterable[type], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if function in _AS_GIVEN:
        _refuse(function, options.keys() - inspect.signature(_AS_GIVEN[function]).parameters.keys())
        return _AS_GIVEN[function](*arguments, **options)
    has_others = not all(issubclass(kind, BaseTensor | np.ndarray) for kind in types)
    if has_others and (function not in _BY_NAME or function in (np.kron, np.outer)):
        return NotImplemented  # Another operand may implement the function.
    if function not in _BY_NAME:
        raise TypeError(
            f"np.{function.__name__} does not take a SparseTensor. Use an operation that does, or call todense() "
            "if the tensor fits in memory."
        )
    signature = inspect.signature(function)
    (_, first), *rest = signature.bind(*arguments, **options).arguments.items()
    given = {
        _RENAMED.get(name, name): value
        for name, value in rest
        if name not in _IGNORED and not _is_default(value, signature.parameters[name].default)
    }
    _refuse(
        function, [*given.pop("kwargs", ()), *given.keys() & {"out", "where", "initial", "mean", "casting", "weights"}]
    )
    return _BY_NAME[function](first, **given)


def _output(ufunc: np.ufunc, number: int, *arguments: Any, **options: Any) -> Any:
    return ufunc(*arguments, **options)[number]


def array_ufunc(ufunc: Any, method: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    if any(is_instance(each, "xarray", "DataArray", "Variable", "Dataset") for each in arguments):
        return NotImplemented  # xarray aligns by name, and then calls the ufunc again with the arrays inside.
    if ufunc is np.matmul and method == "__call__":
        _refuse(ufunc, options.keys() - {"out"})
        return functions.matmul(*arguments, out=options.get("out", [None])[0])
    if ufunc is np.vecdot and method == "__call__":
        _refuse(ufunc, options.keys() - {"axis"})
        return products.vecdot(*arguments, **options)
    _refuse(ufunc, options.keys() & {"out", "where", "initial"}, "Use its result instead.")
    if method == "reduce" and ufunc in _REDUCERS:
        given = {name: value for name, value in options.items() if name != "dtype" or value is not None}
        return getattr(arguments[0], _REDUCERS[ufunc])(**{"axis": 0, **given})
    if method == "outer":
        first, second = (each if hasattr(each, "shape") else np.asarray(each) for each in arguments)
        return ufunc(first[(..., *[None] * second.ndim)], second, **options)
    if method != "__call__" or ufunc.signature:
        return NotImplemented
    if ufunc.nout > 1:
        return tuple(_elementwise(partial(_output, ufunc, i), *arguments, **options) for i in range(ufunc.nout))
    return _elementwise(ufunc, *arguments, **options)
