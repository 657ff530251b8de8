"""Crashes, damage, and the tools that deal with them."""

import ctypes
import errno
import functools
import itertools
import mmap
import os
import random
import resource
import struct
import time

import pytest

from support.control import Control
from support.faults import failing
from support.mounts import flip_a_bit
from support.system import LIBC, MIB, NOBODY, Child, as_user, errno_of, fusectl_at, needs_root, noise, run, wait_until

ROUNDS = int(os.environ.get("SPILLFS_KILL_ROUNDS", 24))
DATA = noise(3 * MIB + 5)
STYLES = ("overwrite", "truncate", "append", "replace", "transfer")
RECORD = 70_001


def version_of(style, number):
    if style == "append":
        return b"".join(bytes([index % 251]) * RECORD for index in range(number))
    return (struct.pack("<Q", number) * 400_000)[: 2_500_003 if style != "truncate" else 1_000_001 + number % 3 * MIB]


def write_version(mount, style, number, syncs, midway=lambda: None):
    path = mount / style
    if style == "transfer":
        with Control(mount) as control:
            buffer, memory = control.register(len(data := version_of(style, number)))
            memory[:] = data
            control.call(f"write {style} buffer={buffer}")
        data = b""
    else:
        data = bytes([(number - 1) % 251]) * RECORD if style == "append" else version_of(style, number)
    flags = {"truncate": os.O_TRUNC, "append": os.O_APPEND, "replace": os.O_TRUNC}.get(style, 0)
    descriptor = os.open(mount / "draft" if style == "replace" else path, os.O_WRONLY | os.O_CREAT | flags)
    for start in range(0, len(data), 300_007):
        os.write(descriptor, data[start : start + 300_007])
        if start == 0:
            midway()
    if syncs:
        os.fsync(descriptor)
    os.close(descriptor)
    if style == "replace":
        os.rename(mount / "draft", path)


@pytest.mark.timeout(60 + 2 * ROUNDS)
@pytest.mark.parametrize("flags", [(), ("--no-checksum",), ("--flush", "lazy")], ids=["default", "unchecked", "lazy"])
def test_sigkill_under_concurrent_writers(volume, stores, flags):
    mount, rng = volume(stores), random.Random(stores)
    # For each writer: the version it has begun, and the last one that it finished.
    progress = memoryview(mmap.mmap(-1, 16 * len(STYLES))).cast("Q")

    # Set to 1 to have the overwriter stop in mid-file, and to 2 once it has.
    pause = mmap.mmap(-1, 1)

    def midway(style):
        while style == "overwrite" and pause[0]:
            pause[0] = 2
            time.sleep(0.01)

    def look_on():
        while True:
            for style in STYLES:
                for access in (os.O_RDONLY, os.O_WRONLY):
                    with open(os.open(mount / style, access), "rb") as file:
                        os.fsync(file.fileno())
            time.sleep(0.02)

    def keep_writing(index, style):
        for number in itertools.count(2):
            progress[2 * index] = number
            write_version(mount, style, number, "lazy" in flags, functools.partial(midway, style))
            progress[2 * index + 1] = number
            time.sleep(rng.random() / 100)

    mount.start("--cache", "8M", *flags)
    outcomes = set()
    for round in range(ROUNDS // 4):
        pause[0] = 0
        for index, style in enumerate(STYLES):
            (mount / style).unlink(missing_ok=True)
            write_version(mount, style, 1, syncs=True)
            progress[2 * index] = progress[2 * index + 1] = 1
        (mount / "bystander").write_bytes(DATA)
        run("sync", mount / "bystander")
        writers = [Child(lambda pair=pair: keep_writing(*pair)) for pair in enumerate(STYLES)] + [Child(look_on)]
        time.sleep(rng.uniform(0.02, 0.25))
        if round % 3 == 0:
            pause[0] = 1
            wait_until(lambda: pause[0] == 2)
            time.sleep(0.05)
        mount.kill()
        for writer in writers:
            writer.kill()
        mount.start("--cache", "8M", *flags)
        assert (mount / "bystander").read_bytes() == DATA
        for index, style in enumerate(STYLES):
            begun, finished = progress[2 * index], progress[2 * index + 1]
            if refusal := errno_of(lambda style=style: open(mount / style).close()):
                assert refusal == errno.EIO and begun > finished and style not in ("append", "replace"), style
            else:
                assert (mount / style).read_bytes() in (version_of(style, begun), version_of(style, finished)), style
            outcomes.add((style, refusal))
        assert mount.stats()["faults"]["checksum_failures"] == 0
    for name in os.listdir(mount):
        os.unlink(mount / name)
    mount.stop()
    files = [file for store in mount.stores for file in (store / "data").rglob("*") if file.is_file()]
    assert files == [mount.stores[0] / "data/used"] and int(files[0].read_text()) == 0
    assert None in {refusal for _, refusal in outcomes}
    assert ("overwrite", errno.EIO) in outcomes, "no kill caught an overwrite"


@pytest.mark.parametrize("route", ["mount", "transfer"])
def test_a_flipped_bit_becomes_eio(volume, stores, route):
    mount = volume(stores).start("--no-checksum")
    (mount / "file").write_bytes(DATA)
    (mount / "other").write_bytes(b"fine")
    # Turned on for files that exist, and remembered from then on.
    mount.restart("--checksum").stop()
    flip_a_bit(mount)
    with Control(mount.start()) as control:
        buffer, _memory = control.register(len(DATA))
        failure = (
            errno_of((mount / "file").read_bytes)
            if route == "mount"
            else control.attempt(f"read file buffer={buffer}")["errno"]
        )
    assert failure == errno_of(open, mount / "file") == errno.EIO
    assert '"file" lost data' in mount.log() and f'{mount.stores[-1]}": the data does not match' in mount.log()
    assert (mount / "other").read_bytes() == b"fine"
    (mount / "file").write_bytes(DATA)
    assert (mount.restart() / "file").read_bytes() == DATA


def test_checksums_that_were_off_for_a_while_raise_no_alarm(mount):
    (mount.restart("--checksum") / "file").write_bytes(DATA)
    with open(mount.restart("--no-checksum") / "file", "r+b") as file:
        file.write(b"changed")
    assert (mount.restart("--checksum") / "file").read_bytes() == b"changed" + DATA[7:]


@needs_root
def test_a_write_that_the_drive_refuses_later_fails_close(volume, drive):
    mount = volume([drive()]).start("--flush", "lazy", "--log", "log")
    (mount / "other").write_bytes(b"fine")
    descriptor = os.open(mount / "file", os.O_RDWR | os.O_CREAT)
    os.write(descriptor, DATA)
    run("chattr", "+i", mount.stores[0] / "data/files/file")
    assert errno_of(os.fsync, descriptor)
    # Before Linux 6.6 the kernel still has the bytes that were written.
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    assert errno_of(os.pread, descriptor, 1, 0) == errno.EIO
    assert errno_of(os.close, descriptor) == errno_of(open, mount / "file") == errno.EIO
    assert f'store "{mount.stores[0]}": Operation not permitted' in (mount.home / "log").read_text()
    assert (mount / "other").read_bytes() == b"fine"
    assert "not everything was written" in mount.command("unmount", mount.path, check=False).stderr
    run("chattr", "-i", mount.stores[0] / "data/files/file")
    assert errno_of(open, mount.start() / "file") == errno.EIO


@needs_root
def test_a_commit_that_failed_is_not_taken_for_a_crash(volume, drive):
    mount = volume([drive()]).start()
    descriptor = os.open(mount / "file", os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, DATA)
    mount.ctl("evict", "file")
    run("chattr", "+i", mount.stores[0] / "data/files/file")
    assert errno_of(os.close, descriptor)
    wait_until(lambda: "cannot finish writing" in mount.log())
    run("chattr", "-i", mount.stores[0] / "data/files/file")
    assert (mount / "file").read_bytes() == DATA
    assert (mount.restart() / "file").read_bytes() == DATA


@needs_root
def test_checksums_that_cannot_be_turned_on_refuse_the_mount(volume, drive):
    path = drive()
    mount = volume([path / "store"]).start("--no-checksum")
    (mount / "file").write_bytes(DATA)
    mount.stop()
    run("dd", "if=/dev/zero", f"of={path}/filler", "bs=4k", "oflag=direct", check=False)
    os.truncate(path / "filler", os.path.getsize(path / "filler") - 4096)
    message = mount.refusal("--checksum")
    assert "cannot turn checksums on" in message and "No space" in message
    os.unlink(path / "filler")
    assert not mount.start().stats()["modes"]["checksum"] and (mount / "file").read_bytes() == DATA
    assert (mount.restart("--checksum") / "file").read_bytes() == DATA


@needs_root
@pytest.mark.coherence
def test_a_daemon_that_can_start_no_thread_loses_nothing(volume, stores):
    mount = volume(stores, NOBODY).start("--checksum")
    as_user(NOBODY, lambda: resource.prlimit(mount.pid, resource.RLIMIT_NPROC, (1, 1)))

    def write_and_read():
        with open(mount / "file", "wb") as file:
            file.write(DATA)
            file.flush()
            os.fsync(file.fileno())
        with Control(mount) as control:
            control.call("evict file")
        return (mount / "file").read_bytes()

    assert as_user(NOBODY, write_and_read) == DATA
    stats = mount.stats()
    assert stats["faults"]["lost_bytes"] == 0
    # Linux 5.10 runs such work on threads of its own.
    assert os.uname().release.startswith("5.10.") or any("ulimit -u" in notice for notice in stats["notices"])


@pytest.fixture
def wrecked(volume, stores):
    """An unmounted set with a torn file, a damaged one, a whole one and an orphan."""
    mount = volume(stores).start("--checksum")
    (mount / "damaged").write_bytes(DATA + DATA)
    (mount / "directory").mkdir()
    (mount / "directory/whole\n").write_bytes(DATA)
    (mount / "directory/whole\n").chmod(0o640)
    os.link(mount / "directory/whole\n", mount / "hard")
    (mount / "link").symlink_to("hard")
    (mount / "torn").write_bytes(DATA)
    descriptor = os.open(mount / "torn", os.O_WRONLY)
    os.write(descriptor, b"new")
    assert "in use" in mount.command("check", *mount.stores, check=False).stderr
    mount.kill()
    errno_of(os.close, descriptor)
    flip_a_bit(mount)
    (mount.stores[-1] / "data/stripes/0123456789abcdef").write_bytes(b"orphan")
    return mount


def test_check_reports_and_repairs(wrecked):
    def check(*flags):
        return wrecked.command("check", *wrecked.store_flags, *flags, check=False)

    for done in (check("--dry-run"), check()):
        assert done.returncode == 1 and "reading: " in done.stderr
        assert 'damaged: "torn"' in done.stdout and 'damaged: "damaged": 4 KiB lost' in done.stdout
        assert "2 damaged" in done.stdout and "1 interrupted files, 1 orphans" in done.stdout
    assert errno_of(open, wrecked.start() / "damaged") == errno.EIO
    os.unlink(wrecked / "damaged"), os.unlink(wrecked / "torn")
    wrecked.stop()
    assert check().returncode == 0 and "0 interrupted files, 0 orphans" in check().stdout


def test_export_copies_what_is_whole_and_salvages_on_request(wrecked):
    def export(*arguments):
        return wrecked.command("export", *wrecked.store_flags, *arguments, check=False)

    before = run("tar", "--xattrs", "--pax-option=delete=atime", "-c", *wrecked.stores).stdout
    done, out = export("out"), wrecked.home / "out"
    assert done.returncode == 1 and "exporting: " in done.stderr and "--salvage" in done.stderr
    assert sorted(os.listdir(out)) == ["directory", "hard", "link"]
    assert (out / "link").read_bytes() == DATA and os.path.samefile(out / "hard", out / "directory/whole\n")
    assert (out / "hard").stat().st_mode & 0o777 == 0o640
    export("out", "torn", "damaged", "--salvage")
    assert (out / "torn.salvaged").read_bytes() == b"new" + DATA[3:]
    salvaged = int.from_bytes((out / "damaged.salvaged").read_bytes(), "big")
    assert (salvaged ^ int.from_bytes(DATA + DATA, "big")).bit_count() == 1
    assert "exists" in export("out", "hard").stderr and export("other", "directory").returncode == 0
    assert run("tar", "--xattrs", "--pax-option=delete=atime", "-c", *wrecked.stores).stdout == before


def crash_with_open(mount, descriptor):
    mount.kill()
    errno_of(os.close, descriptor)
    return mount.start()


@needs_root
def test_an_earlier_handle_going_away_does_not_unmark_an_overwrite(any_mount, scratch):
    (any_mount / "file").write_bytes(DATA)
    earlier = os.open(any_mount / "file", os.O_RDWR)
    address = LIBC.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, earlier, 0)
    os.close(earlier)
    descriptor = os.open(any_mount / "file", os.O_WRONLY)
    os.write(descriptor, bytes(MIB))
    (scratch / "fusectl").mkdir()
    with fusectl_at(scratch / "fusectl") as connections:
        unanswered = connections / str(os.minor(any_mount.path.stat().st_dev)) / "waiting"
        # This queues the earlier handle's release, and does not wait for it.
        LIBC.munmap(ctypes.c_void_p(address), 4096)
        wait_until(lambda: int(unanswered.read_text()) == 0)
    assert errno_of(open, crash_with_open(any_mount, descriptor) / "file") == errno.EIO


def test_a_refused_write_does_not_condemn_its_file(volume):
    mount = volume().start("--capacity", "4M")
    (mount / "file").write_bytes(DATA)
    os.truncate(mount / "file", 8 * MIB)
    descriptor = os.open(mount / "file", os.O_WRONLY)
    assert errno_of(os.pwrite, descriptor, bytes(MIB), 6 * MIB) == errno.ENOSPC
    assert (crash_with_open(mount, descriptor) / "file").read_bytes() == DATA.ljust(8 * MIB, b"\0")


def test_one_unreadable_file_does_not_keep_the_rest_from_mounting(volume):
    mount = volume(2).start()
    descriptor = os.open(mount / "bad", os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, DATA)
    stripe = next((mount.stores[1] / "data/stripes").iterdir())
    (mount / "good").write_bytes(DATA)
    stripe.unlink(), stripe.mkdir()
    assert (crash_with_open(mount, descriptor) / "good").read_bytes() == DATA
    assert errno_of(open, mount / "bad") and errno_of(os.unlink, mount / "bad") is None


@needs_root
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_failed_sync_of_the_volume_is_not_forgotten_by_the_next(mount, ending):
    (mount / "synced").write_bytes(DATA)
    mount.ctl("sync")
    (mount / "doubtful").write_bytes(DATA)
    with failing(mount, "syncfs", "EIO"):
        assert "Input/output error" in mount.ctl("sync", check=False).stderr
    mount.ctl("sync")
    getattr(mount, ending)()
    assert errno_of(open, mount.start() / "doubtful") == errno.EIO and (mount / "synced").read_bytes() == DATA
