"""The whole state as tensors that map a file, so that saving it needs no memory for all of it."""

from __future__ import annotations

import ctypes
import mmap
import os

import torch

from .chunk import Chunk, Piece, Slot, State
from .paging import keep_paging_out
from .shards import distributed, spec_of
from .stream import StateStream


def _whole_slot(piece: Piece, slot: Slot, offset: int) -> Slot:
    """For the whole tensor that a piece's slot is part of."""
    if piece.span is None:
        return slot._replace(offset=offset)
    local = torch.empty(piece.whole_shape, device="meta")
    nbytes = local.numel() * slot.dtype.itemsize
    return Slot(offset, nbytes, slot.dtype, local.shape, local.stride(), spec_of(piece.parameter))


def _bytes_before(piece: Piece, slot: Slot) -> int:
    return 0 if piece.span is None else int(piece.span.start) * slot.dtype.itemsize


def take_snapshot(stream: StateStream, chunks: list[Chunk]) -> dict[torch.Tensor, State]:
    states: dict[torch.Tensor, State] = {}
    size = 0
    for piece in (piece for chunk in chunks for piece in chunk.pieces):
        if piece.state and piece.parameter not in states:
            state = states[piece.parameter] = dict(piece.state)
            for key, value in state.items():
                if isinstance(value, Slot):
                    state[key] = _whole_slot(piece, value, size)
                    size += state[key].nbytes + -state[key].nbytes % mmap.PAGESIZE
    mapping = _write_and_map(stream, chunks, states, size) if size else None
    return {
        parameter: {key: _exported(value, mapping) for key, value in state.items()}
        for parameter, state in states.items()
    }


def _write_and_map(stream: StateStream, chunks: list[Chunk], states: dict[torch.Tensor, State], size: int) -> mmap.mmap:
    path = os.path.join(stream.directory.path, "snapshot")
    try:
        with open(path, "wb") as file:
            file.truncate(size)
            stream.expect(chunks)
            for chunk in chunks:
                buffer = stream.acquire(chunk)
                try:
                    for piece in chunk.pieces:
                        for key, slot in piece.state.items():
                            if isinstance(slot, Slot):
                                file.seek(states[piece.parameter][key].offset + _bytes_before(piece, slot))
                                data = slot.bytes_in(buffer).cpu()
                                file.write((ctypes.c_ubyte * data.nbytes).from_address(data.data_ptr()))
                finally:
                    stream.release(chunk)
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    finally:
        stream.directory.delete(path)
    keep_paging_out(mapping, slack=max(stream.budget - stream.held_bytes, 0) // 2)
    return mapping


def _exported(value: object, mapping: mmap.mmap | None) -> object:
    if not isinstance(value, Slot):
        return value.clone() if isinstance(value, torch.Tensor) else value
    if mapping is None or not value.nbytes:
        return distributed(torch.empty(value.shape, dtype=value.dtype, device="cpu"), value.spec)
    # A storage each, since `torch.save` writes whole storages.
    flat = torch.frombuffer(mapping, dtype=value.dtype, count=value.nbytes // value.dtype.itemsize, offset=value.offset)
    return distributed(flat.as_strided(value.shape, value.stride), value.spec)


def read_state(stream: StateStream, chunks: list[Chunk], parameter: torch.Tensor) -> State:
    """A copy of one parameter's state, in memory."""
    state: State = {}
    copies: dict[object, tuple[Slot, torch.Tensor]] = {}
    for chunk in chunks:
        (piece,) = (piece for piece in chunk.pieces if piece.parameter is parameter)
        buffer, state = stream.acquire(chunk), piece.state
        for key, slot in piece.state.items():
            if isinstance(slot, Slot):
                if key not in copies:
                    whole = _whole_slot(piece, slot, 0)
                    copies[key] = whole, buffer.new_empty(whole.nbytes)
                copies[key][1][_bytes_before(piece, slot) :][: slot.nbytes].copy_(slot.bytes_in(buffer))
        stream.release(chunk)
    state = {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
    return state | {key: whole.tensor_in(data) for key, (whole, data) in copies.items()}
