"""Runs a block that `torch.compile` has compiled, whose kernels need plain tensors for all its weights at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._tensors import Saved, identity, is_plain, outside_compilation
from .tensor import StoredTensor, fetched

_MARK = "_fetches_weights"


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(_context: object, weight: StoredTensor) -> torch.Tensor:
        return fetched(weight)

    @staticmethod
    def backward(_context: object, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


class _SavedWeight(NamedTuple):
    view: Saved


def watch_compiled_blocks(model: torch.nn.Module) -> None:
    """`torch.compile(block)` has the compiled code as its `forward`, and `block.compile()` under another name."""
    for module in model.modules():
        name = "forward" if "_orig_mod" in module._modules else "_compiled_call_impl"
        if (compiled := vars(module).get(name)) is not None and not hasattr(compiled, _MARK):
            call = functools.update_wrapper(functools.partial(_call, module, compiled), compiled)
            setattr(call, _MARK, True)
            vars(module)[name] = call


def _call(block: torch.nn.Module, compiled: Callable[..., Any], *given: Any, **named: Any) -> Any:
    places: list[tuple[Any, str, Any]] = [
        (module._parameters, name, weight)
        for module in block.modules()
        for name, weight in module._parameters.items()
        if isinstance(weight, StoredTensor)
    ]
    if not places:
        return compiled(*given, **named)
    plain: dict[StoredTensor, Any] = {weight: None for _, _, weight in places}
    for weight in plain:
        plain[weight] = _Fetch.apply(weight)  # type: ignore[no-untyped-call]
    versions = [tensor._version for tensor in plain.values() if not tensor.is_inference()]
    try:
        for table, name, weight in places:
            table[name] = plain[weight]
        with torch.autograd.graph.saved_tensors_hooks(*_hooks_for(plain)):
            result = compiled(*given, **named)
    finally:
        for table, name, weight in places:
            table[name] = weight
    if versions != [tensor._version for tensor in plain.values() if not tensor.is_inference()]:
        raise RuntimeError("a compiled block has changed an offloaded weight in place; change it outside the block")
    return result


def _hooks_for(plain: dict[StoredTensor, torch.Tensor]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """They save a weight as a view that holds no memory, and leave all else to the hooks that are in force."""
    weights = {
        identity(it.untyped_storage()): (weight, it.storage_offset() * it.itemsize) for weight, it in plain.items()
    }
    outer = torch._C._autograd._top_saved_tensors_default_hooks(True)

    @outside_compilation
    def pack(tensor: torch.Tensor) -> object:
        if is_plain(tensor) and (found := weights.get(identity(tensor.untyped_storage()))):
            weight, start = found
            offset = (int(tensor.storage_offset()) * tensor.itemsize - start) // weight.itemsize
            if tensor.dtype == weight.dtype:
                return _SavedWeight(Saved(weight.detach().as_strided(tensor.shape, tensor.stride(), offset), ""))
        return outer[0](tensor) if outer else Saved(tensor, "")

    @outside_compilation
    def unpack(saved: Any) -> Any:
        if isinstance(saved, _SavedWeight):
            saved.view.check_unchanged()
            return fetched(saved.view.tensor())  # type: ignore[arg-type]
        if outer:
            return outer[1](saved)
        saved.check_unchanged()
        return saved.tensor()

    return pack, unpack
