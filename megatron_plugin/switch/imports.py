"""Calls back once a module is imported.

Not `wrapt`: as Python starts, a virtual environment can't yet import what is installed beneath it.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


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
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                for callback in self.callbacks.pop(module.__name__, ()):
                    callback(module)

            spec.loader.exec_module = execute_and_call_back
        return spec


_finder = _Finder()


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Before its importer sees it, or at once if it is imported already."""
    if module := sys.modules.get(name):
        return callback(module)
    _finder.callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
