"""Puts the parts together for one model, and keeps their shares of the budget up to date."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch

from ..._memory.staging import whole_pages
from .._directory import SwapDirectory
from .._host_tier import HostTier
from .._report import Traffic
from .._spread import spread
from .activations import Activations
from .cache import Cache
from .compiled import watch_compiled_blocks
from .filling import Filling, listed
from .gradients import Gradients
from .inventory import Inventory, is_routed
from .parallel import DataParallel, leave_parameters_to_us
from .record import Record
from .report import ModelReport, readable
from .shares import LEAST_SLACK, Shares, divide, slack_of
from .tensor import record_of
from .updates import DeferringOptimizer

#: A forecast for a budget this near to one that holds everything would say the same.
_NEARLY = 0.9
#: For reading the checkpoint into ordinary tensors.
_RING_FOR_FILLING = 16 << 20


def check_budget(budget: int, inventory: Inventory) -> None:
    needs = inventory.needs()
    if budget < (least := needs.least_budget):
        unit, letter = (1 << 20, "M") if least > 8 << 20 else (1 << 10, "K")
        given = readable(budget) if budget >= 1 << 20 else f"{budget:,} bytes"
        message = (
            f"a budget of {given} is too small to {'train' if needs.is_training else 'run'} this model; "
            f'the least that would do is budget="{math.ceil(least / unit)}{letter}"'
        )
        if held := [inventory.names[parameter][0] for parameter in inventory.held_in_place]:
            message += (
                f". To need less, first delete the earlier outputs, arrays, views or models that use {listed(held)}"
            )
        raise ValueError(message)


class OffloadedModel:
    def __init__(
        self, directory: str, budget: int, device: torch.device, host_budget: int, *, is_data_parallel: bool
    ) -> None:
        self.directory, self.budget, self._host = directory, budget, HostTier(host_budget)
        self.cache = Cache(SwapDirectory(directory, "weight", host=self._host), device, LEAST_SLACK)
        self._parallel = DataParallel(self.cache, is_wanted=is_data_parallel)
        self._gradients = Gradients(self.cache, self._parallel)
        self.optimizer: DeferringOptimizer | None = None
        self._activations: Activations | None = None
        self._records: dict[torch.Tensor, Record] = {}
        self._is_running = self.has_masters = False

    def forget_closed_optimizer(self) -> None:
        if self.optimizer is not None and self._activations is not None and self.optimizer._store.is_closed:
            self._activations.end_step()
            self.optimizer = self._activations = None

    def check_fits_optimizer(self, budget: int, *, master_weights: bool) -> None:
        """An optimizer's state is made and cut into chunks once, and their size follows from its budget."""
        remedy = "give a new optimizer in the same call, or close() this one first"
        if budget < self.budget:
            raise ValueError(
                f"the budget of {readable(self.budget)} cannot be lowered once the model has an optimizer; {remedy}"
            )
        if master_weights and not self.has_masters:
            raise ValueError(f"master_weights cannot be added once the model has an optimizer; {remedy}")

    def take(
        self,
        model: torch.nn.Module,
        inventory: Inventory,
        filling: Filling,
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        """It may be called again, for a model that has since been wrapped or given adapters, or with an optimizer."""
        if self.optimizer is not None and self.optimizer._is_usable:
            self.optimizer.finish_updates()
        self.cache.heap.slack = self.cache.pager.slack = max(slack_of(self.budget) // 2, LEAST_SLACK)
        self._model, self._inventory, self._needs = model, inventory, inventory.needs()
        shares = divide(self.budget, self._needs, has_stored_weights=bool(self._records))
        self._records = {each: self._record_for(each) for each in inventory.storable} if shares.ring else {}
        self._apply(shares, ring=shares.ring or _RING_FOR_FILLING)
        filling.run(self.cache, self._records)
        if optimizer is not None:
            if self.optimizer is not None and self.optimizer._is_usable:
                # The earlier one goes on working, but its share goes to the new one.
                self.optimizer.set_budget(self._needs.least_for_state, holds_all_state=False)
            directory = SwapDirectory(self.directory, "optimizer", host=self._host)
            self._activations = Activations(self.directory, shares.activations, self.cache.heap, self.cache.device)
            self.optimizer = DeferringOptimizer(
                optimizer,
                directory,
                shares.state,
                self.cache,
                self._parallel,
                self._before_step,
                master_weights=self.has_masters,
            )
        self._apply(shares)
        for parameter in inventory.names:
            self._gradients.watch(parameter)
        leave_parameters_to_us(model)
        # The weights that have left were freed without the process growing.
        self.cache.heap.trim()

    def _record_for(self, parameter: torch.Tensor) -> Record:
        name = self._inventory.names[parameter][0]
        record = record_of(parameter) or Record(name, "weight", parameter.dtype, parameter.nbytes)
        record.is_trained = parameter in self._inventory.trained
        record.is_tied = len(self._inventory.names[parameter]) > 1
        record.is_routed = is_routed(name) and not (record.is_trained and parameter.dim() > 2)
        return record

    def _apply(self, shares: Shares, ring: int | None = None) -> None:
        self._shares, cache, records = shares, self.cache, self._records
        in_parts = [record for each, record in records.items() if self._inventory.is_used_in_parts(each)]
        whole = [record for each, record in records.items() if not self._inventory.is_used_in_parts(each)]
        chosen = spread(whole, shares.weights)
        if shares.weights >= self._needs.weights:
            chosen.update(in_parts)
        self._gradients.chosen = spread([record for record in whole if record.is_trained], shares.gradients)
        with torch.inference_mode(False), cache.exclusively():
            cache.is_training = self._needs.is_training
            # Operators that need two large tensors at once run when backward holds no gradient.
            cache.window.spare_bytes = whole_pages(self._needs.gradient_in_making)
            cache.order.declare(whole)
            leaving = cache.residency.choose(list(records.values()), chosen, shares.weights)
            cache.evict(leaving)
            cache.resize_window(shares.ring if ring is None else ring)
        if self.optimizer is not None and self.optimizer._is_usable and self._activations is not None:
            self.optimizer.set_budget(shares.state, holds_all_state=shares.state >= self._needs.state_with_buffers)
            self._activations.share = shares.activations

    def _before_step(self) -> None:
        assert self.optimizer is not None and self._activations is not None
        self.optimizer.finish_updates()
        self._activations.end_step()
        needs = dataclasses.replace(self._needs, activations=self._activations.peak_bytes)
        if not self._records or self.optimizer._store.is_empty:
            state = needs.state
        else:
            state = sum(chunk.nbytes for chunk in self.optimizer._store.chunks)
        if (needs := dataclasses.replace(needs, state=state)) != self._needs:
            self._needs = needs
            self._apply(divide(self.budget, needs, has_stored_weights=bool(self._records)), ring=self._shares.ring)
        if self.cache.device.type == "cpu":
            self.cache.heap.allow_growth(self._activations.unused_bytes)

    @contextlib.contextmanager
    def running(self, input_elements: int) -> Iterator[None]:
        """Around the forward of the model, or of a part of it."""
        if self._is_running or torch._C._current_graph_task_id() != -1:
            yield
            return
        try:
            self._is_running = True
            if self.optimizer is not None:
                self.cache.heap.follow_shrinkage()
            if self._records:
                watch_compiled_blocks(self._model)
            if torch.is_grad_enabled():
                for parameter in self._model.parameters():
                    self._gradients.watch(parameter)
                self._parallel.begin_forward(self._model)
                # Checkpointing, or another offloader, may have put hooks of its own around this call.
                if self._activations and not torch._C._autograd._top_saved_tensors_default_hooks(True):
                    yield from self._activations.forward(input_elements, self._gradients.last_backward)
                    return
            yield
        finally:
            self._is_running = False

    def report(self) -> ModelReport:
        needs, shares, window = self._needs, self._shares, self.cache.window
        kinds = "weights", "gradients", "optimizer", "activations"
        sizes = dict(zip(kinds, (needs.weights, needs.gradients, needs.state, needs.activations or 0), strict=True))
        activations = shares.activations if needs.is_training else 0
        memory = dict(zip(kinds, (shares.weights, shares.gradients, shares.state, activations), strict=True))
        memory["buffers"] = window.size
        memory["other"] = needs.fixed + (needs.gradient_in_making if window.size else 0)
        traffic = [
            *window.traffic.values(),
            self.optimizer._stream.traffic if self.optimizer else Traffic(),
            self._activations.traffic if self._activations else Traffic(),
        ]
        forecast, enough = {self.budget: shares.traffic(needs)}, needs.budget_for_all()
        for budget in [each for each in (2 * self.budget, 4 * self.budget) if each < _NEARLY * enough]:
            forecast[budget] = divide(budget, needs, has_stored_weights=False).traffic(needs)
        if enough > self.budget:
            forecast[enough] = 0
        copies = dict(zip(kinds, map(dataclasses.replace, traffic), strict=True))
        overrun = max(window.overrun_bytes, self._activations.overrun_bytes if self._activations else 0)
        return ModelReport(self.budget, sizes, memory, copies, forecast, overrun)
