"""Engine options, fallbacks, and what the cache does for plain I/O."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.control import Control
from support.system import KERNEL, KIB, MIB, NOBODY, as_user, cached_bytes, needs_root, noise, run, striped_is_long

DATA = noise(8 * MIB + 777)
NO_IO_URING = """
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **command) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    struct sock_fprog program = {4, rules};
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) || execv(command[1], command + 1);
}
"""


def round_trip(mount):
    as_user(mount.user, lambda: (mount / "file").write_bytes(DATA))
    mount.ctl("evict", "file")
    assert as_user(mount.user, (mount / "file").read_bytes) == DATA
    return mount.stats()


def engine_after_a_transfer(volume, *flags):
    mount = volume().start("--block-size", "64K", "--io-threads", "1", "--queue-depth", "8", *flags)
    with Control(mount) as control:
        buffer, _memory = control.register(8 * MIB)
        control.call(f"write file buffer={buffer}")
    return mount.stats()["engine"]


def test_submission_and_completion_options_change_behaviour(volume):
    usual, single = engine_after_a_transfer(volume), engine_after_a_transfer(volume, "--single-submit")
    sequential = engine_after_a_transfer(volume, "--sequential")
    assert [engine["completion_latency"]["count"] for engine in (usual, single, sequential)] == [128] * 3
    assert single["submit_latency"]["count"] == 128 > usual["submit_latency"]["count"]
    assert (sequential["submit_latency"]["count"], sequential["overlapped_submits"]) == (16, 0)
    assert usual["peak_in_flight"] == 8


def cached_in_stores(mount):
    """Bytes in the page cache: of everything but the checksums, and of those."""
    sums = cached_bytes(mount.stores[0] / "data/sums")
    return sum(cached_bytes(store / "data") for store in mount.stores) - sums, sums


def test_each_thread_has_a_ring(volume):
    mount = volume().start("--io-threads", "5", "--queue-depth", "1")
    assert round_trip(mount)["engine"]["peak_in_flight"] == 1
    assert run("ps", "-T", "-o", "comm=", "-p", mount.pid).stdout.count("ring-") == 5


@pytest.mark.parametrize("checksum", ["--checksum", "--no-checksum"])
def test_validate_checks_every_byte_and_leaves_no_pages(volume, stores, checksum):
    mount = volume(stores).start("--validate", checksum)
    assert round_trip(mount)["engine"]["validated_bytes"] >= 2 * len(DATA)
    data, sums = cached_in_stores(mount)
    assert data <= 4096 * stores and sums <= (len(DATA) // 1024 + 4096 if checksum == "--checksum" else 0)


@needs_root
def test_by_default_every_fast_path_is_in_use(mount):
    stats = round_trip(mount)
    modes = [stats["modes"][name] for name in ("engine", "direct_io", "registered_buffers", "memory_locked")]
    assert modes == ["io_uring", True, True, True]
    assert ["Linux 6.6" in notice for notice in stats["notices"]] == ([True] if KERNEL < (6, 6) else [])
    assert stats["mount"]["read_bytes"] == stats["mount"]["written_bytes"] == len(DATA)


@needs_root
def test_threads_stand_in_where_io_uring_is_blocked(volume, scratch):
    run("gcc", "-x", "c", "-o", scratch / "no-io-uring", "-", input=NO_IO_URING)
    mount = volume().start(prefix=[scratch / "no-io-uring"])
    assert round_trip(mount)["modes"]["engine"] == "threads"
    assert mount.started.stderr.count("seccomp") == 1


@needs_root
@pytest.mark.parametrize("flags", [(), ("--no-checksum",)])
def test_a_store_that_refuses_o_direct_and_xattrs_still_works(volume, drive, stores, flags):
    mount = volume([drive(kind="ramfs") for _ in range(stores)]).start(*flags)
    assert not round_trip(mount)["modes"]["direct_io"]
    assert mount.started.stderr.count("refuses O_DIRECT") == stores
    with open(mount / "torn", "wb", buffering=0) as torn, pytest.raises(OSError):
        torn.write(b"never closed")
        mount.kill()
        torn.close()
    assert (mount.start() / "file").read_bytes() == DATA
    with pytest.raises(OSError, match="Input/output"):
        (mount / "torn").read_bytes()


@needs_root
def test_memory_that_cannot_be_locked_keeps_io_uring(volume):
    mount = volume(user=NOBODY).start(limits={resource.RLIMIT_MEMLOCK: 8 * MIB})
    modes = round_trip(mount)["modes"]
    assert (modes["engine"], modes["registered_buffers"], modes["memory_locked"]) == ("io_uring", False, False)
    assert "ulimit -l" in mount.started.stderr


def test_read_ahead_follows_several_readers_on_one_descriptor(volume, stores):
    mount = volume(stores).start("--no-learn")
    data = noise(48 * MIB)
    (mount / "file").write_bytes(data)
    mount.ctl("evict", "file")
    with open(mount / "file", "rb") as file:
        for step in range(0, 16 * MIB, 256 * KIB):
            for offset in range(step, 48 * MIB, 16 * MIB):
                assert os.pread(file.fileno(), 256 * KIB, offset) == data[offset : offset + 256 * KIB]
    assert mount.stats()["cache"]["prefetch_used_bytes"] >= 40 * MIB


def test_random_reads_fetch_no_more_than_they_need(mount):
    (mount / "file").write_bytes(DATA)
    mount.ctl("evict", "file")
    with open(mount / "file", "rb") as file:
        # Before Linux 6.6 the kernel would read ahead by itself.
        if KERNEL < (6, 6):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for page in range(100):
            os.pread(file.fileno(), 100, page * 977 % 2000 * 4096)
    assert mount.drive_bytes("read") == 100 * 4096


def test_small_files_take_small_buffers(mount):
    for index in range(200):
        (mount / str(index)).write_bytes(b"small")
    assert mount.stats()["cache"]["used_bytes"] == 200 * 4096


@pytest.mark.long
def test_a_larger_cache_holds_more_small_files(volume):
    mount = volume().start("--cache", "128M")
    most = 16_384 + 128 * MIB // (64 << 10)
    for index in range(most + 100):
        (mount / str(index)).write_bytes(b"small")
    assert mount.stats()["cache"]["used_bytes"] == most * 4096


@pytest.mark.parametrize("checksum", ["--checksum", "--no-checksum"])
def test_data_ten_times_the_cache_with_500_files_open_stays_in_bounds(volume, stores, checksum):
    mount = volume(stores).start("--cache", "32M", checksum, limits={resource.RLIMIT_NOFILE: 1024})
    files = [os.open(mount / str(index), os.O_RDWR | os.O_CREAT) for index in range(500)]
    piece = 168_001

    def exercise(part):
        for step in range(4):
            for index in range(part, 500, 4):
                os.write(files[index], memoryview(DATA)[index + step * piece :][:piece])
        for index in range(part, 500, 4):
            assert os.pread(files[index], MIB, 0) == DATA[index : index + 4 * piece]

    with ThreadPoolExecutor() as pool:
        list(pool.map(exercise, range(4)))
    assert cached_bytes(mount.path) == 0
    for descriptor in files:
        os.close(descriptor)
    data, sums = cached_in_stores(mount)
    assert data < MIB and sums <= (500 * 4096 if checksum == "--checksum" else 0)
    assert mount.memory() < (32 + 128) * MIB


@pytest.mark.timeout(400)
@striped_is_long
def test_100_000_files_under_a_limit_of_1024_descriptors(volume, stores):
    limits = {resource.RLIMIT_NOFILE: 1024}
    mount = volume(stores).start("--cache", "32M", limits=limits)

    def fill(directory):
        (mount / str(directory)).mkdir()
        for index in range(50):
            descriptor = os.open(f"{mount.path}/{directory}/{index}", os.O_WRONLY | os.O_CREAT)
            os.write(descriptor, b"%4096d" % directory if index % 10 == 0 else b"")
            os.close(descriptor)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(2000)))
    assert mount.memory() < (32 + 128) * MIB
    mount.kill()
    mount.start(limits=limits)
    assert len(run("find", mount.path, "-type", "f", "-printf", ".").stdout) == 100_000
    assert [int((mount / f"{directory}/20").read_bytes()) for directory in range(2000)] == list(range(2000))
