"""Chooses what stays in memory, of things that are used in a known order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


def spread(order: Sequence[T], room: int, head_start: int = 0) -> set[T]:
    """Some that fill `room`. Work on them hides the others' I/O, so they are spread evenly, with more at the end."""
    chosen, share = set(), room / max(sum(item.nbytes for item in order), 1)
    credit: float = head_start
    for item in reversed(order):
        credit += share * item.nbytes
        if 0 < item.nbytes <= room and credit > 0:
            chosen.add(item)
            credit, room = credit - item.nbytes, room - item.nbytes
    return chosen
