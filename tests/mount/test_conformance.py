"""pjdfstest and fsx."""

import re

import pytest

from support.system import CACHE, EMULATED, NOBODY, needs_root, run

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
# Only root can make a device node, or give away a file that can hold no record of its owner.
NEEDS_ROOT = re.compile(
    r"::block$|^mknod::(device_files|changed_times_success)::char$|^mk(fifo|nod)::uid_gid_eq_euid_egid$"
    r"|::(failed_chmod_unchanged_ctime|share_metadata)::(char|fifo|socket)$"
)


def passing_cases(directory, scratch):
    (scratch / "pjdfstest.toml").write_text(PJDFSTEST_SETTINGS)
    command = [CACHE / "tools/bin/pjdfstest", "-c", scratch / "pjdfstest.toml", "-p", directory, "-s", "/dev/shm"]
    output = run(*command, check=False, timeout=60, cwd=directory).stdout
    return set(re.findall(r"^(\S+)\s+ok$", output, re.MULTILINE)), output


@pytest.fixture(scope="module")
def on_ext4():
    return {}


@needs_root
@pytest.mark.parametrize("user", [None, NOBODY], ids=["root", "unprivileged"])
def test_pjdfstest_passes_whatever_passes_on_ext4(volume, stores, user, drive, scratch, on_ext4):
    if not on_ext4:
        on_ext4["cases"] = {case for case in passing_cases(drive("64M"), scratch)[0] if "link_count_max" not in case}
    assert len(on_ext4["cases"]) >= 382
    passed, output = passing_cases(volume(stores, user).start("--allow-other").path, scratch)
    beyond_its_rights = {case for case in on_ext4["cases"] if user and NEEDS_ROOT.search(case)}
    failed = on_ext4["cases"] - passed - beyond_its_rights
    assert not failed, [found[0] for found in re.finditer(r"(\S+) +FAILED\n.*", output) if found[1] in failed]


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
    fsx = [
        CACHE / "tools/bin/fsx",
        "-f",
        scratch / "fsx.toml",
        "-N",
        150 if EMULATED else 1500,
        "-S",
        7 + stores,
        "-P",
        scratch,
    ]
    assert "A-OK" in run(*fsx, mount / "file").stdout
