"""A file that was evicted between two of its writes never comes back as zeros, or without its start."""

import errno
import os

import numpy
import pytest

import spillfs
from support.expendable import settled
from support.system import MIB, errno_of, noise

FIRST, SECOND = noise(MIB, 1), noise(MIB, 2)


@pytest.fixture
def cache(volume):
    yield settled(volume().start("--flush", "lazy", "--expendable", "kv=8M"))
    spillfs.disconnect()


def by_transfer(path, data, offset):
    buffer = spillfs.default_pool().allocate(len(data))
    buffer.data[:] = data
    spillfs.write(path, buffer, offset)


def by_pwrite(path, data, offset, flags=os.O_RDWR):
    descriptor = os.open(path, flags | os.O_CREAT)
    os.pwrite(descriptor, data, offset)
    os.close(descriptor)


def evict(cache):
    for number in range(9):
        (cache / f"kv/{number}").write_bytes(FIRST)


def crash(cache):
    cache.kill()
    spillfs.disconnect()
    cache.start("--flush", "lazy")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("lose", [evict, crash])
@pytest.mark.parametrize("write", [by_transfer, by_pwrite])
def test_the_lost_part_is_an_error_and_then_a_miss(cache, write, lose, restarts):
    path = cache / "kv/file"
    write(path, FIRST, 0)
    lose(cache)
    write(path, SECOND, MIB)
    if restarts:
        spillfs.disconnect()
        cache.restart()
    assert errno_of(path.read_bytes) == errno.EIO and not path.exists()


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("lose", [evict, crash])
def test_an_append_misses_a_lost_file_and_the_writer_can_start_again(cache, lose, restarts):
    path = cache / "kv/file"
    append(path, FIRST)
    lose(cache)
    if restarts:
        cache.restart()
    assert errno_of(lambda: os.open(path, os.O_WRONLY | os.O_APPEND)) == errno.ENOENT
    assert errno_of(lambda: append(path, SECOND)) == errno.ENOENT and not path.exists()
    assert any("O_TRUNC or O_EXCL" in notice for notice in cache.stats()["notices"])
    path.write_bytes(FIRST)
    append(path, SECOND)
    assert path.read_bytes() == FIRST + SECOND


def test_an_append_creates_a_file_that_cannot_be_the_rest_of_another(cache):
    evict(cache)
    for name, flag in {"kv/emptied": os.O_TRUNC, "kv/new": os.O_EXCL, "ordinary": 0}.items():
        by_pwrite(cache / name, FIRST, 0, os.O_WRONLY | os.O_APPEND | flag)
        assert (cache / name).read_bytes() == FIRST, name


def test_no_route_reads_the_hole(cache):
    for name in ("transfer", "copy", "exported"):
        by_pwrite(cache / "kv" / name, SECOND, MIB)
    assert spillfs.read_many(cache / "kv", {"transfer": spillfs.default_pool().allocate(2 * MIB)}) == [False]
    with open(cache / "kv/copy", "rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_DATA) == 0 and os.pread(file.fileno(), MIB, MIB) == SECOND
    spillfs.disconnect()
    cache.stop()
    assert cache.command("export", *cache.store_flags, "out", "kv/exported", check=False).returncode == 1


@pytest.mark.parametrize("write", [by_transfer, by_pwrite])
def test_slices_may_come_in_any_order(cache, write):
    write(cache / "kv/file", SECOND, 2 * MIB - 5)
    write(cache / "kv/file", FIRST[:-5], 0)
    spillfs.disconnect()
    write(cache.restart() / "kv/file", FIRST, MIB - 5)
    assert (cache / "kv/file").read_bytes() == FIRST[:-5] + FIRST + SECOND


def test_holes_that_a_writer_means_are_zeros(cache):
    for name, flag in {"emptied": os.O_TRUNC, "new": os.O_EXCL}.items():
        by_pwrite(cache / "kv" / name, SECOND, MIB, os.O_WRONLY | flag)
    (cache / "kv/sized").touch()
    os.truncate(cache / "kv/sized", 2 * MIB)
    for name in ("kv/sized", "ordinary"):
        by_transfer(cache / name, SECOND, MIB)
    for name in ("kv/emptied", "kv/new", "kv/sized", "ordinary"):
        assert (cache / name).read_bytes() == bytes(MIB) + SECOND, name
    (cache / "kv/mapped").write_bytes(b"start")
    assert bytes(numpy.memmap(cache / "kv/mapped", mode="r+", shape=9000)) == b"start".ljust(9000, b"\0")
