import pytest

from old_kernels import debian
from old_kernels.guest import Guest
from support.system import EMULATED


def pytest_runtest_setup(item):
    if EMULATED:
        pytest.skip("this is a guest already")
    if reason := debian.why_unusable():
        pytest.skip(reason)


@pytest.fixture
def new_guest(scratch):
    return lambda version, sector_size=512: Guest(version, scratch, sector_size)
