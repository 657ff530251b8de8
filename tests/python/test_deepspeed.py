"""ZeRO-3 on the mount, with DeepSpeed's own I/O and with the client."""

import functools
import os
import re
import sys
from pathlib import Path

import pytest

from support.system import CACHE, MIB, REPOSITORY, run, striped_is_long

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


def python(*arguments, prefix=(), env=None, **options):
    leftovers = functools.partial(Path("/dev/shm").glob, "deepspeed_allreduce_buffer_*")
    before = set(leftovers())
    try:
        return run(
            *prefix, sys.executable, *arguments, env=os.environ | ENVIRONMENT | (env or {}), timeout=1400, **options
        ).stdout
    finally:
        for path in set(leftovers()) - before:
            path.unlink(missing_ok=True)


@functools.cache
def losses(launcher, path, *options):
    output = python(*launcher, WORKLOAD, path, "--steps", "3", *options)
    found = [line[line.index("LOSS") :] for line in output.splitlines() if "LOSS" in line]
    assert len(found) >= 3, output
    return found


@striped_is_long
def test_unmodified_deepspeed_trains_with_the_reference_losses(any_mount):
    assert losses((), any_mount.path) == losses((), "none")
    assert any_mount.stats()["mount"]["written_bytes"] > 300 * MIB


@pytest.mark.parametrize(
    "launcher, options, reference_options",
    [
        ((), (), ()),
        ((), ("--pipeline", "--threads", "2"), ()),
        pytest.param((), ("--dtype", "fp32", "--gas", "2"), ("--dtype", "fp32", "--gas", "2"), marks=pytest.mark.long),
        pytest.param(TWO_RANKS, (), (), marks=pytest.mark.long),
    ],
    ids=["plain", "pipelined", "fp32-accumulation", "two-ranks"],
)
def test_the_client_trains_with_the_reference_losses_and_no_copy(volume, launcher, options, reference_options):
    mount = volume(3 if options else 1).start("--no-learn")
    assert losses(launcher + CLIENT, mount.path, *options) == losses(launcher, "none", *reference_options)
    stats = mount.stats()
    assert stats["mount"]["read_bytes"] == stats["mount"]["written_bytes"] == 0
    assert stats["route_bytes"]["zero-copy"] > max(600 * MIB, 20 * stats["route_bytes"]["cache"])


@pytest.mark.long
def test_an_engine_that_goes_back_to_a_checkpoint_repeats_its_step(volume):
    mount = volume().start("--flush", "lazy")
    found = losses(CLIENT, mount / "swap", "--ckpt", mount / "checkpoint")
    expected = losses((), "none", "--steps", "4")
    assert len(found) == 5 and found == [*expected, expected[-1]]
    assert mount.stats()["learner"]["foreseen_accesses"] > 0


def test_ds_io_runs_on_the_client(mount, scratch):
    options = ["--folder", mount.path, "--io_size", "16M", "--loops", "2", "--multi_process", "2"]
    assert "Write Speed" in python(*CLIENT, "ds_io", *options, cwd=scratch)
    assert mount.stats()["route_bytes"]["zero-copy"] >= 64 * MIB


def under_run(jobs, *arguments, **options):
    """Strictly, so that any slower route fails it."""
    flags = ("--deepspeed", "--strict", "--flush=close", "--cache=64M", *jobs.store_flags)
    output = python(*arguments, prefix=(jobs.binary, "run", *flags, "--"), cwd=jobs.home, **options)
    assert jobs.leftovers() == []
    return output


def release(version):
    """The variables under which Python finds that release of DeepSpeed."""
    home = CACHE / f"deepspeed-{version}"
    if not (home / f"deepspeed-{version}.dist-info").exists():
        python("-m", "pip", "install", "--no-deps", "--no-build-isolation", f"--target={home}", f"deepspeed=={version}")
    return {"PYTHONPATH": f"{home}:{ENVIRONMENT['PYTHONPATH']}"}


@pytest.mark.parametrize(
    "version, options",
    [
        # The oldest that imports with this torch. It has a fault of its own with parameters on NVMe.
        ("0.14.4", ("--param=cpu",)),
        pytest.param("0.17.6", (), marks=pytest.mark.long),
        pytest.param("0.14.5", (), marks=pytest.mark.long),
        pytest.param("0.19.3", ("--pipeline",), marks=pytest.mark.long),
    ],
)
def test_older_releases_train_with_the_reference_losses_and_no_copy(jobs, version, options):
    common, variables = ("--steps=3", "--width=256", "--no-compile"), release(version)
    found = re.findall("LOSS.*", under_run(jobs, WORKLOAD, "${SPILLFS_DIR}/swap", *common, *options, env=variables))
    assert len(found) == 3 and found == re.findall("LOSS.*", python(WORKLOAD, "none", *common, env=variables))


@pytest.mark.parametrize(
    "version, launcher, options",
    [
        (None, (), ("--dtype=fp32",)),
        pytest.param(None, TWO_RANKS, ("--pipeline",), marks=pytest.mark.long),
        pytest.param("0.17.6", (), ("--no-compile",), marks=pytest.mark.long),
        pytest.param("0.14.4", (), ("--no-compile", "--param=cpu"), marks=pytest.mark.long),
    ],
)
def test_a_resumed_run_equals_the_uninterrupted_one(jobs, scratch, version, launcher, options):
    """Its last sub-group is too small to be swapped."""
    common = (*launcher, WORKLOAD, "${SPILLFS_DIR}", "--steps=3", "--width=256", "--sub-group=500000", *options)
    # Older releases load objects that torch now refuses by default.
    variables = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} | release(version) if version else {}
    whole, resumed = (
        re.findall("LOSS.*", under_run(jobs, *common, f"--{how}={scratch}/checkpoint", env=variables))
        for how in ("save", "resume")
    )
    assert len(whole) == 6 and resumed == whole[3:]


FAST_PERSIST = """
import os, unittest.mock, torch, spillfs
from deepspeed.io import FastFileWriter, FastFileWriterConfig, fast_file_writer
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

path, state = os.environ["SPILLFS_DIR"] + "/checkpoint", {"weights": torch.randn(5 << 20)}
staging = torch.zeros(4 << 20, dtype=torch.uint8)
# As on a GPU machine, where the handle would not copy it.
torch.Tensor.is_pinned = lambda tensor: tensor.data_ptr() - staging.data_ptr() in range(staging.nbytes)
# DeepSpeed has this only with a GPU, and uses it only for torch's legacy format.
fast_file_writer.UtilsBuilder = unittest.mock.Mock()
writer = FastFileWriter(path, FastFileWriterConfig(AsyncIOBuilder().load().aio_handle(), staging))
torch.save(state, writer)
writer.close()
print("ZERO-COPY", spillfs.stats(path)["route_bytes"]["zero-copy"] >> 20)
assert torch.equal(torch.load(path)["weights"], state["weights"])

del os.environ["SPILLFS_DIR"]
try:
    DeepSpeedZeroConfig(offload_param={"nvme_path": "$SPILLFS_DIR"})
except RuntimeError as error:
    print(error)
"""


def test_fast_persist_needs_no_copy_and_an_unset_directory_is_an_error(jobs):
    output = under_run(jobs, "-c", FAST_PERSIST)
    assert "ZERO-COPY 20\n" in output and "$SPILLFS_DIR, which is not set" in output


@pytest.mark.parametrize(
    "launcher",
    [pytest.param(("-m", "deepspeed.launcher.runner"), marks=pytest.mark.long), TWO_RANKS],
    ids=["deepspeed", "torchrun"],
)
def test_the_example_trains_as_it_stands(jobs, launcher):
    output = under_run(jobs, *launcher, REPOSITORY / "docs/examples/train.py")
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", output))
    assert last < first - 1 and (jobs.home / "output/model.safetensors").exists() == (launcher == TWO_RANKS)


@pytest.mark.long
def test_the_example_resumes_as_if_it_had_not_stopped(jobs):
    examples = REPOSITORY / "docs/examples"
    saving = (examples / "train.py").read_text().replace('save_strategy="no"', "save_steps=3")

    def losses(program, output):
        (jobs.home / "train.py").write_text(program)
        options = ("--steps=5", f"--config={examples}/ds_config.json", f"--text={examples}/train.py")
        return re.findall(
            r"'loss': '?([\d.]+)", under_run(jobs, *TWO_RANKS, "train.py", f"--output={output}", *options)
        )

    whole = losses(saving, "whole")
    resumed = losses(saving.replace("train()", "train('whole/checkpoint-3')"), "resumed")
    assert len(whole) == 5 and resumed == whole[3:]
