"""Sets of stores, and space."""

import errno
import mmap
import os
import shutil

import pytest

from support.control import Control
from support.system import MIB, errno_of, needs_root, noise, run

DATA = noise(12 * MIB)


def stripe_sizes(mount):
    return [[file.stat().st_size for file in (store / "data/stripes").iterdir()] for store in mount.stores]


def test_large_files_stripe_evenly_and_small_ones_take_turns(volume):
    mount = volume(3).start()
    (mount / "large").write_bytes(DATA)
    assert stripe_sizes(mount) == [[4 * MIB]] * 3
    os.unlink(mount / "large")
    for index in range(30):
        (mount / str(index)).write_bytes(b"small")
    assert stripe_sizes(mount) == [[5] * 10] * 3


def test_stores_know_their_set(volume):
    mount, other = volume(3).start(), volume(3).start()
    (mount / "file").write_bytes(DATA)
    mount.stop(), other.stop()
    first, second, third = mount.stores
    empty, twin = mount.home / "empty", mount.home / "twin"
    empty.mkdir()
    run("cp", "-a", second, twin)
    for stores, culprit, cause in [
        ([first, third], second, "is missing"),
        ([third], first, "is missing"),
        ([other.stores[1], first, third], other.stores[1], "another set"),
        ([first, second, twin], twin, "a copy of"),
        ([first, empty, third], empty, "fail to mount"),
        ([empty, second, third], empty, "fail to mount"),
        ([first, second, third, empty], empty, "cannot grow"),
        ([first, second, mount.home / "absent"], mount.home / "absent", "No such file"),
    ]:
        mount.stores = stores
        message = mount.refusal()
        assert cause in message and f'"{culprit}"' in message
    assert not os.listdir(empty)
    mount.stores = [third, first, second]
    assert (mount.start() / "file").read_bytes() == DATA


def test_a_copy_without_extended_attributes_is_refused(volume):
    mount = volume(2).start()
    mount.stop()
    run("cp", "-r", mount.stores[0], mount.home / "copy")
    mount.stores[0] = mount.home / "copy"
    assert "extended attributes are gone" in mount.refusal()


@needs_root
def test_the_only_drive_failing_to_mount_is_not_taken_for_a_first_run(volume, drive):
    path = drive()
    mount = volume([path / "store"]).start()
    mount.stop()
    run("umount", "-l", path)
    assert f'"{path}", which is not mounted now' in mount.refusal()
    assert not os.listdir(path)
    mount.start("--new-store")


def fill(path):
    """Writes until it is refused, and gives what was accepted."""
    descriptor, accepted = os.open(path, os.O_WRONLY | os.O_CREAT), bytearray()
    for size in (300_001, 5000):
        while (refusal := errno_of(os.write, descriptor, piece := noise(size, len(accepted)))) is None:
            accepted += piece
        assert refusal == errno.ENOSPC
    os.close(descriptor)
    return bytes(accepted)


@pytest.mark.parametrize("flush", ["close", "lazy"])
def test_capacity_is_a_bound_that_df_shows_and_restarts_keep(volume, stores, flush):
    mount = volume(stores).start("--capacity", "16M", "--flush", flush)
    (mount / "first").write_bytes(DATA)
    assert shutil.disk_usage(mount.restart("--flush", flush)) == (16 * MIB, 12 * MIB, 4 * MIB)
    accepted = fill(mount / "second")
    assert 4 * MIB - 5000 < len(accepted) <= 4 * MIB
    with open(mount / "first", "r+b") as file:
        file.write(b"an overwrite needs no room")
    with Control(mount) as control:
        buffer, _memory = control.register(MIB)
        assert control.attempt(f"write third buffer={buffer}")["errno"] == errno.ENOSPC
    os.unlink(mount / "first")
    (mount / "fourth").write_bytes(DATA)
    assert (mount.restart("--capacity", "none") / "second").read_bytes() == accepted
    assert shutil.disk_usage(mount).total > 16 * MIB


def test_space_guessed_for_one_file_is_given_up_for_another(volume):
    mount = volume().start("--capacity", "24M")
    with open(mount / "growing", "wb", buffering=0) as growing:
        growing.write(DATA)
        (mount / "other").write_bytes(DATA)
    assert shutil.disk_usage(mount).free == 0


def test_a_mapped_write_that_does_not_fit_fails_at_msync(volume, stores):
    mount = volume(stores).start("--capacity", "1M")
    descriptor = os.open(mount / "file", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, 4 * MIB)
    with mmap.mmap(descriptor, 4 * MIB) as mapped:
        mapped[:] = DATA[: 4 * MIB]
        assert errno_of(mapped.flush) == errno.ENOSPC
    errno_of(os.close, descriptor)


@needs_root
@pytest.mark.parametrize("flags", [(), ("--checksum", "--flush", "lazy")])
def test_a_full_drive_refuses_the_write_and_recovers(volume, drive, stores, flags):
    mount = volume([drive(f"{16 + 8 * index}M") for index in range(stores)]).start(*flags)
    free = shutil.disk_usage(mount).free
    accepted = fill(mount / "file")
    assert abs(len(accepted) - free) < 0.05 * free + stores * MIB
    mount.restart(*flags).kill()
    assert (mount.start(*flags) / "file").read_bytes() == accepted
    os.unlink(mount / "file")
    (mount / "next").write_bytes(accepted[: len(accepted) // 2])
    assert mount.stats()["faults"]["lost_bytes"] == 0


@pytest.mark.parametrize("reservation", [("--keep-size", "-l", "12M"), ("-l", "12M")])
def test_space_reserved_before_a_restart_is_not_charged_twice(volume, stores, reservation):
    mount = volume(stores).start("--capacity", "16M")
    run("truncate", "-s", "0" if "--keep-size" in reservation else "32M", mount / "file")
    run("fallocate", *reservation, mount / "file")
    with open(mount.restart() / "file", "r+b") as file:
        file.write(DATA)
    assert shutil.disk_usage(mount).used == 12 * MIB


def test_space_reserved_elsewhere_in_a_file_does_not_pay_for_its_holes(volume, stores):
    mount = volume(stores).start("--capacity", "16M")
    run("truncate", "-s", "12M", mount / "file")
    run("fallocate", "--keep-size", "-o", "12M", "-l", "12M", mount / "file")
    mount.restart()
    assert len(fill(mount / "file")) <= 4 * MIB


def test_a_refused_truncation_leaves_an_append_whole(any_mount):
    (any_mount / "file").write_bytes(bytes(MIB - 1000))
    with open(any_mount / "file", "ab", buffering=0) as file:
        file.write(b"B" * 1000)
        any_mount.ctl("flush", "file", "length=1M")
        if errno_of(file.truncate, 1 << 61) is None:
            pytest.skip("the stores' filesystem takes files of any size")
        file.write(b"C")
    assert (any_mount.restart() / "file").read_bytes() == bytes(MIB - 1000) + b"B" * 1000 + b"C"


def test_a_huge_sparse_file_costs_no_memory(volume):
    mount = volume(2).start("--cache", "16M")
    run("truncate", "-s", "15T", mount / "file")
    with open(mount.restart("--cache", "16M") / "file", "r+b") as file:
        assert errno_of(os.lseek, file.fileno(), 0, os.SEEK_DATA) == errno.ENXIO
    assert mount.memory() < 64 * MIB


@needs_root
def test_checksums_have_their_space_before_a_write_is_accepted(volume, drive):
    path = drive()
    mount = volume([path / "store"]).start("--checksum")
    with open(mount / "file", "wb", buffering=0) as file:
        run("fallocate", "--keep-size", "-l", "8M", mount / "file")
        run("dd", "if=/dev/zero", f"of={path}/filler", "bs=4k", "oflag=direct", check=False)
        assert errno_of(file.write, DATA[: 8 * MIB]) in (None, errno.ENOSPC)
    assert mount.stats()["faults"]["lost_bytes"] == 0
