"""The cache takes memory as data comes, and gives it back."""

import mmap
import os
import resource

import pytest

from support.control import Control
from support.memory import SpareMemory, anonymous_memory, reclaim_from
from support.system import KERNEL, MIB, cached_bytes, needs_root, noise, wait_until

CORE, PLENTY = 32 * MIB, 1 << 40
keeps_mapped_files = pytest.mark.skipif(KERNEL < (6, 6), reason="this kernel does not tell a mapping from a read")


def cache_of(mount):
    return mount.stats()["cache"]


def read_from_drive(mount, action):
    before = mount.drive_bytes("read")
    action()
    return mount.drive_bytes("read") - before


def require(path, data):
    with open(path, "rb", buffering=0) as file:
        assert all(file.read(MIB) == data[start : start + MIB] for start in range(0, len(data), MIB))


@pytest.mark.parametrize("flags", [(), ("--cache", " AUTO"), ("--cache", "1G")], ids=["default", "auto", "fixed"])
def test_a_small_job_takes_little_memory(volume, flags):
    mount = volume()
    mount.command("mount", mount.path, *mount.store_flags, *flags)
    mount.pid = mount.stats()["pid"]
    (mount / "file").write_bytes(data := noise(16 * MIB))
    require(mount / "file", data)
    assert mount.memory() < 128 * MIB and mount.stats()["modes"]["cache"] == ("fixed" if "1G" in flags else "auto")


def test_a_limit_on_address_space_is_kept_to_or_refused(volume):
    assert "`ulimit -v` allows 300 MiB" in volume().refusal(limits={resource.RLIMIT_AS: 300 * MIB})
    mount = volume().start("--cache", "auto", limits={resource.RLIMIT_AS: 1400 * MIB})
    (mount / "file").write_bytes(data := noise(MIB) * 400)
    require(mount / "file", data)
    assert cache_of(mount)["peak_memory_bytes"] <= 350 * MIB


def test_a_scheduler_that_polls_the_resident_size_sees_a_small_cache(volume):
    mount = volume().start("--cache", "auto", limits={resource.RLIMIT_RSS: 512 * MIB})
    (mount / "file").write_bytes(data := noise(MIB) * 160)
    require(mount / "file", data)
    assert cache_of(mount)["peak_memory_bytes"] <= 64 * MIB and "`ulimit -m`" in " ".join(mount.stats()["notices"])


@needs_root
def test_where_a_limit_may_be_hidden_the_kernel_can_take_nearly_all(volume, scratch):
    mount = SpareMemory(scratch / "meminfo", PLENTY).start(volume(), "--flush", "lazy", prefix=("unshare", "--cgroup"))
    (mount / "file").write_bytes(data := noise(MIB) * 160)
    wait_until(lambda: (cache := cache_of(mount))["memory_bytes"] - cache["offered_bytes"] <= CORE + 16 * MIB)
    assert cache_of(mount)["memory_bytes"] >= len(data) and "may hide a limit" in " ".join(mount.stats()["notices"])
    require(mount / "file", data)


def test_a_size_that_is_neither_a_number_nor_auto_is_refused(volume):
    assert '"automatic" is not a size' in volume().refusal("--cache", "automatic")


@needs_root
@pytest.mark.parametrize("flush", ["close", "lazy"])
def test_it_grows_into_spare_memory_and_gives_it_back(volume, scratch, flush):
    """With this much spare nothing is offered, so the machine's own reclaim cannot take part."""
    spare, data = SpareMemory(scratch / "meminfo", PLENTY), noise(MIB) * 160
    mount = spare.start(volume(), "--flush", flush)
    (mount / "file").write_bytes(data)
    assert read_from_drive(mount, lambda: require(mount / "file", data)) == 0
    assert mount.memory("VmRSS") > len(data)
    spare.set(0)
    wait_until(lambda: cache_of(mount)["memory_bytes"] == CORE)
    assert anonymous_memory(mount) < 2 * CORE
    assert read_from_drive(mount, lambda: require(mount / "file", data)) >= len(data) - CORE
    spare.set(PLENTY)
    wait_until(lambda: cache_of(mount)["size_bytes"] > 2 * len(data))
    require(mount / "file", data)
    assert read_from_drive(mount, lambda: require(mount / "file", data)) == 0
    (mount / "file").unlink()
    wait_until(lambda: cache_of(mount)["memory_bytes"] == CORE)


@needs_root
def test_only_what_could_be_written_in_time_is_dirty(volume, scratch):
    """A quarter of the spare memory is the most for any drive."""
    mount = SpareMemory(scratch / "meminfo", 320 * MIB).start(volume(), "--flush", "lazy")
    piece, most = noise(MIB), 0
    with open(mount / "file", "wb", buffering=0) as file:
        for _ in range(2):
            file.seek(0)
            for _ in range(200):
                file.write(piece)
                most = max(most, cache_of(mount)["dirty_bytes"])
    assert most <= CORE + 68 * MIB and cache_of(mount)["memory_bytes"] >= 200 * MIB


@needs_root
@pytest.mark.parametrize("route", ["mount", "transfer", "overwrite"])
def test_memory_that_the_kernel_took_is_a_miss(volume, scratch, route):
    mount = SpareMemory(scratch / "meminfo", 256 * MIB).start(volume(), "--no-checksum")
    # Pages with no zeros, with only zeros, and with one byte that is not.
    data = bytearray((noise(MIB) + bytes(MIB) + (bytes(4000) + b"x" + bytes(95)) * 256) * 32)
    (mount / "file").write_bytes(data)
    wait_until(lambda: cache_of(mount)["offered_bytes"] > len(data) / 2)
    reclaim_from(mount)
    if route == "overwrite":
        with open(mount / "file", "r+b", buffering=0) as file:
            for offset in range(100, len(data), MIB):
                data[offset : offset + 3] = b"new"
                os.pwrite(file.fileno(), b"new", offset)
    if route == "transfer":
        with Control(mount) as control:
            buffer, memory = control.register(len(data))
            control.call(f"read file buffer={buffer}")
            assert memory[:] == data
    require(mount / "file", data)
    assert cache_of(mount)["reclaimed_bytes"] > 0 and mount.drive_bytes("read") > len(data) / 4


@needs_root
def test_pinned_blocks_stay_when_memory_runs_out(volume, scratch):
    spare, data = SpareMemory(scratch / "meminfo", 1024 * MIB), noise(MIB) * 64
    mount = spare.start(volume())
    for name in ("pinned", "other"):
        (mount / name).write_bytes(data)
    mount.ctl("pin", "pinned")
    spare.set(0)
    wait_until(lambda: cache_of(mount)["size_bytes"] == 2 * len(data))
    reclaim_from(mount)
    require(mount / "other", data)
    assert read_from_drive(mount, lambda: require(mount / "pinned", data)) == 0


@needs_root
def test_the_learner_plans_for_the_size_that_the_cache_has_now(volume, scratch):
    spare, data = SpareMemory(scratch / "meminfo", 1024 * MIB), noise(MIB) * 128
    mount = spare.start(volume())
    (mount / "file").write_bytes(data)
    require(mount / "file", data)
    spare.set(0)
    wait_until(lambda: cache_of(mount)["memory_bytes"] == CORE)
    for _ in range(5):
        require(mount / "file", data)
    step = mount.stats()["step"]
    assert mount.stats()["learner"]["cache_bytes"] == CORE
    expected = {"working_set_bytes": 128, "read_bytes": 128, "drive_read_bytes": 96}
    expected |= {"drive_read_bytes_at_half": 112, "drive_read_bytes_at_twice": 64}
    assert {name: size / MIB for name, size in step.items()} == pytest.approx(expected, rel=0.1)
    assert "twice the cache's memory would save" in mount.command("stats", mount.path).stdout


def read_each_tensor(path, data, size=MIB + 4096):
    """As accelerate does, with an open and a mapping for each."""
    for start in range(0, len(data), size):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
            assert mapping[:8] == data[:8] and mapping[start : start + size] == data[start : start + size]


@keeps_mapped_files
def test_a_file_that_is_mapped_for_each_tensor_is_moved_about_once(volume):
    mount, data = volume().start("--cache", "auto"), noise(48 * MIB)
    (mount / "shard").write_bytes(data)
    for _ in range(2):
        read_each_tensor(mount / "shard", data)
    assert mount.stats()["mount"]["read_bytes"] <= 1.5 * len(data)
    wait_until(lambda: cache_of(mount)["mapped_bytes"] == len(data))
    taken = cache_of(mount)["memory_bytes"]
    (mount / "shard").unlink()
    wait_until(lambda: cache_of(mount)["mapped_bytes"] == 0)
    assert cache_of(mount)["peak_memory_bytes"] >= taken


@keeps_mapped_files
@pytest.mark.parametrize("target", ["shard", "."])
def test_evicting_a_mapped_file_drops_its_pages(mount, target):
    (mount / "shard").write_bytes(data := noise(8 * MIB))
    for _ in range(2):
        read_each_tensor(mount / "shard", data)
    wait_until(lambda: cache_of(mount)["mapped_bytes"] == len(data))

    def is_evicted():
        """The kernel reports the last close some time after it has returned."""
        mount.ctl("evict", target)
        return cache_of(mount)["mapped_bytes"] == 0 and cached_bytes(mount.path) == 0

    wait_until(is_evicted)
    assert read_from_drive(mount, lambda: read_each_tensor(mount / "shard", data)) >= len(data)


@keeps_mapped_files
@pytest.mark.parametrize("files, size", [(1, 96 * MIB), (12, 8 * MIB)])
def test_the_pages_of_mapped_files_count_towards_a_fixed_cache(volume, files, size):
    mount, data = volume().start("--cache", "80M"), noise(size)
    for index in range(files):
        (mount / str(index)).write_bytes(data)
    for index in range(files):
        read_each_tensor(mount / str(index), data)
    wait_until(lambda: 20 * MIB < cached_bytes(mount.path) <= 40 * MIB)
    wait_until(lambda: cache_of(mount)["memory_bytes"] <= 80 * MIB and anonymous_memory(mount) < 64 * MIB)
    assert cache_of(mount)["peak_memory_bytes"] <= 80 * MIB
    # What a file's first open reads ahead is not kept.
    assert mount.stats()["mount"]["read_bytes"] <= files * (1.3 * size + 8 * MIB)


@keeps_mapped_files
@pytest.mark.parametrize("cache", [64, 128])
def test_dirty_blocks_make_room_for_the_pages_of_mapped_files(volume, cache):
    mount, data = volume().start("--cache", f"{cache}M", "--flush", "lazy"), noise(MIB) * cache
    (mount / "file").write_bytes(data)

    def keeps_half():
        """A mapping that ends before the drive has taken the dirty blocks keeps less."""
        read_each_tensor(mount / "file", data, len(data))
        return cache_of(mount)["mapped_bytes"] == len(data) // 2

    wait_until(keeps_half)
    wait_until(lambda: 0 < cached_bytes(mount.path) <= cache_of(mount)["mapped_bytes"])
    assert cache_of(mount)["peak_memory_bytes"] <= len(data)
    mount.stop()
    assert (mount.start() / "file").read_bytes() == data


@keeps_mapped_files
def test_a_full_cache_makes_room_while_the_mapped_file_is_still_open(volume):
    mount, data = volume().start("--cache", "128M"), noise(MIB) * 128
    (mount / "file").write_bytes(data)
    read_each_tensor(mount / "file", data[:MIB], MIB)
    with open(mount / "file", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        assert mapping[::4096] == data[::4096]
        wait_until(lambda: cache_of(mount)["mapped_bytes"] == 64 * MIB and anonymous_memory(mount) < 96 * MIB)
    wait_until(lambda: cached_bytes(mount.path) == 64 * MIB)
    assert cache_of(mount)["peak_memory_bytes"] == 128 * MIB


def half_kept_for_a_mapped_file(volume, other_bytes):
    mount, data = volume().start("--cache", "128M"), noise(MIB) * 64
    (mount / "directory").mkdir()
    (mount / "directory/other").write_bytes(noise(MIB) * (other_bytes // MIB))
    (mount / "mapped").write_bytes(data)
    for _ in range(2):
        read_each_tensor(mount / "mapped", data, len(data))
    wait_until(lambda: cache_of(mount)["mapped_bytes"] == cached_bytes(mount.path) == len(data))
    return mount


@keeps_mapped_files
@pytest.mark.parametrize("target", ["directory/other", "directory"])
@pytest.mark.parametrize("pinned, kept", [(8 * MIB, 64 * MIB), (48 * MIB, 32 * MIB), (64 * MIB, 0)])
def test_the_pages_of_mapped_files_give_way_to_pins_as_far_as_needed(volume, target, pinned, kept):
    mount = half_kept_for_a_mapped_file(volume, pinned)
    mount.ctl("pin", target)
    cache = cache_of(mount)
    assert (cache["pinned_bytes"], cache["mapped_bytes"]) == (pinned, kept) and cache["peak_memory_bytes"] <= 128 * MIB
    wait_until(lambda: cached_bytes(mount.path) == kept)


@keeps_mapped_files
@pytest.mark.parametrize("target", ["directory/other", "directory"])
def test_the_pages_of_mapped_files_outlast_a_refused_pin_and_do_not_shorten_a_prefetch(volume, target):
    mount = half_kept_for_a_mapped_file(volume, 65 * MIB)
    with Control(mount) as control:
        assert "at most half the cache, 64 MiB" in control.attempt(f"pin {target}")["message"]
        assert control.call(f"prefetch {target}")["bytes"] == 64 * MIB
    assert cache_of(mount)["mapped_bytes"] == cached_bytes(mount.path) == 64 * MIB


@keeps_mapped_files
def test_a_file_that_is_too_large_to_keep_whole_keeps_a_part_whatever_else_opens_it(mount):
    (mount / "file").write_bytes(data := noise(MIB) * 48)
    for number in range(20):
        with open(mount / "file", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            assert mapping[::4096] == data[::4096]
        open(mount / "file").close()
        wait_until(lambda number=number: cache_of(mount)["mapped_bytes"] == 32 * MIB or number == 0)
        wait_until(lambda number=number: cached_bytes(mount.path) == 32 * MIB or number == 0)
    with open(mount / "file", "r+b"):
        assert cache_of(mount)["mapped_bytes"] == 0
