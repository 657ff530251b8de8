"""Rust has no way to skip a test as it runs, so those that need more than a compiler are started from here."""

import os

import pytest

from support.system import REPOSITORY, needs_root, run


@needs_root
@pytest.mark.skipif(not os.environ.get("SPILLFS_TEST_CUFILE_DIR"), reason="SPILLFS_TEST_CUFILE_DIR is not set")
@pytest.mark.skipif(os.major(REPOSITORY.stat().st_dev) == 0, reason="the checkout is not on a block device")
@pytest.mark.timeout(1200)
def test_the_bindings_against_nvidias_library():
    done = run("cargo", "test", "--locked", "--lib", "real_cufile", "--", "--ignored", cwd=REPOSITORY, timeout=None)
    assert "ok. 2 passed" in done.stdout
