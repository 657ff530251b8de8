"""Paths, users and processes."""

import contextlib
import ctypes
import os
import pickle
import random
import re
import shutil
import stat
import subprocess
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("SPILLFS_TEST_CACHE", Path.home() / ".cache/spillfs-tests"))
KIB, MIB = 1 << 10, 1 << 20
NOBODY, STRANGER = 65534, 54321
EMULATED = os.environ.get("SPILLFS_EMULATED") == "1"
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
TIMEOUT_FACTOR = 5 if EMULATED else 1
LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.mmap.restype = ctypes.c_void_p

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change users or mount test drives")
striped_is_long = pytest.mark.parametrize(
    "stores", [1, pytest.param(3, marks=pytest.mark.long)], ids=["plain", "striped"]
)


def run(*command, check=True, timeout=100, **options):
    done = subprocess.run(
        [os.fspath(part) if isinstance(part, os.PathLike | bytes) else str(part) for part in command],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout and timeout * TIMEOUT_FACTOR,
        **options,
    )
    assert not check or done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def open_fuse_to_all(spare_directory):
    """Sets FUSE up for ordinary users as most distributions do. Call it only in a mount namespace of your own."""
    spare_directory.mkdir(exist_ok=True)
    run("mount", "-t", "tmpfs", "tmpfs", spare_directory)
    os.mknod(spare_directory / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
    (spare_directory / "fuse").chmod(0o666)
    (spare_directory / "fuse.conf").write_text("user_allow_other\n")
    run("mount", "--bind", spare_directory / "fuse", "/dev/fuse")
    run("mount", "--bind", spare_directory / "fuse.conf", "/etc/fuse.conf")
    run("umount", spare_directory)


def conda_package(specification):
    """The directory of an environment that has it, from conda-forge."""
    if shutil.which("micromamba") is None:
        pytest.skip(f"needs micromamba, to install {specification}")
    home = CACHE / f"conda-{specification}"
    if not (home / "installed").exists():
        run("micromamba", "create", "-y", "-q", "-p", home, "-c", "conda-forge", specification, timeout=800)
        (home / "installed").touch()
    return home


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds * TIMEOUT_FACTOR
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def errno_of(action, *arguments, **options):
    """The errno that `action` fails with, or None."""
    try:
        action(*arguments, **options)
    except OSError as error:
        return error.errno
    return None


class Child:
    """Runs a function in a forked process, optionally as another user."""

    def __init__(self, function, user=None, groups=()):
        self.pipe, writer = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(writer)
            return
        try:
            if user is not None:
                os.setgroups(groups)
                os.setgid(user)
                os.setuid(user)
                LIBC.prctl(4, 1, 0, 0, 0)  # dumpable, as after an ordinary login
            outcome = (function(), None)
        except BaseException as error:
            outcome = (None, error if isinstance(error, OSError | AssertionError) else AssertionError(repr(error)))
        try:
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)

    def result(self):
        with open(self.pipe, "rb") as pipe:
            pickled = pipe.read()
        os.waitpid(self.pid, 0)
        value, error = pickle.loads(pickled)
        if error:
            raise error
        return value

    def kill(self):
        os.kill(self.pid, 9)
        os.waitpid(self.pid, 0)
        os.close(self.pipe)


def as_user(user, function, groups=()):
    return function() if user is None else Child(function, user, groups).result()


def cached_bytes(directory):
    """How much of the files below `directory` is in the page cache."""
    files = [path for path in Path(directory).rglob("*") if path.is_file()]
    sizes = run("fincore", "--bytes", "--noheadings", "--output", "RES", *files).stdout.split() if files else []
    return sum(map(int, sizes))


@contextlib.contextmanager
def fusectl_at(path):
    run("mount", "-t", "fusectl", "fusectl", path)
    yield Path(path)
    run("umount", path)
