"""Has Hugging Face's Trainer and accelerate map a saved optimizer state, which they would read into memory whole."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ..._base.after_import import patch_after_import

#: The class of offloaded optimizers sets this.
MARK = "_keeps_state_in_files"


def _is_offloaded(optimizer: object) -> bool:
    while optimizer is not None and not getattr(type(optimizer), MARK, False):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer is not None


def _mapping_optimizer_files(load: Callable[..., Any]) -> Callable[..., Any]:
    def mapped(file: object, *given: object, **named: object) -> Any:
        if isinstance(file, str | os.PathLike) and os.path.basename(file).startswith("optimizer") and not given:
            named |= {"mmap": True, "map_location": "cpu"}
        return load(file, *given, **named)

    return mapped


def _patch(owner: Any, name: str, optimizers_of: Callable[[Any], list[object]]) -> None:
    original = getattr(owner, name, None)
    if original is None or hasattr(original, MARK):
        return

    @functools.wraps(original)
    def loading(self: object, *given: object, **named: object) -> Any:
        optimizers, load = optimizers_of(self), torch.load
        try:
            # A plain optimizer would go on using the mapped file as its state.
            if optimizers and all(map(_is_offloaded, optimizers)):
                torch.load = _mapping_optimizer_files(load)
            return original(self, *given, **named)
        finally:
            torch.load = load

    setattr(loading, MARK, True)
    setattr(owner, name, loading)


def _patch_for(module_name: str) -> Callable[[Any], None] | None:
    if module_name == "transformers.trainer":
        return lambda module: _patch(module.Trainer, "_load_optimizer_and_scheduler", lambda it: [it.optimizer])
    if module_name == "accelerate.accelerator":
        return lambda module: _patch(module.Accelerator, "load_state", lambda it: it._optimizers)
    return None


def patch_trainers() -> None:
    patch_after_import(_patch_for)
