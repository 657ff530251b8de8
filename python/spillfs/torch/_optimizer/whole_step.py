"""Steps an optimizer of which nothing is known: once, on all its parameters, which borrow their state in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .._foreach import foreach_parts
from .grouping import MASTER, needs_master
from .masters import Scratch, follow_weight
from .shards import spec_of
from .state import StateStore

T = TypeVar("T")


class SpillingForeachResults(TorchFunctionMode):
    """`foreach` code works on every parameter at once. This takes them one by one, and spills the temporaries."""

    def __init__(self, store: StateStore) -> None:
        super().__init__()
        self._store = store

    def __torch_function__(self, function: Any, _types: object, given: Any = (), named: Any = None) -> Any:
        name, named = getattr(function, "__name__", ""), named or {}
        if not name.startswith("_foreach_") or (parts := foreach_parts(given, named)) is None:
            return function(*given, **named)
        is_in_place, results = name.endswith("_"), []
        for some, options in parts:
            result = function(*some, **options)
            if not is_in_place:
                results.append(self._store.spilled(result[0]))
            self._store.page_out_if_grown()
        # An operator that works in place gives its first argument.
        return (given[0] if given else named["self"]) if is_in_place else tuple(results)


def run_on_masters(store: StateStore, parameters: Iterable[torch.Tensor], method: Callable[[], T]) -> T:
    """Each 16-bit parameter is its master meanwhile, with its gradient widened."""
    narrow = [each for each in parameters if needs_master(each) and (each.grad is not None or each in store)]
    if any(spec_of(parameter) is not None for parameter in narrow):
        raise ValueError("sharded weights can have masters only under one of torch's own optimizers")
    swapped: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor | None]] = {}
    try:
        for parameter in narrow:
            weight, master = parameter.detach(), store.lend(parameter).pop(MASTER, None)
            if master is not None:
                follow_weight(master, weight, Scratch())
            master = store.spilled(weight.float() if master is None else master)
            gradient = None if parameter.grad is None else store.spilled(parameter.grad.float())
            swapped[parameter], parameter.grad = (weight, parameter.grad), None
            parameter.data = master
            parameter.grad = gradient
        return method()
    finally:
        masters = {parameter: parameter.detach() for parameter in swapped}
        for parameter, (weight, gradient_before) in swapped.items():
            parameter.grad = None
            parameter.data = weight.copy_(masters[parameter])
            parameter.grad = gradient_before
        for parameter in swapped:
            store.put_master(parameter, masters.pop(parameter))
