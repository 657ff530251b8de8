"""Works out where in training an operator runs: step, stage, micro-batch, model and layer."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import torch

from .._modules import running_modules
from .._tensors import is_in_backward
from .records import Stage


class Origin(NamedTuple):
    module: str = ""
    layer: int | None = None
    model: int | None = None


class Position:
    def __init__(self) -> None:
        self.step = self.micro_batch = 0
        self.stage: Stage = "init"
        self.optimizers_running = 0
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._model_count = 0
        self._has_stepped = False
        self._outside = set(running_modules())
        self._origins: weakref.WeakKeyDictionary[torch.nn.Module, Origin] = weakref.WeakKeyDictionary()
        #: By the sequence number of each autograd node of this step.
        self._node_origins: dict[int, Origin] = {}
        self._next_nodes = {threading.get_ident(): torch._C._autograd._get_sequence_nr()}

    def advance(self) -> Origin:
        """For the operator that is about to run. A stage lasts until another begins."""
        modules = [module for module in running_modules() if module not in self._outside]
        origin = self._origin_of(modules)
        # Autograd makes an operator's node before the operator gets here.
        thread, next_node = threading.get_ident(), torch._C._autograd._get_sequence_nr()
        has_node = self._next_nodes.get(thread, next_node) != next_node
        self._next_nodes[thread] = next_node
        if is_in_backward():
            self.stage, node = "backward", torch._C._current_autograd_node()
            return origin if modules or node is None else self._node_origins.get(node._sequence_nr(), origin)
        if self.optimizers_running:
            self.stage, self._has_stepped = "optimizer", True
        elif modules or has_node:
            if self._has_stepped:
                self.step, self.micro_batch, self._has_stepped = self.step + 1, 0, False
                self._node_origins.clear()
            elif self.stage == "backward":
                self.micro_batch += 1
            self.stage = "forward"
            self._node_origins.setdefault(next_node - 1, origin)
        return origin

    def _origin_of(self, modules: list[torch.nn.Module]) -> Origin:
        for module in modules:
            if module not in self._origins:
                self.models.add(module)
                self._add(module, Origin(type(module).__name__, None, self._model_count))
                self._model_count += 1
        return self._origins[modules[-1]] if modules else Origin()

    def _add(self, module: torch.nn.Module, origin: Origin) -> None:
        self._origins.setdefault(module, origin)
        holds_layers = origin.layer is None and isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
        for index, (name, child) in enumerate(module.named_children()):
            self._add(child, Origin(f"{origin.module}.{name}", index if holds_layers else origin.layer, origin.model))
