"""Runs in a guest, whose memory and control groups are the test's own. A full cache must get no job killed."""

import itertools
import mmap
import os
import signal
from pathlib import Path

import pytest

from support.system import EMULATED, MIB, noise, run, wait_until

pytestmark = [
    pytest.mark.skipif(
        not (EMULATED and os.environ.get("SPILLFS_MAY_EXHAUST_MEMORY")),
        reason="runs in the guest of tests/old_kernels/test_exhausted_memory.py",
    ),
    pytest.mark.timeout(300),
]
LIMIT, STEP = 512 * MIB, 8 * MIB
PIECE = noise(MIB)


@pytest.fixture(params=["cgroup2", "cgroup", "machine"], ids=["v2", "v1", "machine"])
def groups(request, scratch):
    """The directories of the daemon's group and the job's, whose parent has the limit. `None` without a limit."""
    if request.param == "machine":
        yield None, None
        return
    top, is_first_version = scratch / "cgroup", request.param == "cgroup"
    top.mkdir()
    options = ["-o", "memory"] if is_first_version else []
    run("mount", "-t", request.param, *options, "none", top)
    limited = top / "limited"
    made = [limited, limited / "daemon", limited / "job"]
    for group in made:
        if not is_first_version:
            (group.parent / "cgroup.subtree_control").write_text("+memory")
        group.mkdir()
        if is_first_version and group == limited:
            (group / "memory.use_hierarchy").write_text("1")
    (limited / ("memory.limit_in_bytes" if is_first_version else "memory.max")).write_text(str(LIMIT))
    yield made[1:]
    for group in reversed(made):
        wait_until(lambda group=group: run("rmdir", group, check=False).returncode == 0)
    if not is_first_version:
        (top / "cgroup.subtree_control").write_text("-memory")
    run("umount", top)


def start_in(group, mount, *flags):
    prefix = ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group) if group else ()
    return mount.start("--cache", "auto", "--no-checksum", *flags, prefix=prefix)


def take_memory(group, wanted):
    """How much a process got, at its fastest, before it had `wanted` or was killed."""
    progress = mmap.mmap(-1, 8)
    if not (pid := os.fork()):
        if group:
            (group / "cgroup.procs").write_text("0")
        Path("/proc/self/oom_score_adj").write_text("1000")
        taken = []
        for size in range(STEP, wanted + 1, STEP):
            taken.append(mmap.mmap(-1, STEP, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            progress[:] = size.to_bytes(8)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
    return int.from_bytes(progress)


def append(path, pieces):
    with open(path, "ab", buffering=0) as file:
        for index in range(file.tell() // MIB, file.tell() // MIB + pieces):
            file.write(index.to_bytes(8) + PIECE[8:])


def require_pieces(path, count):
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        buffer = mmap.mmap(-1, MIB)
        for index in range(count):
            assert file.readinto(buffer) == MIB and buffer[:] == index.to_bytes(8) + PIECE[8:], index


def cache_of(mount):
    return mount.stats()["cache"]


@pytest.mark.parametrize("daemon", ["running", "stopped"])
def test_a_job_gets_the_memory_of_a_full_cache(groups, volume, daemon):
    """A running daemon has dirty data too. A stopped one shows that the clean part needs nothing of the daemon."""
    mount = start_in(groups[0], volume(), "--flush", "lazy")
    append(mount / "file", 32)
    possible = take_memory(groups[1], 4096 * MIB)
    assert 300 * MIB < possible < (LIMIT if groups[1] else 2048 * MIB)
    append(mount / "file", pieces := possible // MIB)
    before = cache_of(mount)
    assert before["memory_bytes"] > 0.7 * possible and before["dirty_bytes"] > 0
    if daemon == "stopped":
        mount.ctl("flush", "file")
        wait_until(lambda: (cache := cache_of(mount))["offered_bytes"] == cache["memory_bytes"] - 32 * MIB)
        os.kill(mount.pid, signal.SIGSTOP)
    wanted = possible - 2 * STEP
    try:
        got = take_memory(groups[1], wanted)
    finally:
        os.kill(mount.pid, signal.SIGCONT)
    print(f"{got // MIB} MiB of {possible // MIB}, beside {before['memory_bytes'] // MIB} cached")
    assert got == wanted
    require_pieces(mount / "file", 32 + pieces)
    mount.stop()


@pytest.mark.parametrize("groups", ["cgroup2"], ids=["v2"], indirect=True)
def test_a_second_daemon_gets_its_share(groups, volume):
    first = start_in(groups[0], volume())
    append(first / "file", 450)
    second = start_in(groups[1], volume())
    append(second / "file", 450)
    for mount in itertools.islice(itertools.cycle([first, second]), 4):
        require_pieces(mount / "file", 450)
    smaller, larger = sorted(cache_of(mount)["memory_bytes"] for mount in (first, second))
    first.stop(), second.stop()
    assert 160 * MIB < smaller <= larger < 1.25 * smaller


@pytest.mark.parametrize("groups", ["cgroup2"], ids=["v2"], indirect=True)
def test_most_of_a_loop_over_more_than_the_memory_is_served_from_the_cache(groups, volume):
    """A page cache would read all of it from the drive. Nothing in a guest reclaims offered memory before it must."""
    mount = start_in(groups[0], volume())
    append(mount / "file", pieces := take_memory(groups[1], 4096 * MIB) * 3 // 2 // MIB)
    for _ in range(4):
        before = mount.drive_bytes("read")
        require_pieces(mount / "file", pieces)
    share = (mount.drive_bytes("read") - before) / (pieces * MIB)
    print(f"{share:.3f} of {pieces} MiB came from the drive")
    mount.stop()
    assert share <= 0.45
