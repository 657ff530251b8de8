"""The copies of weights that autocast makes, and caches until its block ends."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._tensors import Saved, base_of

#: The share of the budget that cached casts may take, since they cannot be swapped out.
_CACHED_SHARE = 0.25


def is_in_autocast() -> bool:
    # Inside an operator autocast is switched off, and only its depth shows.
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def weight_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """The weight, if the tensor is a view of autocast's copy of one."""
    cast = base_of(tensor)
    if cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0" or cast._version or not is_in_autocast():
        return None
    weight = getattr(cast.grad_fn.next_functions[0][0], "variable", None)
    is_its_cast = type(weight) is torch.nn.Parameter and (weight.device, weight.stride()) == (
        cast.device,
        cast.stride(),
    )
    return weight if is_its_cast else None


def is_too_large_to_hold(tensor: torch.Tensor, budget: int) -> bool:
    return base_of(tensor).nbytes > _CACHED_SHARE * budget


class CastCache:
    """Empties autocast's cache only when it must, since a weight that is cast twice has its gradient rounded anew."""

    def __init__(self) -> None:
        self._sizes: Any = WeakIdKeyDictionary()

    def add(self, tensor: torch.Tensor, budget: int) -> None:
        self._sizes[base_of(tensor)] = base_of(tensor).nbytes
        if sum(self._sizes.values()) > _CACHED_SHARE * budget:
            torch.clear_autocast_cache()
            self._sizes.clear()


class Recast(Saved):
    """A cast that is made again from its weight when backward needs it."""

    def __init__(self, tensor: torch.Tensor, module: str, weight: torch.Tensor) -> None:
        super().__init__(weight, module)
        self._dtype, self._layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def tensor(self) -> torch.Tensor:
        return super().tensor().detach().to(self._dtype, copy=True).as_strided(*self._layout)
