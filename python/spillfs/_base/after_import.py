"""Changes other packages' modules, without importing them."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

#: Gives the change to make in the module of that name, if there is any. A change may be applied twice, so it must be
#: idempotent.
PatchFor = Callable[[str], Callable[[Any], None] | None]


def patch_after_import(patch_for: PatchFor) -> None:
    """Patches the modules that are already imported at once, and the others when they are imported."""
    for name, module in list(sys.modules.items()):
        if module is not None and (patch := patch_for(name)):
            patch(module)
    if not any(isinstance(finder, _AfterImport) and finder.patch_for is patch_for for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport(patch_for))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, patch_for: PatchFor) -> None:
        self.patch_for = patch_for
        #: Another finder that patches the same module asks this one in its turn.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name in self._searching or (patch := self.patch_for(name)) is None:
            return None
        try:
            self._searching.add(name)
            spec = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path[:])), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    patch(module)

            loader.exec_module = execute_and_patch
        return spec
