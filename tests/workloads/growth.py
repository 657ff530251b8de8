"""How far this process grows."""

import re
from pathlib import Path


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


class Growth:
    def __init__(self):
        self._before = memory("VmRSS")
        forget_peak()

    def peak(self):
        return memory("VmHWM") - self._before
