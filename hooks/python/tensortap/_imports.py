"""Hooks on Python's import system."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

# Our module that serves each of msprobe's.
_MSPROBE = {
    "msprobe": "tensortap",
    "msprobe.core": "tensortap.core",
    "msprobe.pytorch": "tensortap.pytorch",
    "msprobe.pytorch.debugger": "tensortap.pytorch",
    "msprobe.pytorch.debugger.precision_debugger": "tensortap.pytorch",
    "msprobe.pytorch.compare": "tensortap.pytorch",
    "msprobe.pytorch.compare.distributed_compare": "tensortap.pytorch",
}


def alias_msprobe() -> None:
    if not any(isinstance(finder, _Msprobe) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Msprobe())


def after_import(name: str, then: Callable[[], None], extension: str | None = None) -> None:
    """A failure of `then` is printed, and does not fail the import.

    `extension` names a package that imports `name`. If one of the two imports the other, `then` waits for both.
    """
    if name in sys.modules:
        _run_guarded(then)
    else:
        sys.meta_path.insert(0, _AfterImport({name, extension or name}, then))


class _Msprobe(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "msprobe":
            return None
        if name not in _MSPROBE:
            raise ModuleNotFoundError(f"tensortap stands in for msprobe here, and does not support {name}", name=name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(_MSPROBE[module.__name__])
        vars(module).update({name: getattr(ours, name) for name in ours.__all__}, __all__=ours.__all__)


class _AfterImport(MetaPathFinder):
    def __init__(self, names: set[str], then: Callable[[], None]) -> None:
        self._names, self._then = names, then
        self._is_searching = self._is_executing = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or self._is_searching or self._is_executing:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        # Libraries look for a package without importing it, so this stays until the module has run.
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader

            def execute_then(module: ModuleType) -> None:
                module.__loader__ = spec.loader = loader
                self._is_executing = True
                try:
                    loader.exec_module(module)
                finally:
                    self._is_executing = False
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _run_guarded(self._then)

            # A copy, since one loader may serve many modules, as a zip file's does.
            hooked = spec.loader = copy.copy(loader)
            hooked.exec_module = execute_then
        return spec


def _run_guarded(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        print(f"tensortap: error: could not attach, so nothing is recorded\n{traceback.format_exc()}", file=sys.stderr)
