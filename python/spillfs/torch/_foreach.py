"""Cuts a call of one of torch's operators on lists of tensors into a call for each position in the lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

Call = tuple[list[Any], dict[str, Any]]


def foreach_parts(given: Sequence[Any], named: Mapping[str, Any]) -> list[Call] | None:
    """None for a call that cannot be cut, such as one whose lists differ in length."""
    values = [*given, *named.values()]
    # A fused optimizer is given an empty list for state that it does not keep.
    lengths = {len(value) for value in values if isinstance(value, list | tuple) and value}
    # One tensor may hold a factor for each position.
    if len(lengths) != 1 or any(isinstance(value, torch.Tensor) and value.numel() != 1 for value in values):
        return None

    def part(value: Any, index: int) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    return [
        ([part(value, index) for value in given], {name: part(value, index) for name, value in named.items()})
        for index in range(lengths.pop())
    ]
