"""Page-locked host memory that stands in for swap files, for data that belongs to a GPU."""

from __future__ import annotations

import functools
import os
from concurrent.futures import Future

import torch

from .._base.operation import Result, in_thread
from .._memory.pool import BufferPool
from .._memory.staging import whole_pages


class HostTier:
    """The first files to ask get the room. Each is moved once or twice a step, so any of them saves as much."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held_bytes = limit, 0
        self._pool = BufferPool(limit)
        self._files: dict[str, torch.Tensor] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._files

    def has_room(self, nbytes: int) -> bool:
        return self.held_bytes + whole_pages(nbytes) <= self.limit

    def place(self, path: str, nbytes: int) -> bool:
        """For a file that is about to be written anew. False if it must go to the drive."""
        if path in self._files and self._files[path].nbytes != nbytes:
            self.free(path)
        if path not in self._files and self.has_room(nbytes):
            try:
                with torch.inference_mode(False):
                    self._files[path] = self._pool.tensor(nbytes, torch.uint8)
                self.held_bytes += whole_pages(nbytes)
            except MemoryError:
                # The rest is in gaps between the files.
                self.limit = self.held_bytes
        return path in self._files

    def free(self, path: str) -> None:
        if (memory := self._files.pop(path, None)) is not None:
            self.held_bytes -= whole_pages(memory.nbytes)

    def free_all_in(self, directory: str) -> None:
        for path in [path for path in self._files if os.path.dirname(path) == directory]:
            self.free(path)

    def read(self, path: str, into: torch.Tensor, offset: int) -> Future[Result]:
        return _start_copy(into, self._files[path][offset : offset + into.nbytes], into.device)

    def write(self, path: str, data: torch.Tensor, offset: int) -> Future[Result]:
        return _start_copy(self._files[path][offset : offset + data.nbytes], data, data.device)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _start_copy(to: torch.Tensor, source: torch.Tensor, device: torch.device) -> Future[Result]:
    """On a GPU it follows the work that the current stream has been given, and runs beside later work."""
    if device.type != "cuda":
        return in_thread(lambda: Result(to.copy_(source).nbytes, "host-copy"), "host-tier").future()
    stream, copied = _copy_stream(device), torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        to.copy_(source, non_blocking=True)
    copied.record(stream)

    def wait() -> Result:
        copied.synchronize()
        return Result(min(to.nbytes, source.nbytes), "host-copy")

    return in_thread(wait, "host-tier").future()
