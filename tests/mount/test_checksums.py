"""Checksums are on unless they are turned off, and cost a small file no second backing file."""

import errno
import os

import pytest

from support.mounts import flip_a_bit
from support.system import KIB, MIB, errno_of, needs_root, noise, run

SIZES = (1, 4 * KIB, 20_000, 64 * KIB, 256 * KIB)


def sums_files(mount):
    return os.listdir(mount.stores[0] / "data/sums")


@pytest.mark.parametrize("size", [*SIZES, 256 * KIB + 1, 3 * MIB])
def test_damage_is_an_error_on_a_default_volume(mount, size):
    (mount / "file").write_bytes(noise(size))
    mount.stop()
    flip_a_bit(mount, size - 1)
    assert errno_of((mount.start() / "file").read_bytes) == errno.EIO


def test_damage_is_an_error_on_a_scratch_volume(volume):
    mount = volume().start("--scratch")
    (mount / "file").write_bytes(noise(MIB))
    mount.ctl("evict", "file")
    with open(next(mount.stores[0].glob("*/data/files/file")), "r+b") as file:
        file.write(b"damage")
        file.flush()
        os.fsync(file)
    assert errno_of((mount / "file").read_bytes) == errno.EIO


def test_a_volume_keeps_its_setting_and_doctor_mentions_it(volume):
    mount = volume(2).start("--no-checksum").restart()
    assert not mount.stats()["modes"]["checksum"]
    assert "warn  checksums" in mount.command("doctor", mount.path).stdout
    mount.stop()
    assert mount.command("doctor", *mount.store_flags).stdout.count("warn  checksums") == 1
    assert "ok    checksums" in mount.start("--checksum").command("doctor", mount.path).stdout


@pytest.mark.parametrize("flags", [(), ("--no-checksum",)], ids=["from the start", "turned on later"])
def test_small_files_have_no_file_of_sums(volume, stores, flags):
    mount = volume(stores).start(*flags)
    for size in SIZES:
        (mount / str(size)).write_bytes(noise(size))
    mount.restart("--checksum").restart()
    assert all((mount / str(size)).read_bytes() == noise(size) for size in SIZES) and not sums_files(mount)
    with open(mount / "20000", "ab") as file:
        file.write(noise(MIB))
    assert (mount.restart() / "20000").read_bytes() == noise(20_000) + noise(MIB) and len(sums_files(mount)) == 1


@pytest.mark.parametrize("data_comes_first", [True, False])
def test_sums_leave_a_clients_attributes_their_room(mount, data_comes_first):
    path, data, value = mount / "file", noise(256 * KIB), noise(3900)
    path.write_bytes(data if data_comes_first else b"")
    os.setxattr(path, "user.note", value)
    if not data_comes_first:
        path.write_bytes(data)
    mount.restart()
    assert (path.read_bytes(), os.getxattr(path, "user.note")) == (data, value)


@needs_root
def test_small_files_can_be_overwritten_and_emptied_on_a_full_drive(volume, drive):
    path = drive()
    mount, sizes = volume([path / "store"]).start(), range(4 * KIB, 80 * KIB, 4 * KIB)
    for size in sizes:
        (mount / str(size)).write_bytes(noise(size))
    mount.restart()
    run("dd", "if=/dev/zero", f"of={path}/filler", "bs=4k", "oflag=direct", check=False)
    for size in sizes:
        with open(mount / str(size), "r+b") as file:
            file.write(noise(size, 1))
    mount.ctl("evict", ".")
    assert all((mount / str(size)).read_bytes() == noise(size, 1) for size in sizes)
    os.truncate(mount / str(28 * KIB), 0)
