"""Builds the profile of a step as it runs."""

from __future__ import annotations

import time

import torch

from ._profile import Profile, TensorProfile
from ._swapper import SavedStorage
from ._tensors import is_sole_owner


class Recorder:
    def __init__(self) -> None:
        self.profile = Profile()
        #: The live records of this step, in the order of saving.
        self.tensors: dict[SavedStorage, TensorProfile] = {}
        self.stage, self.micro_batch = "", 0
        self.swapping_seconds = 0.0
        self._started = time.perf_counter()
        self._in_use: set[SavedStorage] = set()
        self._idle_since: dict[SavedStorage, int] = {}

    @property
    def tick(self) -> int:
        return self.profile.ticks - 1

    def advance(self, stage: str) -> None:
        self.micro_batch += (self.stage, stage) == ("backward", "forward")
        self.stage = stage
        elapsed = round(time.perf_counter() - self._started - self.swapping_seconds, 6)
        self.profile.seconds.append(max([elapsed, *self.profile.seconds[-1:]]))
        for record in [record for record in self._in_use if record.storage is None or is_sole_owner(record.storage)]:
            self._in_use.remove(record)
            if not record.is_kept:
                self._idle_since[record] = self.tick

    def saved(self, record: SavedStorage, tensor: torch.Tensor, module: str) -> TensorProfile:
        entry = self.tensors[record] = TensorProfile(
            id=len(self.profile.tensors),
            module=module,
            nbytes=record.nbytes,
            shape=list(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            device=str(tensor.device),
            stage=self.stage,
            micro_batch=self.micro_batch,
            saved_at=self.tick,
        )
        self.profile.tensors.append(entry)
        self._in_use.add(record)
        return entry

    def saved_again(self, record: SavedStorage) -> None:
        if record in self.tensors:
            self.tensors[record].saves += 1

    def used(self, record: SavedStorage) -> None:
        if record in self.tensors:
            self.tensors[record].used_at.append(self.tick)
            self._end_idleness(record, self.tick)
            self._in_use.add(record)

    def freed(self, record: SavedStorage) -> None:
        if record in self.tensors:
            self._end_idleness(record, self.tick + 1)
            self._in_use.discard(record)
            self.tensors.pop(record).freed_at = self.tick + 1

    def _end_idleness(self, record: SavedStorage, until: int) -> None:
        entry, since = self.tensors[record], self._idle_since.pop(record, until)
        if until - since > entry.idle_until - entry.idle_from:
            entry.idle_from, entry.idle_until = since, until

    def finish(self) -> Profile:
        for record in list(self._idle_since):
            self._end_idleness(record, self.tick + 1)
        return self.profile
