"""A cache that sizes itself, in guests whose memory really runs out."""

import pytest

from old_kernels.downloads import RELEASES
from old_kernels.guest_pytest import complaints_of_pytest

pytestmark = pytest.mark.timeout(0)


@pytest.mark.long
@pytest.mark.parametrize("version", RELEASES)
def test_no_job_is_killed(new_guest, version):
    arguments, variables = ["tests/mount/test_memory_pressure.py", "-rP"], ["SPILLFS_MAY_EXHAUST_MEMORY=1"]
    if complaints := complaints_of_pytest(new_guest(version), arguments, 1800, variables):
        pytest.fail(complaints, pytrace=False)
