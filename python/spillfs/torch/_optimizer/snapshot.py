"""Copies of the state as whole tensors: in memory, or mapping a file so that they need none."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable

import torch

from .chunk import Chunk, Piece, Slot, State
from .mapped import MappedFile
from .shards import distributed, local_part, spec_of
from .stream import StateStream

States = dict[torch.Tensor, State]


def _whole_slot(piece: Piece, slot: Slot, offset: int) -> Slot:
    """For the whole tensor that a piece's slot is part of."""
    if piece.span is None:
        return slot._replace(offset=offset)
    local = torch.empty(piece.whole_shape, device="meta")
    nbytes = local.numel() * slot.dtype.itemsize
    return Slot(offset, nbytes, slot.dtype, local.shape, local.stride(), spec_of(piece.parameter))


class Layout:
    """Where the whole tensors of some parameters would lie, one after the other."""

    def __init__(self, chunks: Iterable[Chunk], is_wanted: Callable[[torch.Tensor], bool]) -> None:
        self.states: States = {}
        #: Of all the tensors; and with each on pages of its own.
        self.nbytes = self.paged_bytes = 0
        self._pieces: dict[Chunk, list[Piece]] = {}
        for chunk in chunks:
            for piece in (piece for piece in chunk.pieces if piece.state and is_wanted(piece.parameter)):
                self._pieces.setdefault(chunk, []).append(piece)
                if piece.parameter not in self.states:
                    self.states[piece.parameter] = {key: self._place(piece, it) for key, it in piece.state.items()}

    def _place(self, piece: Piece, value: object) -> object:
        if not isinstance(value, Slot):
            return value
        slot = _whole_slot(piece, value, self.paged_bytes)
        self.nbytes += slot.nbytes
        self.paged_bytes += slot.nbytes + -slot.nbytes % mmap.PAGESIZE
        return slot

    def _read(self, stream: StateStream, take: Callable[[Slot, int, torch.Tensor], object]) -> None:
        """`take` gets the slot of a whole tensor, an offset in that, and the bytes that belong there."""
        for chunk, pieces in self._pieces.items():
            buffer = stream.acquire(chunk)
            for piece in pieces:
                for key, slot in piece.state.items():
                    if isinstance(slot, Slot) and slot.nbytes:
                        start = 0 if piece.span is None else int(piece.span.start) * slot.dtype.itemsize
                        take(self.states[piece.parameter][key], start, slot.bytes_in(buffer))
            stream.release(chunk)

    def _export(self, bytes_of: Callable[[Slot], torch.Tensor], device: torch.device | None) -> States:
        def exported(parameter: torch.Tensor, value: object) -> object:
            if not isinstance(value, Slot):
                return value.clone() if isinstance(value, torch.Tensor) else value
            if not value.nbytes:
                where = device or local_part(parameter).device
                return distributed(torch.empty(value.shape, dtype=value.dtype, device=where), value.spec)
            # No view, so that it alone refers to its storage, which is also what `torch.save` writes.
            data = bytes_of(value)
            local = torch.empty(0, dtype=value.dtype, device=data.device)
            return distributed(local.set_(data.untyped_storage(), 0, value.shape, value.stride), value.spec)

        return {each: {key: exported(each, it) for key, it in state.items()} for each, state in self.states.items()}

    def copy_to_memory(self, stream: StateStream) -> States:
        copies: dict[int, torch.Tensor] = {}

        def take(whole: Slot, start: int, data: torch.Tensor) -> None:
            if whole.offset not in copies:
                copies[whole.offset] = data.new_empty(whole.nbytes)
            copies[whole.offset][start : start + data.nbytes].copy_(data)

        self._read(stream, take)
        return self._export(lambda slot: copies[slot.offset], None)

    def copy_to_file(self, stream: StateStream, file: MappedFile) -> States:
        base = file.reserve(self.paged_bytes)
        self._read(stream, lambda whole, start, data: file.write(base + whole.offset + start, data))
        region = file.map(base, self.paged_bytes) if self.paged_bytes else memoryview(b"")
        return self._export(
            lambda slot: torch.frombuffer(region, dtype=torch.uint8, count=slot.nbytes, offset=slot.offset),
            torch.device("cpu"),
        )
