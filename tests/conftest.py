import itertools
import os
import re
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest

from support.cuda import Double
from support.jobs import Jobs
from support.mounts import Mount
from support.system import LIBC, REPOSITORY, TIMEOUT_FACTOR, is_running, open_fuse_to_all, run

pytest_plugins = ["support.journal"]

CLONE_NEWNS = 0x20000
MKFS_OPTIONS = {"ext4": ("-b", "4096", "-I", "256", "-m", "0"), "xfs": (), "btrfs": ()}


def pytest_configure():
    """As root, work in a mount namespace of our own, which takes every test mount with it."""
    if os.geteuid() == 0:
        assert LIBC.unshare(CLONE_NEWNS) == 0, "cannot make a mount namespace"
        run("mount", "--make-rprivate", "/")
    os.umask(0o022)
    # Many tests kill a daemon for good.
    os.environ["SPILLFS_RESTART_TIMEOUT"] = "0"
    restore_signals()


def restore_signals():
    """A script's `&` and `nohup` leave signals ignored, which every child would inherit."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_IGN:
            # pytest still outlives the signal, but a handler does not outlive exec.
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(config, items):
    """Gives every test its time-out as a marker, scaled for this machine."""
    default = config.getoption("timeout")
    if default is None:
        default = float(config.getini("timeout"))
    for item in items:
        marker = item.get_closest_marker("timeout") or pytest.mark.timeout(default).mark
        item.add_marker(pytest.mark.timeout(marker.args[0] * TIMEOUT_FACTOR, **marker.kwargs), append=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and os.environ.get("SPILLFS_LONG") != "1":
        pytest.skip("runs only under tests/run --long")


@pytest.fixture(scope="session", autouse=True)
def no_litter_from_openmp():
    """Once torch is loaded, its OpenMP runtime leaves a file behind for every fork."""
    before = set(Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*"))
    yield
    for path in set(Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*")) - before:
        if not is_running(int(path.name.split("_")[-2])):
            path.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def workspace():
    """A directory on a real filesystem that other users can reach."""
    path = Path(tempfile.mkdtemp(prefix="spill", dir=os.environ.get("TMPDIR", "/var/tmp")))
    path.chmod(0o755)
    if os.geteuid() == 0:
        open_fuse_to_all(path / "devices")
    yield path
    run("rm", "-rf", "--one-file-system", path, check=False)


@pytest.fixture(scope="session")
def binary(workspace):
    """The program under test, also first on PATH."""
    (workspace / "bin").mkdir()
    os.environ["PATH"] = f"{workspace / 'bin'}:{os.environ['PATH']}"
    return Path(shutil.copy(os.environ.get("SPILLFS_BINARY") or release_build(), workspace / "bin/spillfs"))


def release_build():
    """Tests that pass on an old build would say nothing about the source."""
    program, advice = REPOSITORY / "target/release/spillfs", "use tests/run, or run `cargo build --release` first"
    if not program.exists():
        pytest.exit(f"{program} is missing; {advice}", returncode=2)
    # Cargo lists the sources here, as a rule for make.
    for source in re.split(r"(?<!\\) ", program.with_suffix(".d").read_text().strip())[1:]:
        source = Path(source.replace("\\ ", " "))
        if not source.exists() or source.stat().st_mtime > program.stat().st_mtime:
            pytest.exit(f"{source} has changed since the last build; {advice}", returncode=2)
    return program


@pytest.fixture
def scratch(workspace):
    # Short, since the path of a socket has at most 107 bytes.
    path = Path(tempfile.mkdtemp(prefix="", dir=workspace))
    path.chmod(0o755)
    yield path
    run("rm", "-rf", "--one-file-system", path, check=False)


@pytest.fixture
def drive(scratch):
    """Mounts a small filesystem on a loop device, or one that needs no device."""
    mounted = []

    def make(size="32M", kind="ext4", within=scratch):
        path = scratch / f"drive{len(mounted)}"
        path.mkdir()
        if kind in MKFS_OPTIONS:
            if shutil.which("modprobe"):
                run("modprobe", kind, check=False)
            if f"\t{kind}\n" not in Path("/proc/filesystems").read_text():
                pytest.skip(f"this kernel has no {kind}")
            run("truncate", "-s", size, image := within / f"{path.name}.img")
            run(f"mkfs.{kind}", "-q", *MKFS_OPTIONS[kind], image)
            run("mount", "-o", "loop", image, path)
        else:
            run("mount", "-t", kind, kind, path)
        mounted.append(path)
        return path

    yield make
    for path in mounted:
        run("umount", "-l", path, check=False)


@pytest.fixture
def volume(request, binary, scratch):
    """Makes `Mount` objects that are not started yet."""
    made, numbers = [], itertools.count()

    def make(stores=1, user=None):
        made.append(Mount(binary, scratch / f"v{next(numbers)}", stores, user))
        return made[-1]

    def unblock():
        # A call into a stuck mount ignores the time-out's signal, and returns only when the daemon dies.
        for mount in made:
            if mount.pid:
                os.kill(mount.pid, 9)

    seconds = request.node.get_closest_marker("timeout").args[0]
    watchdog = threading.Timer(seconds + 5 * TIMEOUT_FACTOR, unblock)
    if seconds:
        watchdog.start()
    yield make
    watchdog.cancel()
    for mount in made:
        mount.discard()


@pytest.fixture
def jobs(binary, scratch):
    """Starts `spillfs run`."""
    made = Jobs(binary, scratch / "jobs")
    yield made
    made.discard()


@pytest.fixture
def mount(volume):
    """A running mount on one store."""
    return volume().start()


@pytest.fixture(params=[1, 3], ids=["plain", "striped"])
def stores(request):
    return request.param


@pytest.fixture
def any_mount(volume, stores):
    """A running mount of each layout."""
    return volume(stores).start()


@pytest.fixture(scope="session")
def built_double(workspace):
    run(REPOSITORY / "tests/cuda_double/build.sh", workspace / "double")
    return workspace / "double"


@pytest.fixture
def double(built_double, scratch):
    """The CUDA double, none of whose rules may be broken."""
    double = Double(built_double, scratch / "cuda")
    yield double
    assert not (double.directory / "violations").exists(), (double.directory / "violations").read_text()
