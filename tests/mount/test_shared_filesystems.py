"""Stores on a filesystem that several hosts share. Each host is a bindfs view, with a host name of its own."""

import os
import signal

import pytest

from support.system import is_running, needs_root, run, wait_until

pytestmark = needs_root


@pytest.fixture
def view(scratch, volume):
    """Makes another view of one directory."""
    shared, views = scratch / "shared", []
    shared.mkdir()

    def make(forwards_locks=True):
        views.append(scratch / f"view{len(views)}")
        views[-1].mkdir()
        locks = ("--multithreaded", "--enable-lock-forwarding") if forwards_locks else ()
        run("bindfs", *locks, shared, views[-1])
        return views[-1]

    yield make
    for path in views:
        run("umount", "-l", path, check=False)


def on_host(name):
    return {"prefix": ("unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "sh")}


@pytest.mark.parametrize("forwards_locks", [True, False], ids=["with locks", "without locks"])
def test_a_second_host_is_refused_until_the_first_has_gone(volume, view, forwards_locks):
    first, second = (volume([view(forwards_locks) / "store"]) for _ in range(2))
    with open(first.start(**on_host("first")) / "file", "wb", buffering=0) as file:
        file.write(b"half")
        assert f'in use by process {first.pid} on host "first"' in second.refusal()
        for tool in (("check",), ("check", "--dry-run"), ("export", "out")):
            assert "in use by" in second.command(*tool, *second.store_flags, check=False).stderr
        file.write(b" and half")
    first.kill()
    assert (second.start() / "file").read_bytes() == b"half and half"
    assert "is not local: it lies on fuse" in second.command("doctor", second.path).stdout
    second.stop()


def test_a_daemon_that_was_taken_for_dead_stops(volume, view):
    first, second = (volume([view(forwards_locks=False) / "store"]) for _ in range(2))
    os.kill(first.start().pid, signal.SIGSTOP)
    second.start()
    os.kill(first.pid, signal.SIGCONT)
    wait_until(lambda: not is_running(first.pid))
    first.pid = None
    assert "taken for dead" in first.log() and is_running(second.pid)


def test_hosts_that_share_a_home_have_their_own_default_stores(volume, view):
    mount, environment = volume(stores=0), {"XDG_DATA_HOME": str(view())}
    for round in range(2):
        for host in ("first", "second"):
            mount.start(env=environment, **on_host(host))
            assert os.listdir(mount) == [host] * round
            (mount / host).touch()
            mount.stop()


def test_a_local_default_store_is_found_under_another_host_name_and_without_its_claim(volume):
    mount = volume(stores=0).start(**on_host("before"))
    (mount / "file").touch()
    mount.stop()
    assert os.listdir(mount.start(**on_host("after"))) == ["file"]
    (claim,) = (mount.home / ".local/share/spillfs").glob("*.host")
    claim.unlink()
    assert os.listdir(mount.restart()) == ["file"]
