"""Calls that a signal's handler makes while another call is under way, as when a job saves on SIGTERM."""

import errno
import functools
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import spillfs
from spillfs._base.signals import deferring_signals
from spillfs._control import reading_turns
from support.handlers import interrupted
from support.system import MIB, Child, errno_of

PACKAGE = os.path.dirname(spillfs.__file__)
CALLS = {
    "write": lambda mount, data: spillfs.write(mount / "file", data, MIB // 2),
    "future": lambda mount, data: spillfs.write_async(mount / "other", data).result(),
    "threads": lambda mount, _: spillfs.read_many(mount, [("file", bytearray(9)) for _ in range(3)]),
    "save-async": lambda mount, data: spillfs.save_async({"a": data}, mount / "saved", sync=False).result(),
}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(reading_turns, "_LONGEST_TURN", 0.002)


@pytest.mark.parametrize("disconnects", [False, True])
def test_a_signals_handler_may_make_transfers_during_one(mount, disconnects):
    """A timer of real time also interrupts a blocked `read`, which Python then repeats."""

    def in_child():
        buffer, routes = spillfs.default_pool().allocate(MIB), []

        def handler(*_):
            if disconnects:
                spillfs.disconnect()
            routes.append(spillfs.write(mount / "other", buffer).route)
            signal.setitimer(signal.ITIMER_REAL, 0.001)

        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(routes) < 100:
            assert errno_of(spillfs.write, mount / "file", buffer) in (None, errno.ENOTCONN if disconnects else None)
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


def test_a_handler_may_disconnect_at_any_line_of_a_transfer(mount):
    data = spillfs.default_pool().array(4096)
    for step in itertools.count():
        data[:] = step % 251
        spillfs.write(mount / "other", data)
        both = interrupted(
            lambda: spillfs.write(mount / "file", data), step, spillfs.disconnect, PACKAGE, by_lines=True
        )
        assert (mount / "file").read_bytes() == data.tobytes(), step
        if both is None:
            break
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


@pytest.mark.parametrize("call", ["save-async", "write"])
def test_a_handler_may_make_the_call_that_it_suspends_and_leaves_nothing_open(mount, call):
    """Each round connects anew."""
    data = spillfs.default_pool().array(4096)
    for step in itertools.count(step=5):
        work = functools.partial(CALLS[call], mount, data)
        both = interrupted(work, step, work, PACKAGE, by_lines=True)
        spillfs.disconnect()
        assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(mount.path)], step
        if both is None:
            break
    assert step > 100


def test_a_handler_may_save_an_offloaded_model_and_its_optimizer_while_they_train(carry, mount):
    torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6)))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        model(torch.ones(2, 256)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def save(*_):
        saves.append(spillfs.save(model.state_dict(), mount / "weights", sync=False))
        torch.save(optimizer.state_dict(), mount / "optimizer")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)

    plain, (model, optimizer), saves, steps = build(), carry(*build(), spare=0), [], 0
    before = signal.signal(signal.SIGVTALRM, save)
    try:
        save()
        while len(saves) < 30:
            step(model, optimizer)
            steps += 1
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    for _ in range(steps):
        step(*plain)
    assert all(map(torch.equal, model.parameters(), plain[0].parameters()))


def test_a_child_that_is_forked_while_signals_wait_gets_its_own():
    def in_child():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return True

    with deferring_signals(), ThreadPoolExecutor() as threads:
        assert threads.submit(lambda: Child(in_child).result()).result()
