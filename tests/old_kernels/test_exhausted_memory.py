"""A cache that sizes itself, in guests whose memory really runs out."""

import pytest

from old_kernels.downloads import RELEASES
from old_kernels.guest_pytest import complaints_of_pytest

pytestmark = pytest.mark.timeout(0)


@pytest.mark.long
@pytest.mark.parametrize(
    "version, selection", [*((version, "not v1") for version in RELEASES), ("5.10", "v1"), ("6.1", "v1")]
)
def test_no_job_is_killed(new_guest, version, selection):
    """A boot can use only one version of the memory controller, and Debian's 6.12 has only the second."""
    arguments = ["tests/mount/test_memory_pressure.py", "-k", selection, "-rP"]
    variables = ["SPILLFS_MAY_EXHAUST_MEMORY=1"]
    if complaints := complaints_of_pytest(new_guest(version), arguments, 1800, variables):
        pytest.fail(complaints, pytrace=False)
