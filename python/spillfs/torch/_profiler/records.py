"""What the profiler gives."""

from __future__ import annotations

import dataclasses
from typing import Literal

Stage = Literal["init", "forward", "backward", "optimizer"]
TensorKind = Literal["model", "optimizer", "shared", "other"]


@dataclasses.dataclass
class OperatorTensor:
    #: The same for all views of a storage.
    storage: int
    nbytes: int
    shape: list[int]
    dtype: str
    device: str
    is_output: bool
    kind: TensorKind = "other"


@dataclasses.dataclass
class OperatorProfile:
    #: Such as "aten::addmm".
    name: str
    step: int
    stage: Stage
    micro_batch: int
    #: The innermost module. In backward, these three are those of the operator that it differentiates.
    module: str
    #: The index in the outermost `ModuleList` or `Sequential`.
    layer: int | None
    #: The outermost modules are numbered in the order of their first calls.
    model: int | None
    tensors: list[OperatorTensor]
    #: Of its device, once it has returned.
    allocated_bytes: int
    reserved_bytes: int
    active_bytes: int
    #: By `time.perf_counter`. On a GPU, when the device ran it.
    started: float
    ended: float
