"""What is known of how an optimizer updates. One of which nothing is known is given all its parameters at once."""

from __future__ import annotations

import inspect
from typing import Any

import torch

#: Each element's update depends on that element alone.
_ELEMENTWISE = "SGD Adam AdamW Adamax Adadelta Adagrad ASGD NAdam RAdam RMSprop Rprop"
#: Each parameter's update depends on that parameter alone.
_BY_PARAMETER = "Adafactor Muon SparseAdam"


def without_hooks(step: Any) -> Any:
    """torch wraps each class's `step` in a function that runs the optimizer's hooks."""
    return getattr(step, "__wrapped__", step) if getattr(step, "hooked", False) else step


def _is_one_of(optimizer: torch.optim.Optimizer, names: str) -> bool:
    """A subclass counts if it replaces no method but the constructor."""
    kind = type(optimizer)
    known = [getattr(torch.optim, name, None) for name in names.split()]
    base = next((base for base in kind.__mro__ if base in known), None)
    if base is None:
        return False
    methods = [name for name, _ in inspect.getmembers(base, inspect.isfunction) if name != "__init__"]
    if any(name in vars(optimizer) for name in methods if name != "step"):
        return False
    return all(without_hooks(getattr(kind, name)) is without_hooks(getattr(base, name)) for name in methods)


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    return _is_one_of(optimizer, _ELEMENTWISE)


def updates_each_parameter_alone(optimizer: torch.optim.Optimizer) -> bool:
    return _is_one_of(optimizer, f"{_ELEMENTWISE} {_BY_PARAMETER}")
