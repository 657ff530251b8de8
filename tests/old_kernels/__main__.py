"""Runs pytest, or any command, as root in a guest, from the root of the repository.

The guest sees this machine's files, but keeps its changes to itself. It has no network.
TMPDIR is /run/drive0, ext4 on an NVMe drive. /run/drive1 is another, with the other sector size.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from old_kernels import debian
from old_kernels.downloads import RELEASES
from old_kernels.guest import SECTOR_SIZES, Guest
from old_kernels.guest_pytest import PYTEST

parser = argparse.ArgumentParser(
    "tests/old_kernels/run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--command", action="store_true", help="the arguments are a command, and not pytest's")
parser.add_argument("--sector-size", type=int, choices=SECTOR_SIZES, default=512, help="of the drive with TMPDIR")
parser.add_argument("--seconds", type=int, default=3600, help="when to kill the guest (default: %(default)s)")
parser.add_argument("kernel", choices=RELEASES)
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.arguments:
    parser.error("name the tests or the command to run")
if reason := debian.why_unusable():
    sys.exit(f"Cannot boot a guest: {reason}.")

with tempfile.TemporaryDirectory(prefix="spill", dir=os.environ.get("TMPDIR", "/var/tmp")) as home:
    command = options.arguments if options.command else [*PYTEST, *options.arguments]
    outcome = Guest(options.kernel, Path(home), options.sector_size).run(*command, seconds=options.seconds)
sys.exit(f"The guest {outcome.ending}." if outcome.status is None else outcome.status)
