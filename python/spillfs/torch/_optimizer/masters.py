"""The fp32 copies through which 16-bit weights are updated."""

from __future__ import annotations

import torch

from .._tensors import is_plain
from .shards import local_part

_INTEGERS = {1: torch.uint8, 2: torch.int16, 8: torch.int64}
_ALIGNED_ELEMENTS = 16


class Scratch:
    """Memory for one chunk's temporaries. Fresh memory for each would cost more than the update."""

    def __init__(self) -> None:
        self._memory, self._used = torch.empty(0, dtype=torch.uint8, device="cpu"), 0

    def free_all(self) -> None:
        self._used = 0

    def converted(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not (is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()):
            return tensor.to(dtype)
        start = self._used + -self._used % (4 * _ALIGNED_ELEMENTS)
        self._used = start + tensor.numel() * dtype.itemsize
        if self._used > len(self._memory):
            self._memory = torch.empty(self._used, dtype=torch.uint8, device="cpu")
        return self._memory[start : self._used].view(dtype).view(tensor.shape).copy_(tensor)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def _have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """False where asking would mean waiting for a GPU."""
    if not (first.is_cpu and first.is_contiguous() and second.is_contiguous()) or not first.nbytes:
        return False
    if (first.data_ptr() | second.data_ptr() | first.nbytes) % 8:
        return torch.equal(_bits(first), _bits(second))
    return torch.equal(first.view(-1).view(torch.int64), second.view(-1).view(torch.int64))


def follow_weight(master: torch.Tensor, weight: torch.Tensor, scratch: Scratch) -> None:
    """Takes over each element that the program has set. A write through `.data` shows in no other way."""
    master, weight = local_part(master), local_part(weight)
    rounded = scratch.converted(master, weight.dtype)
    if not _have_same_bits(rounded, weight):
        master.copy_(torch.where(_bits(rounded) == _bits(weight), master, weight))
