"""A daemon that ends while the kernel is writing mapped pages back through it."""

import contextlib
import faulthandler
import mmap
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.control import Control
from support.system import (
    EMULATED,
    LIBC,
    MIB,
    NOBODY,
    REPOSITORY,
    Child,
    as_user,
    errno_of,
    fusectl_at,
    is_running,
    needs_root,
    run,
    wait_until,
)

pytestmark = needs_root
SIZE = 8 * MIB
FUSECTL = "/sys/fs/fuse/connections"


def live_threads(pid):
    """The name and state of each."""
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, rest = path.read_text().split("(", 1)[1].rsplit(") ", 1)
            found.append((name, rest[0]))
    return [(name, state) for name, state in found if state not in "ZX"]


def keep_writing_back(path):
    """A transfer first collects what was written through a mapping."""
    faulthandler.disable()
    descriptor = os.open(path / "mapped", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, SIZE)
    pages, control = mmap.mmap(descriptor, SIZE), Control(path)
    buffer, _ = control.register(SIZE)
    while True:
        pages[::4096] = b"x" * (SIZE // 4096)
        control.call(f"read mapped buffer={buffer}")


class MappedWriter:
    def __init__(self, path, daemon, user=None):
        self.daemon, self.connection = daemon, os.minor(path.stat().st_dev)
        if EMULATED:
            # Older kernels let a new mount have so few dirty pages that their write-back is too brief to catch.
            for setting in ("max_ratio", "min_ratio"):
                Path(f"/sys/class/bdi/0:{self.connection}/{setting}").write_text("50")
        self.child = Child(lambda: keep_writing_back(path), user)
        # Until it has its files open, detaching the mount would send it to the bare directory.
        wait_until(self.is_in_write_back)

    def is_in_write_back(self):
        return (f"notify-{self.connection}", "D") in live_threads(self.daemon)

    def stop_daemon_in_write_back(self):
        def is_caught():
            os.kill(self.daemon, signal.SIGCONT)
            wait_until(self.is_in_write_back)
            os.kill(self.daemon, signal.SIGSTOP)
            wait_until(lambda: all(state in "TD" for _, state in live_threads(self.daemon)))
            time.sleep(0.1)
            return self.is_in_write_back()

        wait_until(is_caught)

    def kill_daemon_in_write_back(self):
        self.stop_daemon_in_write_back()
        os.kill(self.daemon, signal.SIGKILL)
        wait_until(lambda: len(live_threads(self.daemon)) <= 1)

    def crash_daemon_in_write_back(self):
        """By the signal of a panic, for which the kernel gathers the threads to dump core."""
        resource.prlimit(self.daemon, resource.RLIMIT_CORE, (0, 0))
        self.stop_daemon_in_write_back()
        # Each thread then takes one before it can serve a request.
        for thread in os.listdir(f"/proc/{self.daemon}/task"):
            LIBC.tgkill(self.daemon, int(thread), signal.SIGABRT)
        os.kill(self.daemon, signal.SIGCONT)
        wait_until(self.is_dumping_core)

    def is_dumping_core(self):
        return "CoreDumping:\t1" in Path(f"/proc/{self.daemon}/status").read_text()

    def has_ended_with_daemon(self):
        return wait_until(lambda: not live_threads(self.daemon) and not live_threads(self.child.pid))


@pytest.fixture
def mapped_writer(volume, jobs, scratch):
    """It depends on what makes mounts so that it aborts their connections before they are taken down."""
    made = []

    def make(*arguments):
        made.append(MappedWriter(*arguments))
        return made[-1]

    (scratch / "fusectl").mkdir()
    with fusectl_at(scratch / "fusectl") as connections:
        yield make
        for writer in made:
            # The number of a connection that has ended may be another mount's by now.
            if is_running(writer.daemon) and not writer.is_dumping_core():
                os.kill(writer.daemon, signal.SIGCONT)
            elif live_threads(writer.daemon):
                errno_of((connections / str(writer.connection) / "abort").write_text, "1")
            writer.child.kill()


@pytest.mark.parametrize("user", [None, NOBODY], ids=["root", "unprivileged"])
@pytest.mark.parametrize("command", ["mount", "unmount"])
def test_mount_and_unmount_end_it(volume, mapped_writer, command, user):
    mount = volume(user=user).start("--allow-other")
    as_user(user, lambda: (mount / "kept").write_bytes(b"kept"))
    writer, mount.pid = mapped_writer(mount.path, mount.pid, user), None
    writer.kill_daemon_in_write_back()
    assert live_threads(writer.daemon)
    with fusectl_at(FUSECTL) if user else contextlib.nullcontext():
        if command == "unmount":
            mount.command("unmount", mount.path, timeout=20)
            assert not mount.is_mounted()
        mount.start(timeout=20)
    assert writer.has_ended_with_daemon() and as_user(user, (mount / "kept").read_bytes) == b"kept"


@pytest.fixture
def abandoned(volume, mapped_writer):
    """A mount whose daemon the test is to end, and its writer."""
    mount = volume().start()
    writer, mount.pid = mapped_writer(mount.path, mount.pid), None
    return mount, writer


def test_mount_ends_one_that_crashed(abandoned):
    mount, writer = abandoned
    writer.crash_daemon_in_write_back()
    mount.start(timeout=20)
    assert writer.has_ended_with_daemon()


def test_root_ends_one_whose_mount_is_detached(abandoned):
    mount, writer = abandoned
    run("umount", "--lazy", mount.path)
    writer.kill_daemon_in_write_back()
    mount.start(timeout=20)
    assert writer.has_ended_with_daemon()


@pytest.mark.parametrize("way", ["stats", "check", "python", "fstab"])
def test_other_ways_in_end_it(abandoned, binary, way):
    mount, writer = abandoned
    writer.kill_daemon_in_write_back()
    (store,) = mount.stores
    command = {
        "stats": (binary, "stats", mount.path),
        "check": (binary, "check", "--store", store),
        "python": (sys.executable, "-c", "import spillfs, sys; spillfs.mount(*sys.argv[1:])", mount.path, store),
        "fstab": (REPOSITORY / "mount-scripts/mount.spillfs", store, mount.path),
    }[way]
    paths = {"PATH": f"{binary.parent}:{os.environ['PATH']}", "PYTHONPATH": str(REPOSITORY / "python")}
    done = run(*command, check=False, timeout=30, env=os.environ | paths)
    assert writer.has_ended_with_daemon()
    if way in ("python", "fstab"):
        assert done.returncode == 0, done.stderr
        mount.command("unmount", mount.path)


def test_an_unmount_that_is_waiting_already_ends_it(abandoned, binary):
    mount, writer = abandoned
    writer.stop_daemon_in_write_back()
    unmount = subprocess.Popen([binary, "unmount", "--force", mount.path])
    wait_until(lambda: len(live_threads(unmount.pid)) > 1)
    os.kill(writer.daemon, signal.SIGKILL)
    unmount.wait(20)
    assert writer.has_ended_with_daemon() and not mount.is_mounted()


@pytest.mark.parametrize("end", [MappedWriter.kill_daemon_in_write_back, MappedWriter.crash_daemon_in_write_back])
def test_a_job_gets_errors_and_leaves_nothing(jobs, mapped_writer, end):
    task = jobs.start().ready()
    writer = mapped_writer(task.path, task.daemon)
    end(writer)
    assert writer.has_ended_with_daemon()
    assert task.finish("5") == 5 and jobs.leftovers() == []


@pytest.mark.parametrize("same_mountpoint", [False, True])
def test_the_next_run_ends_it(jobs, mapped_writer, same_mountpoint):
    flags = ("--mountpoint", jobs.home / "mnt") if same_mountpoint else ()
    task = jobs.start(*flags).ready()
    writer = mapped_writer(task.path, task.daemon)
    task.process.send_signal(signal.SIGSTOP)
    writer.kill_daemon_in_write_back()
    os.killpg(task.process.pid, signal.SIGKILL)
    assert live_threads(writer.daemon)
    assert jobs.run(*flags, command=("true",)).status == 0
    assert writer.has_ended_with_daemon() and jobs.leftovers() == []


def test_a_daemon_that_is_only_stopped_is_left_alone(volume, mapped_writer):
    mount = volume().start()
    writer = mapped_writer(mount.path, mount.pid)
    writer.stop_daemon_in_write_back()
    volume().start().stop()
    os.kill(mount.pid, signal.SIGCONT)
    assert mount.stats()["pid"] == mount.pid and is_running(writer.child.pid)


def test_sigterm_leaves_no_thread_behind(volume, mapped_writer):
    mount = volume().start("--scratch")
    writer, mount.pid = mapped_writer(mount.path, mount.pid), None
    wait_until(writer.is_in_write_back)
    os.kill(writer.daemon, signal.SIGTERM)
    assert writer.has_ended_with_daemon()
