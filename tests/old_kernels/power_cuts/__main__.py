"""Runs in a guest: `before|after SCENARIO STORES [MOUNT FLAG]...`."""

import errno
import json
import os
import re
import signal
import sys
from pathlib import Path

from old_kernels.guest import DRIVES, EXCHANGE, POWER_CUT_REQUEST
from old_kernels.power_cuts.contents import describe
from old_kernels.power_cuts.scenarios import FIRST_DRIVE, OTHER_DRIVE, SCENARIOS, write_synced_files
from support.mounts import Mount
from support.system import run


def before(mount, flags, scenario):
    for drive in DRIVES:
        # A journal then commits only when the daemon or the scenario asks.
        run("mount", "-o", "remount,commit=3600", drive)
    write_synced_files(mount.start(*flags))
    scenario(mount)
    print(POWER_CUT_REQUEST, flush=True)
    signal.pause()


def after(mount, flags, names):
    checks = {"check --dry-run before mounting": run_check(mount, "--dry-run")}
    mount.start(*flags)
    files = {name: inspect(mount / name) for name in names}
    mount.stop()
    checks["check after mounting"] = run_check(mount)
    (EXCHANGE / "findings.json").write_text(json.dumps({"files": files, "checks": checks}))


def inspect(path):
    try:
        return describe(path, path.read_bytes())
    except OSError as error:
        return "absent" if error.errno == errno.ENOENT else errno.errorcode[error.errno]


def run_check(mount, *flags):
    done = mount.command("check", *mount.store_flags, *flags, check=False)
    print(done.stdout, done.stderr, sep="")
    damaged = re.findall(r'^damaged: "?([^"\n]*)', done.stdout, re.MULTILINE)
    return {"damaged": sorted(damaged), "status": done.returncode}


def main(phase, scenario_name, store_count, *flags):
    scenario, allowed = SCENARIOS[scenario_name]
    stores = [(OTHER_DRIVE if index else FIRST_DRIVE) / f"store{index}" for index in range(int(store_count))]
    mount = Mount(os.environ["SPILLFS_BINARY"], Path("/run/volume"), stores)
    if phase == "before":
        before(mount, flags, scenario)
    else:
        after(mount, flags, allowed)


main(*sys.argv[1:])
