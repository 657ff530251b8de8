"""The context manager that records every operator and swap."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .. import _swap_log
from .._optimizer.offloaded import OffloadedOptimizer
from .._swap_log import Swap
from .._tensors import is_plain
from . import timeline
from .clock import DeviceClock
from .daemon_trace import DaemonTrace
from .position import Position
from .records import OperatorProfile
from .storages import Storages

_CPU = torch.device("cpu")


class Profiler:
    """Records the operators and swaps of its block. Given a path on a mount, it records the daemon's trace too."""

    def __init__(self, mount: str | os.PathLike[str] | None = None) -> None:
        self.operators: list[OperatorProfile] = []
        self.swaps: list[Swap] = []
        self._mount = mount
        self._trace: DaemonTrace | None = None
        self._running: contextlib.ExitStack | None = None
        self._started = 0.0

    def __enter__(self) -> Profiler:
        if self._started:
            raise RuntimeError("a profiler records one block only")
        with contextlib.ExitStack() as stack:
            if self._mount is not None:
                self._trace = DaemonTrace(self._mount)
                stack.callback(self._trace.stop)
            self._started = time.perf_counter()
            _swap_log.subscribers[self] = self.swaps
            stack.callback(_swap_log.subscribers.pop, self)
            recorder = _OperatorRecorder(self.operators)
            stack.callback(recorder.finish)
            stack.enter_context(register_optimizer_step_pre_hook(recorder.enter_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(recorder.leave_optimizer))
            stack.enter_context(recorder)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        running, self._running = self._running, None
        assert running is not None
        running.close()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline, for Perfetto."""
        if self._running is not None:
            raise RuntimeError("the timeline can be exported once the profiler's block has ended")
        document: dict[str, Any] = self._trace.timeline() if self._trace else {"traceEvents": []}
        origin = self._trace.origin if self._trace else self._started
        document["traceEvents"] = [*document["traceEvents"], *timeline.events(self.operators, self.swaps, origin)]
        with open(path, "w", encoding="utf-8") as file:
            json.dump(document, file)


def _tensors_in(values: object) -> list[torch.Tensor]:
    found = (getattr(value, "_local_tensor", value) for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return list(filter(is_plain, found))


class _OperatorRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, operators: list[OperatorProfile]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operators, self._position, self._storages = operators, Position(), Storages()
        self._clocks: dict[torch.device, DeviceClock] = {}
        self._untimed: list[tuple[OperatorProfile, DeviceClock, Any, Any]] = []
        # Backward has a thread for each device.
        self._lock = threading.RLock()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled code would run uncompiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        name = func._schema.name if hasattr(func, "_schema") else f"{func.namespace}::{func.name()}"
        inputs, position = _tensors_in((args, kwargs)), self._position
        device = next((tensor.device for tensor in inputs if tensor.is_cuda), kwargs.get("device") or _CPU)
        with self._lock:
            origin = position.advance()
            where = (position.step, position.stage, position.micro_batch, *origin)
            tensors = [self._storages.describe(tensor, is_output=False) for tensor in inputs]
            if device.type == "cuda" and device not in self._clocks:
                self._clocks[device] = DeviceClock(device)
        clock = self._clocks.get(device)
        started, start = time.perf_counter(), clock and clock.mark()
        result = func(*args, **kwargs)
        ended, end = time.perf_counter(), clock and clock.mark()
        with self._lock:
            tensors += [self._storages.describe(tensor, is_output=True) for tensor in _tensors_in(result)]
            operator = OperatorProfile(name, *where, tensors, *self._storages.memory(device), started, ended)
            self._operators.append(operator)
            if clock:
                self._untimed.append((operator, clock, start, end))
        return result

    def enter_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._position.optimizers_running += 1
        self._mark_models(*(parameter for group in optimizer.param_groups for parameter in group["params"]))

    def leave_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._position.optimizers_running -= 1
        state = (
            [optimizer._stream.memory(), optimizer._store.loans]
            if isinstance(optimizer, OffloadedOptimizer)
            else list(optimizer.state.values())
        )
        with self._lock, _disable_current_modes():
            self._storages.mark(tree_leaves(state), "optimizer")

    def _mark_models(self, *parameters: torch.Tensor) -> None:
        models = list(self._position.models)
        weights = [*parameters, *(weight for model in models for weight in model.parameters())]
        buffers = (buffer for model in models for buffer in model.buffers())
        with self._lock, _disable_current_modes():
            self._storages.mark(itertools.chain(weights, (weight.grad for weight in weights), buffers), "model")

    def finish(self) -> None:
        """Kinds are given last, since a tensor is made before it becomes a weight or an optimizer's state."""
        self._mark_models()
        for operator in self._operators:
            for tensor in operator.tensors:
                tensor.kind = self._storages.kind_of(tensor.storage)
        for operator, clock, start, end in self._untimed:
            operator.started, operator.ended = clock.span(start, end)
