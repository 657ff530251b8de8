"""The saved-tensor hooks, and the budget that they keep whatever the plan says."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator

import torch

from ._modules import ModuleTracker
from ._out_of_memory import is_out_of_memory
from ._step import Step
from ._swapper import SavedStorage, Swapper
from ._tensors import Saved, View, identity, is_in_backward, is_plain


class _Swappable(View):
    """What autograd holds in place of a tensor. A record lives until the last of these is dropped."""

    def __init__(self, tensor: torch.Tensor, module: str, record: SavedStorage, hooks: SavedTensorHooks) -> None:
        self.record, self._hooks = record, hooks
        record.views += 1
        super().__init__(tensor, module)

    def __del__(self) -> None:
        self._hooks.drop(self.record)


class SavedTensorHooks:
    def __init__(self, swapper: Swapper, min_size: int) -> None:
        self.swapper, self.min_size = swapper, max(min_size, 1)
        self.step: Step | None = None
        self.modules = ModuleTracker()
        self.is_closed = False
        self._process = os.getpid()
        # Backward has a thread for each device.
        self._lock = threading.RLock()
        self._is_busy = False
        self._dropped: collections.deque[SavedStorage] = collections.deque()

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        with self._lock:
            self._is_busy, started, step = True, time.perf_counter(), self.step
            try:
                self._collect()
                yield
                self._collect()
            finally:
                self._is_busy = False
                if step:
                    step.recorder.swapping_seconds += time.perf_counter() - started

    def drop(self, record: SavedStorage) -> None:
        """The collector can call this in the middle of anything, in which case the record waits its turn."""
        self._dropped.append(record)
        if self._process == os.getpid() and self._lock.acquire(blocking=False):
            try:
                if not self._is_busy:
                    with self.exclusively():
                        self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._dropped:
            record = self._dropped.popleft()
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

    def pack(self, tensor: torch.Tensor) -> Saved:
        with self._tick():
            module = self.modules.current
            reason = self._reason_to_skip(tensor)
            if reason is None:
                return _Swappable(tensor, module, self._record_for(tensor, module), self)
            self._count_skip(reason)
            return Saved(tensor, module)

    def _reason_to_skip(self, tensor: torch.Tensor) -> str | None:
        if not is_plain(tensor):
            return "unsupported"
        if self.modules.is_parameter(tensor):
            return "parameter"
        return "small" if tensor.untyped_storage().nbytes() < self.min_size else None

    def _count_skip(self, reason: str) -> None:
        self.swapper.report.skipped[reason] = self.swapper.report.skipped.get(reason, 0) + 1

    def _record_for(self, tensor: torch.Tensor, module: str) -> SavedStorage:
        storage = tensor.untyped_storage()
        if record := self.swapper.resident.get(identity(storage)):
            self._count_skip("repeat")
            # If it has a file, the program has had it back since, and may have changed it.
            self.swapper.outdate_file(record)
            if self.step:
                self.step.recorder.saved_again(record)
            return record
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        record = SavedStorage(storage.nbytes(), tensor.device, stream)
        self._make_room(record.nbytes)
        self.swapper.hold(record, storage)
        if self.step:
            self.step.schedule(record, self.step.recorder.saved(record, tensor, module))
        return record

    def unpack(self, saved: Saved) -> torch.Tensor:
        saved.check_unchanged()
        with self._tick():
            if not isinstance(saved, _Swappable):
                return saved.tensor()
            record = saved.record
            record.is_wanted = True
            if self.step:
                self.step.recorder.used(record)
                self.step.cancel_write(record)
            tensor = saved.over(self._storage_of(record))
            if record.stream is not None:
                tensor.record_stream(torch.cuda.current_stream(record.device))
            return tensor

    def _storage_of(self, record: SavedStorage) -> torch.UntypedStorage:
        if record in self.swapper.reading:
            self.swapper.finish(record)
        if record.storage is None:
            if self.is_closed:
                raise RuntimeError("backward needs a tensor that was swapped out, but its offloader has been closed")
            self._make_room(record.nbytes)
            try:
                self.swapper.swap_in(record)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._spill_everything(error)
                self.swapper.swap_in(record)
            if failure := self.swapper.finish(record):
                raise failure
        assert record.storage is not None
        return record.storage

    def _make_room(self, nbytes: int) -> None:
        swapper = self.swapper
        if swapper.has_room(nbytes):
            return
        limit = swapper.budget - nbytes
        self._await_writes(limit)
        if spilled := self._spill(limit):
            swapper.note("over-budget", spilled, f"spilled at once, to make room for {nbytes} bytes")
        if not swapper.has_room(nbytes):
            swapper.note(
                "overrun", swapper.resident_bytes - limit, "all that is in memory is in use or cannot be written"
            )

    def _await_writes(self, limit: float) -> None:
        while self.swapper.writing and self.swapper.resident_bytes > limit:
            self.swapper.finish(next(iter(self.swapper.writing)))

    def _spill(self, limit: float) -> int:
        """Returns when no more than `limit` is in memory, or nothing more can leave. Gives the bytes freed."""
        swapper, before = self.swapper, self.swapper.resident_bytes
        if before <= limit:
            return 0
        records = list(swapper.resident.values())
        for record in sorted(records, key=self.step.urgency) if self.step else records:
            if swapper.resident_bytes - sum(leaving.nbytes for leaving in swapper.writing) <= limit:
                # A write may fail, and then another tensor has to go.
                self._await_writes(limit)
                if swapper.resident_bytes <= limit:
                    break
            if record in swapper.reading:
                swapper.finish(record)
            if swapper.can_swap_out(record):
                swapper.swap_out(record, may_copy=False)
        self._await_writes(limit)
        return before - swapper.resident_bytes

    def spill_after_out_of_memory(self, error: BaseException) -> int:
        """Answers an allocation failure outside the hooks. Gives the bytes freed."""
        with self._lock:
            if self._is_busy:
                return 0
            with self.exclusively():
                return self._spill_everything(error)

    def _spill_everything(self, error: BaseException) -> int:
        before = self.swapper.resident_bytes
        self.swapper.finish_transfers(wait=True)
        self._spill(-math.inf)
        self.swapper.pool.empty()
        freed = before - self.swapper.resident_bytes
        self.swapper.note("out-of-memory", freed, str(error).partition("\n")[0])
        return freed
