"""The context manager: one step at a time, each profiled, and planned from the one before."""

from __future__ import annotations

import contextlib
import copy
import os
import pathlib
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import TypeVar

import torch

from .._base.interrupts import CertainExit
from .._base.signals import deferring_signals
from .._base.size import Size, parse_size
from .._memory.pool import BufferPool
from ._budget import Budget, BudgetRule
from ._directory import SwapDirectory
from ._heap import HeapTrimmer
from ._hooks import SavedTensorHooks
from ._matching import PlanMatcher
from ._modules import ModuleTracker
from ._out_of_memory import RetryOperators, is_out_of_memory
from ._plan import Plan
from ._planner import make_plan
from ._profile import Profile
from ._report import Report
from ._step import Step
from ._swapper import Swapper
from ._tensors import is_plain, outside_compilation

Keepable = TypeVar("Keepable", bound=torch.Tensor | torch.nn.Module)


class Offloader:
    """Enter it once a step, around forward and backward, to keep saved activations within `budget` bytes."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        budget: Budget,
        *,
        min_size: Size = "256K",
        plan: Plan | None = None,
        pool: BufferPool | None = None,
        heap_slack: Size | None = "64M",
        reuse_files: bool = True,
        retry_operators: bool = False,
    ) -> None:
        self._budget_rule = BudgetRule(budget)
        limit, smallest = self._budget_rule.evaluate(), parse_size(min_size, "min_size")
        heap = None if heap_slack is None else HeapTrimmer(parse_size(heap_slack, "heap_slack"))
        self.plan = plan
        #: Of the last step that ended without an exception.
        self.profile: Profile | None = None
        self._swapper = Swapper(SwapDirectory(directory, "activation", reuse_files), pool or BufferPool(), limit, heap)
        self._hooks = SavedTensorHooks(self._swapper, smallest)
        self._retry_operators = retry_operators
        #: A copy of the last plan that was made here, to tell whether the user has changed it.
        self._own_plan: Plan | None = None
        self._has_warm_timings = False
        self._running: contextlib._GeneratorContextManager[None] | None = None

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
        self._plan = plan

    @property
    def report(self) -> Report:
        """Of the step under way, or else of the last."""
        return self._swapper.report

    @property
    def budget(self) -> int:
        return self._swapper.budget

    @property
    def resident_bytes(self) -> int:
        self._hooks.collect_if_idle()
        return self._swapper.resident_bytes

    @property
    def directory(self) -> pathlib.Path:
        return pathlib.Path(self._swapper.directory.path)

    @outside_compilation
    def keep(self, thing: Keepable) -> Keepable:
        """Never swaps this tensor, or what is saved while this module runs. It still counts against the budget."""
        if isinstance(thing, torch.nn.Module):
            self._hooks.kept.add(thing)
        elif not isinstance(thing, torch.Tensor):
            raise TypeError(f"expected a tensor or a module, not {type(thing).__name__}")
        elif is_plain(thing):
            self._hooks.keep(thing.untyped_storage())
        return thing

    def __enter__(self) -> Offloader:
        if self._hooks.is_closed:
            raise RuntimeError("the offloader has been closed")
        if self._running is not None:
            raise RuntimeError("the offloader is already in a step")
        if self._plan is not None:
            self._plan.check()
        try:
            self._running = self._run_step()
            self._running.__enter__()
        except BaseException:
            self._abandon_step()
            raise
        return self

    def _exit(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if (running := self._running) is None:
            raise RuntimeError("the offloader is not in a step")
        try:
            running.__exit__(kind, error, traceback)
        finally:
            # Ctrl-C can come as any Python function begins, so this calls none.
            self._running = None
            running.gen.close()

    # A `with` inside a step is refused, and must leave that step running.
    __exit__ = CertainExit(_exit, lambda self: None if self._running else self._abandon_step)

    def _abandon_step(self) -> None:
        """Ends a step whose exit Ctrl-C has cut short. It does nothing to one that has ended."""
        if self._running is not None:
            self._exit(GeneratorExit, None, None)

    @contextlib.contextmanager
    def _run_step(self) -> Iterator[None]:
        self._begin_step()
        try:
            yield from self._saving()
        finally:
            step = self._stop_step()
        self._learn_from(step)
        self._warn_of_overruns()

    def _begin_step(self) -> None:
        hooks, swapper = self._hooks, self._swapper
        with hooks.exclusively():
            swapper.report, swapper.tick = Report(peak_bytes=swapper.resident_bytes), 0
            swapper.directory.mark(None)
            hooks.step, hooks.modules = Step(swapper, self._prepare_plan()), ModuleTracker()

    def _saving(self) -> Iterator[None]:
        """For `yield from`. Ctrl-C could skip a context manager's exit, and leave the hooks on this thread for good."""
        hooks, are_pushed = self._hooks, False
        try:
            with deferring_signals():
                torch._C._autograd._push_saved_tensors_default_hooks(hooks.pack, hooks.unpack)
                are_pushed = True
            with RetryOperators(hooks.spill_after_out_of_memory) if self._retry_operators else contextlib.nullcontext():
                yield
        except Exception as error:
            if is_out_of_memory(error):
                hooks.spill_after_out_of_memory(error)
            raise
        finally:
            if are_pushed:
                torch._C._autograd._pop_saved_tensors_default_hooks()

    def _stop_step(self) -> Step:
        hooks, swapper = self._hooks, self._swapper
        with hooks.exclusively():
            step, hooks.step, hooks.modules = hooks.step, None, ModuleTracker()
            swapper.finish_transfers(wait=True)
            swapper.directory.trim()
        assert step is not None
        return step

    def _prepare_plan(self) -> PlanMatcher | None:
        swapper, is_edited = self._swapper, self._plan != self._own_plan
        before, swapper.budget = swapper.budget, self._budget_rule.evaluate(swapper.resident_bytes)
        if swapper.budget != before and self.profile and not is_edited:
            self._make_plan(self.profile)
        return None if self._plan is None else PlanMatcher(self._plan, is_edited=is_edited)

    def _make_plan(self, profile: Profile) -> None:
        self.plan = make_plan(profile, self._swapper.budget)
        self._own_plan = copy.deepcopy(self._plan)

    def _learn_from(self, step: Step) -> None:
        profile, swapper = step.recorder.finish(), self._swapper
        # A step that saved nothing, such as an evaluation, says nothing about the next.
        if not profile.ticks:
            return
        profile.write_bandwidth, profile.read_bandwidth = (
            swapper.write_meter.bandwidth(),
            swapper.read_meter.bandwidth(),
        )
        if step.matcher and (reason := step.matcher.misfit(profile.ticks, len(profile.tensors))):
            step.abandon_plan(reason)
        swapper.report.planned = step.matcher is not None
        if step.matcher is None or (self._plan == self._own_plan and self._is_better_to_plan_from(profile)):
            self._make_plan(profile)
            self._has_warm_timings = step.matcher is not None
        self.profile = profile

    def _warn_of_overruns(self) -> None:
        swapper = self._swapper
        if causes := {event.detail for event in swapper.report.events if event.kind == "overrun"}:
            warnings.warn(
                f"saved activations took {swapper.report.peak_bytes} bytes, over the budget of {swapper.budget}: "
                + "; ".join(sorted(causes)),
                RuntimeWarning,
                stacklevel=5,
            )

    def _is_better_to_plan_from(self, profile: Profile) -> bool:
        """The first step's timings include warming up. Of varying steps, the largest is planned, or one that recurs."""
        assert self._plan is not None and self.profile is not None
        sizes, planned = [tensor.nbytes for tensor in profile.tensors], [entry.nbytes for entry in self._plan.entries]
        if sizes == planned:
            return not self._has_warm_timings
        return sum(sizes) > sum(planned) or sizes == [tensor.nbytes for tensor in self.profile.tensors]

    def close(self) -> None:
        """Deletes the files. This also happens when the offloader and its graphs are collected, and at exit."""
        if self._running is not None:
            raise RuntimeError("the offloader cannot be closed inside a step")
        with self._hooks.exclusively():
            self._hooks.is_closed = True
            self._swapper.finish_transfers(wait=True)
            self._swapper.directory.remove()
            self._swapper.pool.empty()
