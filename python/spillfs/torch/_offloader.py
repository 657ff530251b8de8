"""The context manager: one step at a time, each profiled, and planned from the one before."""

from __future__ import annotations

import contextlib
import copy
import os
import pathlib
import warnings
from collections.abc import Iterator
from types import TracebackType

import torch

from .._base.size import Size, parse_size
from .._memory.pool import BufferPool
from ._directory import SwapDirectory
from ._heap import HeapTrimmer
from ._hooks import SavedTensorHooks
from ._modules import ModuleTracker
from ._out_of_memory import RetryOperators, is_out_of_memory
from ._plan import Plan
from ._planner import make_plan
from ._profile import Profile
from ._report import Report
from ._step import Step
from ._swapper import Swapper


class Offloader:
    """Enter it once a step, around forward and backward, to keep saved activations within `budget` bytes."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        budget: Size,
        *,
        min_size: Size = "256K",
        plan: Plan | None = None,
        pool: BufferPool | None = None,
        heap_slack: Size | None = "64M",
        reuse_files: bool = True,
        retry_operators: bool = False,
    ) -> None:
        limit, smallest = parse_size(budget, "budget"), parse_size(min_size, "min_size")
        heap = None if heap_slack is None else HeapTrimmer(parse_size(heap_slack, "heap_slack"))
        self.plan = plan
        #: Of the last step that ended without an exception.
        self.profile: Profile | None = None
        self._swapper = Swapper(SwapDirectory(directory, reuse_files), pool or BufferPool(), limit, heap)
        self._hooks = SavedTensorHooks(self._swapper, smallest)
        self._retry_operators = retry_operators
        self._draft: Plan | None = None
        self._running: contextlib.AbstractContextManager[None] | None = None

    @property
    def plan(self) -> Plan | None:
        """What the next step will follow. Edit or replace it between steps; None has the next step plan afresh."""
        return self._plan

    @plan.setter
    def plan(self, plan: Plan | None) -> None:
        if plan is not None:
            if not isinstance(plan, Plan):
                raise TypeError(f"expected a Plan, such as Plan.load(path) gives, not {type(plan).__name__}")
            plan.check()
        self._plan, self._draft = plan, None

    @property
    def report(self) -> Report:
        """Of the step under way, or else of the last."""
        return self._swapper.report

    @property
    def budget(self) -> int:
        return self._swapper.budget

    @property
    def resident_bytes(self) -> int:
        return self._swapper.resident_bytes

    @property
    def directory(self) -> pathlib.Path:
        return pathlib.Path(self._swapper.directory.path)

    def __enter__(self) -> Offloader:
        if self._hooks.is_closed:
            raise RuntimeError("the offloader has been closed")
        if self._running is not None:
            raise RuntimeError("the offloader is already in a step")
        if self._plan is not None:
            self._plan.check()
        running = self._run_step()
        running.__enter__()
        self._running = running
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        running, self._running = self._running, None
        assert running is not None
        running.__exit__(kind, error, traceback)

    @contextlib.contextmanager
    def _run_step(self) -> Iterator[None]:
        hooks, swapper = self._hooks, self._swapper
        with hooks.exclusively():
            swapper.report, swapper.tick = Report(peak_bytes=swapper.resident_bytes), 0
            swapper.directory.mark(None)
            step = hooks.step = Step(swapper, self._plan)
            hooks.modules = ModuleTracker()
        try:
            with (
                hooks.modules.watching(),
                torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack),
                RetryOperators(hooks.spill_after_out_of_memory) if self._retry_operators else contextlib.nullcontext(),
            ):
                yield
        except Exception as error:
            if is_out_of_memory(error):
                hooks.spill_after_out_of_memory(error)
            raise
        finally:
            with hooks.exclusively():
                hooks.step = None
                swapper.finish_transfers(wait=True)
                swapper.directory.trim()
        self._learn_from(step)

    def _learn_from(self, step: Step) -> None:
        profile, swapper = step.recorder.finish(), self._swapper
        # A step that saved nothing, such as an evaluation, says nothing about the next.
        if not profile.ticks:
            return
        profile.write_bandwidth, profile.read_bandwidth = (
            swapper.write_meter.bandwidth(),
            swapper.read_meter.bandwidth(),
        )
        self.profile = profile
        if step.plan is not None and step.plan.ticks != profile.ticks:
            step.abandon_plan(f"the step has {profile.ticks} ticks, and the plan {step.plan.ticks}")
        swapper.report.planned = step.plan is not None
        if step.plan is None:
            self.plan = make_plan(profile, swapper.budget)
            self._draft = copy.deepcopy(self._plan)
        elif self._plan == self._draft:
            # A first step's timings include warming up, so a plan that nobody has edited is made once more.
            self.plan = make_plan(profile, swapper.budget)
        if any(event.kind == "overrun" for event in swapper.report.events):
            warnings.warn(
                f"saved activations took {swapper.report.peak_bytes} bytes, over the budget of {swapper.budget}: "
                "the rest was in use or could not be written",
                RuntimeWarning,
                stacklevel=5,
            )

    def close(self) -> None:
        """Deletes the files. This also happens when the offloader and its graphs are collected, and at exit."""
        if self._running is not None:
            raise RuntimeError("the offloader cannot be closed inside a step")
        with self._hooks.exclusively():
            self._hooks.is_closed = True
            self._swapper.finish_transfers(wait=True)
            self._swapper.directory.remove()
            self._swapper.pool.empty()
