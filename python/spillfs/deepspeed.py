"""Switches an unmodified DeepSpeed to `spillfs.aio`.

Call `install()` before `deepspeed.initialize` or `zero.Init`, or run a script with no edit at all:

    spillfs run --deepspeed -- ANY-LAUNCHER train.py ARGUMENTS...
    python -m spillfs.deepspeed train.py ARGUMENTS...
    python -m spillfs.deepspeed -m package.module ARGUMENTS...
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import multiprocessing.spawn
import os
import runpy
import shutil
import sys
from types import ModuleType
from typing import Any

from spillfs._deepspeed_patches import patch_for

__all__ = ["install"]


def install() -> None:
    """Does not import DeepSpeed, which reads its environment on import. Spawned processes are switched too."""
    for name, module in list(sys.modules.items()):
        if module is not None and (patch := patch_for(name)):
            patch(module)
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())
    spawn: Any = multiprocessing.spawn
    if not isinstance(spawn.get_preparation_data, _InSpawnedProcesses):
        spawn.get_preparation_data = _InSpawnedProcesses(spawn.get_preparation_data)


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if (patch := patch_for(name)) is None:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path[:] if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    patch(module)

            loader.exec_module = execute_and_patch
        return spec


class _InSpawnedProcesses:
    """Slips itself into what a spawned process unpickles first, where it turns into a call of `install`."""

    def __init__(self, prepare: Any) -> None:
        self._prepare = prepare

    def __call__(self, name: str) -> dict[str, object]:
        return {**self._prepare(name), "spillfs": self}

    def __reduce__(self) -> tuple[object, ...]:
        return install, ()


def _main(arguments: list[str]) -> None:
    # The `deepspeed` launcher puts this in front of the script's own arguments.
    rank = [arguments.pop(0)] if arguments and arguments[0].startswith("--local_rank=") else []
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    is_module = arguments[:1] == ["-m"]
    if len(arguments) <= is_module:
        sys.exit(__doc__)
    program, *rest = arguments[is_module:]
    install()
    sys.argv = [program, *rank, *rest]
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    beside_python = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    script = program if os.path.exists(program) else shutil.which(program, path=beside_python)
    if script is None:
        sys.exit(f"spillfs.deepspeed: there is no script {program!r}")
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    # Under its own name, so that spawned processes can find `install`.
    from spillfs.deepspeed import _main as main

    main(sys.argv[1:])
