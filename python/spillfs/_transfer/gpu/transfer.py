"""One transfer of CUDA memory, by the route that was chosen, or through the host if the daemon's fails."""

from __future__ import annotations

import errno

from ..._base.operation import Result
from ..._control import fallbacks
from ..._control.connection import Connection
from ..._cuda import driver
from ..._cuda.streams import Stream, side_stream
from ..._memory.region import Memory
from .. import files
from ..request import Request
from . import choice, pipeline
from .choice import HOST_COPY, GpuRoute
from .through_daemon import DaemonStages, start_in_place, unpin_abandoned
from .through_host import HostStages

#: What the daemon's route may fail with where the file is not at fault.
_WORTH_A_HOST_COPY = (
    *(errno.EIO, errno.ETIMEDOUT, errno.ENODEV, errno.EBUSY),
    *(errno.EINVAL, errno.ENOTTY, errno.ENOMEM, errno.ENOBUFS),
)
_POOLS_A_DEVICE = 8
_stream_numbers: dict[tuple[int, int | None], int] = {}


class GpuTransfer:
    """Made in the caller's thread, where it notes how far the stream has got; run in another."""

    def __init__(self, request: Request, memory: Memory) -> None:
        choice.setting()
        self.request, self.memory = request, memory if memory.ready else memory.after_work_on([memory.stream or 0])
        self.device, self._context = driver.device_of(memory.address), driver.context_of(memory.address)

    @property
    def purpose(self) -> str:
        """Names a thread pool by device and stream, so that transfers behind a busy stream cannot take every thread."""
        number = _stream_numbers.setdefault((self._context, self.memory.stream), len(_stream_numbers))
        return f"gpu-{self.device}-{number % _POOLS_A_DEVICE}"

    def run(self, connection: Connection | None, descriptor: int, *, is_on_mount: bool) -> Result:
        unpin_abandoned()
        prefers_gpudirect = self.request.tuning is not None and self.request.tuning.prefers_gpudirect
        is_for_daemon = choice.choose(connection, self.device, prefers_gpudirect=prefers_gpudirect).route != HOST_COPY
        with side_stream(self._context) as stream, files.positioned(descriptor, self.request) as plain:
            for event in self.memory.ready:
                stream.wait_for(event)
            host, failure = HostStages(stream, connection, plain, is_on_mount=is_on_mount), None
            if connection and is_for_daemon:
                try:
                    return Result(self.request.nbytes, self._through_daemon(stream, connection, plain, host))
                except OSError as error:
                    if error.errno not in _WORTH_A_HOST_COPY:
                        raise
                    failure = error.with_traceback(None)
            self._run_in_chunks(host, host if connection else None)
        # The host copy has worked, so the daemon's route was at fault, and not the file.
        if connection and failure:
            fallbacks.note("gpu-host-copy", connection, self.request.name, failure)
            reason = f"the daemon's route has failed: {failure.strerror}"
            choice.settle(connection, self.device, prefers_gpudirect, GpuRoute(HOST_COPY, reason))
        return Result(self.request.nbytes, HOST_COPY)

    def _through_daemon(self, stream: Stream, connection: Connection, descriptor: int, host: HostStages) -> str:
        if wait := start_in_place(self.request, self.memory, connection, descriptor):
            return wait().route
        return self._run_in_chunks(DaemonStages(stream, connection, descriptor), host)

    def _run_in_chunks(self, stages: pipeline.Stages[pipeline.Buffer], writer: HostStages | None) -> str:
        request, address = self.request, self.memory.address
        if writer and request.is_write and request.offset % pipeline.CHUNK_SIZE + request.nbytes > pipeline.CHUNK_SIZE:
            writer.become_writer(request, address)
        return pipeline.run(request, address, stages)


def copy_to_host(memory: Memory, address: int) -> None:
    """Waits for the memory's stream, and for the copy."""
    with side_stream(driver.context_of(memory.address)) as stream:
        for event in memory.ready or memory.after_work_on([memory.stream or 0]).ready:
            stream.wait_for(event)
        stream.copy("DtoH", address, memory.address, memory.nbytes).wait()
