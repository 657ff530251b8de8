"""What a client of the CUDA double needs, in its own process. It uses device 1."""

import ctypes
import json
import os
import warnings
from pathlib import Path

from spillfs._cuda import driver

DEVICE = 1
UUID = "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"


def start():
    warnings.simplefilter("error")
    select(DEVICE)


def select(device):
    driver.call("cuInit", 0)
    driver.call("cuCtxSetCurrent", ctypes.c_void_p(driver.primary_context(device)))


def fault(words):
    (Path(os.environ["CUDA_DOUBLE_DIR"]) / "fault").write_text(words)


def counts(pid=None):
    return json.loads((Path(os.environ["CUDA_DOUBLE_DIR"]) / f"live.{pid or os.getpid()}").read_text())


def stalled_calls():
    waiting = Path(os.environ["CUDA_DOUBLE_DIR"]) / "waiting"
    return len(waiting.read_text().split()) if waiting.exists() else 0


def new_stream():
    stream = ctypes.c_void_p()
    driver.call("cuStreamCreate", ctypes.byref(stream), 1)
    return stream.value


def occupy(stream):
    """Until the fault `busy` is lifted."""
    fault("busy")
    driver.call("double_occupy", ctypes.c_void_p(stream))


def on_gpu(data, from_pool=False, stream=None):
    from gpu_checks import DeviceBytes

    memory = DeviceBytes.allocate(len(data), from_pool=from_pool)
    memory.store(data)
    memory.__cuda_array_interface__["stream"] = stream
    return memory
