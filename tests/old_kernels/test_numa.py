"""Placement on emulated NUMA nodes, and hugetlb buffers, which need a kernel's own settings changed."""

import pytest

from old_kernels.guest import Guest
from old_kernels.guest_pytest import complaints_of_pytest


@pytest.mark.long
@pytest.mark.timeout(0)
def test_two_numa_nodes(scratch):
    guest = Guest("6.12", scratch, has_a_node_a_drive=True)
    if complaints := complaints_of_pytest(guest, ["tests/mount/test_placement.py"], 600):
        pytest.fail(complaints, pytrace=False)
