"""Knows which module is running and which storages are its weights, without touching the model."""

from __future__ import annotations

import inspect
import itertools
import weakref

import torch

from ._tensors import base_of, is_plain

_MODULE_CALL = torch.nn.Module.__call__.__code__


def running_modules() -> list[torch.nn.Module]:
    """This thread's, outermost first. Read off the stack, since `torch.compile` would trace and guard module hooks."""
    modules, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules[::-1]


class ModuleTracker:
    def __init__(self) -> None:
        self._outside = set(running_modules())
        self._names: dict[torch.nn.Module, str] = {}
        # Weakly, since ZeRO-3 frees a gathered weight by dropping its storage.
        self._weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def running(self) -> list[torch.nn.Module]:
        """Those called since the tracker was made."""
        modules = [module for module in running_modules() if module not in self._outside]
        for module in modules:
            if module not in self._names:
                self._add_model(module)
        return modules

    def name_of_innermost(self, modules: list[torch.nn.Module]) -> str:
        return self._names[modules[-1]] if modules else ""

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(base_of(tensor), torch.nn.Parameter) or tensor.untyped_storage() in self._weights

    def _add_model(self, model: torch.nn.Module) -> None:
        for name, inner in model.named_modules(prefix=type(model).__name__):
            self._names.setdefault(inner, name)
        weights = filter(is_plain, itertools.chain(model.parameters(), model.buffers()))
        self._weights.update(weight.untyped_storage() for weight in weights)
