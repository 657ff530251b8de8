"""DTensors, as FSDP2 makes them: only this rank's part is stored."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any

import torch


def spec_of(tensor: torch.Tensor) -> Any:
    """How it is distributed, or None."""
    module = sys.modules.get("torch.distributed.tensor")
    return getattr(tensor, "_spec", None) if module and isinstance(tensor, module.DTensor) else None


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    distributed: Any = tensor
    return (tensor if spec_of(tensor) is None else distributed._local_tensor).detach()


def distributed(local: torch.Tensor, spec: Any) -> torch.Tensor:
    if spec is None:
        return local
    from torch.distributed.tensor import DTensor

    # `from_local` would move it to the mesh's device.
    typed = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    construct: Any = DTensor
    made: torch.Tensor = construct(local, typed, requires_grad=False)
    return made


def share_of_elements(tensor: torch.Tensor) -> int:
    """About the size of the local part, but the same on every rank, so that all group their parameters alike."""
    spec = spec_of(tensor)
    if spec is None:
        return tensor.numel()
    ranks = math.prod(spec.mesh.size(axis) for axis, how in enumerate(spec.placements) if not how.is_replicate())
    return -(-tensor.numel() // ranks)
