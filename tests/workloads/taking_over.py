"""Prints how much larger the process is once 100 MiB of small tensors have been offloaded with a budget of 8 MiB.

usage: taking_over.py DIRECTORY weights|state|loaded
"""

import sys

import torch
from growth import memory

import spillfs.torch

directory, what = sys.argv[1:]


def offloaded(layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(layers)))
    if what == "weights":
        return memory("VmRSS") - (layers << 18), spillfs.torch.offload(model, budget="8M", directory=directory)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for weight in model.parameters():
        optimizer.state[weight]["momentum_buffer"] = torch.ones_like(weight)
    if what == "loaded":
        without = memory("VmRSS") - (layers << 18)
        offloaded = spillfs.torch.offload_optimizer(torch.optim.SGD(model.parameters(), momentum=0.9), directory, "8M")
        offloaded.load_state_dict(optimizer.state_dict())
        optimizer.state.clear()
        weight.grad = torch.ones_like(weight)
        offloaded.step()
        return without, offloaded
    return memory("VmRSS") - (layers << 18), spillfs.torch.offload_optimizer(optimizer, directory, "8M")


# This loads the libraries' code.
small = offloaded(50)
without, large = offloaded(400)
print(memory("VmRSS") - without)
