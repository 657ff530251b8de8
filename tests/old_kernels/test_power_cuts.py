"""Power cuts: SIGKILL to QEMU, then another boot on the same drives.

The guest loses its memory and its journals' open transactions. Whatever it had sent to a drive stays, flushed or not.
"""

import json
import sys

import pytest

from old_kernels.downloads import RELEASES
from old_kernels.guest import POWER_WAS_CUT
from old_kernels.power_cuts.scenarios import SCENARIOS

# Each download and each guest has a time-out of its own.
pytestmark = [pytest.mark.long, pytest.mark.timeout(0)]


# Each case has boots of its own, since one `fsync` commits the journal for every file on its drive.
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("flag", ["--no-checksum", "--checksum"], ids=["unchecked", "checksum"])
@pytest.mark.parametrize("version", RELEASES)
def test_a_power_cut_leaves_whole_files_or_eio(new_guest, version, stores, flag, scenario):
    guest = new_guest(version)

    def boot(phase):
        return guest.run(sys.executable, "-m", "old_kernels.power_cuts", phase, scenario, stores, flag, seconds=300)

    outcome = boot("before")
    assert outcome.ending == POWER_WAS_CUT, str(outcome)
    outcome = boot("after")
    assert outcome.status == 0, str(outcome)

    findings = json.loads((guest.exchange / "findings.json").read_text())
    files, (_, allowed) = findings["files"], SCENARIOS[scenario]
    print(files)
    forbidden = {name: files[name] for name in allowed if files[name] not in allowed[name]}
    assert not forbidden
    unreadable = sorted(name for name in files if files[name] == "EIO")
    for occasion, report in findings["checks"].items():
        assert report == {"damaged": unreadable, "status": 1 if unreadable else 0}, occasion
