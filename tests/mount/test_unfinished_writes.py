"""A file that is half overwritten when the daemon stops gives EIO, whatever others did to it meanwhile."""

import ctypes
import errno
import mmap
import os
import signal
import subprocess
import time

import pytest

import spillfs
from support.control import Control
from support.system import LIBC, MIB, Child, errno_of, needs_root, noise, run, wait_until

OLD, NEW = b"o" * 2 * MIB, b"n" * 2 * MIB


def through_own_descriptor(mount, flags, action=lambda descriptor: None):
    descriptor = os.open(mount / "file", flags)
    action(descriptor)
    os.close(descriptor)


def transfer_a_byte(mount):
    with Control(mount) as control:
        control.call(f"write file buffer={control.register(1)[0]}")


BYSTANDERS = {
    "nobody": lambda mount: None,
    "open for writing": lambda mount: Child(lambda: through_own_descriptor(mount, os.O_WRONLY)).result(),
    "open in the same process": lambda mount: through_own_descriptor(mount, os.O_RDWR),
    "touch": lambda mount: run("touch", mount / "file"),
    "a reader's fsync": lambda mount: through_own_descriptor(mount, os.O_RDONLY, os.fsync),
    "an idle writer's fsync": lambda mount: through_own_descriptor(mount, os.O_RDWR, os.fsync),
    "another writer": lambda mount: through_own_descriptor(
        mount, os.O_WRONLY | os.O_SYNC, lambda fd: os.write(fd, b"n")
    ),
    "an appender": lambda mount: through_own_descriptor(
        mount, os.O_WRONLY | os.O_APPEND, lambda fd: os.write(fd, b"a")
    ),
    "a transfer": transfer_a_byte,
    "truncate": lambda mount: os.truncate(mount / "file", len(OLD)),
    "fallocate": lambda mount: run("fallocate", "-l", "3M", mount / "file"),
    "sync": lambda mount: mount.ctl("sync"),
    "flush": lambda mount: (mount.ctl("flush", "."), mount.ctl("flush", "file"), mount.ctl("evict", "file")),
}


@pytest.mark.parametrize("way", ["write", "map"])
@pytest.mark.parametrize("flags", [(), ("--no-checksum", "--flush", "lazy")], ids=["default", "lazy-unchecked"])
def test_no_bystander_commits_an_overwrite(volume, stores, flags, way):
    mount, clean_reads = volume(stores).start(*flags), []
    for name, bystander in BYSTANDERS.items():
        (mount / "file").write_bytes(OLD)
        mount.ctl("sync")
        writer = os.open(mount / "file", os.O_RDWR)
        if way == "map":
            mapped = mmap.mmap(writer, len(OLD))
            mapped[:MIB] = NEW[:MIB]
            mount.ctl("flush", "file", "length=1M")
        else:
            os.write(writer, NEW[:MIB])
        bystander(mount)
        # The kernel tells the daemon of the bystander's last close a moment later.
        time.sleep(0.02)
        mount.kill()
        way == "map" and errno_of(mapped.close)
        errno_of(os.close, writer)
        if errno_of(open, mount.start(*flags) / "file") != errno.EIO:
            clean_reads.append(name)
    assert clean_reads == []


def write_half(writer):
    os.write(writer, NEW[:MIB])


HALF_DONE = {
    "a child writes too": lambda writer: (write_half(writer), Child(lambda: os.write(writer, b"n")).result()),
    "the client writes through it": lambda writer: (write_half(writer), spillfs.write(writer, b"n", MIB)),
    "the client reads through it": lambda writer: (write_half(writer), spillfs.read(writer, bytearray(1))),
    "a hole is punched": lambda writer: LIBC.fallocate(writer, 1 | 2, ctypes.c_long(0), ctypes.c_long(MIB)),
    "it is emptied first": lambda writer: (os.ftruncate(writer, 0), write_half(writer)),
}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize("way", HALF_DONE)
def test_a_writer_is_unfinished_however_it_changes_the_file(mount, way, number):
    (mount / "file").write_bytes(OLD)
    writer = os.open(mount / "file", os.O_RDWR)
    HALF_DONE[way](writer)
    spillfs.disconnect()
    mount.ctl("sync")
    mount.kill(number)
    errno_of(os.close, writer)
    assert errno_of(open, mount.start() / "file") == errno.EIO


@pytest.mark.parametrize("ending", ["close", "fsync", "msync", "unmap"])
def test_a_writer_commits_whoever_else_has_the_file_open(any_mount, ending):
    (any_mount / "file").write_bytes(OLD)
    idle, writer = os.open(any_mount / "file", os.O_RDWR), os.open(any_mount / "file", os.O_RDWR)
    if ending in ("close", "fsync"):
        os.write(writer, NEW)
        getattr(os, ending)(writer)
    else:
        mapped = mmap.mmap(writer, len(NEW))
        mapped[:] = NEW
        mapped.flush() if ending == "msync" else mapped.close()
    any_mount.kill()
    ending == "msync" and errno_of(mapped.close)
    errno_of(os.close, idle), errno_of(os.close, writer)
    assert (any_mount.start() / "file").read_bytes() == NEW


@pytest.mark.parametrize("way", ["overwrite", "truncate", "map", "fill", "closes when refused"])
def test_sigterm_in_an_overwrite_is_a_loss_and_a_failure(volume, stores, way):
    mount = volume(stores)
    command = [mount.binary, "mount", mount.path, *mount.store_flags, "--cache=16M", "--foreground"]
    with subprocess.Popen(command, env={"HOME": str(mount.home)}, stderr=subprocess.PIPE, text=True) as daemon:
        mount.pid = daemon.pid
        wait_until(mount.is_mounted)
        (mount / "file").write_bytes(b"" if way == "fill" else OLD)
        writer = os.open(mount / "file", os.O_RDWR | (os.O_TRUNC if way in ("truncate", "fill") else 0))
        if way == "fill":
            os.ftruncate(writer, len(NEW))
        if way == "map":
            mapped = mmap.mmap(writer, len(OLD))
            mapped[:MIB] = NEW[:MIB]
        else:
            os.write(writer, NEW[:MIB])
        daemon.terminate()
        while way == "closes when refused" and not errno_of(os.pwrite, writer, b"n", 0):
            pass
        if way != "closes when refused":
            daemon.wait()
        way == "map" and errno_of(mapped.close)
        assert errno_of(os.close, writer)
        log = daemon.communicate()[1]
    assert daemon.returncode == 1 and '"file" lost data' in log
    assert errno_of(open, mount.start() / "file") == errno.EIO


def test_sigterm_keeps_an_append(mount):
    (mount / "file").write_bytes(OLD)
    writer = os.open(mount / "file", os.O_WRONLY | os.O_APPEND)
    os.write(writer, NEW)
    mount.kill(signal.SIGTERM)
    errno_of(os.close, writer)
    assert (mount.start() / "file").read_bytes() == OLD + NEW


@needs_root
def test_a_forced_unmount_in_an_overwrite_is_a_loss(mount):
    (mount / "file").write_bytes(OLD)
    writer = os.open(mount / "file", os.O_WRONLY)
    os.write(writer, NEW[:MIB])
    LIBC.umount2(os.fsencode(mount.path), 1 | 2)  # MNT_FORCE | MNT_DETACH
    assert errno_of(os.close, writer)
    assert errno_of(open, mount.start() / "file") == errno.EIO


def test_the_log_tells_of_an_unclean_stop(mount):
    assert "unclean" not in mount.restart().log()
    (mount / "file").write_bytes(OLD)
    writer = os.open(mount / "file", os.O_WRONLY)
    os.write(writer, b"n")
    mount.kill()
    errno_of(os.close, writer)
    assert "stopped uncleanly" in mount.start().log() and '"file" was left unfinished' in mount.log()


def test_a_file_grows_while_its_last_page_is_on_its_way_to_the_drive(volume, scratch):
    """ext4 zeroes the rest of that page through the page cache, which must not meet the direct write."""
    mount, data = volume(3).start("--no-checksum"), noise(MIB - 512)
    # A busy drive keeps the write in flight for longer.
    load = ["dd", "if=/dev/zero", f"of={scratch / 'load'}", "bs=64M", "count=16", "oflag=direct", "status=none"]
    with Control(mount) as control, subprocess.Popen(load):
        for number in range(300):
            with open(mount / str(number), "w+b", buffering=0) as file:
                file.write(bytes(len(data)))
                os.fsync(file.fileno())
                os.pwrite(file.fileno(), data, 0)
                control.send(f"flush {number} offset=0 length={MIB}")
                time.sleep(number % 20 / 20_000)
                os.pwrite(file.fileno(), b"end", 2 * MIB)
                assert control.reply()["status"] == "ok"
                os.fsync(file.fileno())
            control.call(f"evict {number}")
            assert (mount / str(number)).read_bytes()[: len(data)] == data
            (mount / str(number)).unlink()
