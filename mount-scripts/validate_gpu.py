"""The work behind validate-gpu.sh: runs each check in a process of its own, within a time limit, and reports."""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from gpu_checks import WANTED_ROUTE, Skipped

import spillfs

TOTAL_SECONDS, CHECK_SECONDS = 450, 120
#: The exit status if no check failed, but some did not run. 2 is for bad arguments.
SOME_SKIPPED = 3


class Check(NamedTuple):
    name: str
    function: str
    #: None for a plain directory.
    mount_flags: dict[str, Any] | None
    variables: dict[str, str] = {}
    #: Runs on a plain directory where there is no FUSE.
    may_do_without_mount: bool = False


def daemon_route(name: str, **flags: Any) -> Check:
    variables = {"SPILLFS_GPU_ROUTE": "daemon", WANTED_ROUTE: flags.get("gpu_route", "cufile")}
    return Check(f"daemon, {name}", "gpu_checks.route", flags, variables)


def training(name: str, allocator: str) -> Check:
    return Check(f"torch, {name}", "gpu_training_checks.training", {}, {"PYTORCH_CUDA_ALLOC_CONF": allocator}, True)


#: The most needed first, since time may run out.
CHECKS = [
    Check("client, plain directory", "gpu_checks.route", None),
    Check("default", "gpu_checks.route", {}),
    Check("client", "gpu_checks.route", {}, {"SPILLFS_GPU_ROUTE": "client"}),
    Check("baseline, pinned copy", "gpu_checks.pinned_copy", None),
    training("native allocator", ""),
    training("expandable_segments", "expandable_segments:True"),
    training("cudaMallocAsync", "backend:cudaMallocAsync"),
    daemon_route("bounce", gpu_route="bounce"),
    daemon_route("cuFile"),
    daemon_route("cuFile on streams", cufile_stream=True),
    daemon_route("cufile-direct", gpu_route="cufile-direct"),
    daemon_route("cufile-direct on streams", gpu_route="cufile-direct", cufile_stream=True),
    Check("DeepSpeed", "gpu_training_checks.deepspeed_step", {}, {}, True),
    Check("baseline, kvikio", "gpu_checks.kvikio", None),
]


class Outcome(NamedTuple):
    status: str
    summary: str
    details: str = ""


def run_here(function: str, directory: str, device: str, size: str, result: str) -> None:
    module, name = function.split(".")
    try:
        figures = getattr(importlib.import_module(module), name)(Path(directory), int(device), int(size))
        outcome = Outcome("passed", ", ".join(f"{key} {value}" for key, value in figures.items()))
    except Skipped as why:
        outcome = Outcome("skipped", str(why))
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        outcome = Outcome("skipped", "torch is not installed")
    Path(result).write_text(json.dumps(outcome))


def run_apart(check: Check, directory: Path, arguments: argparse.Namespace, seconds: float) -> Outcome:
    result, log = directory.with_name("result"), directory.with_name("log")
    command = [
        sys.executable,
        __file__,
        "--here",
        check.function,
        directory,
        arguments.device,
        arguments.size << 20,
        result,
    ]
    environment = os.environ | {"SPILLFS_GPU_ROUTE": "auto"} | check.variables
    with open(log, "wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return Outcome("failed", f"no result after {seconds:.0f} s", log.read_text(errors="replace"))
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
    said = log.read_text(errors="replace")
    if status:
        last_line = said.strip().rpartition("\n")[2]
        return Outcome("failed", last_line if status > 0 else f"killed by signal {-status}", said)
    return Outcome(*json.loads(result.read_text()))._replace(details=said)


def run_check(check: Check, arguments: argparse.Namespace, seconds: float) -> Outcome:
    with tempfile.TemporaryDirectory(dir=arguments.directory) as home:
        directory = Path(home, "files")
        directory.mkdir()
        if check.mount_flags is None:
            return run_apart(check, directory, arguments, seconds)
        try:
            mount = spillfs.mount(directory, Path(home, "store"), cache="64M", gpu_timeout=30, **check.mount_flags)
        except OSError as error:
            if check.may_do_without_mount:
                outcome = run_apart(check, directory, arguments, seconds)
                status = "skipped" if outcome.status == "passed" else outcome.status
                return outcome._replace(
                    status=status,
                    summary=f"nothing can be mounted; on a plain directory, {outcome.status}: {outcome.summary}",
                )
            return Outcome("skipped", f"nothing can be mounted: {error}")
        with mount:
            outcome, stats = run_apart(check, directory, arguments, seconds), mount.stats()
        said = json.dumps({key: stats[key] for key in ("gpu", "route_bytes", "notices")})
        outcome = outcome._replace(details=f"{outcome.details}{said}\n")
        gpu = stats["gpu"]
        faults = [f"{name} {gpu[name]}" for name in ("crashes", "timeouts", "cufile_failures") if gpu[name]]
        faults += [advice["reason"] for advice in gpu["advice"].values() if "self-test failed" in advice["reason"]]
        if faults and outcome.status != "failed":
            return outcome._replace(status="failed", summary=f"{', '.join(faults)}; {outcome.summary}")
        return outcome


def describe_machine(directory: Path) -> str:
    text = f"{platform.platform()}, Python {platform.python_version()}\n"
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_mode,mig.mode.current", "--format=csv"]
    for command in (query, ["findmnt", "--target", str(directory)], ["spillfs", "--version"]):
        if shutil.which(command[0]):
            with contextlib.suppress(subprocess.TimeoutExpired):
                text += subprocess.run(command, capture_output=True, errors="replace", timeout=10).stdout
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="validate-gpu.sh")
    parser.add_argument("directory", type=Path, help="on the drive to test, and not on a spillfs mount")
    parser.add_argument("--size", type=int, default=1024, metavar="MIB", help="of each timed transfer (1024)")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--report", type=Path, default="spillfs-gpu-report.txt", metavar="FILE")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names have this in them")
    arguments, deadline = parser.parse_args(), time.monotonic() + TOTAL_SECONDS
    arguments.directory = arguments.directory.resolve()
    checks = [check for check in CHECKS if arguments.only.strip().lower() in check.name.lower()]
    if arguments.size < 2 or not arguments.directory.is_dir():
        parser.error("the size is at least 2 MiB, and the directory must exist")
    if not checks:
        parser.error(f"the checks are: {'; '.join(check.name for check in CHECKS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    counts = collections.Counter[str]()
    try:
        report = open(arguments.report, "w", encoding="utf-8", buffering=1)  # noqa: SIM115
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    with report:
        report.write(describe_machine(arguments.directory))
        for check in checks:
            seconds = min(CHECK_SECONDS, deadline - time.monotonic() - 15)
            try:
                outcome = run_check(check, arguments, seconds) if seconds > 10 else Outcome("failed", "time ran out")
            except OSError as error:
                outcome = Outcome("failed", str(error))
            counts[outcome.status] += 1
            line = f"{outcome.status:9}{check.name:34}{outcome.summary}"
            print(line, flush=True)
            report.write(f"\n{line}\n{outcome.details[-20_000:]}")
        total = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        report.write(f"\n{total}\n")
    print(f"{total}; the report is {arguments.report}")
    return 1 if counts["failed"] or not counts["passed"] else SOME_SKIPPED if counts["skipped"] else 0


if __name__ == "__main__":
    sys.exit(run_here(*sys.argv[2:]) if sys.argv[1:2] == ["--here"] else main())
