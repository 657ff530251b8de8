"""What clients can make the daemon hold, and that one user cannot take it all."""

import contextlib
import errno
import os
import resource

import pytest

from support.control import Control
from support.system import MIB, NOBODY, STRANGER, as_user, errno_of, needs_root

PROMISE = (16 + 128) * MIB


@pytest.fixture
def small_mount(volume):
    return volume().start("--cache", "16M")


@pytest.mark.parametrize(
    "line", ["x", pytest.param("prefetch " + "d/" * 2000, marks=pytest.mark.long)], ids=["short", "long"]
)
def test_unread_refusals_of_many_sessions(small_mount, line):
    lines = "\n".join([line] * (500_000 // len(line)))
    with contextlib.ExitStack() as stack:
        for control in [stack.enter_context(Control(small_mount)) for _ in range(200)]:
            while control.send(lines) != errno.EOVERFLOW:
                pass
        assert small_mount.memory() < PROMISE
        with Control(small_mount) as newcomer:
            assert newcomer.call("hello")["version"] == 1


def test_many_open_listings_of_a_large_directory(volume):
    mount, names = volume().start(), {f"{index:040}" for index in range(20_000)}
    mount.stop()
    for name in names:
        (mount.stores[0] / "data/files" / name).touch()
    mount.start("--cache", "16M")
    with contextlib.ExitStack() as stack:
        listings = [stack.enter_context(os.scandir(mount)) for _ in range(200)]
        firsts = [next(listing).name for listing in listings]
        assert mount.memory() < PROMISE
        for index in (0, -1):
            assert sorted([firsts[index], *(item.name for item in listings[index])]) == sorted(names)


def test_many_deep_transfers_of_tiny_blocks(small_mount):
    with Control(small_mount) as control:
        buffer, _memory = control.register(16 * MIB)
        control.call(f"write file buffer={buffer}")
        control.send(*[f"read file buffer={buffer} block=4K depth=4096"] * 24)
        assert [control.reply()["bytes"] for _ in range(24)] == [16 * MIB] * 24
    assert small_mount.memory() < PROMISE


@needs_root
@pytest.mark.parametrize("name", ["control", "stats"])
def test_one_user_cannot_take_every_session(volume, name):
    mount = volume().start("--allow-other")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def open_one():
        return os.open(mount / ".spillfs" / name, os.O_RDONLY)

    def take_all():
        taken = []
        while (refusal := errno_of(lambda: taken.append(open_one()))) is None:
            pass
        return taken, refusal

    taken, refusal = take_all()
    others = [as_user(user, lambda: len(take_all()[0])) for user in (NOBODY, STRANGER)]
    for descriptor in taken:
        os.close(descriptor)
    assert (len(taken), refusal) == (768, errno.EMFILE) and min(others) > 0


def test_large_plans_that_come_and_go(small_mount):
    lines = (f"{verb} layer{index} length=48M\n" for verb in ("write", "read") for index in range(100_000))
    (small_mount / "plan").write_text("".join(lines))
    (small_mount / "endless").write_text("read plan length=1000T\n")
    for _ in range(4):
        small_mount.ctl("plan", "plan")
        assert small_mount.ctl("plan", "endless", check=False).returncode == 1
    assert small_mount.memory() < PROMISE
