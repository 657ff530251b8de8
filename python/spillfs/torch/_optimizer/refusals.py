"""Optimizers that cannot be offloaded exactly, and are told so before anything changes."""

from __future__ import annotations

import torch

from .known import updates_each_parameter_alone
from .state_mapping import StateMapping

#: A wrapper that only passes for an optimizer lacks some of these.
_MADE_BY_TORCH = {"state", "_optimizer_step_pre_hooks", "_optimizer_load_state_dict_pre_hooks"}


def check_can_offload(optimizer: torch.optim.Optimizer, *, in_backward: bool) -> None:
    name = type(optimizer).__name__
    is_whole = isinstance(optimizer, torch.optim.Optimizer) and vars(optimizer).keys() >= _MADE_BY_TORCH
    if not is_whole or isinstance(optimizer.state, StateMapping):
        remedy = (
            "it has been offloaded before, so use the optimizer that was returned then, or make a new one"
            if is_whole
            else "offload the optimizer that is inside a wrapper, and wrap the result"
        )
        raise TypeError(f"expected a torch optimizer that is not offloaded or wrapped, not {name}; {remedy}")
    if isinstance(optimizer, torch.optim.LBFGS) or optimizer.defaults.get("differentiable"):
        raise ValueError("only an optimizer that keeps state for each parameter by itself, in place, can be offloaded")
    if in_backward and not updates_each_parameter_alone(optimizer):
        raise ValueError(
            f"in_backward=True needs an optimizer that is known to update each parameter by itself, which "
            f"{name} is not; leave it out, or use one of torch's own"
        )
    check_can_step(optimizer)


def check_can_step(optimizer: torch.optim.Optimizer) -> None:
    if (step := vars(optimizer).get("step")) is not None and not _is_schedulers(step, optimizer):
        raise TypeError(
            "this optimizer's step has been replaced on the object itself; replace that of the optimizer that "
            "offload_optimizer gives"
        )
    listed = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    if len(set(listed)) < len(listed):
        raise ValueError("a parameter is listed twice, which has torch update it twice in each step; list it once")


def _is_schedulers(step: object, optimizer: torch.optim.Optimizer) -> bool:
    """A scheduler wraps the step only to note that it was called."""
    wrapped = step
    while getattr(wrapped, "__globals__", None) is vars(torch.optim.lr_scheduler):
        wrapped = getattr(wrapped, "__wrapped__", None)
    return getattr(wrapped, "__func__", wrapped) is type(optimizer).step
