"""Updates state that is lent where it lies, so that whoever holds it sees each step, as in plain PyTorch."""

from __future__ import annotations

import torch

from .chunk import Piece, State
from .shards import distributed, local_part, spec_of


def _is_cut(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


class LentPieces:
    def __init__(self) -> None:
        #: Whole tensors for what the optimizer has begun to add to a cut parameter's state.
        self._made: dict[torch.Tensor, State] = {}

    def state_of(self, piece: Piece, loan: State, *, is_last: bool) -> State:
        """Counters must move once a step, so only the parameter's last piece gets the real ones."""
        if piece.span is None:
            return loan

        def part(value: object) -> object:
            if isinstance(value, torch.Tensor):
                return piece.part_of(value) if _is_cut(value) else value if is_last else value.clone()
            return value

        return {key: part(value) for key, value in loan.items()}

    def put_back(self, piece: Piece, loan: State, state: State, *, is_last: bool) -> None:
        if piece.span is None:
            return
        parameter, made = piece.parameter, self._made.setdefault(piece.parameter, {})
        for key, value in state.items():
            if _is_cut(value):
                if not _is_cut(loan.get(key)) and key not in made:
                    made[key] = distributed(value.new_empty(local_part(parameter).shape), spec_of(parameter))
                _copy_into(local_part(made[key] if key in made else loan[key]), piece.span, value)
            elif is_last:
                loan[key] = value
        if is_last:
            loan.update(self._made.pop(parameter))


def _copy_into(whole: torch.Tensor, span: slice, part: torch.Tensor) -> None:
    if not whole.is_contiguous():
        flat = whole.flatten()
        flat[span] = part
        whole.copy_(flat.view(whole.shape))
    elif whole.view(-1)[span].data_ptr() != part.data_ptr():
        whole.view(-1)[span] = part
