"""Calls back once a module is imported.

Not `wrapt`: as Python starts, a virtual environment can't yet import what is installed beneath it.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Loader:
    """Stands in for a module's loader, which other modules may share, until the module runs."""

    def __init__(self, loader: Any, callbacks: dict[str, list[Callable[[ModuleType], None]]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks.pop(name, ()):
            callback(sys.modules.get(name, module))  # a module may put another object in its place


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._asking: set[str] = set()  # another finder like this one would ask back

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.callbacks or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self.callbacks)
        return spec


_finder = _Finder()


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Before its importer sees it, or at once if it is imported already."""
    if module := sys.modules.get(name):
        return callback(module)
    _finder.callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
