"""Drives vLLM's tiering manager as its scheduler does, with no model and no GPU. See kv_blocks.py.

usage: vllm_blocks.py EXTRA_CONFIG BLOCK_BYTES BLOCKS_A_REQUEST
"""

import ctypes
import itertools
import json
import os
import sys
import time

import numpy
from kv_blocks import contents, digest, serve, take_standard_output

replies = take_standard_output()
# vLLM needs it from 2 GiB on, and conda's Python is built without it.
os.memfd_create = lambda name: ctypes.CDLL(None).memfd_create(name.encode(), 0)

from vllm.v1.kv_offload import config
from vllm.v1.kv_offload.base import LookupResult, ReqContext, ScheduleEndContext, StoreTrigger, make_offload_key
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

#: Stands for the model's forward pass, during which the scheduler leaves the interpreter to others.
STEP_SECONDS = 0.01
COMPUTED = {"trigger": StoreTrigger.ON_COMPUTE}


def one_worker(extra_config, block_bytes):
    sizes = dict.fromkeys(("world", "local_world", "tp", "pp", "pcp", "dcp", "data_parallel"), 1)
    return config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(tokens_per_block=16, layer_names=("layer",), group_id=0),),
        worker_kv_bytes_per_block=block_bytes,
        enable_kv_cache_events=False,
        extra_config=extra_config,
        engine_id=f"spillfs-test-{os.getpid()}",
        model=config.OffloadingModelConfig(name="tests/model", dtype="bfloat16"),
        cache=config.OffloadingCacheConfig(tokens_per_hash=16, blocks_per_chunk=1),
        parallel=config.OffloadingParallelConfig(
            rank=0,
            data_parallel_index=0,
            data_parallel_rank_local=None,
            is_parallelism_agnostic=True,
            **{f"{name}_size": size for name, size in sizes.items()},
        ),
    )


class Scheduler:
    def __init__(self, extra_config, block_bytes, blocks_a_request):
        self.manager = OffloadingSpecFactory.create_spec(one_worker(extra_config, block_bytes)).get_manager()
        self.memory = numpy.asarray(self.manager.primary_tier.get_kv_memoryview()).view(numpy.uint8)
        self.blocks_a_request, self.request_ids = blocks_a_request, map(str, itertools.count())
        # Both came with 0.36.
        self.commit_hits = getattr(self.manager, "commit_hits", lambda *_: None)
        self.step_end = ScheduleEndContext(*[()] * len(ScheduleEndContext.__annotations__))
        self.manager.lock.acquire()

    def close(self):
        self.manager.lock.release()
        del self.memory
        self.manager.shutdown()

    def step(self):
        self.manager.on_schedule_end(self.step_end)
        self.manager.lock.release()
        time.sleep(STEP_SECONDS)
        self.manager.lock.acquire()

    def begin(self, numbers):
        """Empties the CPU tier. Gives each request's context, and its blocks' numbers by key."""
        self.manager.reset_cache()
        self.manager.on_reset_flushed()
        requests = []
        for start in range(0, len(numbers), self.blocks_a_request):
            context, own = ReqContext(next(self.request_ids)), numbers[start : start + self.blocks_a_request]
            self.manager.on_new_request(context)
            requests.append((context, {make_offload_key(digest(number), 0): number for number in own}))
        return requests

    def store(self, numbers):
        requests = self.begin(numbers)
        for context, blocks in requests:
            prepared = self.manager.prepare_store(list(blocks), context, **COMPUTED)
            for key, chunk in zip(prepared.keys_to_store, prepared.store_spec.chunk_ids, strict=True):
                self.memory[chunk] = contents(blocks[key], self.memory.shape[1])
        started = time.perf_counter()
        for context, blocks in requests:
            self.manager.complete_store(list(blocks), context, **COMPUTED)
            self.manager.on_request_finished(context)
        while self.manager.has_pending_work():
            self.step()
        return {"seconds": time.perf_counter() - started}

    def hits_once_known(self, context, blocks):
        results = {key: self.manager.lookup(key, context) for key in blocks}
        if LookupResult.RETRY in results.values():
            return None
        hits = [key for key, result in results.items() if result is not LookupResult.MISS]
        self.commit_hits(hits, context)
        return None if LookupResult.HIT_PENDING in results.values() else hits

    def load(self, numbers):
        waiting, ready, found = self.begin(numbers), [], []
        started = time.perf_counter()
        while waiting:
            self.step()
            for request in list(waiting):
                if (hits := self.hits_once_known(*request)) is not None:
                    waiting.remove(request)
                    ready.append((*request, hits, self.manager.prepare_load(hits, request[0]).chunk_ids))
        seconds = time.perf_counter() - started
        for context, blocks, hits, chunks in ready:
            for key, chunk in zip(hits, chunks, strict=True):
                assert numpy.array_equal(self.memory[chunk], contents(blocks[key], self.memory.shape[1])), blocks[key]
                self.memory[chunk] = 0
                found.append(blocks[key])
            self.manager.complete_load(hits, context)
            self.manager.on_request_finished(context)
        return {"seconds": seconds, "found": sorted(found)}


serve(Scheduler(json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])), replies)
