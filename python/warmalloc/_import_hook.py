"""Calls a function right after a module has been imported."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """Stays until the module has run, because programs also look modules up without importing them."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._delegating = False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._delegating:
            return None
        self._delegating = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._delegating = False
        # A folder that merely has the module's name is found as a namespace package, which has no origin.
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._callback()


class _Loader:
    """Stands in for the module's own loader until the module runs."""

    def __init__(self, spec: ModuleSpec, finish: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._finish = finish

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._finish()
