"""The activation offloader of an offloaded model, whose steps begin with a forward and need no `with` block."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch

from ..._memory.pool import BufferPool
from ..._memory.segment import Use
from ..._memory.staging import whole_pages
from .._budget import BudgetRule
from .._heap import HeapTrimmer
from .._offloader import Offloader
from .._report import Traffic
from .._swapper import SavedStorage

_SEGMENTS_A_SHARE = 8
_SAVES_A_SHARE, _LARGEST_UNCOUNTED = 64, 256 << 10
#: With this many times the room that the largest step took, a step whose inputs are no larger needs no watching.
_AMPLE = 2


class _SmallSegments(BufferPool):
    """The usual smallest segment could be more than the whole share."""

    def __init__(self, share: int) -> None:
        super().__init__()
        self._share = share

    def _segment_size(self, length: int, use: Use) -> int:
        return min(super()._segment_size(length, use), max(length, whole_pages(self._share // _SEGMENTS_A_SHARE)))


class Activations(Offloader):
    def __init__(self, directory: str | os.PathLike[str], share: int, heap: HeapTrimmer, device: torch.device) -> None:
        smallest = min(share // _SAVES_A_SHARE, _LARGEST_UNCOUNTED)
        super().__init__(directory, 0, min_size=smallest, pool=_SmallSegments(share), heap_slack=None)
        self._swapper.heap = self._heap = heap
        self._is_on_cpu = device.type == "cpu"
        if self._is_on_cpu:
            # Between two saves a whole layer may have freed its temporaries, as under gradient checkpointing.
            self._hooks.on_save = heap.trim_if_grown
        self.traffic, self.share, self.overrun_bytes = Traffic(), share, 0
        #: The most that has been saved at once.
        self.peak_bytes: int | None = None
        #: Elements of input: the most that a measured backward had, and those since the last backward, by whether their
        #: forwards were watched.
        self._largest_input = self._watched_input = self._unwatched_input = 0
        self._last_backward = -1
        #: What earlier steps saved and may still hold, and its bytes when this step began.
        self._carried: list[SavedStorage] = []
        self._carried_bytes = 0

    @property
    def _room(self) -> int:
        """For saved tensors. The pool keeps the memory that swapped ones have passed through, which may be as much."""
        fits = self.peak_bytes is not None and self.peak_bytes <= self.share
        return self.share if fits else self.share // 2

    @property
    def _is_ample(self) -> bool:
        return self.peak_bytes is not None and _AMPLE * self.peak_bytes <= self.share

    @property
    def unused_bytes(self) -> int:
        """Of the share. A step that is not watched may still hold all that it saved."""
        saved = (self.peak_bytes or 0) if self._is_ample else self.resident_bytes
        return max(self.share - saved - self._swapper.pool.stats().reserved, 0)

    def forward(self, input_elements: int, last_backward: int) -> Iterator[None]:
        """For `yield from`. `last_backward` changes with each backward."""
        step = self._hooks.step
        if step and (step.recorder.stage == "backward" or (step.recorder.tick > 0 and self._is_mostly_dropped())):
            self.end_step()
        if last_backward != self._last_backward:
            self._last_backward, self._unwatched_input = last_backward, 0
        if self._hooks.step is None:
            has_room = self._is_ample and (self._heap.was_growth_enough or not self._is_on_cpu)
            if has_room and 0 < input_elements <= self._largest_input - self._unwatched_input:
                self._unwatched_input += input_elements
                yield
                return
            self._begin_watching()
        self._watched_input += input_elements
        yield from self._saving()

    def _begin_watching(self) -> None:
        unwatched_bytes = 0
        if self._unwatched_input:
            # Only a part of this step will be measured, so the next must be watched whole.
            unwatched_bytes, self._largest_input = min(self.peak_bytes or 0, self._room // _AMPLE), 0
        self._budget_rule = BudgetRule(self._room - unwatched_bytes)
        if self._room == self.share:
            self._swapper.pool.empty()
        self._begin_step()
        self._carried = [record for record in self._carried if record.views]
        self._carried_bytes, self._watched_input = sum(record.nbytes for record in self._carried), 0

    def _is_mostly_dropped(self) -> bool:
        """A loop of forwards with no backward may still hold its last output, and must not be one endless step."""
        assert self._hooks.step is not None
        self._hooks.collect_if_idle()
        recorder = self._hooks.step.recorder
        return 2 * len(recorder.tensors) <= len(recorder.profile.tensors)

    def end_step(self) -> None:
        if self._hooks.step is None:
            return
        self._learn_from(step := self._stop_step())
        self._carried += step.recorder.tensors
        report, traffic = self.report, self.traffic
        self.overrun_bytes = max(self.overrun_bytes, report.peak_bytes - self.share)
        traffic.read_bytes += report.read_bytes
        traffic.written_bytes += report.written_bytes
        traffic.stall_seconds += report.stall_seconds
        if self.profile is not None:
            peak = self._carried_bytes + step.recorder.profile.peak_bytes + sum(report.uncounted_bytes.values())
            self.peak_bytes = max(self.peak_bytes or 0, peak)
            if step.recorder.stage == "backward" and not self._unwatched_input:
                self._largest_input = max(self._largest_input, self._watched_input)
