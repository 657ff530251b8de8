"""A drive loses what its filesystem had not made durable, while the machine runs on."""

import errno
import fcntl
import os
import struct

import pytest

from support.system import MIB, errno_of, needs_root, run, wait_until

pytestmark = needs_root
OLD, NEW = b"o" * (3 * MIB + 5), b"n" * (3 * MIB + 5)
EXT4_IOC_SHUTDOWN, WITHOUT_THE_JOURNAL = 0x8004587D, 2


def commit_journal(drive):
    run("dd", "if=/dev/zero", f"of={drive}/other", "count=1", "conv=fsync")


def cut_power(mount, drives, descriptors=()):
    for drive in drives:
        directory = os.open(drive, os.O_RDONLY)
        fcntl.ioctl(directory, EXT4_IOC_SHUTDOWN, struct.pack("I", WITHOUT_THE_JOURNAL))
        os.close(directory)
    mount.kill()
    for descriptor in descriptors:
        errno_of(os.close, descriptor)
    for drive in drives:
        wait_until(lambda drive=drive: run("umount", drive, check=False).returncode == 0)
        run("mount", "-o", "loop", f"{drive}.img", drive)
    return mount.start()


def write(path, data, flags=0, syncs=False):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    os.write(descriptor, data)
    syncs and os.fsync(descriptor)
    os.close(descriptor)


@pytest.fixture
def drives(drive, stores):
    return [drive("64M") for _ in range(stores)]


@pytest.mark.parametrize("flags", [(), ("--no-checksum",)])
@pytest.mark.parametrize("journal_commits", [False, True])
def test_each_file_is_as_it_was_synced_or_gives_eio(volume, drives, flags, journal_commits):
    mount = volume([path / "store" for path in drives]).start(*flags)
    write(mount / "from the last mount", OLD)
    write(mount.restart() / "covered by sync", OLD)
    mount.ctl("sync")
    for name in ("untouched", "appended", "half overwritten", "overwritten twice"):
        write(mount / name, OLD, syncs=True)
    write(mount / "appended", NEW, os.O_APPEND)
    write(mount / "overwritten twice", NEW)
    write(mount / "never synced", NEW)
    for path in drives if journal_commits else ():
        commit_journal(path)
    writers = [os.open(mount / name, os.O_WRONLY) for name in ("half overwritten", "overwritten twice")]
    for writer in writers:
        os.write(writer, b"x" * 2 * MIB)
    mount.ctl("flush", ".")
    cut_power(mount, drives, writers)
    for name in ("from the last mount", "covered by sync", "untouched", "appended"):
        assert (mount / name).read_bytes() == OLD, name
    assert errno_of(open, mount / "half overwritten") == errno_of(open, mount / "overwritten twice") == errno.EIO
    assert errno_of(open, mount / "never synced") in (errno.EIO, *([] if journal_commits else [errno.ENOENT]))
    assert "files that were not synced count as lost" in mount.log()
    mount.stop()
    assert 'damaged: "overwritten twice"' in mount.command("check", *mount.store_flags, check=False).stdout


@pytest.mark.parametrize("removal", ["rename", "unlink"])
def test_a_replaced_file_is_old_or_new(volume, drive, removal):
    drives = [drive("64M") for _ in range(3)]
    mount = volume([path / "store" for path in drives]).start()
    write(mount / "ckpt", OLD, syncs=True)
    write(mount / "ckpt.tmp", NEW, syncs=True)
    os.rename(mount / "ckpt.tmp", mount / "ckpt") if removal == "rename" else os.unlink(mount / "ckpt")
    wait_until(lambda: all(len(os.listdir(store / "data/stripes")) == 1 for store in mount.stores))
    for path in drives[1:]:
        commit_journal(path)
    cut_power(mount, drives)
    if removal == "rename" or (mount / "ckpt").exists():
        assert (mount / "ckpt").read_bytes() in (OLD, NEW)
    assert (mount / "ckpt").exists() or (mount / "ckpt.tmp").read_bytes() == NEW


def test_a_file_that_is_left_alone_survives_without_any_sync(volume, drive):
    drives = [drive("64M") for _ in range(2)]
    mount = volume([path / "store" for path in drives]).start()

    def durable_epochs():
        return os.getxattr(mount.stores[0] / "data", "user.spillfs.epochs")[:4]

    before = durable_epochs()
    write(mount / "large", OLD)
    write(mount / "small", b"small")
    wait_until(lambda: durable_epochs() != before, 60)
    # The attribute shows a moment before it is durable itself.
    commit_journal(drives[0])
    cut_power(mount, drives)
    assert ((mount / "large").read_bytes(), (mount / "small").read_bytes()) == (OLD, b"small")
    assert "files that were not synced count as lost" in mount.log()
