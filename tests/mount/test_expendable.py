"""Directories whose files are evicted: the limit, the order, making way, and the setting."""

import errno
import os
import threading
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.expendable import BLOCK, block, counts, fill, numbers_in, read, settled, store
from support.system import KIB, MIB, errno_of, needs_root, noise, wait_until


@pytest.fixture
def cache(volume):
    """Its directory kv holds 16 blocks."""
    return settled(volume().start("--expendable", "kv=1M"))


def test_the_oldest_files_go_whole_and_their_space_is_freed(any_mount):
    assert any_mount.ctl("expendable", "kv", "limit=1M").stdout == f"ok limit={MIB} bytes=0 files=0\n"
    for number in range(100):
        store(any_mount / "kv", number)
        assert counts(any_mount)["used_bytes"] <= MIB
    assert numbers_in(any_mount / "kv") == list(range(84, 100))
    assert not any((any_mount / f"kv/{number}").exists() for number in range(84))
    read(any_mount / "kv", range(84, 100))
    expected = {"files": 16, "used_bytes": MIB, "hits": 16, "evictions": 84, "evicted_bytes": 84 * BLOCK}
    assert expected.items() <= counts(any_mount).items()
    any_mount.stop()
    assert sum(file.stat().st_blocks * 512 for path in any_mount.stores for file in path.rglob("*")) < 1.5 * MIB


def test_large_files_in_subdirectories_go_too(any_mount):
    any_mount.ctl("expendable", "kv", "limit=16M")
    for number in range(8):
        (any_mount / f"kv/{number}/deeper").mkdir(parents=True)
        (any_mount / f"kv/{number}/deeper/file").write_bytes(noise(5 * MIB, number))
    kept = {int(file.parts[-3]): file.read_bytes() for file in (any_mount / "kv").rglob("file")}
    assert kept == {number: noise(5 * MIB, number) for number in (5, 6, 7)}
    wait_until(lambda: any_mount.stats()["space"]["unlinked_files"] == 0)


def test_a_read_or_a_write_is_a_use_and_a_look_is_not(cache):
    fill(cache / "kv", range(16))
    read(cache / "kv", [0])
    (cache / "kv/1").write_bytes(block(1))
    os.stat(cache / "kv/2")
    fill(cache / "kv", range(16, 19))
    assert numbers_in(cache / "kv") == [0, 1, *range(5, 19)]


def test_a_long_scan_spares_the_hot_files(cache):
    fill(cache / "kv", range(6))
    read(cache / "kv", [*range(6)] * 2)
    for number in range(100, 200):
        store(cache / "kv", number)
        read(cache / "kv", [number])
    assert numbers_in(cache / "kv") == [*range(6), *range(190, 200)]


def test_an_evicted_name_is_free_at_once(cache):
    fill(cache / "kv", range(17))
    assert not os.access(cache / "kv/0", os.F_OK) and errno_of(open, cache / "kv/0") == errno.ENOENT
    store(cache / "kv", 17)
    with open(cache / "kv/1", "xb") as file:
        file.write(b"new")
    assert (cache / "kv/1").read_bytes() == b"new"


def test_a_file_larger_than_the_limit_is_refused_and_evicts_nothing(cache):
    fill(cache / "kv", range(4))
    (cache / "large").write_bytes(bytes(2 * MIB))
    assert errno_of(os.rename, cache / "large", cache / "kv/large") == errno.ENOSPC
    with open(cache / "kv/4", "wb") as file:
        assert errno_of(os.posix_fallocate, file.fileno(), 0, 2 * MIB) == errno.ENOSPC
        assert errno_of(file.truncate, 2 * MIB) == errno.ENOSPC
    assert numbers_in(cache / "kv") == list(range(5)) and (cache / "large").stat().st_size == 2 * MIB


def test_a_limit_bounds_the_number_of_empty_files(volume):
    mount = settled(volume().start("--expendable", "kv=64K"))
    for number in range(100):
        (mount / f"kv/{number}").touch()
    assert numbers_in(mount / "kv") == list(range(84, 100))


def test_declaring_and_lowering_trim_what_is_there(mount):
    (mount / "kv").mkdir()
    fill(mount / "kv", range(32))
    assert "files=32" in mount.ctl("expendable", "kv").stdout
    assert "files=8" in mount.ctl("expendable", "kv", "limit=512K").stdout
    assert "limit=524288" in mount.ctl("expendable", "kv").stdout
    assert len(numbers_in(mount / "kv")) == 8 and 31 in numbers_in(mount / "kv")
    assert "limit=none" in mount.ctl("EXPENDABLE", "kv", "Limit=None").stdout
    fill(mount / "kv", range(32, 64))
    assert len(numbers_in(mount / "kv")) == 40


@pytest.mark.parametrize("flush", ["close", "lazy"])
def test_a_cache_fills_the_volume_and_makes_way_for_any_other_write(volume, stores, flush):
    mount = settled(volume(stores).start("--capacity", "16M", "--flush", flush, "--expendable", "kv"))
    fill(mount / "kv", range(600))
    assert counts(mount)["used_bytes"] > 14 * MIB
    room = os.statvfs(mount)
    assert room.f_bavail * room.f_frsize > 14 * MIB
    (mount / "weights").write_bytes(noise(12 * MIB))
    fill(mount / "kv", range(600, 700))
    assert errno_of((mount / "too much").write_bytes, bytes(8 * MIB)) == errno.ENOSPC
    assert (mount / "weights").read_bytes() == noise(12 * MIB)
    read(mount / "kv", numbers_in(mount / "kv"))


def test_a_hopeless_reservation_evicts_nothing(volume):
    mount = settled(volume().start("--capacity", "16M", "--expendable", "kv"))
    fill(mount / "kv", range(32))
    with open(mount / "huge", "wb") as file:
        assert errno_of(os.posix_fallocate, file.fileno(), 0, 32 * MIB) == errno.ENOSPC
    assert len(numbers_in(mount / "kv")) == 32


@needs_root
@pytest.mark.parametrize("flags", [(), ("--checksum", "--flush", "lazy")])
def test_it_makes_way_on_a_full_drive(volume, drive, stores, flags):
    mount = volume([drive("48M") / "store" for _ in range(stores)]).start("--expendable", "kv", *flags)
    room = os.statvfs(settled(mount))
    blocks = room.f_bavail * room.f_frsize // BLOCK
    fill(mount / "kv", range(blocks + 200))
    assert len(numbers_in(mount / "kv")) > blocks // 2
    data = noise(blocks * BLOCK // 2)
    (mount / "weights").write_bytes(data)
    assert (mount.restart() / "weights").read_bytes() == data
    # The daemon may still be evicting, to win back the drives' headroom.
    outcomes = Counter(errno_of(read, mount / "kv", [number]) for number in numbers_in(mount / "kv"))
    assert outcomes[None] > blocks // 8 and set(outcomes) <= {None, errno.ENOENT}
    wait_until(lambda: counts(mount)["evictions"] >= outcomes[errno.ENOENT])
    assert counts(mount)["damaged_files"] == 0


def test_concurrent_clients_see_whole_blocks_or_misses(any_mount):
    any_mount.ctl("expendable", "kv", "limit=2M")
    outcomes = []

    def serve(first):
        for number in range(first, first + 150):
            try:
                outcomes.append((any_mount / f"kv/{number % 60}").read_bytes() == block(number % 60))
            except FileNotFoundError:
                outcomes.append(errno_of(store, any_mount / "kv", number % 60) in (None, errno.ENOENT))

    threads = [threading.Thread(target=serve, args=(first,)) for first in (0, 3, 25, 50)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert outcomes == [True] * 600
    files = len(numbers_in(any_mount / "kv"))
    assert (counts(any_mount)["files"], counts(any_mount)["used_bytes"]) == (files, files * BLOCK) and files <= 32


def test_the_setting_and_the_order_survive_a_remount(cache):
    fill(cache / "kv", range(16))
    read(cache / "kv", range(4))
    assert counts(settled(cache.restart()))["limit_bytes"] == MIB
    fill(cache / "kv", range(16, 28))
    assert numbers_in(cache / "kv") == [*range(4), *range(16, 28)]


def test_the_setting_follows_its_directory_through_a_crash(cache):
    (cache / "above").mkdir()
    os.rename(cache / "kv", cache / "above/moved")
    fill(cache / "above/moved", range(20))
    cache.kill()
    assert {"path": "above/moved", "files": 16}.items() <= counts(settled(cache.start())).items()
    os.rename(cache / "above", cache / "elsewhere")
    assert counts(cache.restart())["path"] == "elsewhere/moved"


@pytest.mark.parametrize("crashes", [False, True])
def test_a_lifted_or_removed_directory_stays_ordinary(cache, crashes):
    cache.ctl("expendable", "removed", "limit=64K")
    assert "directories=2" in cache.restart().ctl("expendable").stdout
    cache.ctl("unexpendable", "kv")
    (cache / "removed").rmdir()
    (cache / "removed").mkdir()
    cache.kill() if crashes else cache.stop()
    assert cache.start().ctl("expendable").stdout == "ok directories=0\n"
    for name in ("kv", "removed"):
        fill(cache / name, range(20))
        assert len(numbers_in(cache / name)) == 20


def test_a_read_only_mount_deletes_nothing(cache):
    fill(cache / "kv", range(16))
    cache.restart("--read-only")
    read(cache / "kv", range(16))
    assert "Read-only" in cache.ctl("expendable", "kv", "limit=64K", check=False).stderr
    assert counts(settled(cache.restart()))["files"] == 16


def test_the_nearest_setting_counts_and_a_bare_one_changes_nothing(cache):
    assert f"limit={MIB}" in cache.ctl("expendable", "kv/bare").stdout
    cache.ctl("expendable", "kv/inner", "limit=2M")
    fill(cache / "kv/inner", range(40))
    fill(cache / "kv/bare", range(40))
    assert (len(numbers_in(cache / "kv/inner")), len(numbers_in(cache / "kv/bare"))) == (32, 16)
    assert "a directory above it is" in cache.ctl("unexpendable", "kv/bare", check=False).stderr
    cache.ctl("unexpendable", "kv/inner")
    wait_until(lambda: not numbers_in(cache / "kv/inner"))
    assert len(numbers_in(cache / "kv/bare")) == 16


def test_stats_top_and_metrics_show_it(volume):
    name = 'a "b"\n\\'
    mount = settled(volume().start("--expendable", f"{name} = 128 KiB"))
    fill(mount / name, range(3))
    read(mount / name, [2])
    line = r'expendable "a \"b\"\x0a\\": 128 KiB of 128 KiB in 2 files; 1 hits, 1 evictions of 64 KiB, 0 damaged'
    assert line in mount.command("stats", mount.path).stdout
    assert line.split(";")[0] in mount.command("top", mount.path, "--count", "1").stdout
    families = text_string_to_metric_families((mount / ".spillfs/metrics").read_text())
    samples = {one.name: one.value for family in families for one in family.samples if "directory" in one.labels}
    expected = {"used_bytes": 128 * KIB, "limit_bytes": 128 * KIB, "hits_total": 1, "evictions_total": 1}
    assert {field: samples[f"spillfs_expendable_{field}"] for field in expected} == expected


def test_a_job_can_have_one(jobs):
    script = 'for n in 1 2 3; do head -c 64K /dev/zero >"$SPILLFS_DIR/kv/$n"; done; ls "$SPILLFS_DIR/kv"'
    job = jobs.start("--expendable", "kv=128K", command=("sh", "-c", script)).process
    output, errors = job.communicate(timeout=60)
    assert output.split() == ["2", "3"] and "1 evictions" in errors


@pytest.mark.parametrize(
    "words, cause",
    [
        ("expendable kv limit=2", "at least 64K"),
        ("expendable kv limit=lots", "lots"),
        ("expendable kv 2T", "no such file"),
        ("expendable kv limt=2T", "looks like an option"),
        *((f"expendable {slip}", "the forms are") for slip in ("kv=2T", "kv:2T", "kv none", "kv off", "list", "2T")),
        ("expendable limit=2T", "path"),
        ("expendable file", "Not a directory"),
        ("expendable ../kv", "outside the mount"),
        ("unexpendable .", "not expendable"),
    ],
)
def test_a_bad_command_is_refused_and_makes_nothing(mount, words, cause):
    (mount / "file").touch()
    assert cause in mount.ctl(*words.split(), check=False).stderr
    assert os.listdir(mount) == ["file"] and mount.stats()["expendable"] == []


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("kv=2", "at least 64K"),
        ("/kv", "not in the"),
        *((slip, "its limit: kv=2T") for slip in ("kv:2T", "kv limit=2T", "=2T", "2T", "a=2T,b=1T")),
    ],
)
def test_a_bad_flag_is_refused(volume, flag, cause):
    assert cause in volume().refusal("--expendable", flag)
