"""Calls that a signal's handler makes while another call is under way, as when a job saves on SIGTERM."""

import itertools
import os
import signal

import numpy
import pytest

import spillfs
from spillfs._control import reading_turns
from support.handlers import interrupted
from support.system import MIB, Child

PACKAGE = os.path.dirname(spillfs.__file__)
CALLS = {
    "write": lambda mount, data: spillfs.write(mount / "other", data),
    "same-file": lambda mount, data: spillfs.write(mount / "file", data, MIB // 2),
    "future": lambda mount, data: spillfs.write_async(mount / "other", data).result(),
    "save": lambda mount, data: spillfs.save({"a": data}, mount / "saved", sync=False),
    "save-async": lambda mount, data: spillfs.save_async({"a": data}, mount / "saved", sync=False).result(),
}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(reading_turns, "_LONGEST_TURN", 0.002)


def test_a_signals_handler_may_make_transfers_during_one(mount):
    """A timer of real time also interrupts a blocked `read`, which Python then repeats."""

    def in_child():
        buffer, routes = spillfs.default_pool().allocate(MIB), []

        def handler(*_):
            routes.append(spillfs.write(mount / "other", buffer).route)
            signal.setitimer(signal.ITIMER_REAL, 0.001)

        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(routes) < 100:
            spillfs.write(mount / "file", buffer)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        # This waits for the reply to every command.
        spillfs.disconnect()
        return set(routes)

    assert Child(in_child).result() == {"zero-copy"}


@pytest.mark.parametrize("call", CALLS)
def test_a_handler_may_run_at_any_line_of_a_transfer(mount, call):
    own, handlers = spillfs.default_pool().array(MIB), spillfs.default_pool().array(4096)
    spillfs.write(mount / "file", own)
    for step in itertools.count():
        own[:] = step % 251
        both = interrupted(
            lambda: spillfs.write(mount / "file", own),
            step,
            lambda: CALLS[call](mount, handlers),
            PACKAGE,
            by_lines=True,
        )
        if both is None:
            break
        assert both[0] == (MIB, "zero-copy") and (mount / "file").read_bytes()[: MIB // 2] == own[: MIB // 2].tobytes()
    assert step > 100


def test_a_handler_never_gets_memory_that_the_suspended_call_gets():
    for step in itertools.count():
        pool = spillfs.BufferPool()
        kept = [pool.array(4096) for _ in range(5)][::2]
        both = interrupted(lambda pool=pool: pool.array(4096), step, lambda pool=pool: pool.array(4096), PACKAGE)
        if both is None:
            break
        arrays = [*kept, *both, *(pool.array(4096) for _ in range(4))]
        assert not any(numpy.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)), step
    assert step > 100
