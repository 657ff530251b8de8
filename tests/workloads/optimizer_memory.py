"""Prints how far the process grows with an offloaded optimizer. usage: optimizer_memory.py DIRECTORY CHECKPOINT"""

import sys

import lion_pytorch
import schedulefree
import torch
from growth import Growth, forget_peak
from torch.distributed import checkpoint as dcp

from spillfs.torch import offload_optimizer

directory, checkpoint = sys.argv[1:]


def made(sizes, kind=torch.optim.AdamW):
    weights = [torch.ones(size, requires_grad=True) for size in sizes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return weights, offload_optimizer(kind(weights), directory, "64M")


def report(name):
    print(name, growth.peak())
    forget_peak()


# This loads the libraries' code.
made([1 << 20])[1].step()
weights, optimizer = made([48 << 20, *[1 << 18] * 64])
growth = Growth()
optimizer.step(), optimizer.step(), optimizer.step()
report("steps")
for weight in weights:
    optimizer.state[weight]["exp_avg"].zero_()
optimizer.step()
report("editing")
torch.save(optimizer.state_dict(), checkpoint)
report("saving")
optimizer.load_state_dict(torch.load(checkpoint, mmap=True))
optimizer.step()
report("loading")
assert optimizer.state[weights[-1]]["step"] == 5

# It reads each tensor whole by itself, so these are small.
del weights, optimizer
weights, optimizer = made([1 << 20] * 48)
optimizer.step()
dcp.save(optimizer.state_dict(), checkpoint_id=f"{checkpoint}.dcp")
optimizer.step()
growth = Growth()
dcp.load(state := optimizer.state_dict(), checkpoint_id=f"{checkpoint}.dcp")
optimizer.load_state_dict(state)
report("dcp")
assert optimizer.state[weights[-1]]["exp_avg"].unique().tolist() == torch.tensor([0.1]).tolist()

del state
for name, kind, sizes in (
    ("lion", lion_pytorch.Lion, [17 << 18] * 10),
    ("foreach", schedulefree.AdamWScheduleFree, [1 << 20] * 40),
):
    del weights, optimizer
    weights, optimizer = made(sizes, kind)
    growth = Growth()
    getattr(optimizer, "train", int)()
    optimizer.step(), optimizer.step()
    report(name)
