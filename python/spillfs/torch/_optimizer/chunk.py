"""A chunk is the state that moves as one: of several small parameters, or of a piece of a large one."""

from __future__ import annotations

import dataclasses
import mmap
from typing import Any, NamedTuple

import torch

from .._tensors import is_plain
from .shards import distributed, local_part, spec_of

State = dict[Any, Any]

#: What torch's allocators give, and its fused kernels want.
_ALIGNMENT = 512


def is_streamed(value: object, device: torch.device) -> bool:
    """Counters and other single numbers stay in memory."""
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return False
    local = local_part(value)
    return is_plain(local) and local.device == device


class Slot(NamedTuple):
    """Where one tensor lies in a chunk."""

    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    spec: Any

    @classmethod
    def holding(cls, value: torch.Tensor, offset: int) -> Slot:
        local = local_part(value)
        stride = local.stride() if local.is_contiguous() else torch.empty_like(local, device="meta").stride()
        return cls(offset, local.nbytes, local.dtype, local.shape, stride, spec_of(value))

    def bytes_in(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.offset : self.offset + self.nbytes]

    def is_filled_by(self, local: torch.Tensor, buffer: torch.Tensor) -> bool:
        return not self.nbytes or (local.data_ptr(), local.stride()) == (buffer.data_ptr() + self.offset, self.stride)

    def local_in(self, buffer: torch.Tensor) -> torch.Tensor:
        return self.bytes_in(buffer).view(self.dtype).as_strided(self.shape, self.stride)

    def tensor_in(self, buffer: torch.Tensor) -> torch.Tensor:
        return distributed(self.local_in(buffer), self.spec)


@dataclasses.dataclass(eq=False)
class Piece:
    parameter: torch.Tensor
    #: Of the elements of its local part. None for the whole parameter.
    span: slice | None
    #: With a `Slot` for each tensor that is streamed.
    state: State = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        #: Of the parameter's local part, when it was cut.
        self.whole_shape = local_part(self.parameter).shape

    def is_still_a_view(self) -> bool:
        local = local_part(self.parameter)
        return self.span is None or (local.shape == self.whole_shape and local.is_contiguous())

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of the parameter, or of a tensor of its shape."""
        return tensor if self.span is None else local_part(tensor).reshape(-1)[self.span]


@dataclasses.dataclass(eq=False)
class Chunk:
    number: int
    device: torch.device
    pieces: list[Piece]
    #: In whole pages. Zero until the optimizer has made some state.
    nbytes: int = 0

    def __post_init__(self) -> None:
        self.piece_of = {piece.parameter: piece for piece in self.pieces}

    def states_in(self, buffer: torch.Tensor) -> list[State]:
        return [
            {key: value.tensor_in(buffer) if isinstance(value, Slot) else value for key, value in piece.state.items()}
            for piece in self.pieces
        ]

    def lay_out(self, states: list[State]) -> list[tuple[Slot, torch.Tensor]]:
        """Takes these as its state, and gives the tensors that belong in its buffer."""
        placed, end = [], 0
        for piece, state in zip(self.pieces, states, strict=True):
            piece.state = dict(state)
            for key, value in state.items():
                if is_streamed(value, self.device):
                    slot = piece.state[key] = Slot.holding(value, end)
                    placed.append((slot, local_part(value)))
                    end += slot.nbytes + -slot.nbytes % _ALIGNMENT
        self.nbytes = end + -end % mmap.PAGESIZE
        return placed
