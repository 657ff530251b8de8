"""What an expendable directory must never delete, and the damaged files that it must."""

import ctypes
import errno
import itertools
import mmap
import os
import random
import subprocess
import time

import pytest

from support.control import Control
from support.expendable import BLOCK, block, counts, fill, numbers_in, read, settled, store
from support.faults import failing
from support.system import LIBC, MIB, NOBODY, STRANGER, Child, as_user, errno_of, needs_root, noise, run, wait_until

AT_FDCWD, RENAME_EXCHANGE = -100, 2


@pytest.fixture
def cache(volume):
    """Its directory kv holds 16 blocks."""
    return settled(volume().start("--expendable", "kv=1M", "--allow-other" if os.geteuid() == 0 else "--no-learn"))


def flood(mount):
    """Evicts whatever can be."""
    assert "files=" in mount.ctl("expendable", "kv").stdout
    fill(mount / "kv", range(1000, 1040))


def test_ctl_on_a_subdirectory_does_not_make_the_volume_expendable(mount):
    (mount / "kv").mkdir()
    fill(mount.path, range(4))
    refusal = mount.command("ctl", mount / "kv", "expendable", ".", "limit=64K", check=False).stderr
    assert f'give "{mount.path}" itself' in refusal and numbers_in(mount.path) == list(range(4))
    mount.command("ctl", f"{mount.path}/", "expendable", "kv", "limit=64K")
    assert "directories=1 path=kv" in mount.command("ctl", mount / "kv", "expendable").stdout.replace('"', "")
    assert '"kv" is expendable, with limit=64 KiB' in mount.log()


def test_symbolic_links_are_neither_followed_nor_deleted(cache):
    (cache / "outside").mkdir()
    fill(cache / "outside", range(20))
    os.symlink("../outside", cache / "kv/directory")
    os.symlink("../outside/0", cache / "kv/file")
    fill(cache / "kv/directory", range(20, 40))
    flood(cache.restart())
    read(cache / "kv/directory", range(40))
    assert (cache / "kv/file").read_bytes() == block(0)


def test_a_directory_swapped_for_a_link_is_not_followed(cache):
    (cache / "kv/inner").mkdir()
    fill(cache / "kv/inner", range(8))
    os.rename(cache / "kv/inner", cache / "outside")
    os.symlink("../outside", cache / "kv/inner")
    flood(cache)
    read(cache / "outside", range(8))


@pytest.mark.parametrize("restarts", [False, True])
def test_a_file_with_a_second_name_stays_until_that_is_gone(cache, restarts):
    store(cache / "kv", 0)
    store(cache.path, 1)
    os.link(cache / "kv/0", cache / "0")
    os.link(cache / "1", cache / "kv/1")
    flood(cache.restart() if restarts else cache)
    for directory in (cache / "kv", cache.path):
        read(directory, (0, 1))
    (cache / "kv/1").unlink()
    (cache / "0").unlink()
    read(cache / "kv", [0])
    cache.ctl("expendable", "kv", "limit=64K")
    fill(cache / "kv", range(2, 5))
    assert numbers_in(cache / "kv") == [4] and numbers_in(cache.path) == [1]


def test_what_is_renamed_out_is_safe_and_what_is_renamed_in_counts(cache):
    for name in ("kv/leaves", "enters"):
        (cache / name).mkdir()
        fill(cache / name, range(4))
    store(cache / "kv", 10)
    store(cache.path, 11)
    moves = {"kv/leaves": "left", "enters": "kv/entered", "kv/10": "10", "11": "kv/11"}
    for old, new in moves.items():
        os.rename(cache / old, cache / new)
    wait_until(lambda: counts(cache)["files"] == 5)
    flood(cache)
    read(cache / "left", range(4))
    read(cache.path, [10])
    assert not numbers_in(cache / "kv/entered") and not (cache / "kv/11").exists()


def test_an_exchange_swaps_which_file_is_safe(cache):
    store(cache / "kv", 0)
    store(cache.path, 1)
    names = (ctypes.c_char_p(bytes(cache / name)) for name in ("kv/0", "1"))
    assert LIBC.renameat2(AT_FDCWD, next(names), AT_FDCWD, next(names), RENAME_EXCHANGE) == 0
    flood(cache)
    assert (cache / "1").read_bytes() == block(0) and not (cache / "kv/0").exists()


def test_open_mapped_and_pinned_files_stay_until_they_are_let_go(cache):
    fill(cache / "kv", range(4))
    cache.ctl("pin", "kv/0")
    with open(cache / "kv/1", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapping, open(cache / "kv/2", "ab"):
        flood(cache)
        assert numbers_in(cache / "kv")[:4] == [0, 1, 2, 1027] and mapping[:] == block(1)
    cache.ctl("unpin", "kv/0")
    wait_until(lambda: "files=1" in cache.ctl("expendable", "kv", "limit=64K").stdout)
    fill(cache / "kv", (5, 6))
    assert numbers_in(cache / "kv") == [6]


def test_a_limit_filled_by_open_files_refuses_more(cache):
    fill(cache / "kv", range(16))
    descriptors = [os.open(cache / f"kv/{number}", os.O_RDONLY) for number in range(16)]
    assert errno_of(store, cache / "kv", 16) == errno.ENOSPC
    assert [os.read(descriptor, BLOCK) for descriptor in descriptors] == list(map(block, range(16)))
    list(map(os.close, descriptors))
    store(cache / "kv", 16)


def test_files_that_leave_during_eviction_are_never_lost(cache):
    (cache / "kept").mkdir()
    cache.ctl("expendable", "kv", "limit=256K")
    flooder = Child(lambda: [errno_of(store, cache / "kv", number) for number in itertools.count()])
    rescued = []
    try:
        for number in range(150):
            (cache / f"kv/d{number}").mkdir()
            errno_of(store, cache / f"kv/d{number}", number)
            time.sleep(random.random() / 500)
            if number % 2:
                os.rename(cache / f"kv/d{number}", cache / f"kept/d{number}")
                file = cache / f"kept/d{number}/{number}"
            else:
                errno_of(os.rename, cache / f"kv/d{number}/{number}", file := cache / f"kept/{number}")
            rescued += [file] * file.exists()
    finally:
        flooder.kill()
    assert rescued and counts(cache)["evictions"] > 0
    assert all(file.read_bytes() == block(int(file.name)) for file in rescued)


@needs_root
def test_only_the_owner_declares_and_loses_only_what_it_could_delete(cache):
    (cache / "mine").mkdir()
    os.chown(cache / "mine", NOBODY, NOBODY)
    (cache / "mine/theirs").mkdir()
    fill(cache / "mine/theirs", range(8))

    def attempt(user, line):
        def send():
            with Control(cache) as control:
                return control.attempt(line).get("errno")

        return as_user(user, send)

    assert attempt(STRANGER, "expendable mine") == attempt(NOBODY, "unexpendable kv") == errno.EPERM
    assert attempt(NOBODY, "expendable .") == attempt(NOBODY, "expendable kv limit=64K") == errno.EPERM
    assert attempt(NOBODY, "expendable new") == errno.EACCES
    assert attempt(NOBODY, "expendable mine limit=128K") is None
    for _ in range(2):
        as_user(NOBODY, lambda: fill(cache / "mine", range(8)))
        assert numbers_in(cache / "mine") == [6, 7]
        read(cache / "mine/theirs", range(8))
        settled(cache.restart("--allow-other"))


def test_a_block_that_a_crash_lost_is_a_miss(volume, stores):
    mount = volume(stores).start("--flush", "lazy", "--expendable", "kv")
    for directory in (mount / "kv", mount.path):
        (directory / "draft").write_bytes(noise(MIB))
        os.rename(directory / "draft", directory / "block")
    mount.kill()
    mount.start()
    assert errno_of(open, mount / "block") == errno.EIO
    assert not (mount / "kv/block").exists() and os.listdir(mount / "kv") == []
    assert counts(mount)["damaged_files"] == 1
    (mount / "kv/block").write_bytes(b"again")
    assert (mount.restart() / "kv/block").read_bytes() == b"again"


@pytest.mark.parametrize("route", ["mount", "transfer"])
def test_a_block_with_a_flipped_bit_goes_when_it_is_read(volume, route):
    mount = volume().start("--checksum", "--expendable", "kv")
    fill(mount / "kv", range(2))
    mount.stop()
    with open(mount.stores[0] / "data/files/kv/0", "r+b") as file:
        file.write(b"\xff")
    with Control(mount.start()) as control:
        buffer, _memory = control.register(BLOCK)
        if route == "mount":
            assert errno_of((mount / "kv/0").read_bytes) == errno.EIO
        else:
            assert control.attempt(f"read kv/0 buffer={buffer}")["errno"] == errno.ENOENT
    assert not (mount / "kv/0").exists() and numbers_in(mount / "kv") == [1]
    store(mount / "kv", 0)
    read(mount / "kv", range(2))


@pytest.mark.parametrize("flags", [(), ("--no-checksum", "--flush", "lazy")], ids=["default", "lazy-unchecked"])
def test_after_sigkill_every_block_is_whole_and_nothing_leaks(volume, stores, flags):
    mount = volume(stores).start("--expendable", "kv=2M", *flags)
    (mount / "bystander").write_bytes(noise(3 * MIB))
    run("sync", mount / "bystander")
    for round in range(3):
        first = round * 10**6
        writers = [Child(lambda start=first + n: fill(mount / "kv", itertools.count(start, 2))) for n in range(2)]
        wait_until(lambda: counts(mount)["evictions"] > 10)
        mount.kill()
        [writer.kill() for writer in writers]
        mount.start(*flags)
        read(mount / "kv", [number for number in numbers_in(mount / "kv") if (mount / f"kv/{number}").exists()])
        assert counts(settled(mount))["files"] == len(os.listdir(mount / "kv"))
    assert (mount / "bystander").read_bytes() == noise(3 * MIB)
    run("rm", "-r", mount / "kv", mount / "bystander")
    mount.stop()
    assert not [file for path in mount.stores for file in (path / "data").rglob("*") if file.stat().st_size > 4096]


@pytest.mark.parametrize("between", [("check",), ("mount", "--read-only"), ("mount", "--log", "/proc/none")])
def test_a_setting_is_never_hidden(mount, between):
    mount.ctl("expendable", "kv", "limit=1M")
    mount.kill()
    if between[0] == "check":
        mount.command("check", *mount.store_flags)
    elif mount.start(*between[1:], check=False).pid:
        mount.stop()
    assert [directory["path"] for directory in mount.start().stats()["expendable"]] == ["kv"]


def test_a_setting_that_the_list_lacks_shows_before_a_file_is_put_there(mount):
    mount.ctl("expendable", "kv", "limit=1M")
    mount.stop()
    (mount.stores[0] / "data/expendable").unlink()
    store(mount.start() / "kv", 0)
    assert counts(mount)["path"] == "kv"


@needs_root
def test_a_slow_mount_sweeps_no_stripe_of_a_directory_that_it_has_yet_to_scan(volume):
    flags = [f"--expendable=kv{index}" for index in range(4)]
    mount = volume(2).start("--capacity", "64M", *flags)
    for index in range(4):
        fill(mount / f"kv{index}", range(2))
    mount.stop()
    # Without -f, only the main thread is held up.
    slow = ("strace", "-o", "/dev/null", "-e", "trace=futex", "-e", "inject=futex:delay_exit=50000")
    with subprocess.Popen([*slow, mount.binary, "mount", mount.path, *mount.store_flags, "--foreground"]):
        wait_until(mount.is_mounted)
        mount.pid = mount.stats()["pid"]
        settled(mount).stop()
    mount.start()
    for index in range(4):
        read(mount / f"kv{index}", range(2))


@needs_root
@pytest.mark.parametrize("call, error", [("unlinkat", "EIO"), ("openat", "EMFILE"), ("newfstatat", "EIO")])
def test_a_file_that_cannot_be_evicted_still_counts(cache, call, error):
    fill(cache / "kv", range(16))
    with failing(cache, call, error, "-P", cache.stores[0] / "data/files/kv"), Control(cache) as control:
        control.attempt("expendable kv limit=256K")
    assert "cannot evict" in cache.log()
    wait_until(lambda: len(numbers_in(cache / "kv")) == counts(cache)["files"] == 4)


@needs_root
@pytest.mark.parametrize("flags", [(), ("--no-checksum",)], ids=["in place", "copy on write"])
def test_on_a_full_btrfs_expendable_files_make_way_for_overwrites(volume, drive, flags):
    path = drive("400M", "btrfs")
    mount = volume([path / "store"]).start("--expendable", "kv", *flags)
    (mount / "file").write_bytes(noise(48 * MIB))
    blocks, data = itertools.count(), noise(4 * MIB)
    for round in range(3):
        evictions = counts(mount)["evictions"]
        while counts(mount)["evictions"] == evictions:
            (mount / f"kv/{next(blocks)}").write_bytes(data)
        with open(mount / "file", "r+b") as file:
            file.write(noise(48 * MIB, round))
    assert mount.stats()["faults"]["lost_bytes"] == 0
    assert (mount.restart() / "file").read_bytes() == noise(48 * MIB, 2)
