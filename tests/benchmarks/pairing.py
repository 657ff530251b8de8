"""Paired runs, and the places that they run in."""

import contextlib
import ctypes
import json
import os
import re
import resource
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import spillfs

MIB = 1 << 20
SIZE = 1024 * MIB
CACHE = SIZE // 8
NOBODY = 65534


class Run(NamedTuple):
    bytes: int
    seconds: float
    #: Of the daemon.
    cpu_seconds: float = 0.0


def pair(candidate, baseline, rounds):
    """The candidate's speed to the baseline's, in each A-B-B-A round."""

    def speed(runs):
        return sum(run.bytes for run in runs) / sum(run.seconds for run in runs) / 1e9

    results = [(baseline(), candidate(), candidate(), baseline()) for _ in range(rounds)]
    ours, theirs = [runs[1:3] for runs in results], [runs[::3] for runs in results]
    ratios = [speed(a) / speed(b) for a, b in zip(ours, theirs, strict=True)]
    return {
        "ratios": ratios,
        "speed": statistics.median(map(speed, ours)),
        "baseline": statistics.median(map(speed, theirs)),
        "cpu_per_gb": statistics.median(run.cpu_seconds / run.bytes * 1e9 for runs in ours for run in runs),
    }


def run(*command, **options):
    return subprocess.run(
        [str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True, timeout=600, **options
    ).stdout


class Place:
    """A directory on the drive under test, or a mount over one."""

    def __init__(self, path, pid=None):
        self.path, self.pid = Path(path), pid

    def cpu_seconds(self):
        if self.pid is None:
            return 0.0
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)

    def make_cold(self):
        if self.pid is not None:
            spillfs.evict(self.path)
        for file in self.path.iterdir() if self.pid is None else ():
            descriptor = os.open(file, os.O_RDONLY)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)

    def clear(self):
        for file in filter(Path.is_file, self.path.iterdir()):
            file.unlink()
        os.sync()

    def filesystem_calls(self, work):
        """The daemon's calls on its stores' paths and descriptors, apart from the rings'."""
        with tempfile.NamedTemporaryFile("r") as log:
            command = ["strace", "-f", "-y", "-e", "trace=%file,%desc", "-o", log.name, "-p", str(self.pid)]
            with subprocess.Popen(command, stderr=subprocess.PIPE) as strace:
                strace.stderr.readline()
                work()
                strace.send_signal(signal.SIGINT)
            return len(re.findall(r"^\d+ +\w+\(.*/store\d", log.read(), re.MULTILINE))

    def timed(self, size, work):
        """`work` may give its own seconds, which leave out a program's start-up."""
        cpu, started = self.cpu_seconds(), time.perf_counter()
        seconds = work()
        return Run(
            size, seconds if isinstance(seconds, float) else time.perf_counter() - started, self.cpu_seconds() - cpu
        )


@contextlib.contextmanager
def ram_drive(*mkfs_options):
    """ext4 on a loop device in memory: a real O_DIRECT path whose speed repeats."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as image, tempfile.TemporaryDirectory() as drive:
        run("fallocate", "-l", "11G", image.name)
        extended = "nodiscard,lazy_itable_init=0,lazy_journal_init=0"
        run("mkfs.ext4", "-q", "-m0", "-E", extended, *mkfs_options, image.name)
        run("mount", "-o", "loop", image.name, drive)
        usual, tempfile.tempdir = tempfile.tempdir, drive
        try:
            yield
        finally:
            tempfile.tempdir = usual
            run("umount", "--lazy", drive)


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        yield Path(home)


@contextlib.contextmanager
def plain():
    with scratch() as home:
        yield Place(home)


@contextlib.contextmanager
def mounted(*flags, cache=CACHE, stores=1, unprivileged=False, learns=False):
    """Learning is off unless asked for: repeated passes would otherwise be served partly from the cache."""
    with scratch() as home:
        program, options = shutil.copy(shutil.which("spillfs"), home), {}
        if unprivileged:
            os.chown(home, NOBODY, NOBODY)
            limit = lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))  # noqa: E731
            options = {
                "user": NOBODY,
                "group": NOBODY,
                "extra_groups": [],
                "preexec_fn": limit,
                "stderr": subprocess.DEVNULL,
            }
        flags = [*flags, f"--cache={cache}", "--allow-other", *([] if learns else ["--no-learn"])]
        run(
            program,
            "mount",
            home / "mount",
            *(f"--store={home}/store{index}" for index in range(stores)),
            *flags,
            env={"HOME": home, "PATH": os.defpath},
            **options,
        )
        try:
            yield Place(home / "mount", spillfs.stats(home / "mount")["pid"])
        finally:
            spillfs.disconnect(home / "mount")
            run(program, "unmount", home / "mount")


@contextlib.contextmanager
def served_by(program, argument):
    """One of the daemons that show what FUSE itself allows."""
    with scratch() as mountpoint, subprocess.Popen([program, mountpoint, str(argument)]):
        try:
            while not os.path.ismount(mountpoint):
                time.sleep(0.05)
            yield Place(mountpoint)
        finally:
            run("umount", mountpoint)


FIO = ("--ioengine=io_uring", "--direct=1", "--iodepth=32", "--fixedbufs")
LIBAIO = ("--ioengine=libaio", "--direct=1", "--iodepth=8")
BLOCKING = ("--ioengine=psync",)


def fio(place, client, work, size=SIZE, jobs=1):
    """A callable for `pair`. `work` is "read", "reread", "overwrite" or "new"; writes end with fsync."""

    def once(direction, *extra):
        common = [
            "--name=file",
            "--bs=1M",
            f"--size={size // jobs}",
            f"--numjobs={jobs}",
            "--group_reporting",
            "--invalidate=0",
        ]
        command = [
            "fio",
            *common,
            f"--directory={place.path}",
            f"--rw={direction}",
            "--end_fsync=1",
            *extra,
            "--output-format=json",
        ]
        return json.loads(run(*command))["jobs"][0][direction]["runtime"] / 1e3

    def measured():
        if work == "new":
            place.clear()
            # Only the baseline that stands for the drive's limit preallocates.
            growing = () if client == FIO else ("--fallocate=none", "--create_on_open=1")
            return place.timed(size, lambda: once("write", *client, *growing))
        if not (place.path / f"file.{jobs - 1}.0").exists():
            once("write", *LIBAIO)
        if work != "reread":
            place.make_cold()
        return place.timed(size, lambda: once("write" if work == "overwrite" else "read", *client))

    return measured
