"""Decides which of the threads that wait for replies reads them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from .._base.interrupts import Wakeup

#: How long the main thread may keep the turn while another thread waits, in seconds.
_LONGEST_TURN = 0.1


class _Turn:
    def __init__(self) -> None:
        self.thread, self.start = threading.get_ident(), time.monotonic()
        self.ended = [False]
        #: Its one value is the turn after this one. `setdefault` claims that place in one step.
        self.following: dict[None, _Turn] = {}

    def may_be_followed(self) -> bool:
        if self.ended[0] or self.thread == threading.get_ident():
            return True
        return self.thread == threading.main_thread().ident and time.monotonic() - self.start > _LONGEST_TURN


class ReadingTurns:
    """One thread reads for all, so that none blocks in `read` for a reply that another has taken.

    A signal's handler can suspend the main thread in its turn, and then wait for replies itself, or for a thread that
    does. So that turn can be taken over, after which two reads may overlap.
    """

    def __init__(self, on_overlap: Callable[[Callable[[], bool]], object]) -> None:
        """`on_overlap` is called when a turn is taken over, with a function that tells whether that turn has ended."""
        self._on_overlap = on_overlap
        self._progress = Wakeup()
        self._recent = _Turn()
        self._recent.ended[0] = True

    def _latest(self) -> _Turn:
        turn = self._recent
        while turn.following:
            turn = turn.following[None]
        self._recent = turn
        return turn

    @property
    def is_taken(self) -> bool:
        return not self._latest().ended[0]

    def read_or_wait(self, read: Callable[[], None], is_over: Callable[[], bool]) -> None:
        latest, mine = self._latest(), _Turn()
        if not latest.may_be_followed():
            self._progress.wait(lambda: is_over() or latest.ended[0], _LONGEST_TURN)
            return
        try:
            # The callback holds only the flag, since a turn keeps all later ones alive.
            if not (ended := latest.ended)[0]:
                self._on_overlap(lambda: ended[0])
            if latest.following.setdefault(None, mine) is mine:
                read()
            self._end(mine)
        except BaseException:
            # Unlike a `finally`, this also covers a Ctrl-C in the first call of `_end`.
            self._end(mine)
            raise

    def _end(self, turn: _Turn) -> None:
        turn.ended[0] = True
        self._progress.notify_all()
