"""Switches an unmodified DeepSpeed to `spillfs.aio`.

Call `install()` before `deepspeed.initialize` or `zero.Init`, or run a script with no edit at all:

    spillfs run --deepspeed -- ANY-LAUNCHER train.py ARGUMENTS...
    python -m spillfs.deepspeed train.py ARGUMENTS...
    python -m spillfs.deepspeed -m package.module ARGUMENTS...
"""

from __future__ import annotations

import multiprocessing.spawn
import os
import runpy
import shutil
import sys
from typing import Any

from spillfs._base.after_import import patch_after_import
from spillfs._deepspeed_patches import patch_for

__all__ = ["install"]


def install() -> None:
    """Does not import DeepSpeed, which reads its environment on import. Spawned processes are switched too."""
    patch_after_import(patch_for)
    spawn: Any = multiprocessing.spawn
    if not isinstance(spawn.get_preparation_data, _InSpawnedProcesses):
        spawn.get_preparation_data = _InSpawnedProcesses(spawn.get_preparation_data)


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
