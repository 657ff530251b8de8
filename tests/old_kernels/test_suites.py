"""The tests of mounts and of the control file, on older kernels.

SPILLFS_GUEST_SELECTION, such as "-k agree", takes the place of each test's own selection.
"""

import os
import shlex

import pytest

from old_kernels.downloads import RELEASES
from old_kernels.guest import SECTOR_SIZES
from old_kernels.guest_pytest import complaints_of_pytest

# Each download and each guest has a time-out of its own.
pytestmark = pytest.mark.timeout(0)

DIRECTORIES = ("tests/mount", "tests/control")
ALL_BUT_SHEER_SCALE = "-k 'not test_100_000_files and not test_unread_refusals_of_many_sessions'"


def require_passes(guest, selection, seconds):
    arguments = [*DIRECTORIES, *shlex.split(os.environ.get("SPILLFS_GUEST_SELECTION", selection))]
    if complaints := complaints_of_pytest(guest, arguments, seconds):
        pytest.fail(complaints, pytrace=False)


def test_coherence_where_direct_writes_leave_cached_pages_alone(new_guest):
    """The page cache knows nothing of stripes, so those cases are left to the whole suites below."""
    require_passes(new_guest("6.1"), "-m coherence -k 'not striped'", seconds=900)


@pytest.mark.long
@pytest.mark.parametrize("sector_size", SECTOR_SIZES)
@pytest.mark.parametrize("version", RELEASES)
def test_mounts_and_the_control_file(new_guest, version, sector_size):
    require_passes(new_guest(version, sector_size), ALL_BUT_SHEER_SCALE, seconds=7200)


@pytest.mark.long
@pytest.mark.parametrize("version", RELEASES)
def test_jobs_and_containers(new_guest, version):
    files = [f"tests/jobs/test_{name}.py" for name in ("containers", "run", "scratch", "stuck_daemon", "unmount")]
    if complaints := complaints_of_pytest(new_guest(version), files, 3600):
        pytest.fail(complaints, pytrace=False)
