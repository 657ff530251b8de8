"""`write_many`, `read_many`, and expendable directories from Python."""

import errno
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import spillfs
from support.system import KIB, LIBC, MIB, noise, run

SIZE = 16 * KIB


def rows(count, is_shared=True):
    memory = spillfs.default_pool().allocate(count * SIZE).data if is_shared else bytearray(count * SIZE)
    return numpy.frombuffer(memory, numpy.uint8).reshape(count, SIZE)


def filled(count, is_shared=True):
    blocks = rows(count, is_shared)
    blocks.flat = numpy.frombuffer(noise(count * SIZE), numpy.uint8)
    return blocks


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "private"])
@pytest.mark.parametrize("on_mount", [True, False], ids=["mount", "plain"])
def test_a_missing_file_is_a_miss_and_an_existing_one_is_kept(mount, scratch, is_shared, on_mount):
    directory = (mount.path if on_mount else scratch) / "new/kv"
    names = ["a", "sub/b", 'odd "name"\n', b"\xff", "length=4K"]
    blocks, into = filled(5, is_shared), rows(5, is_shared)
    assert spillfs.read_many(directory, zip(names, into, strict=True)) == [False] * 5
    assert spillfs.write_many(directory, dict(zip(names[1:], blocks[1:], strict=True))) == [True] * 4
    assert spillfs.write_many(directory, [("sub/b", blocks[0])]) == [False]
    assert spillfs.read_many(directory, zip(names, into, strict=True)) == [False, True, True, True, True]
    assert (into[1:] == blocks[1:]).all() and len(os.listdir(directory)) == 4


def test_many_blocks_take_few_commands_and_no_copy(mount):
    blocks, into = filled(1000), rows(1000)
    assert all(spillfs.write_many(mount, ((str(index), row) for index, row in enumerate(blocks))))
    assert all(spillfs.read_many(mount, ((str(index), row) for index, row in enumerate(into))))
    stats = mount.stats()
    assert (into == blocks).all() and stats["route_bytes"]["zero-copy"] == 2000 * SIZE
    assert stats["control"]["commands"] < 20


def test_many_threads_share_a_session(mount):
    blocks = filled(300)

    def round_trip(thread):
        into, names = rows(300), [f"{thread}/{index}" for index in range(300)]
        assert all(spillfs.write_many(mount, zip(names, blocks, strict=True)))
        return all(spillfs.read_many(mount, zip(names, into, strict=True))) and (into == blocks).all()

    with ThreadPoolExecutor(20) as threads:
        assert all(threads.map(round_trip, range(20)))


def test_arrays_with_strides_keep_their_order(mount):
    blocks, into = filled(4), rows(4)
    assert spillfs.write_many(mount, {"a": blocks.T}) == spillfs.read_many(mount, {"a": into.T}) == [True]
    assert (into == blocks).all() and (mount / "a").read_bytes() == blocks.T.tobytes()


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "private"])
def test_any_other_failure_is_raised_with_its_file_after_the_rest_is_done(mount, is_shared):
    (mount / "short").write_bytes(b"x")
    (mount / "whole").write_bytes(noise(SIZE))
    into = rows(2, is_shared)
    with pytest.raises(OSError, match="short") as raised:
        spillfs.read_many(mount, {"short": into[0], "whole": into[1]})
    assert raised.value.errno == errno.ENODATA and into[1].tobytes() == noise(SIZE)


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "private"])
def test_a_file_larger_than_the_limit_evicts_nothing(mount, is_shared):
    spillfs.expendable(mount / "kv", MIB)
    spillfs.write_many(mount / "kv", {"kept": b"x"})
    with pytest.raises(OSError) as raised:
        spillfs.write_many(mount / "kv", {"large": filled(128, is_shared)})
    assert raised.value.errno == errno.ENOSPC and os.listdir(mount / "kv") == ["kept"]


@pytest.mark.parametrize("name", ["", "/etc/name", "directory/", "a\0b", ".", "../up", "a/../../up"])
def test_a_bad_name_is_refused_before_anything_is_written(mount, name):
    with pytest.raises(ValueError, match="not the name of a file"):
        spillfs.write_many(mount, [("good", b"x"), (name, b"x")])
    assert os.listdir(mount) == []


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "private"])
def test_evicted_and_damaged_files_are_misses(volume, is_shared):
    mount = volume().start("--checksum")
    spillfs.expendable(mount / "deep/kv", "64 KiB")
    blocks, into = filled(6, is_shared), rows(6, is_shared)
    for index, row in enumerate(blocks):
        spillfs.write_many(mount / "deep/kv", {str(index): row})
    mount.ctl("evict", ".")
    with open(mount.stores[0] / "data/files/deep/kv/4", "r+b") as file:
        file.write(b"damage")
        os.fsync(file.fileno())
    found = spillfs.read_many(mount / "deep/kv", {str(index): row for index, row in enumerate(into)})
    assert found == [False, False, True, True, False, True] and (into[found] == blocks[found]).all()


def test_single_transfers_find_an_evicted_name_free(mount):
    spillfs.expendable(mount / "kv", 64 * KIB)
    blocks = filled(5)
    for _ in range(2):
        for index, row in enumerate(blocks):
            spillfs.write(mount / f"kv/{index}", row)
    with pytest.raises(FileNotFoundError):
        spillfs.read(mount / "kv/0", blocks[0])
    assert sorted(os.listdir(mount / "kv")) == list("1234")


def test_the_setting_is_made_changed_and_lifted(binary, scratch):
    def limits():
        return {directory["path"]: directory["limit_bytes"] for directory in spillfs.stats(mount)["expendable"]}

    with spillfs.mount(scratch / "mnt", scratch / "store", cache="16M", expendable={"a=b": "1M", "c": None}) as mount:
        assert limits() == {"a=b": MIB, "c": None}
        spillfs.expendable(scratch / "mnt/a=b")
        spillfs.expendable(scratch / "mnt/c", 2 * MIB)
        assert limits() == {"a=b": MIB, "c": 2 * MIB}
        spillfs.expendable(scratch / "mnt/c", "None")
        spillfs.unexpendable(scratch / "mnt/a=b")
        assert limits() == {"c": None}
    with pytest.raises(OSError, match="not on a spillfs mount"):
        spillfs.expendable(scratch / "elsewhere")


def test_memory_made_of_several_files_is_registered_whole(mount):
    whole = mmap.mmap(-1, 3 * SIZE)
    blocks = numpy.frombuffer(whole, numpy.uint8).reshape(3, SIZE)
    files = [LIBC.memfd_create(b"part", 0) for _ in blocks]
    for row, file in zip(blocks, files, strict=True):
        os.ftruncate(file, 2 * SIZE)
        assert LIBC.mmap(row.ctypes, SIZE, 3, mmap.MAP_SHARED | 0x10, file, SIZE) == row.ctypes.data
    blocks[:] = filled(3)
    with spillfs.register(blocks):
        assert all(spillfs.write_many(mount, zip("abc", blocks, strict=True)))
        assert spillfs.write(mount / "across", blocks).route == "file"
    list(map(os.close, files))
    assert mount.stats()["route_bytes"]["zero-copy"] == 3 * SIZE
    assert b"".join((mount / name).read_bytes() for name in "abc") == (mount / "across").read_bytes() == noise(3 * SIZE)


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "private"])
def test_a_race_with_eviction_or_clearing_is_a_miss(mount, is_shared):
    directory, deadline = mount / "kv", time.monotonic() + 4
    spillfs.expendable(directory, "128K")
    names, blocks = [f"{index % 3}/{index}" for index in range(24)], filled(24, is_shared)

    def keep_moving(_):
        back, hits = rows(24, is_shared), 0
        while time.monotonic() < deadline:
            spillfs.write_many(directory, zip(names, blocks, strict=True))
            found = spillfs.read_many(directory, zip(names, back, strict=True))
            assert (back[found] == blocks[found]).all()
            hits += sum(found)
        return hits

    with ThreadPoolExecutor(3) as threads:
        hits = threads.map(keep_moving, range(3))
        while time.monotonic() < deadline:
            run("find", directory, "-mindepth", "1", "-delete", check=False)
            time.sleep(0.02)
        assert sum(hits) > 0
