"""The table of pending transfers, with a signal's handler run at each step of it in turn."""

import itertools
import types

import pytest

from spillfs._control import order
from support.handlers import interrupted


class Transfer:
    """Stands for one that never ends."""

    outcome = None

    def __init__(self, file, is_write, start, end):
        location = types.SimpleNamespace(lasting_identity=file, path=b"/file")
        with order.guard.lock:
            self.earlier = order.preceding(location, is_write, start, end)
            order.add(order.Started(location, is_write, start, end, self), self.earlier)

    def waits_for(self, other):
        return any(one is other or one.waits_for(other) for one in self.earlier)


@pytest.mark.parametrize("ended", [0, 62, 63, 64], ids=lambda count: f"{count}-ended")
@pytest.mark.parametrize("place", [("file", 0, 10), ("file", 20, 30), ("file", 200, 210), ("other", 0, 10)], ids=str)
def test_no_transfer_is_overtaken_wherever_a_handler_starts_one(monkeypatch, place, ended):
    """One of these numbers of ended transfers makes the interrupted call sweep."""
    file, start, end = place
    for step in itertools.count():
        monkeypatch.setattr(order, "_table", order._Table())
        for _ in range(ended):
            Transfer("other", True, 0, 10).outcome = (None,)
        first, beside = Transfer("file", True, 20, 30), Transfer("file", True, 95, 105)
        both = interrupted(
            lambda: Transfer("file", True, 0, 100), step, lambda: Transfer(file, True, start, end), order.__file__
        )
        if both is None:
            break
        own, handlers = both
        assert own.waits_for(first) and own.waits_for(beside), step
        assert start != 20 or handlers.waits_for(first), step
        assert Transfer(file, False, start, end).waits_for(handlers), step
        assert Transfer(file, False, start, end).waits_for(handlers), step
        assert Transfer("file", False, 50, 60).waits_for(own), step
    assert step > 100
