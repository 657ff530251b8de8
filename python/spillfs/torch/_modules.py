"""Knows which module is running and which storages are its weights, without touching the model."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch
from torch.nn.modules import module as hooks

from ._tensors import identity, is_plain


class ModuleTracker:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._names: dict[torch.nn.Module, str] = {}
        self._running: list[str] = []
        # Holding each storage keeps its identity from passing to another.
        self._weights: dict[int, torch.UntypedStorage] = {}

    @property
    def current(self) -> str:
        return self._running[-1] if self._running else ""

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        base = tensor if tensor._base is None else tensor._base
        return isinstance(base, torch.nn.Parameter) or identity(tensor.untyped_storage()) in self._weights

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield
        self._names.clear()
        self._weights.clear()

    def _enter(self, module: torch.nn.Module, _inputs: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if module not in self._names:
            for name, inner in module.named_modules(prefix=type(module).__name__):
                self._names.setdefault(inner, name)
            for weight in filter(is_plain, itertools.chain(module.parameters(), module.buffers())):
                storage = weight.untyped_storage()
                self._weights[identity(storage)] = storage
        self._running.append(self._names[module])

    def _leave(self, _module: torch.nn.Module, _inputs: object, _output: object) -> None:
        if threading.get_ident() == self._thread and self._running:
            self._running.pop()
