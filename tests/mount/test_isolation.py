"""What does not need a stuck drive goes on."""

import contextlib
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import spillfs
from support.memory import SpareMemory, anonymous_memory
from support.system import MIB, errno_of, is_running, needs_root, noise, run, wait_until

DATA = noise(3 * MIB)
FIFREEZE, FITHAW = 0xC0045877, 0xC0045878


@contextlib.contextmanager
def frozen(drive):
    """Nothing can kill what waits for a frozen filesystem, so a timer thaws it if the test does not end."""
    descriptor = os.open(drive, os.O_RDONLY)
    timer = threading.Timer(60, fcntl.ioctl, [descriptor, FITHAW])
    fcntl.ioctl(descriptor, FIFREEZE)
    timer.start()
    try:
        yield
    finally:
        assert timer.is_alive(), "it went on only when the drive was thawed"
        timer.cancel()
        fcntl.ioctl(descriptor, FITHAW)
        os.close(descriptor)


@needs_root
def test_writers_to_a_frozen_drive_leave_the_mount_usable(volume, drive):
    drives = [drive("400M") for _ in range(3)]
    mount = volume([path / "store" for path in drives]).start()
    for name in ("pinned", "cold"):
        (mount / name).write_bytes(DATA)
    mount.ctl("pin", "pinned"), mount.ctl("evict", "cold")
    files = [os.open(mount / f"file{index}", os.O_WRONLY | os.O_CREAT) for index in range(12)]
    with ThreadPoolExecutor(len(files)) as threads, frozen(drives[1]):
        writers = [threads.submit(os.write, file, 8 * DATA) for file in files]
        wait_until(lambda: mount.stats()["mount"]["writes"] > 6)
        for _ in range(20):
            assert len(os.listdir(mount)) == 14 and mount.stats()["faults"]["lost_bytes"] == 0
            assert (mount / "pinned").read_bytes() == (mount / "cold").read_bytes() == DATA
        assert not any(writer.done() for writer in writers)
    for index, file in enumerate(files):
        os.close(file)
        assert (mount / f"file{index}").read_bytes() == 8 * DATA


@needs_root
@pytest.mark.parametrize("occasion", ["rest", "shortage"])
def test_the_memory_of_writes_that_waited_is_given_back(volume, drive, scratch, occasion):
    spare, store = SpareMemory(scratch / "meminfo", 1 << 40), drive("128M")
    mount = spare.start(volume([store / "store"]), "--flush", "lazy")
    files = [os.open(mount / f"file{index}", os.O_WRONLY | os.O_CREAT) for index in range(60)]
    with ThreadPoolExecutor(len(files)) as threads, frozen(store):
        writers = [threads.submit(os.write, file, DATA[:MIB]) for file in files]
        wait_until(lambda: anonymous_memory(mount) > (32 + 50) * MIB)
    assert [writer.result() for writer in writers] == [MIB] * len(files)
    for file in files:
        os.close(file)
    if occasion == "shortage":
        spare.set(0)

    def holds_little_beside_the_cache():
        if occasion == "shortage":
            (mount / "file0").read_bytes()
        return anonymous_memory(mount) < mount.stats()["cache"]["memory_bytes"] + 32 * MIB

    wait_until(holds_little_beside_the_cache)


@needs_root
def test_a_ring_submits_more_while_earlier_writes_are_in_flight(volume, drive):
    """Only a drive that holds the writes up makes sure that they have not ended by then. Here its image is frozen."""
    outer = drive("128M")
    mount = volume([drive("64M", within=outer) / "store"]).start(
        "--flush", "lazy", "--io-threads", "1", "--no-checksum"
    )
    (mount / "cold").write_bytes(DATA)
    mount.ctl("evict", "cold"), mount.ctl("sync")
    (mount / "dirty").write_bytes(DATA)
    with open(mount / "cold", "rb", buffering=0) as cold, ThreadPoolExecutor(2) as threads:
        run("sync", "--file-system", mount.stores[0])
        before = mount.stats()["engine"]["submit_latency"]["count"]
        with frozen(outer):
            flush = threads.submit(mount.ctl, "flush", "dirty")
            wait_until(lambda: mount.stats()["engine"]["submit_latency"]["count"] > before)
            overlapped, read = mount.stats()["engine"]["overlapped_submits"], threads.submit(cold.read, MIB)
            wait_until(lambda: mount.stats()["engine"]["overlapped_submits"] > overlapped)
            assert not flush.done()
        assert read.result() == DATA[:MIB]


@needs_root
def test_a_bystanders_close_during_an_appenders_fsync_does_not_make_a_crash_lose_the_file(volume, drive):
    drives = [drive("64M") for _ in range(2)]
    mount = volume([path / "store" for path in drives]).start("--flush", "lazy")
    (mount / "file").write_bytes(DATA)
    mount.ctl("sync")
    appender, bystander = (os.open(mount / "file", os.O_WRONLY | flags) for flags in (os.O_APPEND, 0))
    os.write(appender, DATA)
    written = mount.drive_bytes("written")
    with ThreadPoolExecutor(2) as threads, frozen(drives[1]):
        threads.submit(os.fsync, appender)
        wait_until(lambda: mount.drive_bytes("written") > written)
        # It may wait for the fsync, and so never end.
        wait([threads.submit(os.close, bystander)], timeout=1)
        os.kill(mount.pid, 9)
    wait_until(lambda: not is_running(mount.pid))
    errno_of(os.close, appender)
    assert (mount.start() / "file").read_bytes() == DATA


@needs_root
def test_futures_behind_a_stuck_transfer_hold_up_no_other(volume, drive, scratch):
    drives = [drive("64M") for _ in range(2)]
    mount, elsewhere = volume([path / "store" for path in drives]).start(), scratch / "elsewhere"
    for path in (mount / "file", elsewhere):
        path.write_bytes(DATA)
    buffer, into = spillfs.BufferPool().allocate(len(DATA)), bytearray(len(DATA))
    with frozen(drives[1]):
        futures = [spillfs.write_async(mount / "file", buffer) for _ in range(20)]
        spillfs.read(elsewhere, into)
        assert into == DATA and not any(future.done() for future in futures)
    assert [future.result().nbytes for future in futures] == [len(DATA)] * 20
    spillfs.disconnect(mount)


@needs_root
@pytest.mark.parametrize("flags", [(), ("--capacity", "40M")], ids=["limit", "capacity"])
def test_an_eviction_from_a_frozen_drive_holds_up_nothing(volume, drive, flags):
    drives = [drive("64M") for _ in range(3)]
    mount = volume([path / "store" for path in drives]).start("--expendable", "kv=6M", *flags)
    for name in ("pinned", "kv/first", "kv/second"):
        (mount / name).write_bytes(DATA)
    (mount / "directory").mkdir()
    mount.ctl("pin", "pinned"), mount.ctl("evict", "kv/first")
    with frozen(drives[2]):
        for name in ("kv/new", "kv/newer"):
            (mount / name).touch()
        assert "files=2" in mount.ctl("expendable", "kv", "limit=64K").stdout
        os.rename(mount / "directory", mount / "renamed")
        assert (mount / "pinned").read_bytes() == DATA and sorted(os.listdir(mount / "kv")) == ["new", "newer"]
        os.statvfs(mount)
    wait_until(lambda: len(os.listdir(mount.stores[2] / "data/stripes")) == 1)
