"""Runs GPU clients, each in a process of its own, against the CUDA double."""

import inspect
import json
import os
import sys
import textwrap

from support.system import REPOSITORY, run

PRELUDE = """
import ctypes, os, sys, time, pathlib, pytest, spillfs, spillfs.aio
from spillfs._cuda import driver
from support.system import MIB, noise, wait_until
from support.control import Control
from validate_gpu import DeviceBytes
mount, double = map(pathlib.Path, sys.argv[1:])
driver.call("cuInit", 0)
driver.call("cuCtxSetCurrent", ctypes.c_void_p(driver.primary_context(1)))

def on_gpu(data, exportable=True):
    address = ctypes.c_uint64()
    arguments = [ctypes.byref(address), ctypes.c_size_t(len(data))]
    driver.call("cuMemAlloc_v2", *arguments) if exportable else driver.call("cuMemAllocAsync", *arguments, None)
    memory = DeviceBytes(address.value, len(data))
    memory.store(data)
    return memory
"""


class Double:
    def __init__(self, built, directory):
        self.built, self.directory = built, directory
        directory.mkdir()

    def environment(self, with_cufile=True):
        libraries = [self.built / "cuda", *([self.built / "cufile"] if with_cufile else [])]
        return {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "LD_PRELOAD": str(self.built / "proc_modules.so"),
            "CUDA_DOUBLE_DIR": str(self.directory),
            "PYTHONPATH": ":".join(str(REPOSITORY / name) for name in ("python", "tests", "mount-scripts")),
        }

    def fault(self, words):
        (self.directory / "fault").write_text(words)

    def live(self, pid):
        return json.loads((self.directory / f"live.{pid}").read_text())

    def command(self, client, mount):
        """`client` is a function whose parameters name what the prelude provides."""
        names = ", ".join(inspect.signature(client).parameters)
        program = f"{PRELUDE}\n{textwrap.dedent(inspect.getsource(client))}\nprint({client.__name__}({names}))"
        return [sys.executable, "-c", program, os.fspath(mount), str(self.directory)]

    def run(self, client, mount):
        """Gives what it returned, as text."""
        return run(*self.command(client, mount), env=os.environ | self.environment()).stdout.strip()
