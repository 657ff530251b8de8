"""Records a mount's trace, on the same clock as everything else."""

from __future__ import annotations

import errno
import json
import os
import select
import tempfile
import threading
import time
from typing import Any

from ..._base.errors import about, failure
from ..._control.commands import stats
from ..._control.daemon import run_program
from ..._control.location import Path, locate, open_special_file

_POLL_MILLISECONDS = 50


class DaemonTrace:
    def __init__(self, path: Path) -> None:
        #: When it was mounted, by `time.perf_counter`.
        self.origin = min(self._estimate_origin(path) for _ in range(5))[1]
        try:
            if (mount := locate(path).mount) is None:
                raise failure(errno.EXDEV, "it is not on a spillfs mount", os.fsdecode(path))
            self._descriptor = open_special_file(mount, b"trace", os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise about(os.fsdecode(path), error) from None
        self._lines = bytearray()
        self._is_over = False
        self._reader = threading.Thread(target=self._read, name="spillfs-trace", daemon=True)
        self._reader.start()

    @staticmethod
    def _estimate_origin(path: Path) -> tuple[float, float]:
        """How far off it may be, and the estimate."""
        before, uptime, after = time.perf_counter(), stats(path)["uptime_seconds"], time.perf_counter()
        return after - before, (before + after) / 2 - uptime

    def _read(self) -> None:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        while True:
            is_last = self._is_over
            try:
                self._lines += os.read(self._descriptor, 1 << 20)
            except BlockingIOError:
                if is_last:
                    break
                poller.poll(_POLL_MILLISECONDS)
            except OSError:
                # The daemon has gone, and what it sent until then is kept.
                break
        self._descriptor.close()

    def stop(self) -> None:
        self._is_over = True
        self._reader.join()

    def timeline(self) -> dict[str, Any]:
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._lines)
            file.flush()
            parsed: dict[str, Any] = json.loads(run_program("timeline", file.name).stdout)
        return parsed
