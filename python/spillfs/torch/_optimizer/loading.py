"""Has the wrapped optimizer load a state dict, without the copy of all of it that torch would make."""

from __future__ import annotations

from typing import Any

import torch

from .chunk import Piece, State
from .grouping import needs_master
from .shards import local_part


class Unloaded:
    """Hides a tensor from torch's loading, which would move and convert all of them at once."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def hides_tensors(optimizer: torch.optim.Optimizer, *, has_masters: bool) -> bool:
    """A class with loading code of its own must see the tensors, unless that would round the masters."""
    methods = type(optimizer).load_state_dict, type(optimizer).__setstate__
    return has_masters or all(method.__module__.startswith("torch.optim.") for method in methods)


def load_into(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any], *, has_masters: bool) -> None:
    """Leaves the groups in the optimizer, and its state for `part_of_value`."""
    if not hides_tensors(optimizer, has_masters=has_masters):
        optimizer.load_state_dict(state_dict)
        return

    def hidden(state: State) -> State:
        return {key: Unloaded(it) if _is_tensor(key, it) and it.dim() else it for key, it in state.items()}

    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    saved = {number: state_dict["state"][number] for number in numbers if number in state_dict["state"]}
    optimizer.load_state_dict({**state_dict, "state": state_dict["state"] | {n: hidden(saved[n]) for n in saved}})
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(numbers, parameters, strict=True):
        if has_masters and needs_master(parameter):
            # torch has rounded the single numbers to the weight's type.
            for key, value in saved.get(number, {}).items():
                if _is_tensor(key, value) and not value.dim():
                    optimizer.state[parameter][key] = value.to(parameter.device)


def _is_tensor(key: object, value: object) -> bool:
    return isinstance(value, torch.Tensor) and key != "step"


def tensor_in(value: object) -> torch.Tensor | None:
    return value.tensor if isinstance(value, Unloaded) else value if isinstance(value, torch.Tensor) else None


def check_fits(piece: Piece, state: State) -> None:
    """The state of a parameter that is cut must be cut alike."""
    for key, value in state.items() if piece.span else ():
        tensor, parameter = tensor_in(value), piece.parameter
        if tensor is not None and tensor.dim() and local_part(tensor).shape != local_part(parameter).shape:
            raise ValueError(f"{key} has the shape {list(tensor.shape)}, and its parameter {list(parameter.shape)}")


def part_of_value(piece: Piece, value: object, *, has_master: bool) -> object:
    """The piece's part of a value of its parameter's state, in the type that it is updated in."""
    parameter, tensor = piece.parameter, tensor_in(value)
    if tensor is None:
        return value
    if not tensor.dim():
        is_widened = has_master and tensor.is_floating_point() and tensor.dtype == parameter.dtype
        return tensor.float() if is_widened else tensor.clone()
    part, is_loaded = piece.part_of(tensor), isinstance(value, Unloaded)
    dtype = part.dtype
    if is_loaded and parameter.is_floating_point() or has_master and part.dtype == parameter.dtype:
        dtype = torch.float32 if has_master else parameter.dtype
    return part.to(parameter.device if is_loaded or piece.span else part.device, dtype)
