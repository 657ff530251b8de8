"""The files in mount-scripts for Slurm, Apptainer, Docker and Kubernetes.

Slurm and Apptainer are the real programs. Docker and the kubelet are doubles that make namespaces.
"""

import os
import platform
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from old_kernels import debian
from old_kernels.downloads import cached
from support.system import NOBODY, REPOSITORY, conda_package, needs_root, run, wait_until

pytestmark = needs_root

SCRIPTS = REPOSITORY / "mount-scripts"
CLIENT = """
import os, sys, spillfs
path, data = os.environ["SPILLFS_DIR"] + f"/file{os.getpid()}", spillfs.default_pool().allocate(64 << 20)
os.environ["SPILLFS_STRICT"] = "1"
print(spillfs.write(path, data).route, type(sys.meta_path[0]).__name__, os.getuid(), flush=True)
"""


@pytest.fixture
def client(scratch):
    """The command of a job that any user can run, and that finds the package beside itself."""
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("there is no /usr/bin/python3, which other users could run")
    shutil.copytree(REPOSITORY / "python/spillfs", scratch / "client/spillfs")
    (scratch / "client/job.py").write_text(CLIENT)
    return ["/usr/bin/python3", scratch / "client/job.py"]


DOCKER_DOUBLE = """#!/usr/bin/env python3
import argparse, os, sys
parser = argparse.ArgumentParser()
for flag in "--rm", "--init":
    parser.add_argument(flag, action="store_true")
for flag in "--ipc", "--ulimit", "--volume", "--env", "--user":
    parser.add_argument(flag, action="append")
parser.add_argument("image")
parser.add_argument("command", nargs=argparse.REMAINDER)
given = parser.parse_args(sys.argv[2:])
source, target = given.volume[0].split(":")
enter = 'mount --rbind / "$0" && mount --bind "$1" "$0$2" && shift 2 && exec chroot "$@"'
variables = dict(pair.split("=", 1) for pair in given.env if "=" in pair) | {"PATH": "/usr/sbin:/usr/bin"}
namespaces = ["unshare", "--mount", "--pid", "--net", "--fork", "--mount-proc"]
os.execvpe("unshare", [*namespaces, "sh", "-c", enter, given.image, source, target,
    f"--userspec={given.user[0]}", given.image, *given.command], variables)
"""


def with_host_programs(root, *mountpoints):
    """A root directory that has the host's programs once `BIND_HOST` has run."""
    for name in ("usr", "etc", "proc", "dev", "sys", "tmp", "var/tmp", "root", *mountpoints):
        (root / name).mkdir(parents=True)
    for name in "bin", "sbin", "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    return root


BIND_HOST = 'for d in usr etc dev var/tmp; do mount --rbind /$d "$0/$d"; done; mount -t proc proc "$0/proc"'


def test_docker_with_the_daemon_on_the_host(jobs, scratch, client):
    (scratch / "bin").mkdir()
    double = DOCKER_DOUBLE.replace('mount --rbind / "$0"', BIND_HOST)
    (scratch / "bin/docker").write_text(double)
    (scratch / "bin/docker").chmod(0o755)
    command = (SCRIPTS / "docker-run.sh", "--user", "0:0", with_host_programs(scratch / "image", "spill"), *client)
    task = jobs.run("--allow-other", command=command, env={"PATH": f"{scratch}/bin:{os.environ['PATH']}"})
    assert task.output == "zero-copy _BeforeDeepSpeed 0\n", task.errors
    assert "64 MiB written" in task.errors and jobs.leftovers() == []


def test_the_kubernetes_sidecar(jobs, scratch, binary, client):
    pod = yaml.safe_load((SCRIPTS / "kubernetes-job.yaml").read_text())["spec"]["template"]["spec"]
    (sidecar,), (job,) = pod["initContainers"], pod["containers"]
    volumes = {volume["name"]: jobs.home / volume["name"] for volume in pod["volumes"]}
    for path in volumes.values():
        path.mkdir()
    run("mount", "--bind", "--make-shared", volumes["spill"], volumes["spill"])

    def contained(container, command, user=0):
        points = [mount["mountPath"][1:] for mount in container["volumeMounts"]]
        root, steps = with_host_programs(scratch / container["name"], *points), []
        for mount in container["volumeMounts"]:
            steps.append(f'mount --rbind {volumes[mount["name"]]} "$0{mount["mountPath"]}"')
            if mount.get("mountPropagation") != "Bidirectional":
                steps.append(f'mount --make-rslave "$0{mount["mountPath"]}"')
        script = "; ".join(["set -e", 'mount --bind "$0" "$0"', BIND_HOST, *steps, 'exec chroot "$@"'])
        unshare = ["unshare", "--mount", "--pid", "--net", "--ipc", "--fork", "--kill-child", "--propagation=unchanged"]
        return [*unshare, "sh", "-c", script, root, f"--userspec={user}:{user}", root, *command]

    command = [*sidecar["command"], *(flag.replace("4G", "16M") for flag in sidecar["args"])]
    with subprocess.Popen(contained(sidecar, command)) as container:
        try:
            wait_until(lambda: (volumes["spill"] / "mnt/.spillfs").exists())
            daemon = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
            for hook in sidecar["lifecycle"]["postStart"], sidecar["startupProbe"]:
                run("nsenter", "--target", daemon, "--mount", "--pid", "--root", "--wd", *hook["exec"]["command"])
            variables = {"PATH": os.environ["PATH"]} | {pair["name"]: pair["value"] for pair in job["env"]}
            assert (
                run(*contained(job, client, NOBODY), env=variables).stdout == f"zero-copy _BeforeDeepSpeed {NOBODY}\n"
            )
            os.kill(daemon, signal.SIGTERM)
            assert container.wait(20) == 0 and jobs.mounts() == [] and list(volumes["nvme0"].iterdir()) == []
        finally:
            container.kill()
            run("umount", "-l", volumes["spill"])


@pytest.mark.long
@pytest.mark.timeout(900)
def test_apptainer_without_root(jobs, scratch, client):
    # A bind, since the tests' cache may be closed to other users.
    installed, reachable = conda_package("apptainer"), scratch / "apptainer"
    reachable.mkdir()
    run("mount", "--bind", installed, reachable)
    for path in jobs.home, jobs.temporary:
        path.chmod(0o777)
    script = shutil.copy(SCRIPTS / "apptainer-exec.sh", scratch)
    binds = ["--containall", "--bind", f"/usr,{scratch}/client:/client"]
    command = (script, *binds, with_host_programs(scratch / "image", "spill", "client"), client[0], "/client/job.py")
    variables = {"PATH": f"{reachable}/bin:{os.environ['PATH']}", "HOME": str(jobs.home)}
    try:
        task = jobs.run(command=command, env=variables, user=NOBODY, group=NOBODY, extra_groups=[])
    finally:
        run("umount", "-l", reachable)
    assert task.output == f"zero-copy _BeforeDeepSpeed {NOBODY}\n", task.errors
    assert jobs.leftovers() == []


SLURM_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
PluginDir={root}/usr/lib/x86_64-linux-gnu/slurm-wlm
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=10
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmdParameters=config_overrides
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""
#: In namespaces that have a network of their own, and no control groups to touch.
CLUSTER = """
set -e
hostname localhost
ip link set lo up
ip address add 192.0.2.1/32 dev lo
mount -t tmpfs none /sys/fs/cgroup
"$0"/usr/sbin/slurmctld-wlm -D &
"$0"/usr/sbin/slurmd-wlm -D -d "$0"/usr/sbin/slurmstepd-wlm &
wait
"""


@pytest.fixture
def slurm(jobs, scratch):
    """Runs a command on a cluster of one node."""
    if reason := debian.why_unusable():
        pytest.skip(reason)
    release, home = platform.freedesktop_os_release()["VERSION_CODENAME"], scratch / "slurm"
    packages = ("slurmctld", "slurmd", "slurm-client", "iproute2")
    root = cached(f"slurm-{release}", lambda directory: debian.unpack(release, packages, directory, keep="[!l]*"))
    libraries = cached(f"slurm-libraries-{release}", lambda path: debian.unpack(release, packages, path, keep="lib*"))
    home.mkdir()
    (home / "slurm.conf").write_text(SLURM_SETTINGS.format(root=root, home=home))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    search = [f"{root}/usr/lib/x86_64-linux-gnu/slurm-wlm", f"{libraries}/usr/lib/x86_64-linux-gnu"]
    variables = os.environ | {
        "SLURM_CONF": str(home / "slurm.conf"),
        "PATH": f"{os.environ['PATH']}:{root}/usr/bin:{root}/bin:/usr/sbin",
        "LD_LIBRARY_PATH": ":".join(search),
        "SPILLFS_STORES": " ".join(map(str, jobs.stores)),
        "SPILLFS_CACHE": "16M",
    }
    unshare = ["unshare", "--mount", "--pid", "--net", "--uts", "--fork", "--kill-child", "--mount-proc"]
    with subprocess.Popen([*unshare, "sh", "-c", CLUSTER, root], env=variables) as cluster:
        first = wait_until(Path(f"/proc/{cluster.pid}/task/{cluster.pid}/children").read_text).strip()

        def on_the_node(*command, check=True):
            enter = ["nsenter", "--target", first, "--mount", "--pid", "--net", "--uts", f"--wd={home}"]
            return run(*enter, *command, env=variables, check=check).stdout

        try:
            wait_until(lambda: "idle" in on_the_node("sinfo", check=False), seconds=60)
            yield on_the_node
        finally:
            cluster.kill()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_slurm_tasks_share_a_volume_that_goes_when_the_job_is_cancelled(jobs, scratch, slurm):
    log = scratch / "job.log"
    # Each task waits for SIGTERM, and then still uses the volume. Slurm may end a task's children before it signals the
    # task, so one `sleep` would not keep it alive.
    task = """trap 'sleep 1; ls "$SPILLFS_DIR" | wc -l; exit' TERM; touch "$SPILLFS_DIR/$$"; echo up
        while :; do sleep 0.1; done"""
    job = slurm(
        "sbatch", "--parsable", "--ntasks=3", f"--output={log}", SCRIPTS / "slurm-job.sh", "sh", "-c", task
    ).strip()
    wait_until(lambda: log.exists() and log.read_text().count("up\n") == 3, seconds=60)
    assert len(jobs.leftovers()) == 2
    slurm("scancel", job)
    wait_until(lambda: slurm("squeue", "--noheader") == "", seconds=60)
    assert log.read_text().splitlines().count("3") == 3, log.read_text()
    assert jobs.leftovers() == [] and "spillfs-job" not in slurm("findmnt")
    assert "job-daemon" not in slurm("ps", "-eo", "args")
    slurm("rmdir", f"/tmp/spillfs-job-{job}")
