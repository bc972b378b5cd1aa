"""Errors that give our spelling to those who try the one of xarray, pandas or scipy."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

_C = TypeVar("_C", bound=type)

#: For each attribute that a tensor lacks, this says what to write instead.
INSTEAD = {
    "isel": "Index by position as in NumPy, such as t[:, 2:5], or write np.take(t, positions, axis='name').",
    "fillna": "Write te.where(np.isnan(t), value, t).",
    "where": "Write te.where(condition, t, other). For xarray's default, give np.nan as other.",
    "drop_sel": "Write t.drop(name=labels).",
    "rename": "Write t.with_labels(dims={'old': 'new'}).",
    "coords": "Use t.labels and t.annotations.",
    **dict.fromkeys(["isnull", "isna"], "Write np.isnan(t)."),
    **dict.fromkeys(["notnull", "notna"], "Write ~np.isnan(t)."),
    **dict.fromkeys(["compute", "load"], "Write t.persist() for a computed tensor, or t.todense() for a NumPy array."),
    **dict.fromkeys(["values", "to_numpy", "toarray"], "Write t.todense(), if all the cells fit in memory."),
}


def _explaining(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(*arguments: Any, **options: Any) -> Any:
        if "dim" in options:
            name, dim = method.__name__, options["dim"]
            raise TypeError(f"{name} takes no dim=. Write {name}(axis={dim!r}), as axis= takes names too.")
        if "skipna" in options:
            raise TypeError(
                f"{method.__name__} takes no skipna=, and treats NaN as NumPy does. To leave NaN out, use NumPy's nan- "
                "functions, as in np.nanmean(t, axis='name')."
            )
        return method(*arguments, **options)

    return checked


def explains_xarray_options(cls: _C) -> _C:
    """Make each public method of a class that takes `axis` say what to write in place of ``dim=`` and ``skipna=``."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_") and "axis" in inspect.signature(method).parameters:
            setattr(cls, name, _explaining(method))
    return cls
