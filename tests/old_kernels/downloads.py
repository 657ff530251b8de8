"""QEMU and the kernels, fetched into the tests' cache on first use."""

import fcntl
import lzma
import shutil
import sys
import tempfile
from pathlib import Path

from old_kernels import debian
from support.system import CACHE, run

HOME = CACHE / "kernels"
RELEASES = {"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie"}
TOOLS_RELEASE = "trixie"
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "nvme", "crc32c_generic", "ext4", "fuse", "loop")


def cached(name, fill):
    """A directory that `fill` makes once. It is never seen half made."""
    HOME.mkdir(parents=True, exist_ok=True)
    with open(HOME / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (HOME / name).exists():
            print(f"Fetching {name} into {HOME}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=HOME) as work:
                (Path(work) / name).mkdir()
                fill(Path(work) / name)
                (Path(work) / name).rename(HOME / name)
    return HOME / name


def tools():
    """The root of QEMU, busybox and kmod, with every library that they need."""
    packages = ("qemu-system-x86", "busybox-static", "kmod")
    return cached(f"tools-{TOOLS_RELEASE}", lambda root: debian.unpack(TOOLS_RELEASE, packages, root))


def tool(program, called=None):
    """The command for one of the tools. It uses their own loader, since this machine's C library may be older."""
    libraries = tools() / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, "--argv0", called or program]
    return [*loader, tools() / "usr/bin" / program]


def kernel(version):
    """A directory with `vmlinuz` and `modules`, whose names sort in loading order."""
    return cached(f"linux-{version}", lambda directory: fetch_kernel(version, directory))


def fetch_kernel(version, directory):
    root = directory.with_name("package")
    # The smaller cloud kernels have no 9p.
    debian.unpack(RELEASES[version], ["linux-image-amd64"], root, keep="linux-*")
    [image] = root.glob(f"boot/vmlinuz-{version}.*")
    shutil.copy(image, directory / "vmlinuz")
    (directory / "modules").mkdir()
    for index, module in enumerate(module_files(root, image.name.removeprefix("vmlinuz-"))):
        code = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
        (directory / f"modules/{index:02}-{module.name.removesuffix('.xz')}").write_bytes(code)


def module_files(root, kernel_release):
    """Those of `MODULES` that are not built in, each after what it depends on."""
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    run(*tool("kmod", "depmod"), "--basedir", root, kernel_release)
    options = ["--config", "/dev/null", "--dirname", root, "--set-version", kernel_release, "--show-depends", "--all"]
    steps = [line.split() for line in run(*tool("kmod", "modprobe"), *options, *MODULES).stdout.splitlines()]
    return list(dict.fromkeys(Path(step[1]) for step in steps if step[0] == "insmod"))
