"""Transfers on a mount that gives this process no session."""

import contextlib
import errno
import os
import resource

import pytest

import spillfs
from support.system import MIB, noise, wait_until

DATA = noise(MIB + 5)


def test_a_read_only_mount_is_read_by_the_file_route(mount):
    (mount / "file").write_bytes(DATA)
    mount.restart("--read-only")
    for into in (bytearray(len(DATA)), spillfs.default_pool().allocate(len(DATA)).data):
        assert spillfs.read(mount / "file", into).route == "file" and into == DATA
    for name in ("file", "new"):
        with pytest.raises(spillfs.TransferError) as failure:
            spillfs.write(mount / name, DATA)
        assert failure.value.errno == errno.EROFS


def test_the_file_route_serves_until_a_session_is_free(mount):
    buffer, limits = spillfs.default_pool().allocate(len(DATA)), resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as sessions:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        sessions.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
            for _ in range(2000):
                sessions.callback(os.close, os.open(mount / ".spillfs/control", os.O_RDWR))
        buffer.data[:] = DATA
        assert spillfs.write(mount / "file", buffer).route == "file"
        buffer.data[:] = bytes(len(DATA))
        assert spillfs.read(mount / "file", buffer).route == "file" and buffer.data == DATA
    wait_until(lambda: mount.stats()["control"]["sessions"] == 0)
    assert spillfs.write(mount / "file", buffer).route == "zero-copy"
