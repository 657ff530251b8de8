"""Drives one of LMCache's L2 adapters as its server does. See kv_blocks.py.

usage: lmcache_blocks.py L2_ADAPTER BLOCK_BYTES
"""

import argparse
import mmap
import sys
import time
from types import SimpleNamespace

from kv_blocks import contents, digest, serve, take_standard_output

replies = take_standard_output()

from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters import config, create_l2_adapter


def awaited(poll):
    while (result := poll()) is None:
        time.sleep(0.001)
    return result


def key_of(number):
    return ObjectKey(chunk_hash=digest(number), model_name="tests/model", kv_rank=0)


class Server:
    def __init__(self, adapter, block_bytes):
        arguments = config.add_l2_adapters_args(argparse.ArgumentParser()).parse_args(["--l2-adapter", adapter])
        self.adapter = create_l2_adapter(*config.parse_args_to_l2_adapters_config(arguments).adapters)
        self.block_bytes, self.close = block_bytes, self.adapter.close

    def objects(self, numbers):
        """An adapter needs only this much of a `MemoryObj`."""
        return [SimpleNamespace(byte_array=memoryview(mmap.mmap(-1, self.block_bytes))) for _ in numbers]

    def store(self, numbers):
        objects = self.objects(numbers)
        for number, one in zip(numbers, objects, strict=True):
            one.byte_array[:] = contents(number, self.block_bytes)
        started = time.perf_counter()
        task = self.adapter.submit_store_task(list(map(key_of, numbers)), objects)
        awaited(lambda: self.adapter.pop_completed_store_tasks().get(task))
        return {"seconds": time.perf_counter() - started}

    def load(self, numbers):
        started = time.perf_counter()
        task = self.adapter.submit_lookup_and_lock_task(list(map(key_of, numbers)), {})
        present = awaited(lambda: self.adapter.query_lookup_and_lock_result(task))
        hits = [numbers[index] for index in present.get_indices_list()]
        objects = self.objects(hits)
        task = self.adapter.submit_load_task(list(map(key_of, hits)), objects)
        loaded = awaited(lambda: self.adapter.query_load_result(task)).get_indices_list()
        seconds = time.perf_counter() - started
        for index in loaded:
            assert objects[index].byte_array == contents(hits[index], self.block_bytes).tobytes(), hits[index]
        return {"seconds": seconds, "found": [hits[index] for index in loaded]}


serve(Server(sys.argv[1], int(sys.argv[2])), replies)
