"""pjdfstest and fsx."""

import re

import pytest

from support.system import CACHE, NOBODY, needs_root, run

PJDFSTEST_SETTINGS = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.012
allow_remount = false
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"], ["bin", "bin"]]
"""
FSX_SETTINGS = """
flen = 5000000
[opsize]
max = 1500000
[weights]
close_open = 2
read = 10
write = 10
mapread = 5
mapwrite = 5
invalidate = 1
truncate = 3
fsync = 0.3
fdatasync = 0.3
posix_fallocate = 2
punch_hole = 2
sendfile = 2
posix_fadvise = 1
copy_file_range = 2
"""


def passing_cases(directory, scratch):
    (scratch / "pjdfstest.toml").write_text(PJDFSTEST_SETTINGS)
    command = [CACHE / "tools/bin/pjdfstest", "-c", scratch / "pjdfstest.toml", "-p", directory, "-s", "/dev/shm"]
    output = run(*command, check=False, timeout=60, cwd=directory).stdout
    return set(re.findall(r"^(\S+)\s+ok$", output, re.MULTILINE)), output


@pytest.fixture(scope="module")
def on_ext4():
    return {}


@needs_root
def test_pjdfstest_passes_whatever_passes_on_ext4(volume, stores, drive, scratch, on_ext4):
    if not on_ext4:
        on_ext4["cases"] = {case for case in passing_cases(drive("64M"), scratch)[0] if "link_count_max" not in case}
    assert len(on_ext4["cases"]) >= 382
    passed, output = passing_cases(volume(stores).start("--allow-other").path, scratch)
    assert not on_ext4["cases"] - passed, re.findall(r".*FAILED\n.*", output)


@pytest.mark.parametrize(
    "flags, user",
    [
        ((), None),
        (("--cache", "256K", "--block-size", "64K", "--checksum", "--flush", "lazy"), None),
        (("--page-cache", "--validate"), None),
        pytest.param(("--allow-other", "--cache", "4M"), NOBODY, marks=needs_root),
    ],
    ids=["default", "tiny-lazy-checksum", "page-cache-validate", "unprivileged"],
)
def test_fsx(volume, stores, scratch, flags, user):
    mount = volume(stores, user).start(*flags)
    (scratch / "fsx.toml").write_text(FSX_SETTINGS)
    fsx = [CACHE / "tools/bin/fsx", "-f", scratch / "fsx.toml", "-N", 1500, "-S", 7 + stores, "-P", scratch]
    assert "A-OK" in run(*fsx, mount / "file").stdout
