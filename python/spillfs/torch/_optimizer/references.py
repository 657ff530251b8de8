"""Tells whether the program still has a way to reach some state that it was given."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._tensors import tensors_on
from .chunk import State
from .shards import spec_of


def _references(holder: dict[Any, Any], key: object) -> int:
    return sys.getrefcount(holder[key])


#: How references are counted differs between releases of Python.
_ONLY_THE_HOLDER = _references({None: object()}, None)


def is_shared(holder: dict[Any, Any], key: object, known: int = 0) -> bool:
    """Whether more than the holder, and that many known others, refer to that value."""
    return _references(holder, key) > _ONLY_THE_HOLDER + known


def has_views(tensor: Any) -> bool:
    if spec_of(tensor) is not None:
        return _references({None: tensor._local_tensor}, None) > _ONLY_THE_HOLDER + 1 or has_views(tensor._local_tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor._base is None:
        return tensors_on(tensor.untyped_storage()) > 1
    # A view holds its base, as the result of `torch.zeros(n).view(shape)` does.
    return tensors_on(tensor.untyped_storage()) > 2 or _base_references(tensor) > _ONLY_THE_VIEW


def _base_references(view: torch.Tensor) -> int:
    return sys.getrefcount(view._base)


_ONLY_THE_VIEW = _base_references(torch.empty(1, device="cpu").view(1))


def is_reachable(states: dict[Any, State], parameter: object) -> bool:
    """Other than through `states`: by the dict of that parameter's state, or by a tensor in it, or a view of one."""
    if is_shared(states, parameter):
        return True
    state = states[parameter]
    tensors = [key for key in state if isinstance(state[key], torch.Tensor)]
    return any(is_shared(state, key) or has_views(state[key]) for key in tensors)
