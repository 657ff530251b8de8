"""Both ways to install, outside the checkout, with neither torch nor DeepSpeed."""

import os
import sys

import pytest

from support.system import CACHE, REPOSITORY, run

PROGRAM = """
import importlib.resources, sys, spillfs, spillfs.aio, spillfs.deepspeed
assert spillfs.__file__.startswith(sys.prefix) and (importlib.resources.files("spillfs") / "py.typed").is_file()
with spillfs.mount("mount", "store", cache="8M") as mount:
    print(spillfs.write(mount / "file", spillfs.default_pool().allocate(1 << 20)).route, "torch" in sys.modules)
"""


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install(scratch, source):
    # An unoptimised build in a cached directory: this tests the packaging.
    building = os.environ | {"CARGO_TARGET_DIR": str(CACHE / "install-target"), "MATURIN_PEP517_ARGS": "--profile dev"}
    if source == "wheel":
        run(sys.executable, "-m", "maturin", "build", "--out", scratch, cwd=REPOSITORY, env=building, timeout=1000)
        (requirement,) = scratch.glob("*.whl")
    elif (REPOSITORY / ".git").exists():
        requirement = f"git+{REPOSITORY.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", scratch / "venv")
    run(scratch / "venv/bin/pip", "install", requirement, cwd=scratch, env=building, timeout=1000)
    plain = {"PATH": "/usr/bin:/bin", "HOME": str(scratch)}
    assert run(scratch / "venv/bin/python", "-c", PROGRAM, cwd=scratch, env=plain).stdout == "zero-copy False\n"
