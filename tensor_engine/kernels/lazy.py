"""Modules of compiled kernels, imported on first use because numba is slow to import."""

import importlib
from typing import Any


class LazyModule:
    """Stands for the named module until one of its attributes is needed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value
