"""Predicts which weights are used next, from the order in which they were used before."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal

from .record import Record, Want

Phase = Literal["forward", "evaluation", "backward", "optimizer"]
Use = tuple[Phase, Want]

_LOOKAHEAD = 32
#: A weight that was once skipped is read ahead again after this many right predictions in a row.
_TRUSTED_STREAK = 4
_MOST_CONTEXTS = 1 << 18


class UseOrder:
    """The context is the last two uses, which tells apart the two uses of a weight that is tied or recomputed."""

    def __init__(self) -> None:
        self._following: dict[tuple[Use | None, Use], Use] = {}
        self._context: tuple[Use | None, Use | None] = None, None
        self._streaks: dict[Use, int] = {}
        self._learned: list[Use] = []
        self.upcoming: list[Use] = []
        self.declare([])

    def declare(self, records: list[Record]) -> None:
        """The order of the model's parameters is the guess until there is a better one."""
        self._declared, self._positions = records, {record: index for index, record in enumerate(records)}

    def note(self, use: Use) -> bool:
        """False if it only repeats the last one."""
        before, last = self._context
        if use == last:
            return False
        if len(self._following) > _MOST_CONTEXTS:
            self._following, self._streaks = {}, {}
        if last is not None:
            self._judge(use)
            self._following[before, last] = self._following[None, last] = use
        self._context = last, use
        self._learned = list(itertools.islice(self._follow(last, use), _LOOKAHEAD))
        guesses = self._guess(*(self._learned or [use])[-1], count=_LOOKAHEAD - len(self._learned))
        self.upcoming = [each for each in (*self._learned, *guesses) if self._is_trusted(each)]
        return True

    def _judge(self, use: Use) -> None:
        is_foreseen = use in self._learned
        is_optional = use in self._streaks or use[1].record.is_routed
        # An expert that was not foreseen may be found a whole pass later, which skips nothing.
        if is_foreseen or not is_optional or self._streaks.get(use, 0) >= _TRUSTED_STREAK:
            self._streaks.update(dict.fromkeys(self._skipped_by(use), 0))
        if is_optional:
            self._streaks[use] = self._streaks.get(use, 0) + 1 if is_foreseen else 0

    def _skipped_by(self, use: Use) -> set[Use]:
        """Those that were predicted to come before it in this pass."""
        before, last = self._context
        passed: set[Use] = set()
        for predicted in self._follow(before, last) if last else ():
            if predicted == use:
                return passed
            if predicted in passed or predicted[0] != use[0]:
                break
            passed.add(predicted)
        return set()

    def _is_trusted(self, use: Use) -> bool:
        return self._streaks.get(use, 0 if use[1].record.is_routed else _TRUSTED_STREAK) >= _TRUSTED_STREAK

    def _follow(self, before: Use | None, last: Use) -> Iterator[Use]:
        while use := self._following.get((before, last)) or self._following.get((None, last)):
            yield use
            before, last = last, use

    def _guess(self, phase: Phase, last: Want, count: int) -> list[Use]:
        if (index := self._positions.get(last.record)) is None:
            return []
        if phase == "backward":
            records = self._declared[max(index - count, 0) : index][::-1]
        else:
            records = self._declared[index + 1 : index + 1 + count]
        return [(phase, record.whole) for record in records]
