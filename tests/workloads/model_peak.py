"""Prints how far the process grows for a forward of one plain layer, and then while ten offloaded layers train on
sequences that grow. usage: model_peak.py DIRECTORY BUDGET [checkpointing]
"""

import ctypes
import sys

import torch
from growth import Growth
from transformers import LlamaConfig, LlamaForCausalLM

import spillfs.torch

directory, budget, *checkpointing = sys.argv[1:]
BATCH, LONGEST = 4, 256
torch.set_num_threads(1)


def made(layers, width=256):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": 256}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))


def loss_of(model, length):
    tokens = torch.randint(256, (BATCH, length))
    return model(tokens, labels=tokens).loss


def train(model, budget, lengths):
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = spillfs.torch.offload(model, optimizer, budget=budget, directory=directory)
    for length in lengths:
        loss_of(model, length).backward()
        optimizer.step()
        optimizer.zero_grad()


def growth_from_now():
    ctypes.CDLL(None).malloc_trim(0)
    return Growth()


# This loads the libraries' code.
train(made(4, width=64), "2M", [16, 16])
layer, growth = made(1), growth_from_now()
# Checkpointing runs each layer again with gradients, and holds what that saves.
with torch.set_grad_enabled(bool(checkpointing)):
    loss_of(layer, LONGEST)
print(growth.peak())
del layer
growth = growth_from_now()
train(made(10), budget, [16, 16, 16, LONGEST, LONGEST, LONGEST])
print(growth.peak())
