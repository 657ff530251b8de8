"""`offload` and `report`."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._base.after_import import patch_after_import
from .._budget import Budget, BudgetRule
from .._optimizer.known import updates_each_parameter_alone
from .._optimizer.offloaded import OffloadedOptimizer
from .._optimizer.refusals import check_can_offload
from .._optimizer.trainers import patch_trainers
from . import operators
from .aliases import Aliases
from .attachment import attach, offloading_of
from .checkpoint import is_from_transformers
from .filling import Filling
from .inventory import Inventory
from .offloaded import OffloadedModel, check_budget
from .report import ModelReport
from .tensor import StoredTensor

Model = TypeVar("Model", bound=torch.nn.Module)
Path = str | os.PathLike[str]
_MARK = "_offloads_its_optimizer"


@overload
def offload(
    model: Model,
    optimizer: None = None,
    *,
    budget: Budget | None = None,
    checkpoint: Path | None = None,
    directory: Path | None = None,
    device: torch.device | str | None = None,
    host_budget: Budget = 0,
    master_weights: bool = False,
    data_parallel: bool = True,
) -> Model: ...


@overload
def offload(
    model: Model,
    optimizer: torch.optim.Optimizer,
    *,
    budget: Budget | None = None,
    checkpoint: Path | None = None,
    directory: Path | None = None,
    device: torch.device | str | None = None,
    host_budget: Budget = 0,
    master_weights: bool = False,
    data_parallel: bool = True,
) -> tuple[Model, OffloadedOptimizer]: ...


def offload(
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    budget: Budget | None = None,
    checkpoint: Path | None = None,
    directory: Path | None = None,
    device: torch.device | str | None = None,
    host_budget: Budget = 0,
    master_weights: bool = False,
    data_parallel: bool = True,
) -> Model | tuple[Model, OffloadedOptimizer]:
    """Keeps a model's weights, gradients, optimizer state and activations within `budget`, and the rest on the drive.

    The model is changed in place. With an optimizer, use the one that is returned in its place. A later call for the
    same model can give it an optimizer, and takes the first call's settings.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    earlier = offloading_of(model)
    if earlier:
        earlier.forget_closed_optimizer()
    new_optimizer = None if earlier and optimizer is earlier.optimizer else optimizer
    if new_optimizer is not None:
        _check_optimizer(new_optimizer)
    if earlier and (directory is not None or device is not None or host_budget):
        raise ValueError("directory, device and host_budget can be given only when a model is first offloaded")
    place = earlier.cache.device if earlier else _device_for(model, device)
    rule = BudgetRule((earlier.budget if earlier else "auto") if budget is None else budget)
    limit = rule.evaluate(device=place)
    if earlier and earlier.optimizer and new_optimizer is None:
        limit = max(limit, earlier.budget) if rule.is_auto else limit
        earlier.check_fits_optimizer(limit, master_weights=master_weights)
    parent = earlier.directory if earlier else _directory(directory)
    if is_from_transformers(model) and any(each.is_meta for each in model.parameters()):
        # accelerate's `init_empty_weights` unties them.
        model.tie_weights()  # type: ignore[operator]
    has_masters = master_weights or (earlier is not None and earlier.has_masters)
    trained_by = new_optimizer or (earlier.optimizer._wrapped if earlier and earlier.optimizer else None)
    if has_masters and trained_by and not updates_each_parameter_alone(trained_by):
        raise ValueError("an offloaded model can have masters only under one of torch's own optimizers")
    aliases = Aliases(model, place)
    inventory = Inventory(model, trained_by, aliases.held_in_place, has_masters=has_masters)
    check_budget(limit, inventory)
    filling = Filling(model, inventory, aliases, checkpoint)
    host_limit = BudgetRule(host_budget).evaluate(device=torch.device("cpu"))

    _install()
    offloaded = earlier or OffloadedModel(parent, limit, place, host_limit, is_data_parallel=data_parallel)
    offloaded.budget, offloaded.has_masters = limit, has_masters
    try:
        offloaded.take(model, inventory, filling, new_optimizer)
    finally:
        attach(model, offloaded)
    if optimizer is None:
        return model
    assert offloaded.optimizer is not None
    return model, offloaded.optimizer


def report(model: torch.nn.Module) -> ModelReport:
    """Where an offloaded model's memory, bytes and waiting have gone, and what more memory would buy. Print it."""
    if (offloaded := offloading_of(model)) is None:
        raise ValueError("this model has not been given to offload()")
    return offloaded.report()


def _check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, OffloadedOptimizer) and optimizer._store.is_closed:
        raise ValueError("this optimizer has been closed; make a new one")
    check_can_offload(optimizer, in_backward=False)
    values = (value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values())
    if any(isinstance(value, torch.Tensor) and value.is_meta for value in values):
        raise ValueError(
            "this optimizer has made its state on the meta device; offload the model first, then make the optimizer, "
            "and call offload(model, optimizer)"
        )


def _directory(given: Path | None) -> str:
    if not (directory := os.environ.get("SPILLFS_DIR") if given is None else os.fspath(given)):
        raise ValueError("there is no directory to offload to; start the program with `spillfs run --`, or give one")
    return os.path.abspath(directory)


def _device_for(model: torch.nn.Module, given: torch.device | str | None) -> torch.device:
    found = {each.device for each in model.parameters() if not each.is_meta}
    if given is None and len(found) > 1:
        raise ValueError(f"the model is on several devices, {sorted(map(str, found))}; give offload() one as device=")
    device = torch.device(next(iter(found), "cpu") if given is None else given)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"only a model on the CPU or a CUDA device can be offloaded, not on {device}")
    # This gives a GPU its number.
    return torch.empty(0, device=device).device


@functools.cache
def _install() -> None:
    operators.install()
    patch_trainers()
    patch_after_import(_patch_for)
    register_optimizer_step_pre_hook(_warn_of_plain_optimizer)


def _warn_of_plain_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    weight = next(
        (each for group in optimizer.param_groups for each in group["params"] if isinstance(each, StoredTensor)), None
    )
    if weight is not None and not weight._stored.cache.is_training:
        message = "this optimizer's state and the activations are outside the budget; use offload(model, optimizer)"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _patch_for(module_name: str) -> Callable[[Any], None] | None:
    return _patch_trainer if module_name == "transformers.trainer" else None


def _patch_trainer(module: Any) -> None:
    """Hugging Face's Trainer makes its own optimizer, after the model has been offloaded."""
    create = module.Trainer.create_optimizer
    if hasattr(create, _MARK):
        return

    @functools.wraps(create)
    def create_optimizer(trainer: Any, *given: Any, **named: Any) -> Any:
        create(trainer, *given, **named)
        inner = trainer.optimizer
        while not isinstance(inner, OffloadedOptimizer) and hasattr(inner, "optimizer"):
            inner = inner.optimizer
        if offloading_of(trainer.model) and not isinstance(inner, OffloadedOptimizer):
            _, trainer.optimizer = offload(trainer.model, trainer.optimizer)
        return trainer.optimizer

    setattr(create_optimizer, _MARK, True)
    module.Trainer.create_optimizer = create_optimizer
