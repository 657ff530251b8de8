"""DDP and FSDP2 with and without an offloaded optimizer. usage: torchrun ... distributed_optimizer.py DIRECTORY"""

import functools
import sys
import unittest.mock

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from spillfs.torch import offload_optimizer

directory = sys.argv[1]
torch.distributed.init_process_group("gloo")


def sharded(model):
    for module in (*model, model):
        fully_shard(module)
    return model


def made(distribute, make, dtype=torch.float32, **options):
    torch.manual_seed(0)
    # Two ranks get unequal parts of these.
    widths = (64, 1001, 65, 65, 65, 1)
    model = distribute(torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:])).to(dtype))
    optimizer = make(model.parameters())
    return model, offload_optimizer(optimizer, directory, **options) if options else optimizer


def train(model, optimizer, steps=range(4)):
    for step in steps:
        torch.manual_seed(2 * step + torch.distributed.get_rank())
        model(torch.randn(8, 64).to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters())
    return [weight.tolist() for weight in whole]


def resumed(*given, **options):
    model, optimizer = made(*given, **options)
    train(model, optimizer, range(2))
    checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=f"{directory}/checkpoint")
    optimizer = offload_optimizer(given[1](model.parameters()), directory, **options)
    checkpoint.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=f"{directory}/checkpoint")
    set_optimizer_state_dict(model, optimizer, state)
    return train(model, optimizer, range(2, 4))


replicated, adam = torch.nn.parallel.DistributedDataParallel, torch.optim.AdamW
fused = functools.partial(adam, fused=True)
runs = []
for given in (replicated, adam), (sharded, adam), (sharded, fused), (replicated, torch.optim.Adafactor):
    runs.append(train(*made(*given, budget="256K")) == train(*made(*given)))
runs.append(train(*made(sharded, adam, budget="256K", in_backward=True)) == train(*made(sharded, adam)))
runs.append(resumed(sharded, adam, budget="256K") == train(*made(sharded, adam)))
whole, cut = (train(*made(sharded, adam, torch.bfloat16, budget=size, master_weights=True)) for size in ("1G", "256K"))
runs += [whole == cut, whole != train(*made(sharded, adam, torch.bfloat16))]


def with_a_reset(model, optimizer):
    train(model, optimizer, range(2))
    for weight in model.parameters():
        optimizer.state[weight]["exp_avg"].zero_()
    held = optimizer.state[next(model.parameters())]["exp_avg_sq"]
    return train(model, optimizer, range(2, 4)), held.full_tensor().tolist()


runs.append(with_a_reset(*made(sharded, adam, budget="256K")) == with_a_reset(*made(sharded, adam)))

# As under CPUOffloadPolicy. This torch has no CUDA, so any move to the mesh's device would raise.
model, optimizer = made(sharded, adam, budget="256K")
for weight in model.parameters():
    weight.grad = torch.ones_like(weight)
optimizer.step()
with unittest.mock.patch.object(DeviceMesh, "device_type", "cuda", create=True):
    optimizer.step()
    runs.append(optimizer.state_dict()["state"][0]["exp_avg"].to_local().is_cpu)

model, optimizer = made(replicated, adam, budget="256K", in_backward=True)
before = train(model, optimizer, [])
try:
    train(model, optimizer)
except RuntimeError as error:
    runs.append("DDP" in str(error) and train(model, optimizer, []) == before)
assert all(runs), runs
print(f"all {len(runs)} runs agree", flush=True)
torch.distributed.destroy_process_group()
