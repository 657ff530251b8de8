"""Both ways to install, outside the checkout, with neither torch nor DeepSpeed."""

import os
import platform
import sys
import zipfile

import pytest

from support.system import CACHE, REPOSITORY, conda_package, needs_root, run

PROGRAM = """
import importlib.resources, sys, spillfs, spillfs.aio, spillfs.deepspeed
assert spillfs.__file__.startswith(sys.prefix) and (importlib.resources.files("spillfs") / "py.typed").is_file()
with spillfs.mount("mount", "store", cache="8M") as mount:
    print(spillfs.write(mount / "file", spillfs.default_pool().allocate(1 << 20)).route, "torch" in sys.modules)
"""
# An unoptimised build in a cached directory: these test the packaging.
BUILDING = {"CARGO_TARGET_DIR": str(CACHE / "install-target"), "MATURIN_PEP517_ARGS": "--profile dev"}

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def wheel(workspace):
    script = REPOSITORY / "mount-scripts/build-wheel.sh"
    return run(script, workspace, "--profile", "dev", env=os.environ | BUILDING, timeout=1000).stdout.strip()


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_pip_install(request, scratch, source):
    if source == "git" and not (REPOSITORY / ".git").exists():
        pytest.skip("this is not a git checkout")
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    run(sys.executable, "-m", "venv", scratch / "venv")
    run(scratch / "venv/bin/pip", "install", requirement, cwd=scratch, env=os.environ | BUILDING, timeout=1000)
    plain = {"PATH": "/usr/bin:/bin", "HOME": str(scratch)}
    assert run(scratch / "venv/bin/python", "-c", PROGRAM, cwd=scratch, env=plain).stdout == "zero-copy False\n"


@needs_root
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the older C library is fetched for x86_64")
def test_the_wheel_runs_on_glibc_2_28(wheel, scratch):
    assert wheel.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        program = archive.extract(
            next(name for name in archive.namelist() if name.endswith("scripts/spillfs")), scratch
        )
    os.chmod(program, 0o755)
    libraries = conda_package("sysroot_linux-64=2.28") / "x86_64-conda-linux-gnu/sysroot/lib64"
    assert (libraries / "libc.so.6").resolve().name == "libc-2.28.so"
    # From here on only programs that run on the older library can start.
    older = 'mount --bind "$0/ld-2.28.so" /lib64/ld-linux-x86-64.so.2 && LD_LIBRARY_PATH=$0 exec "$@"'
    flags = ("--mountpoint", scratch / "mnt", "--store", scratch / "store", "--cache", "8M")
    job = (program, "ctl", scratch / "mnt", "hello")
    done = run("unshare", "--mount", "sh", "-c", older, libraries, program, "run", *flags, "--", *job)
    assert done.stdout.startswith("ok version=1")
