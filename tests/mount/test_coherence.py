"""Every route to a file sees the same bytes. These tests also run on older kernels."""

import contextlib
import errno
import mmap
import os
import random
import struct
import threading

import pytest

from support.control import Control
from support.system import KERNEL, MIB, Child, cached_bytes, errno_of, noise, run, wait_until

pytestmark = pytest.mark.coherence
PAGE = 4096


@pytest.fixture(params=[(), ("--page-cache",)], ids=["default", "page-cache"])
def flags(request):
    return request.param


@pytest.mark.parametrize("writer_flags", [os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_DIRECT, os.O_RDWR | os.O_DIRECT])
def test_an_open_reader_and_its_mapping_see_a_write(volume, flags, writer_flags):
    mount = volume().start(*flags)
    (mount / "file").write_bytes(b"o" * 2 * PAGE)
    writer, reader = os.open(mount / "file", writer_flags), os.open(mount / "file", os.O_RDWR)
    with mmap.mmap(reader, 2 * PAGE) as mapped, mmap.mmap(-1, PAGE) as aligned:
        assert (os.pread(reader, 3, 0), mapped[:3]) == (b"ooo", b"ooo")
        aligned[:] = b"n" * PAGE
        os.pwrite(writer, aligned, 0), os.fsync(writer), os.close(writer)
        assert (os.pread(reader, 3, 0), mapped[:3]) == (b"nnn", b"nnn")
        mapped[0:1] = b"m"
    os.close(reader)
    assert (mount.restart() / "file").read_bytes() == b"m" + b"n" * (PAGE - 1) + b"o" * PAGE


def test_a_descriptor_opened_with_o_direct_can_be_mapped(mount):
    (mount / "file").write_bytes(bytes(PAGE))
    descriptor = os.open(mount / "file", os.O_RDWR | os.O_DIRECT)
    with mmap.mmap(descriptor, PAGE) as mapped:
        mapped[:6] = b"mapped"
    os.close(descriptor)
    assert (mount / "file").read_bytes()[:6] == b"mapped"


@pytest.mark.parametrize("way", ["write-only", "read-write", "transfer"])
def test_a_mapped_store_does_not_undo_a_neighbours_write(volume, flags, way):
    mount = volume().start(*flags)
    (mount / "file").write_bytes(bytes(PAGE))
    is_over = mmap.mmap(-1, 1)

    def keep_storing():
        with open(mount / "file", "r+b") as file, mmap.mmap(file.fileno(), PAGE) as mapped:
            value = 0
            while not is_over[0]:
                assert mapped[0] == value, "its own store was undone"
                mapped[0] = value = value % 255 + 1
        return value

    storer, undone = Child(keep_storing), 0
    writer = os.open(mount / "file", os.O_WRONLY if way == "write-only" else os.O_RDWR)
    with Control(mount) as control, open(mount / "file", "rb", buffering=0) as reader, contextlib.ExitStack() as end:
        end.callback(is_over.write_byte, 1)
        buffer, memory = control.register(8)
        wait_until(lambda: os.pread(reader.fileno(), 1, 0) != b"\0")
        for number in range(1, 200 if os.environ.get("SPILLFS_EMULATED") else 3000):
            memory[:] = data = struct.pack("<Q", number)
            control.call(f"write file buffer={buffer} offset=2048") if way == "transfer" else os.pwrite(
                writer, data, 2048
            )
            undone += any(os.pread(reader.fileno(), 8, 2048) != data for _ in range(2))
    last_store = storer.result()
    os.close(writer)
    stored = (mount.restart() / "file").read_bytes()
    assert (undone, stored[0], stored[2048:2056]) == (0, last_store, data)


def test_transfers_wait_for_write_backs_that_the_kernel_began_by_itself(volume, flags):
    mount, rng, size = volume().start(*flags), random.Random(1), 4 * MIB
    (mount / "file").write_bytes(bytes(size))
    with Control(mount) as control, open(mount / "file", "r+b") as file, mmap.mmap(file.fileno(), size) as mapped:
        buffer, memory = control.register(size)
        for round in range(1, 13):
            mapped[:] = expected = bytes([round]) * size
            # This starts write-back and does not wait for it, as memory pressure would.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if rng.random() < 0.5:
                memory[:] = expected = bytes([100 + round]) * size
                control.call(f"write file buffer={buffer} at=3M offset=3M")
                assert mapped[3 * MIB :] == expected[3 * MIB :]
            control.call(f"read file buffer={buffer} at=3M offset=3M")
            assert memory[3 * MIB :] == expected[3 * MIB :]


@pytest.mark.parametrize("ending", ["unmap", "msync"])
def test_a_mapped_write_that_does_not_fit_is_a_loss(volume, stores, ending):
    mount, size = volume(stores).start("--capacity", "1M"), MIB + PAGE
    descriptor = os.open(mount / "file", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, size)
    mapped = mmap.mmap(descriptor, size)
    mapped[:] = b"x" * size
    assert ending == "unmap" or errno_of(mapped.flush)
    errno_of(mapped.close), errno_of(os.close, descriptor)
    assert errno_of(open, mount / "file") == errno.EIO and mount.stats()["faults"]["lost_bytes"] > 0
    assert '"file" lost data' in mount.log() and "a mapped write was refused" in mount.log()
    mount.kill()
    assert errno_of(open, mount.start() / "file") == errno.EIO


def test_pages_that_sendfile_brought_in_go_at_the_last_close(mount, scratch):
    (mount / "file").write_bytes(data := noise(2 * MIB))
    with open(mount / "file", "rb") as source, open(scratch / "copy", "wb") as copy:
        assert os.sendfile(copy.fileno(), source.fileno(), 0, len(data)) == len(data)
    assert (scratch / "copy").read_bytes() == data
    wait_until(lambda: cached_bytes(mount.path) == 0)


@pytest.mark.parametrize("offset", [0, PAGE + 1, 2 * PAGE + 100, 5 * PAGE])
@pytest.mark.parametrize("way", ["write-only", "transfer"])
@pytest.mark.parametrize("flags", [("--page-cache",), ()], ids=["page-cache", "default"])
def test_the_page_cache_outlasts_a_close_but_not_a_change(volume, flags, way, offset):
    if not flags and KERNEL < (6, 6):
        pytest.skip("this kernel does not tell a mapping from a read")
    mount, old = volume().start(*flags), noise(2 * PAGE + 100)

    def mapped():
        with open(mount / "file", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
            return mapping[:]

    (mount / "file").write_bytes(old)
    assert mapped() == old
    if not flags:
        # By default, pages are kept from the second mapping on.
        assert mapped() == old
    before = mount.stats()["cache"]
    assert mapped() == old and mount.stats()["cache"]["hit_bytes"] == before["hit_bytes"] > 0
    with Control(mount) as control, open(os.open(mount / "file", os.O_WRONLY), "wb", buffering=0) as file:
        buffer, memory = control.register(3)
        memory[:] = b"new"
        if way == "transfer":
            file.close()
            control.call(f"write file buffer={buffer} offset={offset}")
        else:
            os.pwrite(file.fileno(), b"new", offset)
    assert mapped() == old[:offset].ljust(offset, b"\0") + b"new" + old[offset + 3 :]


@pytest.mark.parametrize("removal", ["rename", "unlink", "symlink"])
def test_an_open_that_races_a_removal_finds_a_whole_file_or_none(volume, removal):
    mount, size = volume(3).start(), 2 * MIB + 5 if removal == "unlink" else 10_000
    (mount / "target").write_bytes(bytes(size))
    is_over, failures = threading.Event(), set()

    def replace(version):
        if removal == "symlink":
            (mount / "draft").symlink_to("target")
        else:
            (mount / "draft").write_bytes(bytes([version % 256]) * size)
        if removal == "unlink":
            os.unlink(mount / "file")
        os.rename(mount / "draft", mount / "file")

    def keep_reading(by_transfer):
        with Control(mount) as control:
            buffer, memory = control.register(PAGE)
            while not is_over.is_set():
                if by_transfer:
                    failures.add(control.attempt(f"read file buffer={buffer}").get("errno"))
                else:
                    failures.add(errno_of(lambda: os.close(os.open(mount / "file", os.O_RDONLY))))

    (mount / "file").write_bytes(bytes(size))
    readers = [threading.Thread(target=keep_reading, args=(index == 0,)) for index in range(4)]
    for reader in readers:
        reader.start()
    try:
        for version in range(30 if os.environ.get("SPILLFS_EMULATED") else 400):
            replace(version)
    finally:
        is_over.set()
        for reader in readers:
            reader.join()
    assert None in failures and failures <= ({None, errno.ENOENT} if removal == "unlink" else {None})
    assert "lost" not in mount.log()
    wait_until(lambda: mount.stats()["space"]["unlinked_files"] == 0)


def test_only_the_writer_itself_can_commit(mount):
    (mount / "file").write_bytes(b"o" * 2 * PAGE)
    writer = os.open(mount / "file", os.O_RDWR)
    os.write(writer, b"n" * PAGE)
    run("touch", mount / "file")
    mount.kill()
    errno_of(os.close, writer)
    assert errno_of(open, mount.start() / "file") == errno.EIO
