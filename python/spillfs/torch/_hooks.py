"""The saved-tensor hooks: which saves count, and what autograd gets in their place."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import torch

from .._base.interrupts import OnRelease, finalizer_passing_ctrl_c
from .._base.signals import deferring_signals
from ._autocast import CastCache, Recast, is_too_large_to_hold, weight_behind
from ._modules import ModuleTracker
from ._out_of_memory import is_out_of_memory
from ._spill import make_room, spill_everything
from ._step import Step
from ._swap_log import Cause
from ._swapper import SavedStorage, Swapper
from ._tensors import (
    Saved,
    View,
    base_of,
    current_stream,
    identity,
    is_in_backward,
    is_in_compiled_backward,
    is_plain,
    outside_compilation,
)


class _Swappable(View):
    """What autograd holds in place of a tensor. A record lives until the last of these is dropped."""

    def __init__(self, tensor: torch.Tensor, module: str, record: SavedStorage, hooks: SavedTensorHooks) -> None:
        self.record = record
        record.views += 1
        # A tuple lets go of its last item first, so the record is queued by the time that the queue is emptied.
        self.releases = hooks.last_release(), OnRelease(hooks.dropped.append, record)
        super().__init__(tensor, module)


class SavedTensorHooks:
    def __init__(self, swapper: Swapper, min_size: int) -> None:
        self.swapper, self.min_size = swapper, max(min_size, 1)
        self.step: Step | None = None
        self.modules = ModuleTracker()
        #: The modules and storages that the user has said never to swap.
        self.kept: weakref.WeakSet[torch.nn.Module | torch.UntypedStorage] = weakref.WeakSet()
        self.is_closed = False
        self.on_save: Callable[[], None] = lambda: None
        self._casts = CastCache()
        self._uncounted: collections.Counter[str] = collections.Counter()
        # Backward has a thread for each device.
        self._lock = threading.RLock()
        self._is_busy = False
        #: The collector may add to these in the middle of anything.
        self.dropped: collections.deque[SavedStorage] = collections.deque()
        self._dropped_uncounted: collections.deque[tuple[str, int]] = collections.deque()
        self._last_release: Callable[[], object] = lambda: None
        self._backward = -1

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Signals wait for its end, since a record that is half counted would stay in the budget for good."""
        with deferring_signals(), self._lock:
            self._is_busy, started, step = True, time.perf_counter(), self.step
            try:
                self.swapper.adopt_after_fork()
                self._collect()
                yield
                self._collect()
            finally:
                self._is_busy = False
                if step:
                    step.recorder.swapping_seconds += time.perf_counter() - started

    def last_release(self) -> object:
        """Shared by all saved tensors, so that the last to go frees their records even if the hooks never run again.

        A finalizer on each would often be the first Python code after an operator, and swallow what a handler raises.
        """
        if (shared := self._last_release()) is None:
            self._last_release = weakref.ref(shared := finalizer_passing_ctrl_c(self.collect_if_idle))
        return shared

    def _collect_after_backward(self) -> None:
        """In a callback, from which Ctrl-C reaches the program. The callback also puts the finalizer off until then."""
        if (backward := torch._C._current_graph_task_id()) not in (-1, self._backward):
            collect = functools.partial(lambda _: self.collect_if_idle(), self.last_release())
            torch.autograd.Variable._execution_engine.queue_callback(collect)
            self._backward = backward

    @outside_compilation
    def collect_if_idle(self) -> None:
        """The collector can call this in the middle of anything, in which case the records wait their turn."""
        if not self.swapper.directory.is_inherited and self._lock.acquire(blocking=False):
            try:
                if not self._is_busy:
                    with self.exclusively():
                        self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._dropped_uncounted:
            reason, nbytes = self._dropped_uncounted.popleft()
            self._uncounted[reason] -= nbytes
        while self.dropped:
            record = self.dropped.popleft()
            record.views -= 1
            if not record.views:
                self.swapper.forget(record)
                if self.step:
                    self.step.recorder.freed(record)

    @contextlib.contextmanager
    def _tick(self) -> Iterator[None]:
        with self.exclusively():
            if step := self.step:
                stage = "backward" if is_in_backward() else "forward"
                is_new_stage = stage != step.recorder.stage
                step.recorder.advance(stage)
                self.swapper.tick = step.recorder.tick
                if is_new_stage:
                    self.swapper.directory.mark(stage)
            self.swapper.finish_transfers(wait=False)
            yield
            if step:
                step.start_transfers()

    def keep(self, storage: torch.UntypedStorage) -> None:
        with self.exclusively():
            self.kept.add(storage)
            if record := self.swapper.resident.get(identity(storage)):
                record.is_kept = True

    @outside_compilation
    def pack(self, tensor: torch.Tensor) -> Saved:
        with self._tick():
            running = self.modules.running()
            module = self.modules.name_of_innermost(running)
            if reason := self._reason_to_skip(tensor):
                return self._skip(tensor, module, reason)
            if (weight := weight_behind(tensor)) is not None:
                self._casts.add(tensor, self.swapper.budget)
                if is_too_large_to_hold(tensor, self.swapper.budget):
                    self._count_skip("cast", base_of(tensor).nbytes)
                    return Recast(tensor, module, weight)
            record = self._record_for(tensor, module)
            if self.kept and not self.kept.isdisjoint([tensor.untyped_storage(), *running]):
                record.is_kept = True
            return _Swappable(tensor, module, record, self)

    def _reason_to_skip(self, tensor: torch.Tensor) -> str | None:
        if not is_plain(tensor):
            return "parameter" if hasattr(tensor, "_stored") else "unsupported"
        if self.modules.is_parameter(tensor):
            return "parameter"
        return "small" if tensor.untyped_storage().nbytes() < self.min_size else None

    def _skip(self, tensor: torch.Tensor, module: str, reason: str) -> Saved:
        saved = Saved(tensor, module)
        is_weight = reason == "parameter" or isinstance(base_of(tensor), torch.nn.Parameter)
        if not is_weight and tensor.layout == torch.strided:
            self._uncounted[reason] += tensor.nbytes
            saved.on_release = OnRelease(self._dropped_uncounted.append, (reason, tensor.nbytes))
        self._count_skip(reason, self._uncounted[reason])
        return saved

    def _count_skip(self, reason: str, nbytes: int = 0) -> None:
        report = self.swapper.report
        report.skipped[reason] = report.skipped.get(reason, 0) + 1
        if nbytes > report.uncounted_bytes.get(reason, 0):
            report.uncounted_bytes[reason] = nbytes

    def _record_for(self, tensor: torch.Tensor, module: str) -> SavedStorage:
        storage = tensor.untyped_storage()
        stream = current_stream(tensor.device)
        if record := self.swapper.resident.get(identity(storage)):
            record.note_stream(stream)
            self._count_skip("repeat")
            # If it has a file, the program has had it back since, and may have changed it.
            self.swapper.outdate_file(record)
            if self.step:
                self.step.recorder.saved_again(record)
            return record
        record = SavedStorage(storage.nbytes(), tensor.device, module)
        record.note_stream(stream)
        self.on_save()
        make_room(self.swapper, self.step, record.nbytes)
        self.swapper.hold(record, storage)
        if self.step:
            self.step.schedule(record, self.step.recorder.saved(record, tensor, module))
        return record

    @outside_compilation
    def unpack(self, saved: Saved) -> torch.Tensor:
        saved.check_unchanged()
        with self._tick():
            if not isinstance(saved, _Swappable):
                return saved.tensor()
            self._collect_after_backward()
            record = saved.record
            record.is_wanted = True
            if self.step:
                self.step.used(record)
            tensor = saved.over(self._storage_of(record))
            if (excess := self.swapper.resident_bytes - self.swapper.budget) > 0 and is_in_compiled_backward():
                cause = "a compiled graph needs all that it saved at once, so compile smaller parts, such as each block"
                self.swapper.note("overrun", excess, cause)
            if tensor.is_cuda:
                tensor.record_stream(current_stream(record.device))
            return tensor

    def _storage_of(self, record: SavedStorage) -> torch.UntypedStorage:
        if record in self.swapper.reading:
            self.swapper.finish(record)
        if record.storage is None:
            if self.is_closed:
                raise RuntimeError("backward needs a tensor that was swapped out, but its offloader has been closed")
            make_room(self.swapper, self.step, record.nbytes)
            try:
                self._read_now(record, "demand")
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                spill_everything(self.swapper, self.step, error)
                self._read_now(record, "out-of-memory")
        assert record.storage is not None
        return record.storage

    def _read_now(self, record: SavedStorage, cause: Cause) -> None:
        self.swapper.swap_in(record, cause)
        if failure := self.swapper.finish(record):
            raise failure

    def spill_after_out_of_memory(self, error: BaseException) -> int:
        """Answers an allocation failure outside the hooks. Gives the bytes freed."""
        with self._lock:
            if self._is_busy:
                return 0
            with self.exclusively():
                return spill_everything(self.swapper, self.step, error)
