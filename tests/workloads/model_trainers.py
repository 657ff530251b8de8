"""The examples for other packages' trainers, with and without `offload`. usage: model_trainers.py DIRECTORY

Under torchrun, a plain loop is compared with DDP too.
"""

import contextlib
import os
import sys
from pathlib import Path

os.environ["SPILLFS_DIR"] = sys.argv[1]
sys.path.append(str(Path(__file__).parents[2] / "docs/examples"))

import torch
import with_accelerate
import with_trainer
from torch import distributed

import spillfs.torch


def values_of(model):
    return [weight.tolist() for weight in model.parameters()]


def assert_alike(train, *arguments):
    expected, model = values_of(train(None, *arguments)), train("4M", *arguments)
    assert values_of(model) == expected, train
    assert all(
        spillfs.torch.report(model).traffic[kind].written_bytes for kind in ("weights", "gradients", "optimizer")
    )
    return expected


def loop(budget):
    """The ranks begin with different weights."""
    torch.manual_seed(distributed.get_rank())
    layers = [torch.nn.Linear(256, 256) for _ in range(12)]
    model = network = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(256))
    optimizer = torch.optim.AdamW(model.parameters())
    if budget:
        model, optimizer = spillfs.torch.offload(model, optimizer, budget=budget)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    accumulating = optimizer.accumulating if budget else model.no_sync
    for step in range(3):
        for context in (accumulating if step else contextlib.nullcontext, contextlib.nullcontext):
            with context():
                model(torch.randn(4, 256)).pow(3).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return network


def is_refused_when_ranks_differ():
    model = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(12))
    spillfs.torch.offload(model, torch.optim.AdamW(model.parameters()), budget="4M")
    try:
        model[distributed.get_rank()](torch.ones(256)).sum().backward()
    except RuntimeError as error:
        return "gradients for different parameters" in str(error)
    return False


uninterrupted = assert_alike(with_trainer.train)
assert assert_alike(with_trainer.train, "resumed", "output/checkpoint-2") == uninterrupted
assert_alike(with_accelerate.train)
if distributed.is_initialized():
    assert_alike(loop)
    assert is_refused_when_ranks_differ()
    distributed.destroy_process_group()
else:
    import with_lightning

    assert_alike(with_lightning.train)
print("the weights are identical")
