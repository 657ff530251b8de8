"""Boots a kernel under QEMU's software emulation, and runs one command there as root."""

import os
import shlex
import shutil
import signal
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

from old_kernels import downloads
from support.system import CACHE, LIBC, REPOSITORY, run

# In the guest, as init.sh mounts them.
DRIVES = (Path("/run/drive0"), Path("/run/drive1"))
EXCHANGE = Path("/run/exchange")

SECTOR_SIZES = (512, 4096)
POWER_CUT_REQUEST = "Cut the power now."
POWER_WAS_CUT = "had its power cut"
PR_SET_PDEATHSIG = 1
# Settings such as SPILLFS_KILL_ROUNDS are meant for real processors, so they stay behind.
INHERITED_VARIABLES = ("HOME", "LANG", "SPILLFS_TEST_CUFILE_DIR")
# Emulated AVX is slower than none. An emulated clock looks unsteady, and the kernel would turn to a slower one.
MACHINE = "-accel tcg -machine q35 -cpu Westmere -m 2G -nodefaults -nic none -display none -no-reboot -serial stdio"
KERNEL_OPTIONS = "console=ttyS0 loglevel=4 panic=-1 mitigations=off tsc=reliable no_timer_check cryptomgr.notests"


@dataclass
class Outcome:
    ending: str
    status: int | None
    console: str

    def __str__(self):
        return f"The guest {self.ending}. Its console ends with:\n{self.console[-6000:]}"


class Guest:
    """A machine whose two NVMe drives, with ext4, last from one boot to the next.

    TMPDIR is on the first, which has sectors of `sector_size`. The second has the other size.
    """

    def __init__(self, version, home, sector_size=512, *, has_a_node_a_drive=False):
        self.version, self.home, self.has_a_node_a_drive = version, home, has_a_node_a_drive
        self.exchange = home / "exchange"
        self.exchange.mkdir()
        sizes = sorted(SECTOR_SIZES, key=lambda size: size != sector_size)
        self.sector_sizes = {drive.name: size for drive, size in zip(DRIVES, sizes, strict=True)}
        for drive in self.sector_sizes:
            features = ["-b", "4096", "-E", "lazy_itable_init=0"]
            run("mkfs.ext4", "-q", *features, "-L", drive, home / f"{drive}.img", "4G")

    def run(self, *command, seconds):
        """Runs `command` in the repository's root, and prints the console as it goes.

        Printing `POWER_CUT_REQUEST` in the guest has QEMU killed at once.
        """
        status_file = self.exchange / "status"
        status_file.unlink(missing_ok=True)
        self.write_initramfs(command)
        ending, console = "stopped before its command ended", []
        with self.start_qemu() as qemu:

            def kill(reason):
                nonlocal ending
                ending = reason
                qemu.kill()

            timer = threading.Timer(seconds, kill, [f"was killed after {seconds} seconds"])
            timer.start()
            try:
                for line in qemu.stdout:
                    if POWER_CUT_REQUEST in line:
                        kill(POWER_WAS_CUT)
                    console.append(line)
                    print(line, end="", flush=True)
            finally:
                timer.cancel()
                qemu.kill()
        status = int(status_file.read_text()) if status_file.exists() else None
        return Outcome(ending if status is None else f"exited with {status}", status, "".join(console))

    def write_initramfs(self, command):
        root, busybox = self.home / "initramfs", downloads.tools() / "usr/bin/busybox"
        shutil.copytree(downloads.kernel(self.version) / "modules", root / "modules", dirs_exist_ok=True)
        shutil.copy(busybox, root)
        shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
        variables = [f"{name}={value}" for name, value in guest_environment().items()]
        job = ["env", "-i", "--chdir", REPOSITORY, *variables, *command]
        (root / "job").write_text(f"exec /usr/bin/{shlex.join(map(str, job))}\n")
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        run(busybox, "cpio", "-o", "-H", "newc", "-F", self.home / "initramfs.cpio", input=names, cwd=root)

    def start_qemu(self):
        shared = downloads.tools() / "usr/share"
        command = [*downloads.tool("qemu-system-x86_64"), *MACHINE.split()]
        command += ["-L", shared / "qemu", "-L", shared / "seabios"]
        command += ["-kernel", downloads.kernel(self.version) / "vmlinuz", "-append", KERNEL_OPTIONS]
        command += ["-initrd", "initramfs.cpio"]
        command += ["-virtfs", "local,mount_tag=host,path=/,readonly=on,multidevs=remap,security_model=none"]
        command += ["-virtfs", "local,mount_tag=exchange,path=exchange,security_model=none"]
        command += ["-smp", f"{len(DRIVES)},sockets={len(DRIVES)}"] if self.has_a_node_a_drive else []
        for node, (drive, size) in enumerate(self.sector_sizes.items()):
            sectors = f"logical_block_size={size},physical_block_size={size}"
            bus = f"port{node}" if self.has_a_node_a_drive else "pcie.0"
            command += numa_node_with_port(node) if self.has_a_node_a_drive else []
            # The host's page cache outlives QEMU, so flushes need not reach the host's drive.
            command += ["-drive", f"id={drive},file={drive}.img,format=raw,if=none,cache=unsafe"]
            command += ["-device", f"nvme,drive={drive},serial={drive},bus={bus},{sectors}"]
        return subprocess.Popen(
            command,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=lambda: LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
        )


def numa_node_with_port(node):
    return [
        *("-object", f"memory-backend-ram,id=memory{node},size=1G"),
        *("-numa", f"node,nodeid={node},cpus={node},memdev=memory{node}"),
        *("-device", f"pxb-pcie,id=bridge{node},bus_nr={32 * (node + 1)},numa_node={node},bus=pcie.0"),
        *("-device", f"pcie-root-port,id=port{node},bus=bridge{node},chassis={node + 1}"),
    ]


def guest_environment():
    binary = Path(os.environ.get("SPILLFS_BINARY", REPOSITORY / "target/release/spillfs")).resolve()
    return {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | {
        "PATH": f"{binary.parent}:{os.environ['PATH']}",
        "TERM": "dumb",
        "TMPDIR": DRIVES[0],
        "PYTHONPATH": f"{REPOSITORY / 'tests'}:{REPOSITORY / 'python'}",
        "SPILLFS_BINARY": binary,
        "SPILLFS_EMULATED": 1,
        "SPILLFS_TEST_CACHE": CACHE,
    }
