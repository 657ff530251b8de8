"""Sharded training with and without the offloader. usage: torchrun ... sharded_activations.py zero3|fsdp2 DIRECTORY"""

import contextlib
import os
import sys
import time
import weakref

import torch

from spillfs.torch import Offloader

WIDTH, ROWS, LAYERS = 256, 512, 12
sharding, directory = sys.argv[1:]
gathered = weakref.WeakSet()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / 16)

    def forward(self, x):
        gathered.add(self.weight.untyped_storage())
        return (x @ self.weight).tanh()


def with_zero3(model):
    import deepspeed

    # It would be compiled first, and two ranks do as well without.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    thresholds = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")
    zero = {"stage": 3, "reduce_bucket_size": 1 << 20} | {f"stage3_{name}": 0 for name in thresholds}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0), config=config)

    def backward(loss):
        engine.backward(loss)
        found = [deepspeed.utils.safe_get_full_grad(weight).clone() for weight in model.parameters()]
        engine.step()
        return found

    return engine, backward


def with_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    for module in (*model, model):
        fully_shard(module)

    def backward(loss):
        model.zero_grad()
        loss.backward()
        return [weight.grad.full_tensor() for weight in model.parameters()]

    return model, backward


def count_staying():
    """Gloo's thread drops the last gather just after it wakes the caller. What is saved stays until backward."""
    deadline = time.monotonic() + 10
    while (count := sum(storage.nbytes() >= 4 * WIDTH**2 for storage in gathered)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return count


def step(context):
    torch.manual_seed(int(os.environ["RANK"]))
    with context:
        loss = model(torch.randn(ROWS, WIDTH, requires_grad=True)).square().sum()
        return count_staying(), backward(loss)


torch.manual_seed(0)
model, backward = {"zero3": with_zero3, "fsdp2": with_fsdp2}[sharding](
    torch.nn.Sequential(*(Layer() for _ in range(LAYERS)))
)
offloader = Offloader(directory, "2M")
_, expected = step(contextlib.nullcontext())
results = [step(offloader) for _ in range(3)]
assert all(all(map(torch.equal, found, expected)) for _, found in results) and expected[0].any()
assert offloader.report.planned and offloader.report.read_bytes > 0 and offloader.report.peak_bytes <= offloader.budget
print(f"the gradients are identical, and {max(staying for staying, _ in results)} gathered weights stay", flush=True)
offloader.close()
torch.distributed.destroy_process_group()
