"""A secondary tier for vLLM's `TieringOffloadingSpec`, which moves blocks from its shared memory with no copy.

"secondary_tiers": [{"type": "SpillfsTier", "module_path": "spillfs.vllm", "root_dir": "/mnt/spill", "limit": "2T"}]
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterable
from concurrent import futures
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.v1.kv_offload.base import LookupResult, Medium, get_offload_block_hash, get_offload_group_idx
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.fs.lookup import FsAsyncLookupManager
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from ._base.size import Size
from ._control.commands import expendable
from ._memory.region import Memory, memory_of
from ._memory.registration import register
from ._transfer.many import Item, Outcome, move_many
from ._transfer.request import Direction

__all__ = ["SpillfsTier"]

#: Only this subdirectory is made expendable, since `root_dir` may hold files that must not be evicted.
_SUBDIRECTORY = "vllm-blocks"
#: In each direction. A job's blocks move in parallel whatever this is.
_JOBS_IN_FLIGHT = 4
_LOCK_POLL_SECONDS = 0.02

_logger = init_logger(f"vllm.{__name__}")


class _Layout(FileMapper):  # type: ignore[misc]
    """256 directories for each model, where vLLM's own layout makes one for nearly every block, and leaves it."""

    @property
    def directory(self) -> str:
        return f"{self.base_path}_r{self.rank}"

    def name_of(self, key: bytes) -> str:
        digest = get_offload_block_hash(key).hex()
        return f"{digest[:2]}/{digest}_g{get_offload_group_idx(key)}.bin"

    def get_file_name(self, key: bytes) -> str:
        return f"{self.directory}/{self.name_of(key)}"


class _ExpendableDirectory:
    """Declared again if it is replaced, since clearing the cache may remove the directory, and its setting with it."""

    def __init__(self, path: str, limit: Size | None) -> None:
        self._path, self._limit, self._lock = path, limit, threading.Lock()
        self._descriptor = self._declare()

    def _declare(self) -> int:
        expendable(self._path, self._limit)
        return os.open(self._path, os.O_PATH | os.O_DIRECTORY)

    def declare_again_if_replaced(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                    return
            self._descriptor, old = self._declare(), self._descriptor
            os.close(old)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class _Finished(NamedTuple):
    job_id: int
    direction: Direction
    #: By key.
    outcomes: dict[bytes, Outcome]
    seconds: float


class SpillfsTier(SecondaryTierManager):  # type: ignore[misc]
    """Keeps each block as a file in an expendable directory below `root_dir`, which is on a mount."""

    medium = Medium.STORAGE
    allows_deferred_primary = True

    def __init__(self, *, root_dir: str, limit: Size | None = None, **given: Any) -> None:
        super().__init__(**given)
        root = os.path.expandvars(root_dir) if isinstance(root_dir, str) else ""
        if not root.strip() or root.startswith("$"):
            raise ValueError(
                f"root_dir must be a directory on a spillfs mount, or a variable that is set: {root_dir!r}"
            )
        directory = os.path.join(os.path.abspath(root), _SUBDIRECTORY)
        self._home = _ExpendableDirectory(directory, limit)
        spec = given["offloading_spec"]
        # Before vLLM 0.36 there is no context, and a load comes with its chunks.
        parent = given.get("parent_ctx")
        view = parent.kv_view if parent else given["primary_kv_view"]
        self._allocation_lock: threading.Lock | None = parent.lock if parent else None
        self._address = memory_of(view, writable=True).address
        self._chunks, self._chunk_bytes = len(view), view.strides[0]
        self._registration = register(view)
        self._layout = _Layout.from_offloading_spec(directory, spec, spec.blocks_per_chunk, parallel_agnostic=True)
        self._lookups = FsAsyncLookupManager(self._layout, self.tier_type)
        self._workers = {way: futures.ThreadPoolExecutor(_JOBS_IN_FLIGHT, "spillfs-vllm") for way in Direction}
        self._running: set[futures.Future[_Finished]] = set()
        self._is_draining = False
        self._last_errno: int | None = None

    def lookup(self, key: bytes, req_context: Any) -> Any:
        is_present = self._lookups.lookup(key, req_context)
        return LookupResult.RETRY if is_present is None else LookupResult.HIT if is_present else LookupResult.MISS

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)

    def submit_store(self, job_metadata: Any) -> None:
        self._submit(Direction.WRITE, job_metadata)

    def submit_load(self, job_metadata: Any) -> None:
        self._submit(Direction.READ, job_metadata)

    def _submit(self, direction: Direction, job: Any) -> None:
        self._running.add(self._workers[direction].submit(self._run, direction, job))

    def _run(self, direction: Direction, job: Any) -> _Finished:
        if direction is Direction.READ and not self._allocate(job):
            return _Finished(job.job_id, direction, {}, 0.0)
        started, keys = time.monotonic(), list(job.keys)
        names = (self._layout.name_of(key).encode() for key in keys)
        items = list(map(Item, names, map(self._chunk, job.chunk_ids.tolist())))
        try:
            if direction is Direction.WRITE:
                self._home.declare_again_if_replaced()
            outcomes = move_many(direction, self._layout.directory, items)
        except OSError as error:
            outcomes = [error] * len(keys)
        for item, outcome in zip(items, outcomes, strict=True):
            # A block that someone has cut short would never be loaded, nor stored again.
            if isinstance(outcome, OSError) and outcome.errno == errno.ENODATA:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(os.fsencode(self._layout.directory), item.name))
        return _Finished(job.job_id, direction, dict(zip(keys, outcomes, strict=True)), time.monotonic() - started)

    def _chunk(self, index: int) -> Memory:
        if not 0 <= index < self._chunks:
            raise IndexError(f"there is no chunk {index} among {self._chunks}")
        return Memory(self._registration, self._address + index * self._chunk_bytes, self._chunk_bytes)

    def _allocate(self, job: Any) -> bool:
        """False if the load gets no chunks, and so has nothing to do. Whoever drains the jobs may hold the lock."""
        if self._allocation_lock is None:
            return True
        while not self._allocation_lock.acquire(timeout=0 if self._is_draining else _LOCK_POLL_SECONDS):
            if self._is_draining:
                return False
        try:
            return bool(job.materialize())
        finally:
            self._allocation_lock.release()

    def get_finished_jobs(self) -> Iterable[Any]:
        done = [future for future in self._running if future.done()]
        self._running.difference_update(done)
        return [self._result_of(future.result()) for future in done]

    def _result_of(self, job: _Finished) -> Any:
        moved = [key for key, outcome in job.outcomes.items() if outcome is True]
        errors = {key: outcome for key, outcome in job.outcomes.items() if isinstance(outcome, OSError)}
        self._report(errors.values())
        figures = {"transfer_time": job.seconds, "transfer_bytes": len(moved) * self._chunk_bytes}
        if job.direction is Direction.WRITE:
            self._lookups.mark_present(job.outcomes.keys() - errors.keys())
            return JobResult(job.job_id, success=not errors, **figures)
        missing = job.outcomes.keys() - moved
        self._lookups.mark_miss(missing)
        return JobResult(job.job_id, success=not missing, successful_keys=moved if missing else None, **figures)

    def _report(self, errors: Iterable[OSError]) -> None:
        """A drive that fails every block must not flood the log."""
        for error in errors:
            if error.errno != self._last_errno:
                _logger.error("spillfs: %s; such blocks count as misses, and are not reported again", error)
            self._last_errno = error.errno

    def drain_jobs(self) -> None:
        self._is_draining = True
        try:
            futures.wait(self._running)
        finally:
            self._is_draining = False

    def shutdown(self) -> None:
        self._is_draining = True
        for workers in self._workers.values():
            workers.shutdown(cancel_futures=True)
        self._lookups.shutdown()
        self._registration.close()
        self._home.close()
