"""ZeRO-3 on the mount, with DeepSpeed's own I/O and with the client."""

import functools
import os
import sys
from pathlib import Path

import pytest

from support.system import CACHE, MIB, REPOSITORY, run

pytestmark = pytest.mark.timeout(1500)  # DeepSpeed compiles for minutes on its first run.

WORKLOAD = REPOSITORY / "tests/workloads/zero3_nvme.py"
CLIENT = ("-m", "spillfs.deepspeed")
TWO_RANKS = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
    "--tee=1",
    "--local-ranks-filter=0",
)
ENVIRONMENT = {
    "PYTHONPATH": str(REPOSITORY / "python"),
    "TORCH_EXTENSIONS_DIR": str(CACHE / "extensions"),
    "DS_ACCELERATOR": "cpu",
}


def python(*arguments, **options):
    leftovers = functools.partial(Path("/dev/shm").glob, "deepspeed_allreduce_buffer_*")
    before = set(leftovers())
    try:
        return run(sys.executable, *arguments, env=os.environ | ENVIRONMENT, timeout=1400, **options).stdout
    finally:
        for path in set(leftovers()) - before:
            path.unlink(missing_ok=True)


@functools.cache
def losses(launcher, path, *options):
    output = python(*launcher, WORKLOAD, path, "--steps", "3", *options)
    found = [line[line.index("LOSS") :] for line in output.splitlines() if "LOSS" in line]
    assert len(found) >= 3, output
    return found


def test_unmodified_deepspeed_trains_with_the_reference_losses(any_mount):
    assert losses((), any_mount.path) == losses((), "none")
    assert any_mount.stats()["mount"]["written_bytes"] > 300 * MIB


@pytest.mark.parametrize(
    "launcher, options, reference_options",
    [
        ((), (), ()),
        ((), ("--pipeline", "--threads", "2"), ()),
        ((), ("--dtype", "fp32", "--gas", "2"), ("--dtype", "fp32", "--gas", "2")),
        (TWO_RANKS, (), ()),
    ],
    ids=["plain", "pipelined", "fp32-accumulation", "two-ranks"],
)
def test_the_client_trains_with_the_reference_losses_and_no_copy(volume, launcher, options, reference_options):
    mount = volume(3 if options else 1).start("--no-learn")
    assert losses(launcher + CLIENT, mount.path, *options) == losses(launcher, "none", *reference_options)
    stats = mount.stats()
    assert stats["mount"]["read_bytes"] == stats["mount"]["written_bytes"] == 0
    assert stats["route_bytes"]["zero-copy"] > max(600 * MIB, 20 * stats["route_bytes"]["cache"])


def test_a_resumed_checkpoint_matches_the_same_run_on_a_plain_directory(volume, scratch):
    mount = volume().start("--flush", "lazy")
    on_the_mount = losses(CLIENT, mount / "swap", "--ckpt", mount / "checkpoint")
    assert on_the_mount == losses((), scratch / "swap", "--ckpt", scratch / "checkpoint") and len(on_the_mount) == 5
    assert mount.stats()["learner"]["foreseen_accesses"] > 0


def test_ds_io_runs_on_the_client(mount, scratch):
    options = ["--folder", mount.path, "--io_size", "16M", "--loops", "2", "--multi_process", "2"]
    assert "Write Speed" in python(*CLIENT, "ds_io", *options, cwd=scratch)
    assert mount.stats()["route_bytes"]["zero-copy"] >= 64 * MIB
