"""What is added to a model's modules: a link to its offloading, and wrappers of three of their methods."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .offloaded import OffloadedModel
from .tensor import StoredTensor

_LINK = "_spillfs"


class _Link:
    """A copy of the model has ordinary weights, and so no link."""

    def __init__(self, offloaded: OffloadedModel | None = None) -> None:
        self.offloaded = offloaded

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, ()


def _linked(module: torch.nn.Module) -> OffloadedModel | None:
    link: _Link | None = vars(module).get(_LINK)
    return link.offloaded if link else None


def offloading_of(model: torch.nn.Module) -> OffloadedModel | None:
    """Of the model, or of one that it wraps."""
    found = {offloaded: None for module in model.modules() if (offloaded := _linked(module))}
    if len(found) > 1:
        raise ValueError("parts of this model have been offloaded apart, each with a budget of its own")
    return next(iter(found), None)


def _has_forward(module: torch.nn.Module) -> bool:
    return type(module).forward is not torch.nn.Module.forward


def _callable_parts(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Its children, or those of a container among them."""
    for child in module.children():
        yield from [child] if _has_forward(child) else _callable_parts(child)


def attach(model: torch.nn.Module, offloaded: OffloadedModel) -> None:
    # Lightning's `training_step`, or any other method, may call the parts of a model and not its `forward`.
    for module in (model, *_callable_parts(model)):
        if _has_forward(module) and any(True for _ in module.parameters()):
            _wrap(module, "forward", _forward, offloaded)
    for module in model.modules():
        if module is model or any(isinstance(each, StoredTensor) for each in module._parameters.values()):
            _wrap(module, "_apply", _apply, offloaded)
        if hasattr(type(module), "save_pretrained"):
            _wrap(module, "save_pretrained", _save_pretrained, offloaded)


def _wrap(module: torch.nn.Module, name: str, wrapper: Callable[..., Any], offloaded: OffloadedModel) -> None:
    vars(module)[_LINK], method = _Link(offloaded), getattr(module, name)
    if getattr(method, "func", None) is not wrapper:
        vars(module)[name] = functools.update_wrapper(functools.partial(wrapper, module, method), method)


def _forward(module: torch.nn.Module, forward: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    if torch.compiler.is_compiling() or (offloaded := _linked(module)) is None:
        return forward(*given, **named)
    elements = sum(each.numel() for each in tree_leaves((given, named)) if isinstance(each, torch.Tensor))
    running = offloaded.running(elements)
    try:
        with running:
            return forward(*given, **named)
    finally:
        # Ctrl-C can skip the exit of the `with`, but not this call, which is written in C.
        running.gen.close()


def _apply(module: torch.nn.Module, apply: Callable[..., Any], /, convert: Any, *given: Any, **named: Any) -> Any:
    """`to`, `half` and their like would put ordinary parameters in place of those that the optimizer updates."""
    kinds = {(each.dtype, each.device, each.dim()) for each in module.parameters() if isinstance(each, StoredTensor)}
    for dtype, device, dimensions in kinds:
        sample = torch.empty([2] * min(dimensions, 5), dtype=dtype, device=device)
        converted = convert(sample)
        is_alike = (converted.dtype, converted.device, converted.stride()) == (dtype, device, sample.stride())
        if not is_alike or (converted.is_cpu and converted.untyped_storage().is_shared()):
            raise RuntimeError(
                f"an offloaded model keeps its weights as {dtype} on {device}; convert it before offload(), or give "
                "that a device"
            )
    return apply(lambda tensor: tensor if isinstance(tensor, StoredTensor) else convert(tensor), *given, **named)


def _save_pretrained(module: torch.nn.Module, save: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    if (offloaded := _linked(module)) is None:
        return save(*given, **named)
    before, offloaded.cache.is_saving = offloaded.cache.is_saving, True
    try:
        return save(*given, **named)
    finally:
        offloaded.cache.is_saving = before
