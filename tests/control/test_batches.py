"""Publishing a new file atomically, and many transfers under one ticket."""

import errno
import os

import pytest

from support.control import Control
from support.system import KIB, MIB, NOBODY, Child, as_user, needs_root, noise, wait_until

SIZE = 64 * KIB


@pytest.fixture
def control(mount):
    with Control(mount) as session:
        yield session


def batch(control, verb, names, size=SIZE):
    lines = [f'{verb} "{name}" buffer=1 at={index * size} length={size}' for index, name in enumerate(names)]
    control.send("batch", *lines, "end")
    reply = control.reply()
    assert reply["status"] == "ok", reply
    return [int(number) for number in str(reply["errnos"]).split(",")]


@pytest.mark.parametrize("size", [0, 1, SIZE + 5, 3 * MIB + 5])
@pytest.mark.parametrize("flags", [(), ("--no-checksum", "--flush", "lazy")], ids=["default", "lazy-unchecked"])
def test_a_published_file_outlasts_a_crash_and_is_never_replaced(volume, stores, size, flags):
    mount = volume(stores).start(*flags)
    assert not (mount / "a/b/file").exists()
    with Control(mount) as control:
        _, memory = control.register(4 * MIB)
        memory[:size] = noise(size)
        assert control.call(f"publish a/b/file buffer=1 length={size}")["bytes"] == size
        assert control.attempt("publish a/b/file buffer=1")["errno"] == errno.EEXIST
        assert (mount / "a/b/file").stat().st_mode & 0o777 == 0o644
    mount.kill()
    assert (mount.start() / "a/b/file").read_bytes() == noise(size)


def test_a_reader_sees_all_of_a_published_file_or_none(any_mount):
    data = noise(8 * MIB)

    def watch():
        for number in range(10):
            while not (any_mount / str(number)).exists():
                assert all(name.isdigit() for name in os.listdir(any_mount))
            assert (any_mount / str(number)).read_bytes() == data

    watcher = Child(watch)
    with Control(any_mount) as control:
        control.register(len(data))[1][:] = data
        for number in range(10):
            control.call(f"publish {number} buffer=1")
    watcher.result()


def test_a_failed_publication_leaves_nothing(volume, stores):
    mount = volume(stores).start("--capacity", "4M")
    with Control(mount) as control:
        control.register(8 * MIB)
        assert control.attempt("publish file buffer=1")["errno"] == errno.ENOSPC
        assert os.listdir(mount) == []
        control.call("publish file buffer=1 length=3M")


def test_of_several_who_publish_one_name_exactly_one_wins(mount, control):
    control.register(50 * SIZE)[1][:] = data = noise(50 * SIZE)
    errnos = batch(control, "publish", ["new/same"] * 50)
    assert sorted(errnos) == [0] + [errno.EEXIST] * 49
    assert (mount / "new/same").read_bytes() == data[errnos.index(0) * SIZE :][:SIZE]


def test_a_hundred_blocks_cost_one_ticket_and_no_copy(any_mount):
    names = [f"kv/{number % 7}/{number}" for number in range(100)]
    with Control(any_mount) as control:
        _, memory = control.register(100 * SIZE)
        memory[:] = data = noise(100 * SIZE)
        assert batch(control, "publish", names) == [0] * 100
        memory[:] = bytes(len(data))
        assert batch(control, "read", names) == [0] * 100 and memory[:] == data
        assert control.call("hello")["ticket"] == 4
    assert any_mount.stats()["route_bytes"]["zero-copy"] == 2 * len(data)
    assert b"".join((any_mount / name).read_bytes() for name in names) == data


def test_each_line_has_its_own_outcome(mount, control):
    _, memory = control.register(5 * SIZE)
    (mount / "whole").write_bytes(noise(SIZE))
    (mount / "short").write_bytes(b"x")
    names = ["missing", "whole", "short", ".", "../out"]
    assert batch(control, "read", names) == [errno.ENOENT, 0, errno.ENODATA, errno.EISDIR, errno.EXDEV]
    assert memory[SIZE : 2 * SIZE] == noise(SIZE)


def test_a_batch_larger_than_the_limit_of_its_directory_evicts_its_own_blocks(mount, control):
    control.call("expendable kv limit=1M")
    control.register(200 * SIZE)
    assert batch(control, "publish", [f"kv/{number}" for number in range(200)]) == [0] * 200
    wait_until(lambda: len(os.listdir(mount / "kv")) <= 16)
    assert control.attempt("publish kv/large buffer=1")["errno"] == errno.ENOSPC


def test_a_batch_may_come_in_pieces_as_people_type_it(mount, control):
    control.register(SIZE)
    for piece in (b"BATCH ticket=9\r\n\r\n# two\r\npub", b"lish a buffer=1\r\n", b"  Publish b buffer=1\r\n End \r\n"):
        os.write(control.descriptor, piece)
    assert control.reply() == {"status": "ok", "ticket": 9, "bytes": 2 * SIZE, "errnos": "0,0"}


@pytest.mark.parametrize(
    "bad, number",
    [
        (["write b buffer=1"], errno.EINVAL),
        (["batch"], errno.EINVAL),
        (["publish b buffer=1 offset=4K"], errno.EINVAL),
        (["publish b buffer=1 length=1M"], errno.EINVAL),
        (["read b buffer=1"] * 1024, errno.E2BIG),
    ],
)
def test_a_bad_line_refuses_the_whole_batch_once(mount, control, bad, number):
    control.register(SIZE)
    control.send("batch", "publish a buffer=1", *bad, "publish c buffer=1", "end")
    reply = control.reply()
    assert reply["errno"] == number and f"line {len(bad) + 1} of the batch" in reply["message"]
    assert control.call("hello")["max-batch"] == 1024 and os.listdir(mount) == []
    assert mount.stats()["control"]["pending_tickets"] == 0


def test_a_batch_without_its_end_does_nothing(mount):
    with Control(mount) as control:
        control.register(SIZE)
        assert control.attempt("end")["errno"] == errno.EINVAL
        control.send("batch", "publish a buffer=1")
    assert "needs a program's own session" in mount.ctl("batch", check=False).stderr
    assert os.listdir(mount.restart()) == []


@needs_root
def test_permissions_hold_for_each_line(volume):
    mount = volume().start("--allow-other")
    (mount / "open").mkdir()
    (mount / "open").chmod(0o777)
    (mount / "secret").write_bytes(noise(SIZE))
    (mount / "secret").chmod(0o600)

    def attempt():
        with Control(mount) as control:
            control.register(3 * SIZE)
            return batch(control, "publish", ["a", "b/c", "open/d/e"]) + batch(control, "read", ["secret", "open/d/e"])

    assert as_user(NOBODY, attempt) == [errno.EACCES, errno.EACCES, 0, errno.EACCES, 0]
    assert (mount / "open/d").stat().st_uid == (mount / "open/d/e").stat().st_uid == NOBODY
